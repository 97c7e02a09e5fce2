"""The arguments and results of batch calls."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from .errors import InvalidArgumentError, NotFoundError, ShardwellError

Key: TypeAlias = str | bytes
Range: TypeAlias = tuple[int, int | None]
T = TypeVar("T")


def key_list(keys: Iterable[Key]) -> list[Key]:
    if isinstance(keys, str | bytes):
        raise TypeError("a batch call takes a list of keys, not one key")
    return list(keys)


def one_each(keys: Sequence[Key], values: Iterable[T], what: str) -> list[T]:
    values = list(values)
    if len(values) != len(keys):
        raise InvalidArgumentError(f"{len(keys)} keys were given with {len(values)} {what}")
    return values


# A raised error refers to these frames. If they also kept it, the cycle would hold on to the caller's
# buffers, staged writes and leases until the next garbage collection.


def only(results: list[Any]) -> Any:
    if isinstance(results[0], ShardwellError):
        raise results.pop()
    return results[0]


def settle(results: list[Any], return_exceptions: bool) -> list[Any]:
    results = [None if isinstance(result, NotFoundError) else result for result in results]
    if not return_exceptions and (failures := [r for r in results if isinstance(r, ShardwellError)][:1]):
        results.clear()
        raise failures.pop()
    return results
