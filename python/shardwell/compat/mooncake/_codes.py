"""Mooncake reports failures by number."""

from collections.abc import Callable
from typing import Any

from ... import errors
from .._results import attempt

INTERNAL = -1
INVALID = -600
UNFINISHED = -703
MISSING = -704
EXISTS = -705
UNAVAILABLE = -1010
UNSUPPORTED = -1012
NO_FILE = -1100
NO_TASK = -1400

_CODES: dict[type[errors.ShardwellError], int] = {
    errors.NoSpaceError: -200,
    errors.OverQuotaError: -1700,
    errors.InvalidArgumentError: INVALID,
    errors.ClosedError: INVALID,
    errors.IncompleteError: UNFINISHED,
    errors.NotFoundError: MISSING,
    errors.LeasedError: -706,
    errors.LeaseExpiredError: -707,
    errors.UnavailableError: -900,
    errors.IncompatibleError: -900,
    errors.AccessDeniedError: -900,
    errors.OutcomeUnknownError: -901,
    # A put that finds its key taken succeeds, and leaves the old value.
    errors.ConflictError: 0,
}


class FailedLookup(int):
    """An error number that is false. Callers such as LMCache only test a lookup's answer for truth."""

    def __bool__(self) -> bool:
        return False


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


def lookup_answers(results: list[Any]) -> list[int]:
    return [FailedLookup(answer) if answer < 0 else answer for answer in counts(results)]


def status(call: Callable[[], Any]) -> int:
    return statuses(attempt(1, lambda: [call()]))[0]


def count(call: Callable[[], int]) -> int:
    return counts(attempt(1, lambda: [call()]))[0]
