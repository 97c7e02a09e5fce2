"""MemCache's numbers and limits."""

import enum
from collections.abc import Sequence
from typing import Any

from ... import errors
from .._results import each, key_text, rows

FAILED = -1
INVALID = -3000
MAX_LAYERS = 255
_MAX_KEY_BYTES = 256
_MAX_BATCH = 16_384

_CODES: dict[type[errors.ShardwellError], int] = {
    errors.InvalidArgumentError: INVALID,
    errors.ConflictError: INVALID,
    errors.UnavailableError: -3004,
    errors.OutcomeUnknownError: -3004,
    errors.NoSpaceError: -3016,
    errors.ClosedError: -3019,
    errors.IncompleteError: -3101,
    errors.NotFoundError: -3102,
    # The reference's number for it is not documented.
    errors.LeaseExpiredError: -3105,
}


class Direction(enum.IntEnum):
    L2G = 0
    G2L = 1
    G2H = 2
    H2G = 3
    AUTO = 9


WRITES = (Direction.L2G, Direction.H2G, Direction.AUTO)
READS = (Direction.G2L, Direction.G2H, Direction.AUTO)


def statuses(results: Sequence[Any]) -> list[int]:
    """0 for each success."""
    return [_CODES.get(type(r), FAILED) if isinstance(r, errors.ShardwellError) else 0 for r in results]


def first_failure(codes: Sequence[int]) -> int:
    return next(filter(None, codes), 0)


def checked(keys: Sequence[str], *columns: Any) -> list[Any]:
    """A batch's rows, with an error in the place of each whose key is bad."""

    def check(key: str, *rest: Any) -> tuple[Any, ...]:
        if len(key_text(key).encode(errors="surrogateescape")) > _MAX_KEY_BYTES:
            raise errors.InvalidArgumentError(f"a key is limited to {_MAX_KEY_BYTES} bytes")
        return key_text(key), *rest

    if len(keys) > _MAX_BATCH:
        raise errors.InvalidArgumentError(f"a batch is limited to {_MAX_BATCH} keys")
    return each(rows(keys, *columns), check)
