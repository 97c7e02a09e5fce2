"""The APIs that are translated here report failures by value, and for each key."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import InvalidArgumentError, ShardwellError

log = logging.getLogger("shardwell")


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def attempt(count: int, call: Callable[[], Sequence[Any]]) -> list[Any]:
    """A batch's results. If the call fails as a whole, each of its `count` items has that error."""
    try:
        return list(call())
    except ShardwellError as error:
        return [error] * count


def for_keys(keys: Sequence[Any], call: Callable[[Sequence[Any]], Sequence[Any]]) -> list[Any]:
    """Like `attempt`, for a call that refuses a whole batch for one bad key."""
    results = attempt(len(keys), lambda: call(keys))
    if len(keys) > 1 and isinstance(results[0], InvalidArgumentError):
        return for_keys(keys[: len(keys) // 2], call) + for_keys(keys[len(keys) // 2 :], call)
    return results


def each(items: Sequence[Any], step: Callable[..., Any]) -> list[Any]:
    """Applies a step to each item that has not failed yet. A failure takes the item's place."""
    results = []
    for item in items:
        try:
            results.append(item if isinstance(item, ShardwellError) else step(*item))
        except ShardwellError as error:
            results.append(error)
    return results


def usable(items: Sequence[Any]) -> list[Any]:
    return [item for item in items if not isinstance(item, ShardwellError)]


def together(items: Sequence[Any], call: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
    """Like `each`, but makes one batch call for all that have not failed yet."""
    sound = usable(items)
    results = iter(attempt(len(sound), lambda: call(sound)) if sound else ())
    return [item if isinstance(item, ShardwellError) else next(results) for item in items]


def rows(*columns: Any) -> list[Any]:
    """Pairs up a batch call's lists."""
    if any(isinstance(column, str | bytes) for column in columns):
        raise TypeError("a batch call takes lists")
    if len({len(column) for column in columns}) > 1:
        raise InvalidArgumentError("the lists differ in length")
    return list(zip(*columns, strict=True))


def key_text(key: str | bytes) -> str:
    if not isinstance(key, str | bytes):
        raise TypeError(f"a key is a str or bytes, not {type(key).__name__}")
    if not key:
        raise InvalidArgumentError("a key cannot be empty")
    return key if isinstance(key, str) else key.decode(errors="surrogateescape")


def rdma_choice(wanted: bool, devices: str = "") -> str | None:
    """The native `rdma_devices` for a named protocol. SHARDWELL_TRANSPORT=rdma overrules it."""
    if wanted:
        return devices or os.environ.get("SHARDWELL_RDMA_DEVICES", "").strip() or "auto"
    return None if os.environ.get("SHARDWELL_TRANSPORT", "").strip().lower() == "rdma" else "none"


def namespace_for(tenant: str | None = None) -> str | None:
    """Tenants stay apart within the namespace that `shardwell run` was given."""
    outer = os.environ.get("SHARDWELL_RUN_NAMESPACE", "").strip()
    if outer in ("", "default"):
        return tenant
    return outer if tenant in (None, "", "default") else f"{outer}/{tenant}"
