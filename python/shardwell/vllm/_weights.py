"""What a worker's layers say about its weights and heads."""

from collections.abc import Iterable
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .._engines.weights import Layers, own_tensors
from .._fingerprint import Shard


def hidden_layer(model: Any) -> str | None:
    """The name of a layer whose weights a kernel has taken over, as some of the CPU's do."""
    for path, module in model.named_modules():
        if isinstance(module, LinearBase | RoutedExperts) and not any(
            tensor.dim() > 1 and tensor.numel() for _, tensor in own_tensors(module)
        ):
            return str(path)
    return None


def head_copies(model: Any, attention_layers: Iterable[Any]) -> int:
    """How many neighbouring ranks have the same KV heads. It is 1 unless every layer shows more."""
    parents = {id(child): module for module in model.modules() for child in module.children()}
    copies = set()
    for layer in attention_layers:
        siblings = parents[id(layer)].modules() if id(layer) in parents else ()
        projections = [module for module in siblings if isinstance(module, QKVParallelLinear)]
        copies.add(projections[0].num_kv_head_replicas if len(projections) == 1 else 1)
    return int(copies.pop()) if len(copies) == 1 else 1


def _experts(module: Any, name: str, tensor: Any) -> list[Shard]:
    if not isinstance(module, RoutedExperts) or tensor.dim() != 3:
        return [Shard(name, tensor)]
    config = module.moe_config
    first = config.ep_rank * len(tensor)
    if name.endswith("w2_weight"):
        return [Shard(name, tensor, (first, 0, config.tp_rank * tensor.shape[2]))]
    if name.endswith("w13_weight"):
        parts = enumerate(tensor.chunk(2 if config.is_act_and_mul else 1, dim=1))
        return [
            Shard(f"{name}/{number}", part, (first, config.tp_rank * part.shape[1])) for number, part in parts
        ]
    return [Shard(name, tensor)]


LAYERS = Layers(
    LinearBase,
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    lambda module: module.tp_rank,
    _experts,
)
