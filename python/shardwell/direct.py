"""Transfers straight between the memory of two processes, with no master and no store in between.

Each process opens an `Endpoint` and exposes buffers as regions. A region's descriptor travels by any means,
and lets a peer read or write it by a `Plan`.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from . import _native
from ._endpoints import close_at_exit, numbers
from ._views import View, bytes_of, is_torch
from .errors import InvalidArgumentError

__all__ = ["Endpoint", "Moved", "Plan", "Region", "Transfer"]


class Moved(NamedTuple):
    """The bytes that an endpoint's own transfers have moved, by path."""

    gpu: int
    shm: int
    rdma: int
    tcp: int


class Region:
    """An exposed buffer, from `Endpoint.expose`. Dropping it, or the end of `with`, releases it."""

    _region: _native.Region
    _view: View
    _endpoint: "Endpoint"
    """An endpoint that is dropped is closed."""

    @property
    def descriptor(self) -> bytes:
        """What a peer needs to reach it. It never comes to mean another region."""
        return self._region.descriptor()

    @property
    def size(self) -> int:
        return self._region.size()

    def release(self) -> None:
        """Fails the transfers that use it, and returns when the buffer is the caller's alone again."""
        self._region.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Plan:
    """Copies between one endpoint's regions and any peers'. Offsets, sizes and strides are in bytes.

    It has no direction, and can be run any number of times. Its copies run in no order.
    """

    def __init__(self) -> None:
        self._plan = _native.Plan()
        self._regions: set[Region] = set()
        self._gpus: dict[tuple[int, bool], int] = {}

    @property
    def size(self) -> int:
        """The bytes that it moves."""
        return self._plan.size()

    def add(
        self,
        local: Region,
        remote: bytes,
        size: int | None = None,
        *,
        local_offset: int = 0,
        remote_offset: int = 0,
        repeat: Sequence[tuple[int, int, int]] = (),
    ) -> Self:
        """Adds a run of bytes, or without `size` all that both regions have from the offsets on.

        Each of `repeat` is a count, a local stride and a remote stride, and repeats the runs so far.
        """
        self._plan.add(
            _native_of(local), remote, (local_offset, remote_offset), size, [(a, b, c) for a, b, c in repeat]
        )
        return self._keep(local)

    def add_pages(
        self, local: Region, remote: bytes, page_size: int, local_pages: Any, remote_pages: Any
    ) -> Self:
        """Adds whole pages by their numbers, from two lists, arrays or tensors of one length."""
        self._plan.add_pages(
            _native_of(local), remote, page_size, numbers(local_pages), numbers(remote_pages)
        )
        return self._keep(local)

    def _keep(self, region: Region) -> Self:
        self._regions.add(region)
        if (view := region._view).device >= 0:
            self._gpus[view.device, view.library == "torch"] = view.stream
        return self

    def _fences(self) -> list[_native.Fence]:
        return [
            _native.Fence(
                gpu, sys.modules["torch"].cuda.current_stream(gpu).cuda_stream if of_torch else stream
            )
            for (gpu, of_torch), stream in self._gpus.items()
        ]


class Transfer:
    """A read or a write in the background. As a context manager it waits at its end."""

    _transfer: _native.Transfer
    _regions: list[Region]

    def done(self) -> bool:
        """Whether it has ended, well or not, and no longer touches either side's memory."""
        return self._transfer.is_done()

    def wait(self) -> None:
        """Returns when it has ended, and raises its failure."""
        self._transfer.wait()

    def cancel(self) -> None:
        """Makes it end soon. What a write has already sent may land until its timeout."""
        self._transfer.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()


class Endpoint:
    """One process's end of direct transfers. Any number of threads may share it."""

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        advertise: str | None = None,
        timeout: float = 30.0,
        transport: Literal["auto", "tcp", "rdma"] | None = None,
        rdma_devices: str | None = None,
        token: str | None = None,
        tls: bool | None = None,
        insecure: bool | None = None,
    ) -> None:
        """
        Args:
            listen: `HOST:PORT`. Beyond loopback it needs a token.
            advertise: The `HOST` or `HOST:PORT` at which peers reach it, if not `listen`.
            timeout: Seconds that each transfer may take.

        The others are as for `shardwell.connect`.
        """
        self._endpoint = _native.Endpoint(
            listen,
            timeout,
            advertise=advertise,
            transport=transport,
            rdma_devices=rdma_devices,
            token=token,
            tls=tls,
            insecure=insecure,
        )
        close_at_exit(self, self._endpoint)

    @property
    def address(self) -> str:
        """Where peers reach it."""
        return self._endpoint.address()

    def expose(self, buffer: Any, peers: Literal["none", "read", "write"] = "read") -> Region:
        """Makes a region of a tensor, an array or a buffer without gaps, on the host or a GPU.

        `peers` says what they may do, and `write` includes reading. They follow none of this process's GPU
        work, so finish that before a peer is told to go ahead.
        """
        try:
            view, is_writable = bytes_of(buffer, writable=True), True
        except InvalidArgumentError:
            view, is_writable = bytes_of(buffer), False
        if is_torch(buffer) and (buffer.is_conj() or buffer.is_neg()):
            raise InvalidArgumentError("a lazily conjugated or negated view cannot be exposed")
        region = Region()
        # The storage keeps the memory, even if the tensor is pointed elsewhere.
        owner = buffer.untyped_storage() if is_torch(buffer) else view.owner
        region._region = self._endpoint.expose(view._replace(owner=owner), peers, is_writable)
        region._view, region._endpoint = view._replace(owner=None), self
        return region

    def read(self, plan: Plan, *, timeout: float | None = None) -> None:
        """Copies from the peers' regions into the local ones."""
        self.start_read(plan, timeout=timeout).wait()

    def write(self, plan: Plan, *, timeout: float | None = None) -> None:
        """Copies from the local regions into the peers'. When it returns, every byte has landed."""
        self.start_write(plan, timeout=timeout).wait()

    def start_read(self, plan: Plan, *, timeout: float | None = None) -> Transfer:
        """`read`, in the background."""
        return self._start(plan, False, timeout)

    def start_write(self, plan: Plan, *, timeout: float | None = None) -> Transfer:
        """`write`, in the background."""
        return self._start(plan, True, timeout)

    def moved(self) -> Moved:
        return Moved(*self._endpoint.moved())

    def close(self) -> None:
        """Releases every region, and stops serving."""
        self._endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, plan: Plan, is_write: bool, timeout: float | None) -> Transfer:
        if not isinstance(plan, Plan):
            raise TypeError(f"expected a Plan, not {type(plan).__name__}")
        transfer = Transfer()
        transfer._transfer = self._endpoint.submit(plan._plan, is_write, plan._fences(), timeout)
        # A region that is dropped is released.
        transfer._regions = [*plan._regions]
        return transfer


def _native_of(region: Region) -> _native.Region:
    if not isinstance(region, Region):
        raise TypeError(f"the local side is a Region from Endpoint.expose, not {type(region).__name__}")
    return region._region
