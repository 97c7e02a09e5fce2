"""Says where each of a worker's weights lies in the whole model.

The rules here only decide whether engines of different tensor-parallel sizes recognise each other. A
tensor that they miss or misplace is still digested in full, and then matches only engines of the same size.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._fingerprint import Shard


class Layers(NamedTuple):
    """An engine's tensor-parallel layer classes. vLLM's and SGLang's have the same attributes."""

    linear: Any
    column: Any
    qkv: Any
    row: Any
    embedding: Any
    rank_of: Callable[[Any], int]
    """A linear layer's rank among those that split it."""
    place_other: Callable[[Any, str, Any], list[Shard]] = lambda _, name, tensor: [Shard(name, tensor)]


def shards_of(model: Any, prefix: str, layers: Layers) -> Iterator[Shard]:
    for path, module in model.named_modules(prefix=prefix):
        # An engine with adapters wraps its layers, and is otherwise the same model.
        path = path.replace(".base_layer", "")
        base = dict(own_tensors(module.base_layer)) if hasattr(module, "base_layer") else {}
        for name, tensor in own_tensors(module):
            if name in base and base[name].is_set_to(tensor):
                continue
            yield from _place(layers, module, f"{path}.{name}", tensor)


def own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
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


def _place(layers: Layers, module: Any, name: str, tensor: Any) -> list[Shard]:
    if isinstance(module, layers.linear) and tensor.dim() == 2 and tensor.stride(0) == 1 < tensor.stride(1):
        # Quantised kernels keep the transpose.
        name, tensor = f"{name}.T", tensor.T
    if isinstance(module, layers.column) and tensor.dim():
        return _stacked_rows(layers, module, name, tensor)
    if isinstance(module, layers.row) and tensor.dim() == 2 and tensor.shape[1] > 1:
        return [Shard(name, tensor, (0, layers.rank_of(module) * tensor.shape[1]))]
    if isinstance(module, layers.embedding) and tensor.shape[:1] == (module.num_embeddings_per_partition,):
        first, end = module.shard_indices.org_vocab_start_index, module.shard_indices.org_vocab_end_index
        if module.num_embeddings == module.org_vocab_size:
            return [Shard(name, tensor[: end - first], (first,))]
    return layers.place_other(module, name, tensor)


def _stacked_rows(layers: Layers, module: Any, name: str, tensor: Any) -> list[Shard]:
    """One matrix has this rank's rows of several, such as Q, K and V. Scales may have fewer rows."""
    sizes = module.output_partition_sizes
    rows_each, left = divmod(sum(sizes), len(tensor) or 1)
    if left or not rows_each or any(size % rows_each for size in sizes) or len(tensor) <= len(sizes):
        return [Shard(name, tensor)]
    shards = []
    for number, part in enumerate(tensor.split([size // rows_each for size in sizes])):
        replicas = module.num_kv_head_replicas if isinstance(module, layers.qkv) and number else 1
        shards.append(Shard(f"{name}/{number}", part, (layers.rank_of(module) // replicas * len(part),)))
    return shards
