"""`mooncake.async_store`."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from ...aio import _run
from .store import MooncakeDistributedStore

__all__ = ["MooncakeDistributedStoreAsync"]


class MooncakeDistributedStoreAsync(MooncakeDistributedStore):
    """`await store.async_put(...)` runs `put` on a worker thread, and so for every other method."""

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = getattr(type(self), name.removeprefix("async_"), None) if name.startswith("async_") else None
        if not callable(method):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        async def call(*args: Any, **kwargs: Any) -> Any:
            return await _run(None, functools.partial(method, self, *args, **kwargs))

        return call
