"""A model's identity, which is the same in every engine that computes the same KV.

Engines are free to keep K rotated, scaled or packed in a way of their own, and nothing shows from outside
whether they do. So only the kinds of model for which the engines' KV has been compared get such an identity.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from .._fingerprint import Digest, combine

logger = logging.getLogger("shardwell")

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The kinds of rotary embedding that do not depend on a sequence's length, each with its parameters.
_ROPES = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "original_max_position_embeddings"},
}
# Some engines follow these settings, and others pass over them.
_DISPUTED = (
    "ada_rms_norm_t_cond",
    "dual_chunk_attention_config",
    "is_causal",
    "llama_4_scaling",
    "partial_rotary_factor",
    "qk_norm",
    "quantization_config",
    "rope_is_neox_style",
    "sliding_window",
)
# These say where a model came from.
_ORIGIN = {"_name_or_path", "_commit_hash", "transformers_version"}
# These do not change the KV, or show in the weights or the KV's shape. Every other setting counts.
_UNCOUNTED = _ORIGIN | {
    "architectures",
    "attention_bias",
    "attention_dropout",
    "bos_token_id",
    "chunk_size_feed_forward",
    "dtype",
    "eos_token_id",
    "head_dim",
    "id2label",
    "initializer_range",
    "label2id",
    "layer_types",
    "max_position_embeddings",
    "max_window_layers",
    "mlp_bias",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "tie_word_embeddings",
    "torch_dtype",
    "use_cache",
}
# Engines keep these matrices stacked, in this order.
_STACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The head comes after all KV, and attention uses its scales only for quantised KV.
_UNUSED = re.compile(r"(^|\.)lm_head\.|\._(q|k|v|prob)_scale$")


def obstacle(config: Mapping[str, Any]) -> str | None:
    """Why engines may not agree on the KV of a model with this Hugging Face config."""
    if (kind := config.get("model_type")) not in _MODEL_TYPES:
        return f"its model_type is {kind!r}, and none of {', '.join(_MODEL_TYPES)}"
    if disputed := [name for name in _DISPUTED if config.get(name) is not None]:
        return f"its config sets {disputed[0]}"
    rope = _rope(config)
    if (parameters := _ROPES.get(rope.get("rope_type", ""))) is None or rope.keys() != parameters | {
        "rope_type",
        "rope_theta",
    }:
        return f"its rotary embedding is {rope}"
    return None


def shared_identity(
    config: Mapping[str, Any], ranks: Sequence[Sequence[Digest]], weights_version: str = ""
) -> str:
    """For a model without an `obstacle`, from each rank's digests of its weights."""
    settings = {name: value for name, value in config.items() if name not in _UNCOUNTED and value is not None}
    described = json.dumps(
        [settings | {"rope_parameters": _rope(config)}, weights_version], sort_keys=True, default=str
    )
    weights = combine(
        [[_as_published(digest) for digest in rank if not _UNUSED.search(digest.name)] for rank in ranks]
    )
    logger.debug("The shared identity is that of weights %s with settings %s", weights.hex(), described)
    return _native.SHARED_MODEL_PREFIX + hashlib.sha256(weights + described.encode()).hexdigest()


def own_identity(
    config: Mapping[str, Any], longest: int, settings: Any, ranks: Sequence[Sequence[Digest]]
) -> bytes:
    """For any model, within one engine. `settings` name that engine, and `longest` is its limit of tokens."""
    architecture = json.dumps(_without_origin(config), sort_keys=True, default=str)
    # These kinds of rotary embedding depend on the longest sequence that the engine allows.
    counts_length = any(kind in architecture for kind in ('"longrope"', '"su"', '"dynamic"'))
    described = json.dumps([architecture, longest if counts_length else None, settings], default=str)
    return hashlib.sha256(combine(ranks) + described.encode()).digest()


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or {}
    # `type` is an older name of `rope_type`, which transformers leaves in place.
    return {
        name: float(value) if isinstance(value, int) else value
        for name, value in given.items()
        if (name, value) != ("type", given.get("rope_type"))
    }


def _as_published(digest: Digest) -> Digest:
    """With the name that the tensor has in a checkpoint."""
    if stacked := re.fullmatch(r"(.*)\.(\w+)\.(\w+)/(\d)", digest.name):
        path, layer, tensor, part = stacked.groups()
        if int(part) < len(layers := _STACKED.get(layer, (layer,))):
            return digest._replace(name=f"{path}.{layers[int(part)]}.{tensor}")
    return digest


def _without_origin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _without_origin(item) for name, item in value.items() if name not in _ORIGIN}
    return value
