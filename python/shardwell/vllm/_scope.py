"""What an engine's KV depends on besides a request: its settings, and its weights as they are now."""

from collections.abc import Callable
from typing import Any

import vllm
from vllm.logger import init_logger

from .._engines.identity import own_identity, shared_identity
from .._fingerprint import Digest

logger = init_logger("vllm.shardwell")

_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")


class Scope:
    def __init__(
        self,
        config: Any,
        weights_version: str,
        obstacle: str | None,
        digest_weights: Callable[[], list[list[Digest]]],
        announce: Callable[[bytes], None],
    ) -> None:
        """`obstacle` is why other kinds of engine cannot use the KV. `announce` gets each value."""
        self._architecture, self._longest = (
            config.model_config.hf_config.to_dict(),
            config.model_config.max_model_len,
        )
        self._settings, self._weights_version = _settings_of(config, weights_version), weights_version
        self._obstacle, self._digest_weights, self._announce = obstacle, digest_weights, announce
        self.own = b""
        """What hand-overs compare. Unlike `value`, it is the same whether or not the KV can be shared."""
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
        ranks = self._digest_weights()
        value = self.own = own_identity(self._architecture, self._longest, self._settings, ranks)
        if self._obstacle:
            logger.info("Shardwell shares this model's KV only among vLLM engines, since %s", self._obstacle)
        else:
            value = shared_identity(self._architecture, ranks, self._weights_version).encode()
            logger.info("Shardwell shares this model's KV with all engines, as %s", value.decode())
        self._announce(value)
        return value


def _settings_of(config: Any, weights_version: str) -> list[Any]:
    model, draft = config.model_config, config.speculative_config
    return [
        vllm.__version__,
        weights_version,
        model.dtype,
        model.quantization,
        model.disable_sliding_window,
        [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        config.cache_config.cache_dtype,
        config.cache_config.kv_sharing_fast_prefill,
        draft and draft.method,
    ]
