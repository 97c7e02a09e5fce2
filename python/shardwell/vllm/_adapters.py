"""Digests of LoRA adapters. vLLM's hashes cover an adapter's name and path, but not what is stored there."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.logger import init_logger

from .._engines.adapters import Stamps, digest_files, file_stamps

logger = init_logger("vllm.shardwell")

_MAX_ADAPTERS = 1 << 16


@dataclass
class _Adapter:
    folder: Path
    stamps: Stamps
    """Those of its files when the engine first saw it."""
    digest: Future[bytes] | None
    """None if it is unknown which contents the workers have."""


class Adapters:
    def __init__(self) -> None:
        self._by_id: dict[int, _Adapter] = {}
        self._stamps_by_path: dict[str, Stamps] = {}
        self._thread = ThreadPoolExecutor(1, "shardwell-adapters")

    def meet(self, lora: Any) -> bool:
        """Notes an adapter before workers read it. Returns whether other contents have been at its path."""
        folder = Path(lora.lora_path).expanduser()
        stamps, known = file_stamps(folder), self._by_id.get(lora.lora_int_id)
        if known is None and len(self._by_id) < _MAX_ADAPTERS:
            digest = self._thread.submit(digest_files, folder, stamps) if stamps else None
            self._by_id[lora.lora_int_id] = _Adapter(folder, stamps, digest)
            if not stamps:
                logger.warning(
                    "Shardwell does not cache KV for adapter %r: it is no local folder", lora.lora_name
                )
        elif known and known.digest and (folder != known.folder or (stamps and stamps != known.stamps)):
            # Workers read an adapter again when they have evicted it, so they may have either version.
            known.digest = None
            logger.warning(
                "Shardwell no longer caches KV for adapter %r: its files have changed", lora.lora_name
            )
        if not stamps or len(self._stamps_by_path) == _MAX_ADAPTERS:
            return False
        earlier, self._stamps_by_path[lora.lora_path] = (
            self._stamps_by_path.get(lora.lora_path, stamps),
            stamps,
        )
        return earlier != stamps

    def is_pending(self, lora: Any) -> bool:
        known = self._by_id.get(lora.lora_int_id)
        return bool(known and known.digest and not known.digest.done())

    def digest(self, lora: Any) -> bytes | None:
        """None if the adapter's KV cannot be shared. It must not be pending."""
        known = self._by_id.get(lora.lora_int_id)
        return known.digest.result() if known and known.digest and not known.digest.exception() else None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
