"""Follows the weights of the engine that a plug-in belongs to.

SGLang tells a plug-in nothing of its model or of weight updates. Wrong KV would follow, so two methods of
the engine's own scheduler are wrapped. No class is changed.
"""

import logging
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._engines.hooks import find_caller, wrap
from ._pools import Pages
from ._scope import Scope

logger = logging.getLogger("sglang.shardwell")

# The names of the requests after which the weights, or the pool's memory, may be others. Whoever changes
# weights by other means has to flush SGLang's own cache, so that is a sign too.
_CHANGES = re.compile("UpdateWeights?From|WeightUpdate|CheckWeights|MemoryOccupation|FlushCache")


def engine_scope(pages: Pages, weights_version: str) -> "EngineScope | None":
    """None unless a scheduler is making the plug-in."""
    scheduler = _find_scheduler()
    if scheduler is None:
        return None
    # A plug-in can be detached and attached again, and the weights can change in between.
    if not hasattr(scheduler, "_shardwell_scope"):
        scheduler._shardwell_scope = _follow(scheduler, pages, weights_version)
    elif scheduler._shardwell_scope.weights_version != weights_version:
        scheduler._shardwell_scope.rename(weights_version)
    scope: EngineScope = scheduler._shardwell_scope
    return scope


def _find_scheduler() -> Any:
    module = sys.modules.get("sglang.srt.managers.scheduler")
    return module and find_caller(module.Scheduler)


def _follow(scheduler: Any, pages: Pages, weights_version: str) -> "EngineScope":
    from sglang.srt.runtime_context import get_parallel, get_serving

    from ._model import Model

    parallel, runner = get_parallel(), scheduler.tp_worker.model_runner
    model, place = Model(runner), (parallel.tp_rank, parallel.tp_size, parallel.tp_group.cpu_group)
    scope = EngineScope(scheduler, model, get_serving().served_model_name, weights_version, *place)
    if parallel.dp_size > 1:
        scope.engines, scope.engine_number = parallel.dp_size, parallel.dp_rank
    heads = 1 if pages.is_mla else runner.model_config.get_total_num_kv_heads()
    if scope.ranks * pages.heads == max(heads, scope.ranks):
        scope.copies = max(1, scope.ranks // heads)
        scope.layout = "sglang" if model.obstacle else _native.SHARED_MODEL_PREFIX
    else:
        scope.layout = f"sglang, with heads that {scope.ranks} ranks split in an unknown way"
    return scope


class EngineScope(Scope):
    """All ranks get the same requests in the same order, and so digest their weights together."""

    def __init__(
        self, scheduler: Any, model: Any, name: str, weights_version: str, rank: int, ranks: int, group: Any
    ) -> None:
        super().__init__(name, None, rank, ranks)
        self.scheduler, self._model, self.weights_version, self._group = (
            scheduler,
            model,
            weights_version,
            group,
        )
        self._identity: bytes | None = None
        self._flushed_at = self._doubted_at = 0
        """The scheduler's count of steps at the last flush, and when the weights came into doubt."""
        self._is_stale = False
        self.value = self.saving = None
        self._settle()
        wrap(scheduler, "_process_input_request", self._on_request)
        wrap(scheduler, "flush_cache", self._on_flush)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.ranks
        if self.ranks > 1:
            torch.distributed.all_gather_object(values, value, group=self._group)
        return values

    def rename(self, weights_version: str) -> None:
        self.weights_version = weights_version
        self._doubt()
        self._settle()

    def _on_request(self, process: Callable[[Any], None], request: Any) -> None:
        if not _CHANGES.search(type(request).__name__):
            return process(request)
        self._doubt()
        process(request)
        self._settle()

    def _on_flush(self, flush: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if is_flushed := flush(*args, **kwargs):
            self._flushed_at = self._doubted_at = self._steps()
            self._is_stale = self.has_loaded = False
            self.saving = self.value
        return is_flushed

    def _doubt(self) -> None:
        if self.value is not None:
            self.value, self.saving, self._doubted_at = None, None, self._steps()
            self._announce()

    def _settle(self) -> None:
        """Digests the weights, unless they are away or half updated."""
        updater = getattr(self.scheduler, "weight_updater", None)
        if updater and (updater._session is not None or updater.offload_tags):
            return
        earlier, self._identity = self._identity, self._model.identify(self.weights_version, self.gather)
        has_kv = self.has_loaded or self._steps() != self._flushed_at
        if (self._identity != earlier and has_kv) or self._steps() != self._doubted_at:
            self._is_stale = True
            logger.warning(
                "Shardwell saves no KV until SGLang's cache is flushed, which may hold that of other weights"
            )
        if self._identity != earlier and self._model.obstacle:
            logger.info(
                "Shardwell shares this model's KV only among SGLang engines, since %s", self._model.obstacle
            )
        elif self._identity != earlier:
            logger.info("Shardwell shares this model's KV with all engines, as %s", self._identity.decode())
        self.value, self.saving = self._identity, (None if self._is_stale else self._identity)
        self._announce()

    def _announce(self) -> None:
        if self.listener:
            self.listener()

    def _steps(self) -> int:
        return int(getattr(self.scheduler, "forward_ct", 0))
