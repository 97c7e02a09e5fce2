"""Cuts the blocks of a range of tokens out of a request's block tables."""

from collections.abc import Sequence

from ._support import Group


def named_blocks(
    group: Group, table: Sequence[int], null: int, first_token: int, end_token: int
) -> list[int]:
    """The table as far as the last whole block before `end_token`, with -1 for those before `first_token`."""
    first, end = first_token // group.block_tokens, end_token // group.block_tokens
    return [-1] * first + [-1 if block == null else block for block in table[first:end]]


def handed_blocks(
    groups: list[Group], tables: Sequence[Sequence[int]], null: int, first_token: int, end_token: int
) -> list[list[int]]:
    """Like `named_blocks` for each group, with the partial block at the end."""
    return [
        named_blocks(group, table, null, first_token, end_token + group.block_tokens - 1)
        for group, table in zip(groups, tables, strict=True)
    ]
