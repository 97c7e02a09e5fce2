"""SGLang's HiCache storage interface. Its controller calls from threads of its own, which may wait."""

from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from ._client import Client, Settings, whole_pages
from ._engine import engine_scope
from ._pools import host_pages, refuse
from ._scope import named_scope

# SGLang leaves its own settings among the back end's.
_SGLANGS_OWN = ("backend_name", "module_path", "class_name", "interface_v1")


class ShardwellStorage(HiCacheStorage):  # type: ignore[misc]
    """Keeps the pages of HiCache's host pool in a store."""

    def __init__(self, storage_config: Any, _: Any = None) -> None:
        self._config, self._settings = (
            storage_config,
            Settings.without(storage_config.extra_config, _SGLANGS_OWN),
        )
        if storage_config.pp_size > 1 or storage_config.attn_cp_size > 1 or storage_config.dcp_size > 1:
            refuse("pipeline or context parallelism")
        # SGLang reads this once it has made the back end, and then names pages in place of copying them.
        storage_config.extra_config = storage_config.extra_config or {}
        storage_config.extra_config["interface_v1"] = 1

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config, version, pages = self._config, self._settings.weights_version, host_pages(mem_pool_host)
        self._scope = engine_scope(pages, version) or named_scope(
            config.model_name, mem_pool_host.dtype, version, config.tp_rank, config.tp_size
        )
        # SGLang asks only one rank to save what all have.
        savers = 1 if config.is_rank_replicated else self._scope.copies
        self._client = Client(self._settings, self._scope, pages, savers)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool is not self.mem_pool_host:
            refuse(f"a second host pool, {host_pool_name}")

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        found = self._client.lookup(keys)
        self._client.count(found, len(keys))
        return found

    def exists(self, key: str) -> bool:
        return bool(self._client.lookup([key]))

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return _first(whole_pages(self._client.load(keys, host_indices), len(keys)), keys)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        scope = self._scope.saving
        job = None if scope is None else self._client.save(keys, host_indices, scope)
        return _first(whole_pages(job, len(keys)), keys)

    def clear(self) -> None:
        """Hides what is stored from this engine. Others may need it, so nothing is removed."""
        self._client.clear()

    def close(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()

    def get(self, *_: Any, **__: Any) -> NoReturn:
        refuse("copies of pages outside the host pool; use batch_get_v1 and batch_set_v1")

    set = batch_get = batch_set = get


def _first(count: int, keys: list[str]) -> list[bool]:
    return [number < count for number in range(len(keys))]
