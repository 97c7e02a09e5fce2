"""SGLang's direct linker interface. The scheduler calls it, and threads of its own do the waiting."""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter, UnifiedCacheLinker

from ..errors import UnavailableError
from ._client import Client, Settings, whole_pages
from ._engine import engine_scope
from ._pools import device_pages, refuse
from ._retries import Retries, retries_of
from ._scope import named_scope

logger = logging.getLogger("sglang.shardwell")

_T = TypeVar("_T")

# A slow store must not take the engine's memory. Past this share of the pages, saves are put off.
_MOST_HELD = 0.25
_REMEMBERED_REQUESTS = 4096
_THREADS = {"look": 2, "load": 4, "save": 1}


class ShardwellLinker(UnifiedCacheLinker):  # type: ignore[misc]
    """Moves pages straight between the device's pool and a store."""

    prefetch_async_lookup = True

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: Any = None,
        forward_stream: Any = None,
    ) -> None:
        settings, pool = Settings.without(extra_config), params.token_to_kv_pool_allocator.get_kvcache()
        if others := sorted(component.name for component in components if component.name != "FULL"):
            refuse(f"sliding windows or recurrent layers ({', '.join(others)})")
        if params.is_eagle or params.sidecar_draft_device_pools or params.mtp_draft_device_pools:
            refuse("speculative decoding")
        if params.pp_size > 1 or params.attn_cp_size > 1:
            refuse("pipeline or context parallelism")
        pages, version, group = device_pages(pool), settings.weights_version, params.tp_cache_group
        engine = engine_scope(pages, version)
        self._scope = engine or named_scope(
            server_args.model_path,
            pool.dtype,
            version,
            group.rank() if group else 0,
            group.size() if group else 1,
        )
        self._retries = retries_of(engine.scheduler) if engine else Retries()
        if not self._retries.is_possible:
            self.load_mode, self.supported_load_modes = "prefetch", ("prefetch",)
        self._client = Client(settings, self._scope, pages, self._scope.copies)

        self.pools, self.forward_stream = {PoolName.KV: pool}, forward_stream
        self.layer_done_counter = LayerWiseLoadCounter(len(pages.layers))
        self._device, self._most_held = pages.layers[0][0].device, _MOST_HELD * pool.size / pages.size
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._threads = {
            kind: ThreadPoolExecutor(count, f"shardwell-{kind}") for kind, count in _THREADS.items()
        }
        self._unfinished: set[Future[Any]] = set()
        self._queued: dict[str, Any] = {}
        self._loads: dict[int, Future[None]] = {}
        self._saves: deque[tuple[Future[bool], int]] = deque()
        """Each with its number of pages."""
        self._counted: OrderedDict[str, None] = OrderedDict()

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        return self._look(rid, transfers)()

    def submit_lookup(self, rid: str, transfers: Sequence[Any], peer_hint: Any = None) -> Future[list[int]]:
        return self._submit("look", self._look(rid, transfers))

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool]:
        [transfer], slots = transfers, self._slots(transfers)
        pages = len(transfer.keys)
        return self._submit(
            "load", lambda: whole_pages(self._client.load(transfer.keys, slots()), pages) == pages
        )

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        [self._queued[rid]] = transfers
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return self._queued.pop(rid, None) is not None

    def start_layer_wise_loading(self) -> int:
        """The batch's requests make one load, so that the first layer of each comes before any second."""
        transfers, self._queued = list(self._queued.values()), {}
        if not transfers:
            return -1
        keys, slots = [key for transfer in transfers for key in transfer.keys], self._slots(transfers)
        index: int = self.layer_done_counter.update_producer()
        self._loads[index] = self._submit("load", lambda: self._load_layers(index, keys, slots))
        return index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        if load := self._loads.pop(counter_index, None):
            _failure(load)
        return bool(self.layer_done_counter.finish(counter_index))

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """All ranks give the same answer, since SGLang takes their finished saves together."""
        [transfer], scope = transfers, self._scope.saving
        if scope is None or sum(pages for _, pages in self._saves) >= self._most_held:
            return False
        slots, pages = self._slots(transfers), len(transfer.keys)
        save = self._submit(
            "save", lambda: whole_pages(self._client.save(transfer.keys, slots(), scope), pages) == pages
        )
        self._saves.append((save, pages))
        return True

    def num_completed_offloads(self) -> int:
        return next((at for at, (save, _) in enumerate(self._saves) if not save.done()), len(self._saves))

    def pop_completed_offload(self) -> bool:
        save, _ = self._saves.popleft()
        return not _failure(save) and save.result()

    def reset(self) -> None:
        """A flush says nothing against what is stored, since new weights have other keys."""
        wait(self._unfinished.copy())
        self._queued, self._loads, self._saves = {}, {}, deque()
        self.layer_done_counter.reset()

    def close(self) -> None:
        self.reset()
        for threads in self._threads.values():
            threads.shutdown()
        self._client.close()

    def _look(self, rid: str, transfers: Sequence[Any]) -> Callable[[], list[int]]:
        # SGLang asks again in each step for as long as a request waits.
        [transfer], is_new = transfers, rid not in self._counted
        self._counted[rid] = None
        if len(self._counted) > _REMEMBERED_REQUESTS:
            self._counted.popitem(last=False)

        def look() -> list[int]:
            found = 0 if rid in self._retries.failed else self._client.lookup(transfer.keys)
            if is_new:
                self._client.count(found, len(transfer.keys))
            return list(range(1, found + 1))

        return look

    def _load_layers(self, index: int, keys: list[str], slots: Callable[[], Any]) -> None:
        counter, job = self.layer_done_counter, None
        try:
            if (job := self._client.load(keys, slots(), by_layer=True)) is None:
                return
            for layer in range(counter.num_layers):
                job.wait(layer + 1)
                if job.layers_loaded() <= layer:
                    break
                counter.complete(index, layer)
        finally:
            if job:
                job.wait()
            # It changes nothing for the layers that are in place.
            counter.fail(index, UnavailableError("the load did not finish"))

    def _slots(self, transfers: Sequence[Any]) -> Callable[[], Any]:
        """Its result waits until the device has done with the pages, and then gives their slots."""
        if self._stream is None:
            return lambda: torch.cat([transfer.device_indices for transfer in transfers])
        ready = self.record_transfer_ready()

        def fetch() -> Any:
            ready.synchronize()
            with torch.cuda.stream(self._stream):
                return torch.cat([transfer.device_indices.cpu() for transfer in transfers])

        return fetch

    def _submit(self, kind: str, work: Callable[[], _T]) -> Future[_T]:
        future = self._threads[kind].submit(work)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future


def _failure(future: Future[Any]) -> BaseException | None:
    """Waits for it. A fault in a transfer is logged, and must not stop the engine."""
    if error := future.exception():
        logger.error("A Shardwell transfer failed", exc_info=error)
    return error
