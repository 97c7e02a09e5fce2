"""Host memory for callers' own buffers."""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from .._results import log

_DEFAULT_POOL_BYTES = 1 << 30


class _Region:
    """Page-aligned memory that lasts as long as any view of it."""

    def __init__(self, size: int, alignment: int = mmap.PAGESIZE) -> None:
        pages = mmap.mmap(-1, size + max(0, alignment - mmap.PAGESIZE), mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.address, self.size = start + -start % alignment, size
        self.view = memoryview(pages)[self.address - start :][:size]


class MooncakeHostMemAllocator:
    """Ordinary pages: a Shardwell client maps the node's memory, so its own need not be shared."""

    # Callers keep bare addresses, and may drop the allocator.
    _regions: dict[int, _Region] = {}  # noqa: RUF012

    def alloc(self, size: int) -> int:
        try:
            region = _Region(size)
        except (OSError, OverflowError, ValueError) as error:
            log.error("cannot allocate %s bytes: %s", size, error)
            return 0
        self._regions[region.address] = region
        return region.address

    def free(self, ptr: int) -> int:
        return 0 if self._regions.pop(ptr, None) else -1


def bind_to_numa_node(node: int) -> None:
    """Keeps the calling thread on that node's cores, and so the pages that it touches first in its memory."""
    try:
        spans = Path(f"/sys/devices/system/node/node{node:d}/cpulist").read_text().strip().split(",")
        bounds = [span.split("-") for span in spans]
        os.sched_setaffinity(0, [cpu for ends in bounds for cpu in range(int(ends[0]), int(ends[-1]) + 1)])
    except (OSError, ValueError) as error:
        log.warning("cannot bind to NUMA node %s: %s", node, error)


class BufferLease:
    """A buffer that goes back to its pool on `release`, at the end of a `with` block, or when collected."""

    def __init__(self, pool: "BufferPool", region: _Region, size: int) -> None:
        self._pool, self._held, self.size = pool, [region], size

    @property
    def _region(self) -> _Region:
        if not self._held:
            raise RuntimeError("buffer lease is closed")
        return self._held[0]

    @property
    def ptr(self) -> int:
        return self._region.address

    @property
    def buffer(self) -> memoryview:
        exporter = (ctypes.c_ubyte * self.size).from_buffer(self._region.view)
        # A view that outlives the last reference to the lease must still keep the buffer from the pool.
        exporter.lease = self  # type: ignore[attr-defined]
        return memoryview(exporter).cast("B")

    def release(self) -> None:
        with contextlib.suppress(IndexError):
            self._pool._give_back(self._held.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    __del__ = release


class BufferPool:
    """Buffers that are registered with a store once, and reused by size class."""

    def __init__(
        self,
        store: Any,
        max_bytes: int = 0,
        min_size_class: int = 64 << 10,
        max_size_class: int | None = None,
        alignment: int = 8 << 20,
        block_on_exhaustion: bool = True,
        default_timeout: float | None = None,
        max_regions: int | None = None,
        prewarm_size: int | None = None,
        prewarm_count: int = 0,
    ) -> None:
        if min_size_class <= 0 or alignment <= 0 or max_bytes < 0:
            raise RuntimeError("a buffer pool's sizes must be above zero")
        self._store, self._block, self._timeout = store, block_on_exhaustion, default_timeout
        self._max_bytes = max_bytes or getattr(store, "_local_buffer_size", 0) or _DEFAULT_POOL_BYTES
        self._smallest, self._largest = min_size_class, max_size_class or self._max_bytes
        self._alignment, self._max_regions = alignment, max_regions
        self._idle: list[_Region] = []
        self._lent: set[_Region] = set()
        self._changed = threading.Condition()
        self._closed = False
        if prewarm_size is not None:
            self.prewarm(prewarm_size, prewarm_count)

    def acquire(self, size: int, block: bool | None = None, timeout: float | None = None) -> BufferLease:
        if not 0 <= size <= self._max_bytes:
            raise RuntimeError("requested buffer size exceeds pool capacity")
        rounded = max(self._smallest, 1 << (size - 1).bit_length())
        capacity = rounded if rounded <= min(self._largest, self._max_bytes) else max(size, 1)
        waits = self._block if block is None else block
        patience = (self._timeout if timeout is None else timeout) if waits else 0
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._fits(capacity, self._lent), patience):
                raise RuntimeError("buffer pool is exhausted")
            if self._closed:
                raise RuntimeError("buffer pool is closed")
            region = self._take(capacity)
            self._lent.add(region)
        return BufferLease(self, region, size)

    @contextlib.contextmanager
    def buffer(
        self, size: int, block: bool | None = None, timeout: float | None = None
    ) -> Iterator[BufferLease]:
        with self.acquire(size, block, timeout) as lease:
            yield lease

    def prewarm(self, size: int, count: int) -> None:
        with contextlib.ExitStack() as leases:
            for _ in range(count):
                lease = leases.enter_context(self.acquire(size, block=False))
                ctypes.memset(lease.ptr, 0, size)

    def close(self) -> None:
        with self._changed:
            if self._lent:
                raise RuntimeError("cannot close buffer pool with active leases")
            self._closed = True
            while self._idle:
                self._discard()
            self._changed.notify_all()

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):
            self.close()

    def _fits(self, capacity: int, regions: set[_Region]) -> bool:
        few_enough = self._max_regions is None or len(regions) < self._max_regions
        return few_enough and capacity + sum(region.size for region in regions) <= self._max_bytes

    def _take(self, capacity: int) -> _Region:
        if region := next((region for region in reversed(self._idle) if region.size == capacity), None):
            self._idle.remove(region)
            return region
        while not self._fits(capacity, {*self._lent, *self._idle}):
            self._discard()
        region = _Region(capacity, self._alignment)
        if code := self._store.register_buffer(region.address, region.size):
            raise RuntimeError(f"cannot register a buffer: error {code}")
        return region

    def _discard(self) -> None:
        oldest = self._idle.pop(0)
        self._store.unregister_buffer(oldest.address)

    def _give_back(self, region: _Region) -> None:
        with self._changed:
            self._lent.remove(region)
            self._idle.append(region)
            self._changed.notify_all()
