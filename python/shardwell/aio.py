"""The native API for asyncio. Each call is the `Store` call of the same name, run on a worker thread.

Cancelling a call ends it within a moment, and its buffers are not touched once the cancellation is delivered.
A change that is cancelled may or may not take effect.
"""

import asyncio
import contextlib
import functools
import math
import sys
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from . import _native, _store
from ._batches import Key
from ._events import Event, Events
from ._lease import Lease
from ._options import PutOptions
from ._reader import Reader
from ._reports import TensorSpec
from ._staged import StagedWrite
from ._store import Store
from ._weights import Version

__all__ = ["AsyncEvents", "AsyncLease", "AsyncStagedWrite", "AsyncStore", "AsyncVersion", "connect", "open"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Wrapped = TypeVar("_Wrapped", bound=contextlib.AbstractContextManager[Any, None])
_Opened = TypeVar("_Opened", bound="_Async[Any]")
_THREADS = 32


async def _run(threads: ThreadPoolExecutor | None, call: Callable[[], _T]) -> _T:
    cancellation = _native.Cancellation()
    queued = threads.submit(cancellation.run, call) if threads else None
    loop = asyncio.get_running_loop()
    running = asyncio.wrap_future(queued) if queued else loop.run_in_executor(None, cancellation.run, call)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancellation.cancel()
        if queued:
            queued.cancel()
        while not running.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        # asyncio would log the interruption as an error that nobody saw.
        if not running.cancelled():
            running.exception()
        raise


def _current_streams() -> list[Any]:
    """This thread's torch streams, where they are not the default ones that a worker thread has too."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return []
    streams = (cuda.current_stream(gpu) for gpu in range(cuda.device_count()))
    return [stream for stream in streams if stream.cuda_stream]


class _Method(functools.partial[Any]):
    """A coroutine method that notes its caller's streams when it is called. Its body may start much later."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(_current_streams(), *args, **kwargs)

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _threaded(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    async def call(streams: list[Any], self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        def on_callers_streams() -> _T:
            with contextlib.ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(sys.modules["torch"].cuda.stream(stream))
                return method(self.blocking, *args, **kwargs)

        return await _run(self._threads, on_callers_streams)

    return functools.update_wrapper(_Method(call), method)


class _Opening(Generic[_Opened]):
    """Works with `await` and with `async with`."""

    def __init__(self, open: Callable[[], Awaitable[_Opened]]) -> None:
        self._open = open

    def __await__(self) -> Generator[Any, None, _Opened]:
        return self._open().__await__()

    async def __aenter__(self) -> _Opened:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *failure: Any) -> None:
        await self._opened.__aexit__(*failure)


class _Async(Generic[_Wrapped]):
    def __init__(self, blocking: _Wrapped, threads: ThreadPoolExecutor | None = None) -> None:
        self.blocking = blocking
        """The same object, for ordinary threads."""
        self._threads = threads or ThreadPoolExecutor(_THREADS, "shardwell-aio")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await _run(self._threads, lambda: self.blocking.__exit__(*failure))

    @classmethod
    def _opening(cls, threads: ThreadPoolExecutor | None, open: Callable[[], _Wrapped]) -> _Opening[Self]:
        async def opened() -> Self:
            return cls(await _run(threads, open), threads)

        return _Opening(opened)


class _AsyncReader:
    get = _threaded(Reader.get)
    get_into = _threaded(Reader.get_into)
    get_tensor = _threaded(Reader.get_tensor)
    batch_get = _threaded(Reader.batch_get)
    batch_get_into = _threaded(Reader.batch_get_into)
    batch_get_tensor = _threaded(Reader.batch_get_tensor)


class AsyncStagedWrite(_Async[StagedWrite]):
    """A `StagedWrite` for asyncio."""

    write = _threaded(StagedWrite.write)
    batch_write = _threaded(StagedWrite.batch_write)
    write_layer = _threaded(StagedWrite.write_layer)
    commit = _threaded(StagedWrite.commit)
    abort = _threaded(StagedWrite.abort)

    @property
    def needed(self) -> list[bool]:
        return self.blocking.needed


class AsyncLease(_Async[Lease], _AsyncReader):
    """A `Lease` for asyncio."""

    read_layer = _threaded(Lease.read_layer)
    release = _threaded(Lease.release)

    @property
    def sizes(self) -> list[int | None]:
        return self.blocking.sizes


class AsyncVersion(_Async[Version]):
    """A `Version` for asyncio."""

    pull = _threaded(Version.pull)
    get = _threaded(Version.get)
    release = _threaded(Version.release)

    async def weights(
        self, names: Iterable[str] | None = None, *, device: Any = "cpu", batch: int = 256 << 20
    ) -> AsyncIterator[tuple[str, Any]]:
        """`Version.weights`, for `async for`."""
        pairs = self.blocking.weights(names, device=device, batch=batch)
        while pair := await _threaded(lambda _: next(pairs, None))(self):
            yield pair

    @property
    def model(self) -> str:
        return self.blocking.model

    @property
    def step(self) -> int:
        return self.blocking.step

    @property
    def tensors(self) -> Mapping[str, TensorSpec]:
        return self.blocking.tensors


class AsyncEvents:
    """`Events` for asyncio, and for `async for`."""

    def __init__(self, blocking: Events, threads: ThreadPoolExecutor) -> None:
        self.blocking, self._threads = blocking, threads

    @property
    def position(self) -> int | None:
        return self.blocking.position

    async def poll(self, wait: float = 0.0) -> list[Event]:
        """`Events.poll`. A call that is cancelled loses no event."""
        await _run(self._threads, lambda: self.blocking._fetch(wait))
        return self.blocking._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self.blocking._unread:
            await _run(self._threads, lambda: self.blocking._fetch(math.inf))
        return next(self.blocking)


class AsyncStore(_Async[Store], _AsyncReader):
    """A `Store` for asyncio, from `open`, `connect` or `AsyncStore(store)`."""

    def stage(
        self, sizes: Mapping[Key, int], *, replace: bool = False, **options: Unpack[PutOptions]
    ) -> _Opening[AsyncStagedWrite]:
        """`Store.stage`, for `await` or `async with`."""
        stage = functools.partial(self.blocking.stage, sizes, replace=replace, **options)
        return AsyncStagedWrite._opening(self._threads, stage)

    def lease(self, keys: Iterable[Key], ttl: float | None = None) -> _Opening[AsyncLease]:
        """`Store.lease`, for `await` or `async with`."""
        return AsyncLease._opening(self._threads, lambda: self.blocking.lease(keys, ttl))

    def version(
        self,
        model: str,
        step: int | None = None,
        *,
        after: int | None = None,
        wait: float | None = None,
        relay: bool = True,
    ) -> _Opening[AsyncVersion]:
        """`Store.version`, for `await` or `async with`."""
        return AsyncVersion._opening(
            self._threads, lambda: self.blocking.version(model, step, after=after, wait=wait, relay=relay)
        )

    def events(
        self, after: int | None = None, *, prefix: Key = "", list: bool = True, all_namespaces: bool = False
    ) -> AsyncEvents:
        """`Store.events`, which does not wait."""
        events = self.blocking.events(after, prefix=prefix, list=list, all_namespaces=all_namespaces)
        return AsyncEvents(events, self._threads)

    close = _threaded(Store.close)
    publish = _threaded(Store.publish)
    start_publish = _threaded(Store.start_publish)
    pull = _threaded(Store.pull)
    versions = _threaded(Store.versions)
    remove_versions = _threaded(Store.remove_versions)
    put = _threaded(Store.put)
    start_put = _threaded(Store.start_put)
    upsert = _threaded(Store.upsert)
    exists = _threaded(Store.exists)
    remove = _threaded(Store.remove)
    put_tensor = _threaded(Store.put_tensor)
    upsert_tensor = _threaded(Store.upsert_tensor)
    batch_put = _threaded(Store.batch_put)
    batch_upsert = _threaded(Store.batch_upsert)
    batch_exists = _threaded(Store.batch_exists)
    batch_remove = _threaded(Store.batch_remove)
    batch_put_tensor = _threaded(Store.batch_put_tensor)
    batch_upsert_tensor = _threaded(Store.batch_upsert_tensor)
    copy = _threaded(Store.copy)
    move = _threaded(Store.move)
    list = _threaded(Store.list)
    remove_prefix = _threaded(Store.remove_prefix)
    stat = _threaded(Store.stat)
    batch_stat = _threaded(Store.batch_stat)
    route = _threaded(Store.route)
    route_prompt = _threaded(Store.route_prompt)
    status = _threaded(Store.status)


def _opener(open: Callable[_P, Store]) -> Callable[_P, _Opening[AsyncStore]]:
    @functools.wraps(open)
    def opening(*args: _P.args, **kwargs: _P.kwargs) -> _Opening[AsyncStore]:
        return AsyncStore._opening(None, lambda: open(*args, **kwargs))

    return opening


open = _opener(_store.open)
connect = _opener(_store.connect)
