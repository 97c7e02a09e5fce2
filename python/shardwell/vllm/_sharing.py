"""Which of an engine's KV other kinds of engine can use, and the hashes that name it."""

from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.models.utils import extract_layer_index

from .. import _native
from .._engines import identity
from ._support import Group

# In these, a head's slot holds its keys and then its values. A back end from a plug-in can say so itself.
_PLAIN_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN")
_OWN = f"vllm {vllm.__version__} ".encode()


def obstacle(config: Any, groups: list[Group], model: Any) -> str | None:
    """Why this worker's KV may differ from what other kinds of engine compute."""
    settings, specs = config.model_config, [spec for group in groups for spec in group.specs.values()]
    if reason := identity.obstacle(settings.hf_config.to_dict()):
        return reason
    if not type(model).__module__.startswith("vllm.") or hasattr(settings.hf_config, "auto_map"):
        return "its code may not be vLLM's own"
    if settings.quantization or any(spec.dtype != settings.dtype for spec in specs):
        return "it or its KV is quantised"
    if config.speculative_config or config.parallel_config.pipeline_parallel_size > 1:
        return "it has speculative decoding or pipeline stages"
    is_packed = any(
        getattr(spec, "num_head_slots", None) or spec.head_size_v != spec.head_size for spec in specs
    )
    if len(groups) > 1 or groups[0].window or is_packed:
        return "not all of its layers have plain attention"
    # A chunk has the layers in this order, and carries no names.
    if [extract_layer_index(name) for name in groups[0].specs] != list(range(len(specs))):
        return "vLLM does not list its layers in their order"
    for backend in get_current_attn_backends(config, list(groups[0].specs)):
        if not getattr(backend, "has_plain_pages", backend.get_name() in _PLAIN_BACKENDS):
            return f"{backend.get_name()} arranges pages in its own way"
    return None


class Hashes:
    """The hashes of a request's chunks. Where tokens and salt say all, they are those of every engine."""

    def __init__(self, config: Any, chunk: int, hash_block: int) -> None:
        self._chunk, self._blocks_per_chunk = chunk, chunk // hash_block
        # A drafter's KV can depend on the tokens after a chunk.
        self.follow_from_tokens = not config.speculative_config or not getattr(
            config, "num_hash_lookahead_tokens", 1
        )

    def count(self, request: Any) -> int:
        return len(request.block_hashes) // self._blocks_per_chunk

    def of(self, request: Any, chunks: int) -> list[bytes]:
        each = self._blocks_per_chunk
        own = request.block_hashes[each - 1 : chunks * each : each]
        end = min([len(own) * self._chunk, *(item.mm_position.offset for item in request.mm_features)])
        if not self.follow_from_tokens or request.lora_request or request.prompt_embeds is not None:
            end = 0
        tokens, salt = _native.pack_tokens(request.all_token_ids[:end]), request.cache_salt or ""
        shared = _native.chunk_hashes(tokens, salt.encode(errors="surrogatepass"), self._chunk)
        return shared + [_OWN + block_hash for block_hash in own[len(shared) :]]

    def stamp(self, request: Any, chunks: int) -> list[bytes]:
        """It changes whenever those hashes do, and costs nothing."""
        end = chunks * self._blocks_per_chunk
        return list(request.block_hashes[max(0, end - 1) : end])
