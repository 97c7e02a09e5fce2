"""vLLM's connector interface. The scheduler and each worker make an instance, and use half of it."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA

from ._engine import ask_workers, find_core
from ._messages import Orders, Report
from ._metrics import Metrics, Stats
from ._scheduler import Scheduler
from ._settings import Settings
from ._support import check_engine, chunk_tokens, groups_of
from ._worker import Worker, reserve_staging


class ShardwellConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Shares an engine's KV cache through a store, and hands prompts from prefill to decode."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = Settings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        check_engine(vllm_config, settings)
        groups = groups_of(vllm_config, kv_cache_config, settings)
        arguments = vllm_config, kv_cache_config, settings, groups, chunk_tokens(groups, settings)
        self._half: Scheduler | Worker
        if role == KVConnectorRole.SCHEDULER:
            self._half = self._scheduler = Scheduler(*arguments)
            transfer = vllm_config.kv_transfer_config
            # vLLM 0.35 goes by the role alone, which it reads next.
            if transfer.kv_role == "kv_producer" and not hasattr(KVConnectorBase_V1, "has_unordered_loads"):
                transfer.kv_role = "kv_both"
        else:
            self._half = self._worker = Worker(*arguments)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any layout will do. But vLLM asks before it sizes its cache, so staging memory is taken here."""
        if core := find_core():
            ask_workers(core, reserve_staging)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """A prompt's last block comes with whatever its unwritten slots held."""
        return not _hands_over(kv_transfer_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """A cache that is handed over must stay on the pages that peers and NICs were given."""
        from vllm.config.kv_transfer import KVCacheAccess

        is_shared = _hands_over(kv_transfer_config)
        return KVCacheAccess.LEGACY_IPC | KVCacheAccess.REGISTERS if is_shared else KVCacheAccess.IN_PROCESS

    @property
    def requires_kv_delivery(self) -> bool:
        """The connector holds the blocks that it offers, so a preemption frees none of them."""
        return False

    @property
    def has_unordered_loads(self) -> bool:
        """A prefill engine loads from the store too."""
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        self._half.close()

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._half.take_counts()
        return Stats.of(counts) if counts else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler's calls.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.bind(gpu_block_pool)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output.finished_recving, connector_output.kv_connector_worker_meta)

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.forget(request)

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.sleep()

    def restore_kv_caches(self) -> None:
        self._worker.wake()

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its load has finished."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """All layers are saved together, after the step. But each can be handed over now."""
        if self._worker.handover:
            self._worker.handover.end_layer(layer_name)

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.finished_loads(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()


def _hands_over(kv_transfer_config: Any) -> bool:
    return Settings.parse(kv_transfer_config.kv_connector_extra_config).hands_over(kv_transfer_config)
