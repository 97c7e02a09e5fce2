"""Pools of buffers that are registered with a communicator: NCCL windows on a GPU, or host memory."""

import contextlib
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from . import _native
from .errors import InvalidArgumentError, NoSpaceError

__all__ = ["Buffer", "Comm", "Stats", "stats", "unique_id"]

_open: "weakref.WeakValueDictionary[int, Comm]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Buffer:
    """Describes a buffer. Keeping or dropping this neither holds nor releases it."""

    ptr: int
    handle: int
    """Counts the communicator's buffers in the order of their making."""
    size: int
    window: int
    """The `ncclWindow_t`, or for host memory the address."""
    _turn: object = field(default=None, compare=False, repr=False)


class Stats(NamedTuple):
    """What a communicator holds."""

    resources: int = 0
    buffers: int = 0
    in_use: int = 0
    bytes: int = 0


def stats(comm_id: int) -> Stats:
    """By a communicator's `id`. All zero once it is gone."""
    comm = _open.get(comm_id)
    return Stats() if comm is None else comm.stats()


def unique_id() -> bytes:
    """What one rank makes, and all give to `Comm.nccl`."""
    return _native.nccl_unique_id()


class _Memory:
    """What a tensor's storage keeps alive."""

    def __init__(self, comm: "Comm", lent: _native.Lent) -> None:
        self._comm, self._lent = weakref.ref(comm), lent
        address, _, size, _ = lent.window()
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        setattr(
            self, "__array_interface__" if comm._device is None else "__cuda_array_interface__", interface
        )

    def __del__(self) -> None:
        if comm := self._comm():
            comm._keep_if_capturing(self._lent)


class Comm:
    """A communicator with its pool, from `Comm.host` or `Comm.nccl`. It closes with its last reference.

    NCCL registers collectively, so all ranks must request, release and trim in the same order.
    """

    def __init__(self, native: _native.Comm, device: int | None) -> None:
        self._native, self._device = native, device
        self._lent: dict[object, _native.Lent] = {}
        self.id = native.id()
        """No other communicator in this process ever has the same."""
        _open[self.id] = self
        self._close = weakref.finalize(self, native.close)

    @classmethod
    def host(cls, *, max_bytes: int | None = None, max_oversize: int | None = None) -> Self:
        """
        Args:
            max_bytes: A cap on all buffers. Idle ones are freed to keep to it.
            max_oversize: How many times larger than a request its buffer may be.
        """
        return cls(_native.Comm(None, max_bytes, max_oversize), None)

    @classmethod
    def nccl(
        cls,
        device: int = 0,
        *,
        rank: int = 0,
        ranks: int = 1,
        id: bytes | None = None,
        max_bytes: int | None = None,
        max_oversize: int | None = None,
    ) -> Self:
        """Returns when all ranks have joined. Several need the same `id`, from `unique_id`."""
        if id is None and ranks != 1:
            raise InvalidArgumentError("several ranks need the same id, from unique_id()")
        return cls(_native.Comm((device, rank, ranks, id or unique_id()), max_bytes, max_oversize), device)

    def split(self, color: int, key: int = 0) -> Self:
        """A new communicator of the ranks with this color, ordered by key, with an empty pool."""
        return type(self)(self._native.split(color, key), self._device)

    @property
    def nccl_handle(self) -> int | None:
        """The `ncclComm_t`, to run collectives on."""
        return self._native.nccl_handle()

    def request(self, size: int) -> Buffer | None:
        """The smallest idle buffer that will do, or else a new one, or during a graph's capture None."""
        if (lent := self._native.request(size, self._capturing())) is None:
            return None
        self._lent[turn := object()] = lent
        return Buffer(*lent.window(), turn)

    def release(self, buffer: Buffer | None) -> None:
        """Takes what `request` returned. A second release does nothing, whoever has it now."""
        if buffer is None:
            return
        if (lent := self._lent.pop(buffer._turn, None)) is not None:
            self._keep_if_capturing(lent)
        elif buffer._turn is None or (self._close.alive and self.search(buffer.ptr) is None):
            warnings.warn(f"{buffer} was not requested from this communicator", stacklevel=2)

    @contextlib.contextmanager
    def scoped(self, size: int) -> Iterator[Buffer | None]:
        """`request`, with the release at the end of the block."""
        buffer = self.request(size)
        try:
            yield buffer
        finally:
            self.release(buffer)

    def tensor(self, shape: Sequence[int], dtype: Any) -> tuple[Any, Buffer]:
        """A row-major torch tensor in a buffer, which is in use until it and all its views are gone."""
        import numpy
        import torch

        if min(shape, default=0) < 0:
            raise InvalidArgumentError(f"a tensor cannot have shape {tuple(shape)}")
        size = math.prod(shape) * dtype.itemsize
        if (lent := self._native.request(max(size, 1), self._capturing())) is None:
            raise NoSpaceError("no idle buffer is large enough, and a graph is being captured")
        memory = _Memory(self, lent)
        if self._device is None:
            raw = torch.from_numpy(numpy.asarray(memory))
        else:
            raw = torch.as_tensor(memory, device=f"cuda:{self._device}")
        return raw[:size].view(dtype).view(tuple(shape)), Buffer(*lent.window())

    def search(self, ptr: int) -> Buffer | None:
        """The buffer that starts at this address, idle or not."""
        window = self._native.search(ptr)
        return None if window is None else Buffer(*window)

    def release_captured(self) -> None:
        """Says that no graph will replay any more. Until then, the buffers that they use stay in use."""
        self._native.release_captured()

    def trim(self, keep_bytes: int = 0) -> None:
        """Frees idle buffers, until at most this much of them is left."""
        self._native.trim(keep_bytes)

    def stats(self) -> Stats:
        """Counts its clean-up callbacks, of which the pool is one, and its buffers."""
        return Stats(*self._native.stats())

    def on_cleanup(self, callback: Callable[[], object], name: str = "") -> None:
        """Adds a callback to run before the communicator is destroyed."""
        self._native.on_cleanup(name, callback)

    def clean_up(self) -> None:
        """Runs the callbacks now, oldest first. One that fails is logged."""
        self._native.clean_up()

    def close(self) -> None:
        """Cleans up, and destroys the communicator. Memory that is in use stays until it is released."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _capturing(self) -> bool:
        torch = sys.modules.get("torch")
        return self._device is not None and torch is not None and torch.cuda.is_current_stream_capturing()

    def _keep_if_capturing(self, lent: _native.Lent) -> None:
        if self._capturing():
            self._native.capture(lent)
