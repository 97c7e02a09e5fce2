"""A digest of a model's weights, as they lie in memory, that does not depend on how they are sharded.

A tensor's digest is the sum of its 16-bit words, each multiplied by one random odd number for each of its
indices in the whole tensor, modulo 2**64. So the digests of shards add up, and a GPU computes them where the
weights are. Tensors that differ by chance collide about once in 2**40 or less; a forger could do better.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

# The products of this many words take 32 MiB.
_WORDS_AT_ONCE = 4 << 20
_MODULUS = 1 << 64


class Shard(NamedTuple):
    """A tensor, and the index of its first element in the whole that has this name."""

    name: str
    tensor: Any
    offset: tuple[int, ...] = ()


class Digest(NamedTuple):
    name: str
    dtype: str
    offset: tuple[int, ...]
    value: int


def digest_shards(shards: Iterable[Shard]) -> list[Digest]:
    """One rank's part of the work."""
    kept = [shard for shard in shards if shard.tensor.numel()]
    with torch.no_grad():
        sums = [_sum_of(*_as_words(shard)) for shard in kept]
    _factors.cache_clear()
    return [
        Digest(name, str(tensor.dtype), offset, int(total) % _MODULUS)
        for (name, tensor, offset), total in zip(kept, sums, strict=True)
    ]


def combine(ranks: Sequence[Sequence[Digest]]) -> bytes:
    """The digest of the whole model. A shard that several ranks have counts once."""
    places: dict[tuple[str, str], dict[tuple[int, ...], list[int]]] = {}
    for name, dtype, offset, value in (digest for rank in ranks for digest in rank):
        places.setdefault((name, dtype), {}).setdefault(offset, []).append(value)
    model = hashlib.sha256()
    for tensor, shards in sorted(places.items()):
        # Ranks that differ in one place are sharded in an unknown way, which then has to be the same.
        is_known = all(len(set(values)) == 1 for values in shards.values())
        whole = (
            sum(values[0] for values in shards.values()) % _MODULUS if is_known else sorted(shards.items())
        )
        model.update(repr((tensor, whole)).encode())
    return model.digest()


def _as_words(shard: Shard) -> tuple[Any, list[int]]:
    tensor = torch.atleast_1d(shard.tensor.detach())
    offset = [*shard.offset, *[0] * (tensor.dim() - len(shard.offset))]
    if tensor.element_size() == 1:
        return tensor.view(torch.uint8), offset
    if tensor.element_size() > 2:
        offset[-1] *= tensor.element_size() // 2
        if tensor.stride(-1) != 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(torch.int16), offset


def _sum_of(words: Any, offset: list[int]) -> Any:
    if words.numel() > _WORDS_AT_ONCE:
        dim = next(dim for dim, extent in enumerate(words.shape) if extent > 1)
        step = max(1, _WORDS_AT_ONCE // (words.numel() // words.shape[dim]))
        return sum(
            _sum_of(part, [*offset[:dim], offset[dim] + number * step, *offset[dim + 1 :]])
            for number, part in enumerate(words.split(step, dim))
        )
    for dim in reversed(range(words.dim())):
        words = (words * _factors(dim, offset[dim], words.shape[dim], words.device)).sum(-1)
    return words


@functools.lru_cache(256)
def _factors(dim: int, first: int, count: int, device: Any) -> Any:
    """SplitMix64 of each index, in a sequence of its own for each dimension."""
    mixed = (
        numpy.arange(first, first + count, dtype=numpy.uint64) + numpy.uint64((dim + 1) << 48)
    ) * numpy.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> numpy.uint64(shift)) * numpy.uint64(factor)
    return torch.from_numpy((mixed | numpy.uint64(1)).view(numpy.int64)).to(device)
