"""Tells routers which of the engine's prompts the store has, as vLLM's own KV events."""

import threading
import time
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

from .. import _native
from ._messages import Prompt
from ._support import Group

_MEDIA = {"memory": "CPU", "disk": "STORAGE"}
# vLLM asks for events only after a step. After this long without one, they are published for it.
_IDLE_AFTER = 0.5


class Events:
    def __init__(
        self, core: Any, store: _native.Offload, stages: list[bytes], groups: list[Group], chunk: int
    ) -> None:
        self._core, self._stages, self._chunk, self._watch = core, stages, chunk, store.watch()
        # Routers follow only layers that attend to the whole prompt.
        self._group = next((number for number, group in enumerate(groups) if group.window is None), 0)
        self._block = groups[self._group].block_tokens
        self._announcements: dict[int, bytes] = {}
        """Each watched chunk's `BlockStored`. Encoded, it takes a tenth of the memory."""
        self._lock, self._closed, self._last_taken = threading.Lock(), threading.Event(), time.monotonic()
        threading.Thread(target=self._publish_when_idle, name="shardwell-events", daemon=True).start()

    def watch(self, request: Any, prompt: Prompt) -> None:
        with self._lock:
            ids = self._watch.add(self._stages, prompt)
            if any(ids):
                whole = self._describe(request, len(ids))
                for chunk, id in enumerate(ids):
                    if id:
                        self._announcements[id] = msgspec.msgpack.encode(self._cut(whole, chunk))

    def take(self) -> list[Any]:
        with self._lock:
            self._last_taken = time.monotonic()
            return self._changes()

    def clear(self) -> None:
        self._watch.clear()

    def close(self) -> None:
        self._closed.set()

    def _changes(self) -> list[Any]:
        removals, stores = [], []
        for id, before, now in self._watch.take():
            encoded = self._announcements[id] if now else self._announcements.pop(id)
            if before != now:
                stored = msgspec.msgpack.decode(encoded, type=BlockStored)
                if before:
                    removals.append(BlockRemoved(stored.block_hashes, _MEDIA[before], stored.group_idx))
                if now:
                    stores.append(msgspec.structs.replace(stored, medium=_MEDIA[now]))
        # A chunk that went and was saved again has two ids, and its removal is the older news.
        return [*reversed(removals), *stores]

    def _describe(self, request: Any, chunks: int) -> Any:
        """vLLM builds the event, so that its hashes and extra keys are those of the engine's own blocks."""
        manager = self._core.scheduler.kv_cache_manager
        pool = manager.block_pool
        pool.emit_cached_block_events(request, chunks * self._chunk // self._block, self._block, self._group)
        event = pool.kv_event_queue.pop()
        event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = manager.kv_cache_event_metadata[
            self._group
        ]
        return event

    def _cut(self, whole: Any, chunk: int) -> Any:
        each = self._chunk // self._block
        blocks = slice(chunk * each, (chunk + 1) * each)
        by_block = {
            name: values[blocks]
            for name in ("block_hashes", "extra_keys", "lookahead_token_ids")
            if (values := getattr(whole, name, None))
        }
        return msgspec.structs.replace(
            whole,
            parent_block_hash=whole.block_hashes[blocks.start - 1] if chunk else None,
            token_ids=whole.token_ids[chunk * self._chunk : (chunk + 1) * self._chunk],
            **by_block,
        )

    def _publish_when_idle(self) -> None:
        while not self._closed.wait(_IDLE_AFTER):
            with self._lock:
                if time.monotonic() > self._last_taken + _IDLE_AFTER and (events := self._changes()):
                    self._core.scheduler.kv_event_publisher.publish(KVEventBatch(time.time(), events))
