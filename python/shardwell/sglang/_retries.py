"""Has a request computed again after its layers failed to load. SGLang would abort it."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from .._engines.hooks import wrap

logger = logging.getLogger("sglang.shardwell")

_REMEMBERED_REQUESTS = 4096


class Retries:
    """Those of pools without an engine, which has no requests."""

    def __init__(self) -> None:
        self.is_possible = True
        self.failed: deque[str] = deque(maxlen=_REMEMBERED_REQUESTS)
        """The requests that must not be offered a load again."""


def retries_of(scheduler: Any) -> Retries:
    if not hasattr(scheduler, "_shardwell_retries"):
        scheduler._shardwell_retries = _EngineRetries(scheduler)
    retries: Retries = scheduler._shardwell_retries
    return retries


class _EngineRetries(Retries):
    """It uses the retraction by which SGLang makes room, after which a step's result is passed over."""

    def __init__(self, scheduler: Any) -> None:
        from sglang.srt.runtime_context import get_disagg

        super().__init__()
        self._scheduler = scheduler
        self._spoilt: tuple[Any, Any, list[Any]] | None = None
        """A step's batch and result, and the requests that were taken out of it, until the result is read."""
        # A prefill engine has begun to send the KV by then.
        self.is_possible = get_disagg().disaggregation_mode == "null"
        wrap(scheduler, "run_batch", self._on_step)
        wrap(scheduler, "should_process_last_batch_early", self._on_overlap)
        wrap(scheduler, "process_batch_result", self._on_result)

    def _on_step(self, run: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        linker = self._scheduler.tree_cache.linker
        if not linker or not linker.inflight_load_rids:
            return run(batch, *args, **kwargs)
        # SGLang cannot retract a beam search.
        loading = {
            request: request.skip_radix_cache_insert
            for request in batch.reqs
            if request.rid in linker.inflight_load_rids and request.beam_group is None
        }
        result = run(batch, *args, **kwargs)
        if failed := [request for request in loading if request.discard_output_reason]:
            logger.warning("Shardwell has the requests whose load failed computed, and not aborted")
            self._spoilt = batch, result, failed
        for request in failed:
            self._retract(request)
            request.discard_output_reason, request.skip_radix_cache_insert = None, loading[request]
        return result

    def _retract(self, request: Any) -> None:
        scheduler = self._scheduler
        self.failed.append(request.rid)
        if not request.retraction_count:
            # SGLang counted the hit when it admitted the request, and reports that count to the client.
            request.cached_tokens = request.cached_tokens_device = request.cached_tokens_storage = 0
        if scheduler._pending_chunked_abort_req is request:
            scheduler._pending_chunked_abort_req = None
        scheduler.request_retirer.retract(request, evict_for_req_count=0, offload_kv=False)
        scheduler._add_request_to_queue(request, is_retracted=True)

    def _on_overlap(self, decide: Callable[[Any], bool], last_batch: Any) -> bool:
        """A request that was back in a batch before its spoilt result was read would be given that result."""
        return decide(last_batch) or self._spoilt is not None

    def _on_result(self, process: Callable[[Any, Any], None], batch: Any, result: Any) -> None:
        process(batch, result)
        if self._spoilt and self._spoilt[1] is result:
            (launched, _, failed), self._spoilt = self._spoilt, None
            launched.filter_batch(reqs_to_exclude=failed)
            self._scheduler.running_batch.batch_is_full = False
