"""Mooncake reports failures by number."""

from collections.abc import Callable
from typing import Any

from ... import errors

INTERNAL = -1
INVALID = -600

_CODES: dict[type[errors.ShardwellError], int] = {
    errors.NoSpaceError: -200,
    errors.InvalidArgumentError: INVALID,
    errors.ClosedError: INVALID,
    errors.NotFoundError: -704,
    errors.IncompleteError: -704,
    errors.LeasedError: -706,
    errors.UnavailableError: -900,
    errors.IncompatibleError: -900,
    errors.OutcomeUnknownError: -901,
    # A put that finds its key taken succeeds, and leaves the old value.
    errors.ConflictError: 0,
}


def code_of(error: errors.ShardwellError) -> int:
    return _CODES.get(type(error), INTERNAL)


def statuses(results: list[Any]) -> list[int]:
    """0 for each success."""
    return [code_of(result) if isinstance(result, errors.ShardwellError) else 0 for result in results]


def counts(results: list[Any]) -> list[int]:
    """Each success as a number."""
    return [
        code_of(result) if isinstance(result, errors.ShardwellError) else int(result) for result in results
    ]


def attempt(count: int, call: Callable[[], list[Any]]) -> list[Any]:
    """A batch's results. If the call fails as a whole, each of its `count` items has that error."""
    try:
        return call()
    except errors.ShardwellError as error:
        return [error] * count


def rows(*columns: Any) -> list[Any]:
    """Pairs up a batch call's lists."""
    if any(isinstance(column, str | bytes) for column in columns):
        raise TypeError("a batch call takes lists")
    if len({len(column) for column in columns}) > 1:
        raise errors.InvalidArgumentError("the lists differ in length")
    return list(zip(*columns, strict=True))
