"""A worker's half: submits the scheduler's loads, saves and hand-overs, and polls them."""

import atexit
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.platforms import current_platform
from vllm.utils.torch_utils import current_stream

from .. import _native
from .._engines.hooks import wrap
from .._engines.weights import shards_of
from .._fingerprint import Digest, digest_shards
from . import _steps
from ._handover import Handover
from ._messages import Description, Load, Orders, Report, Take
from ._settings import Settings
from ._sharing import obstacle
from ._support import Group
from ._tensors import Tensors
from ._weights import LAYERS, head_copies, hidden_layer

# vLLM would sleep for as long, so a new request waits no longer than it did.
_IDLE_MILLISECONDS = 1


class Worker:
    current: "Worker"
    """vLLM too keeps one for each process."""

    def __init__(
        self, config: Any, kv_cache_config: Any, settings: Settings, groups: list[Group], chunk: int
    ) -> None:
        self._config, self._kv_cache_config, self._settings = config, kv_cache_config, settings
        self._groups, self._chunk = groups, chunk
        self._gpu = _gpu()
        self.store: _native.Offload | None = None
        if settings.masters:
            self.join(None)
        self._by_name: dict[str, Any] = {}
        self._copies = 0
        self.obstacle: str | None = None
        """Why other kinds of engine cannot use its KV."""
        self.tensors: Tensors | None = None
        """None while the engine sleeps, and in a pipeline stage without KV."""
        self._has_layers = any(group.specs for group in groups)
        self._loads: list[tuple[Load, _native.KvJob | None]] = []
        self._saves: dict[int, _native.KvJob | None] = {}
        self._takes: list[tuple[Take, _native.Transfer, bool]] = []
        """Each with whether it was given its blocks."""
        self.handover = (
            Handover(config, settings, self._fence)
            if settings.hands_over(config.kv_transfer_config)
            else None
        )
        self._first_open_save = 0
        self._bad_blocks: set[int] = set()
        self.were_weights_loaded = False
        """Whether the model has loaded weights that the scheduler's digest does not cover."""
        Worker.current = self
        atexit.register(self.close)

    def join(self, embedded: tuple[str, str] | None) -> None:
        self.store = self._settings.connect(self._config.model_config.served_model_name, self._gpu, embedded)

    def register(self, by_name: dict[str, Any]) -> None:
        self._by_name = by_name

    def attach(self, model: Any) -> None:
        """The engine has its final tensors, and has not run a step yet."""
        # A trainer in this process can call the model directly.
        if hasattr(model, "load_weights"):
            wrap(model, "load_weights", self._on_load_weights)
        layers = self._config.compilation_config.static_forward_context
        copies = head_copies(model, [layers.get(name) for group in self._groups for name in group.specs])
        self._copies = max(copies, self._kv_cache_config.kv_tp_replicas)
        self.obstacle = obstacle(self._config, self._groups, model)
        self.wake()

    def wake(self) -> None:
        if self._has_layers and self._copies:
            blocks = self._kv_cache_config.num_blocks
            self.tensors = Tensors(
                self._config,
                blocks,
                self._groups,
                self._chunk,
                self._by_name,
                self._copies,
                not self.obstacle,
                self._settings.fp8,
            )
            if self.handover:
                self.handover.wake(self.tensors)

    def sleep(self) -> None:
        """Returns when nothing touches the tensors."""
        jobs = [job for job in (*(job for _, job in self._loads), *self._saves.values()) if job]
        for job in jobs:
            job.cancel()
        for job in jobs:
            job.wait()
        if self.handover:
            for _, transfer, _ in self._takes:
                self.handover.stop(transfer)
            self.handover.sleep()
        self.tensors = None

    def close(self) -> None:
        atexit.unregister(self.close)
        self.sleep()
        self._by_name = {}
        if self.handover:
            self.handover.close()
        if self.store:
            self.store.close()

    def take_counts(self) -> dict[str, int]:
        counts = self.store.take_counts() if self.store else {}
        return counts | self.handover.take_counts() if self.handover else counts

    def begin_step(self, orders: Orders) -> None:
        if self.handover:
            self.handover.begin_step(orders, not self.were_weights_loaded)

    def start_loads(self, orders: Orders) -> None:
        for load in orders.loads:
            job = None
            if self.store and self.tensors and not self.were_weights_loaded:
                job = self.store.load(self.tensors.cache, load.prompt, self.tensors.tables(load.tables))
            self._loads.append((load, job))
        for take in orders.takes:
            assert self.handover
            is_wanted = not self.were_weights_loaded and bool(self.tensors or not self._has_layers)
            transfer = self.handover.take(take, is_wanted)
            if take.tables:
                self._takes.append((take, transfer, is_wanted))
        jobs: list[_native.KvJob | _native.Transfer] = [job for _, job in self._loads if job]
        jobs += [transfer for _, transfer, _ in self._takes]
        if orders.is_idle and jobs and not any(job.is_done() for job in jobs):
            jobs[0].linger(_IDLE_MILLISECONDS)

    def start_saves(self, orders: Orders) -> None:
        """The step's work is on the current stream."""
        if self.handover:
            self.handover.end_step()
        fence = self._fence() if orders.saves else None
        for number, prompt, tables, overwrite in orders.saves:
            self._saves[number] = None
            if (
                self.store
                and self.tensors
                and not self.were_weights_loaded
                and number >= self._first_open_save
            ):
                tables = self.tensors.tables(self.tensors.own_share(tables, len(prompt.hashes)))
                self._saves[number] = self.store.save(self.tensors.cache, prompt, tables, overwrite, fence)

    def finish_saves(self, end: int) -> None:
        """Returns when no save below this number will read its blocks."""
        self._first_open_save = end
        for job in filter(None, self._saves.values()):
            job.wait()

    def finished_loads(self, ended_requests: set[str]) -> Any:
        results = KVConnectorTransferResults()
        running: list[tuple[Load, _native.KvJob | None]] = []
        for load, job in self._loads:
            if job and not job.is_done():
                running.append((load, job))
                continue
            self._conclude(load, job.first_failure() if job else 0 if self._has_layers else None, results)
        self._loads, takes, self._takes = running, self._takes, []
        for take, transfer, is_wanted in takes:
            assert self.handover
            if take.request_id in ended_requests:
                transfer.cancel()
            if transfer.is_done():
                self._conclude(take, 0 if self.handover.count(transfer) or not is_wanted else None, results)
            else:
                self._takes.append((take, transfer, is_wanted))
        return results

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def report(self) -> Report | None:
        finished = [number for number, job in self._saves.items() if job is None or job.is_done()]
        for number in finished:
            del self._saves[number]
        parts = self.handover.finished_parts() if self.handover else []
        has_news = finished or parts or self.were_weights_loaded
        return Report(Counter(finished), Counter(parts), self.were_weights_loaded) if has_news else None

    def _conclude(self, load: Load | Take, failed_chunk: int | None, results: Any) -> None:
        results.finished_recving.add(load.request_id)
        if failed_chunk is None:
            return
        # Only with plain attention can vLLM keep the chunks before the failure.
        if len(self._groups) == 1 and self._groups[0].window is None:
            first = failed_chunk * self._chunk // self._groups[0].block_tokens
            self._bad_blocks.update(block for block in load.tables[0][first:] if block >= 0)
        else:
            results.failed_recving.add(load.request_id)

    def _fence(self) -> _native.Fence | None:
        """The work that the current stream has now."""
        return None if self._gpu is None else _native.Fence(self._gpu, current_stream().cuda_stream)

    def _on_load_weights(self, load_weights: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.were_weights_loaded = True
        return load_weights(*args, **kwargs)


def _gpu() -> int | None:
    return int(torch.cuda.current_device()) if current_platform.is_cuda() else None


# The scheduler calls the rest, with vLLM's worker as their argument.


def reserve_staging(_: Any) -> None:
    if (gpu := _gpu()) is not None:
        _native.prepare_gpu(gpu)


def attach(engine_worker: Any) -> Description:
    Worker.current.attach(engine_worker.get_model())
    tensors = Worker.current.tensors
    names, size = (_native.kv_names(tensors.cache), tensors.size) if tensors else (None, 0)
    handover = Worker.current.handover
    return Description(
        names, size, socket.gethostname(), handover.address if handover else None, Worker.current.obstacle
    )


def introduce_workers(_: Any, addresses: list[str]) -> None:
    if (handover := Worker.current.handover) and handover.producer:
        handover.producer.set_workers(addresses)


def withdraw_parts(_: Any, end: int) -> None:
    if handover := Worker.current.handover:
        handover.withdraw_parts(end)


def find_hidden(engine_worker: Any) -> str | None:
    return hidden_layer(engine_worker.get_model())


def digest_weights(engine_worker: Any) -> list[Digest]:
    Worker.current.were_weights_loaded = False
    models = {"model": engine_worker.get_model(), "draft": engine_worker.get_draft_model()}
    models = {name: model for name, model in models.items() if model is not None}
    # The step tells versions apart even where a kernel hides the weights. The digests cover other changes.
    steps = [
        Digest(repr((name, _steps.held[model])), "", (), 0)
        for name, model in models.items()
        if model in _steps.held
    ]
    return steps + digest_shards(
        shard for name, model in models.items() for shard in shards_of(model, name, LAYERS)
    )


def join_embedded(_: Any, place: tuple[str, str]) -> None:
    Worker.current.join(place)


def finish_saves(_: Any, end: int) -> None:
    Worker.current.finish_saves(end)
