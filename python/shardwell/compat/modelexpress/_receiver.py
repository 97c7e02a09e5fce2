"""`ReshardReceiver`, and what its trainers publish. A refit pulls a version from their memory."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ... import _native, _parallel
from ..._chains import to_chain
from ..._store import Store, connect
from ..._views import UNKNOWN_DEVICE, View, torch_dtype
from ..._weights import Version
from ...errors import UnsupportedViewError
from ._types import CaptureResult, IncompleteRefit, UnsupportedReshard


@dataclass
class PublishedShard:
    """A box of a tensor, row-major at `addr` in this process."""

    agent_name: str
    device_id: int
    addr: int
    shard_offset: Sequence[int]
    shape: Sequence[int]
    digest: Any = None


@dataclass
class PublishedTensor:
    name: str
    dtype: Any
    elsize: int
    full_shape: Sequence[int]
    shards: Sequence[PublishedShard]


def publish_tensors(
    store: Store, model_name: str, step: int, tensors: Iterable[PublishedTensor], **options: Any
) -> None:
    """A trainer calls this after each step. The memory must stay allocated until its next call."""
    state = defaultdict(list)
    for tensor in tensors:
        for shard in tensor.shards:
            strides = [tensor.elsize * math.prod(shard.shape[dim + 1 :]) for dim in range(len(shard.shape))]
            dtype = str(tensor.dtype).removeprefix("torch.")
            view = View(None, shard.addr, dtype, shard.shape, strides, UNKNOWN_DEVICE, library="torch")
            state[tensor.name].append(
                _parallel.Shard(view, full_shape=tensor.full_shape, offset=shard.shard_offset)
            )
    options.setdefault("in_place", True)
    store.publish(model_name, step, state, **options)


class ReshardReceiver:
    """A subclass supplies `_capture` and `_install`. `mx_server` is the address of Shardwell's masters."""

    def __init__(
        self,
        *,
        model_name: str,
        mx_server: str | None = None,
        agent_name: str = "",
        local_rank: int = 0,
        global_rank: int = 0,
        num_trainer_sources: int = 0,
        device: Any,
        listen_port: int = 0,
        timeout: float = 1200.0,
    ) -> None:
        self._model_name, self._device, self._timeout = model_name, device, timeout
        self._global_rank, self._num_trainer_sources = global_rank, num_trainer_sources
        self._store = connect(mx_server)
        self._recv_buffers: dict[str, Any] = {}
        self._copies: list[tuple[str, _native.Chain, Any]] = []
        self._planned_for: Mapping[str, Any] | None = None

    def update_weights(self, step: int, *, timeout: float | None = None) -> dict[str, Any]:
        """Waits for exactly this step, fills the buffers from it, and installs them."""
        times, traffic = [time.perf_counter()], self._bytes_read()
        with self._store.version(
            self._model_name, step, wait=self._timeout if timeout is None else timeout
        ) as version:
            times.append(time.perf_counter())
            if self._planned_for != version.tensors:
                self._prepare(version)
            times.append(time.perf_counter())
            version._fill(self._copies)
            times.append(time.perf_counter())
        self._install(self._recv_buffers)
        times.append(time.perf_counter())
        converted = {
            name for name, _, out in self._copies if str(out.dtype) != f"torch.{version.tensors[name].dtype}"
        }
        stages = zip(("discover_s", "prepare_s", "wire_s", "install_s"), times, times[1:], strict=False)
        return {
            "step": step,
            "bytes_received": self._bytes_read() - traffic,
            "segments": len(self._copies),
            "converts": len(converted),
            "fallback": 0,
            **{stage: round(end - start, 6) for stage, start, end in stages},
        }

    def _capture(self, manifest: list[Any]) -> tuple[CaptureResult, dict[str, Any]]:
        """Takes each tensor's `(name, dtype, shape)`. Also returns each parameter's `(shape, dtype)`."""
        raise NotImplementedError

    def _install(self, recv_buffers: dict[str, Any]) -> None:
        """Takes a tensor for each parameter that was captured."""
        raise NotImplementedError

    def _prepare(self, version: Version) -> None:
        import torch

        manifest = [(name, torch_dtype(spec.dtype), spec.shape) for name, spec in version.tensors.items()]
        captured, layouts = self._capture(manifest)
        for name in captured.unsupported:
            raise UnsupportedReshard(
                f"tensor {name!r} cannot be planned: {captured.unsupported_reasons.get(name)}"
            )
        if captured.unattributed:
            raise UnsupportedReshard(f"{captured.unattributed} of the loader's copies belong to no parameter")
        written = {copy.param_name: layouts[copy.param_name] for copy in captured.copies}
        _check_coverage(written, layouts)
        buffers = {
            name: torch.zeros(tuple(shape), dtype=dtype, device=self._device)
            for name, (shape, dtype) in written.items()
        }
        copies = []
        for copy in captured.copies:
            try:
                chain = to_chain(copy.op_chain)
                _, shape = chain.window(version.tensors[copy.src_name].shape)
            except UnsupportedViewError as error:
                raise UnsupportedReshard(f"tensor {copy.src_name!r}: {error}") from None
            target = buffers[copy.param_name].as_strided(copy.dest_shape, copy.dest_stride, copy.dest_offset)
            if [n for n in shape if n != 1] != [n for n in target.shape if n != 1]:
                raise UnsupportedReshard(f"the loader broadcasts tensor {copy.src_name!r}")
            copies.append((copy.src_name, chain, target.view(shape)))
        self._recv_buffers, self._copies, self._planned_for = buffers, copies, version.tensors

    def _bytes_read(self) -> int:
        traffic = self._store.traffic()
        return traffic.shm_read + traffic.tcp_read + traffic.rdma_read


def _check_coverage(written: Mapping[str, Any], layouts: Mapping[str, Any]) -> None:
    if not _native.parse_switch(os.environ.get("MX_RESHARD_REQUIRE_FULL_COVERAGE", "").strip() or "0"):
        return
    floor = float(os.environ.get("MX_RESHARD_COVERAGE_FLOOR", "").strip() or 0.995)
    covered, total = (
        sum(math.prod(shape) * dtype.itemsize for shape, dtype in some.values())
        for some in (written, layouts)
    )
    if covered < floor * total:
        missed = sorted(layouts.keys() - written.keys())
        raise IncompleteRefit(
            f"the refit covers {covered / total:.2%} of the parameters' bytes, and misses {missed[:10]}"
        )
