"""What an engine's KV depends on besides a request: its settings, and its weights as they are now."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import vllm
from vllm.logger import init_logger

logger = init_logger("vllm.shardwell")

# These say where a model came from, and not what it computes.
_ORIGIN = {"_name_or_path", "_commit_hash", "transformers_version"}
# These kinds of rotary embedding depend on the longest sequence that the engine allows.
_ROPE_BY_LENGTH = ('"longrope"', '"su"', '"dynamic"')
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")


class Scope:
    def __init__(self, config: Any, weights_version: str, digest_weights: Callable[[], bytes]) -> None:
        self._settings = _describe(config, weights_version).encode()
        self._digest_weights = digest_weights
        self.value = self._compute()
        self.generation = 0
        """Grows whenever what requests have looked up or computed must no longer be loaded or saved."""
        self.is_in_doubt = False
        """Whether the weights may have changed since they were last digested."""
        self.has_local_blocks = False
        """Whether vLLM's own prefix cache may hold anything."""
        self.has_stale_blocks = False
        """Whether it may hold KV of other weights. Nothing that builds on a local hit is saved then."""

    def settle(self) -> None:
        """Digests the weights again if they are in doubt. They must be awake."""
        if self.is_in_doubt:
            earlier, self.value, self.is_in_doubt = self.value, self._compute(), False
            if self.value != earlier:
                logger.info("Shardwell found new weights, and no longer uses the KV of the old ones")
                self.generation += 1
                self.note_stale_blocks()

    def note_stale_blocks(self) -> None:
        self.has_stale_blocks |= self.has_local_blocks

    def note_local_reset(self) -> None:
        self.has_local_blocks = self.has_stale_blocks = False

    def _compute(self) -> bytes:
        return hashlib.sha256(self._digest_weights() + self._settings).digest()


def _describe(config: Any, weights_version: str) -> str:
    model, draft = config.model_config, config.speculative_config
    architecture = json.dumps(_without_origin(model.hf_config.to_dict()), sort_keys=True, default=str)
    settings = [
        vllm.__version__,
        weights_version,
        architecture,
        model.dtype,
        model.quantization,
        model.max_model_len if any(kind in architecture for kind in _ROPE_BY_LENGTH) else None,
        model.disable_sliding_window,
        [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        config.cache_config.cache_dtype,
        config.cache_config.kv_sharing_fast_prefill,
        draft and draft.method,
    ]
    return json.dumps(settings, default=str)


def _without_origin(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _without_origin(item) for name, item in value.items() if name not in _ORIGIN}
    return value
