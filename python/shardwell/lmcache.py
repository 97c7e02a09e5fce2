"""An L2 adapter for LMCache's multi-process server. docs/lmcache.md has its settings and limits."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

from . import _native
from ._engines.settings import StoreSettings
from ._views import View
from .errors import InvalidArgumentError

__all__ = ["ShardwellAdapter"]

logger = init_logger("lmcache.shardwell")

_CLOSE_CHECK_SECONDS = 0.1


@dataclass(frozen=True)
class _Settings(StoreSettings):
    OWNER = "ShardwellAdapter"

    def _check(self) -> None:
        if not self.masters or self.memory is not None or self.disk or self.disk_size is not None:
            raise InvalidArgumentError(
                "ShardwellAdapter runs no embedded store, since LMCache has memory of its own; name a "
                "cluster in masters or SHARDWELL_MASTERS, and leave out memory, disk and disk_size"
            )
        if self.fp8:
            raise InvalidArgumentError(
                "ShardwellAdapter does not support fp8, since LMCache does not say what is recurrent state"
            )


class _Outbox:
    """The results of one kind of task, and the descriptor that tells LMCache of them."""

    def __init__(self, translate: Callable[[Sequence[object]], Any]) -> None:
        self.notifier, self.results, self._translate = create_event_notifier(), dict[int, Any](), translate

    def deliver(self, task: int, results: Sequence[object]) -> None:
        self.results[task] = self._translate(results)
        self.notifier.notify()


def _bitmap(results: Sequence[object]) -> Any:
    bitmap = Bitmap(len(results))
    for position, result in enumerate(results):
        if isinstance(result, int):
            bitmap.set(position)
    return bitmap


def _store_result(results: Sequence[object]) -> Any:
    sizes = [result for result in results if isinstance(result, int)]
    return L2StoreResult(len(sizes) == len(results), sum(sizes))


class ShardwellAdapter(L2AdapterInterface):  # type: ignore[misc]
    """Keeps LMCache's objects in a cluster. No method but `close` waits for it."""

    def __init__(self, adapter_params: Mapping[str, Any], l1_memory_desc: object = None) -> None:
        super().__init__()
        settings = _Settings.parse(adapter_params)
        # A release of LMCache may arrange an object differently.
        self._scope = version("lmcache"), settings.weights_version
        self._store = settings.connect("LMCache", None)
        self._store.count_engine()
        self._calls = _native.ObjectCalls(self._store)
        self._lookups, self._loads, self._saves = _Outbox(_bitmap), _Outbox(_bitmap), _Outbox(_store_result)
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._running: dict[int, tuple[_Outbox, _native.KvJob]] = {}
        self._counts = Counter[str]()
        self._is_closing = self._has_refused_serde = False
        self._thread = threading.Thread(target=self._deliver, name="shardwell-lmcache", daemon=True)
        self._thread.start()

    def get_store_event_fd(self) -> int:
        return int(self._saves.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def get_memory_tags(self) -> Any:
        return MemoryTags(MemorySegment.DRAM, MemoryResidency.REMOTE)

    def submit_store_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        if any(map(_is_serialized, objects)):
            return self._refuse_serde()
        names, views = self._describe(keys, objects)
        return self._submit(self._saves, lambda task: self._calls.save(task, names, views))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        return {task: self._saves.results.pop(task) for task in list(self._saves.results)}

    def submit_lookup_and_lock_task(self, keys: Sequence[Any], group_layout_descs: Mapping[int, Any]) -> int:
        layouts = {group: _layout(it.shapes, it.dtypes) for group, it in group_layout_descs.items()}
        names = [self._name(key, layouts.get(key.object_group_id)) for key in keys]
        return self._submit(self._lookups, lambda task: self._calls.lookup(task, names))

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.results.pop(task_id, None)

    def submit_unlock(self, keys: Sequence[Any]) -> None:
        """A lookup holds nothing. LMCache loads at once, and promises its engine only what has arrived."""

    def submit_load_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        names, views = self._describe(keys, objects)
        return self._submit(self._loads, lambda task: self._calls.load(task, names, views))

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.results.pop(task_id, None)

    def delete(self, keys: Sequence[Any]) -> None:
        raise InvalidArgumentError(
            "ShardwellAdapter removes nothing, since other servers share its entries; change weights_version"
        )

    def report_status(self) -> dict[str, Any]:
        # An outage of the store only causes misses, so it must not fail the server's health check.
        with self._lock:
            self._counts.update(self._store.take_counts())
            return {"is_healthy": self._thread.is_alive(), "type": "shardwell", **self._counts}

    def close(self) -> None:
        """Returns when nothing touches LMCache's memory."""
        with self._lock:
            self._is_closing = True
            for _, job in self._running.values():
                job.cancel()
        self._thread.join()
        self._store.close()
        for outbox in (self._lookups, self._loads, self._saves):
            outbox.notifier.close()

    def _name(self, key: Any, layout: object) -> bytes:
        # LMCache's own key is the same for float16 and bfloat16, which have the same size too.
        return repr((self._scope, encode_storage_key(key), layout)).encode()

    def _describe(self, keys: Sequence[Any], objects: Sequence[Any]) -> tuple[list[bytes], list[View]]:
        layouts = (_layout(it.get_shapes(), it.get_dtypes()) for it in objects)
        names = [self._name(key, layout) for key, layout in zip(keys, layouts, strict=True)]
        return names, [View(it, it.data_ptr, "uint8", [it.get_size()], [1]) for it in objects]

    def _submit(self, outbox: _Outbox, start: Callable[[int], _native.KvJob]) -> int:
        with self._lock:
            task = next(self._numbers)
            self._running[task] = outbox, start(task)
        return task

    def _deliver(self) -> None:
        while self._running or not self._is_closing:
            if (task := self._calls.next_ended(_CLOSE_CHECK_SECONDS)) is not None:
                with self._lock:
                    outbox, job = self._running.pop(task)
                outbox.deliver(task, job.results())

    def _refuse_serde(self) -> int:
        if not self._has_refused_serde:
            logger.error(
                "ShardwellAdapter saves nothing behind a serde, which hides an object's dtype from it"
            )
        self._has_refused_serde, task = True, next(self._numbers)
        self._saves.deliver(task, [None])
        return task


def _layout(shapes: Iterable[Iterable[int]], dtypes: Iterable[object]) -> object:
    return [tuple(shape) for shape in shapes], [str(dtype) for dtype in dtypes]


def _is_serialized(memory_object: Any) -> bool:
    return memory_object.get_dtypes() == [torch.uint8] and len(memory_object.get_shapes()[0]) == 1
