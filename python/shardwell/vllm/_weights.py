"""Says where each of a worker's weights lies in the whole model.

The rules here only decide whether engines of different tensor-parallel sizes recognise each other. A
tensor that they miss or misplace is still digested in full, and then matches only engines of the same size.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .._fingerprint import Shard


def shards_of(model: Any, prefix: str) -> Iterator[Shard]:
    for path, module in model.named_modules(prefix=prefix):
        # An engine with adapters wraps its layers, and is otherwise the same model.
        path = path.replace(".base_layer", "")
        for name, tensor in _own_tensors(module):
            yield from _place(module, f"{path}.{name}", tensor)


def hidden_layer(model: Any) -> str | None:
    """The name of a layer whose weights a kernel has taken over, as some of the CPU's do."""
    for path, module in model.named_modules():
        if isinstance(module, LinearBase | RoutedExperts) and not any(
            tensor.dim() > 1 and tensor.numel() for _, tensor in _own_tensors(module)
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


def _own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    scratch = module._non_persistent_buffers_set
    buffers = [(name, buffer) for name, buffer in module.named_buffers(recurse=False) if name not in scratch]
    for name, tensor in [*module.named_parameters(recurse=False), *buffers]:
        yield from _plain_tensors(name, tensor)


def _plain_tensors(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(tensor, "partitions"):
        inner = tensor.partitions.items()
    elif is_traceable_wrapper_subclass(tensor):
        inner = [(part, getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0]]
    else:
        yield name, tensor.data
        return
    for part, value in inner:
        yield from _plain_tensors(f"{name}.{part}", value)


def _place(module: Any, name: str, tensor: Any) -> list[Shard]:
    if isinstance(module, LinearBase) and tensor.dim() == 2 and tensor.stride(0) == 1 < tensor.stride(1):
        # Quantised kernels keep the transpose.
        name, tensor = f"{name}.T", tensor.T
    if isinstance(module, ColumnParallelLinear) and tensor.dim():
        return _stacked_rows(module, name, tensor)
    if isinstance(module, RowParallelLinear) and tensor.dim() == 2 and tensor.shape[1] > 1:
        return [Shard(name, tensor, (0, module.tp_rank * tensor.shape[1]))]
    if isinstance(module, VocabParallelEmbedding) and tensor.shape[:1] == (
        module.num_embeddings_per_partition,
    ):
        first, end = module.shard_indices.org_vocab_start_index, module.shard_indices.org_vocab_end_index
        if module.num_embeddings == module.org_vocab_size:
            return [Shard(name, tensor[: end - first], (first,))]
    if isinstance(module, RoutedExperts) and tensor.dim() == 3:
        return _experts(module, name, tensor)
    return [Shard(name, tensor)]


def _stacked_rows(module: Any, name: str, tensor: Any) -> list[Shard]:
    """One matrix has this rank's rows of several, such as Q, K and V. Scales may have fewer rows."""
    sizes = module.output_partition_sizes
    rows_each, left = divmod(sum(sizes), len(tensor) or 1)
    if left or not rows_each or any(size % rows_each for size in sizes) or len(tensor) <= len(sizes):
        return [Shard(name, tensor)]
    shards = []
    for number, part in enumerate(tensor.split([size // rows_each for size in sizes])):
        replicas = module.num_kv_head_replicas if isinstance(module, QKVParallelLinear) and number else 1
        shards.append(Shard(f"{name}/{number}", part, (module.tp_rank // replicas * len(part),)))
    return shards


def _experts(module: Any, name: str, tensor: Any) -> list[Shard]:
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
