"""Mooncake's ways of naming shards, as native writes and reads.

Shards under a lone `tp` axis have keys of their own, `{key}_tp_{rank}`, because callers rely on those names.
All others are native shards under one key for each scope, which is the axes other than `tp`.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import Axis, Stat, tp
from ..._views import View
from ...errors import InvalidArgumentError
from ._header import KINDS, Header, HeaderAxis
from ._types import TensorParallelism

Write = tuple[str, View, tuple[list[Axis], Sequence[int], None] | None, bytes, bool]
_MAX_RANKS = 4096


def tp_axis(rank: int, size: int, split_dim: int) -> HeaderAxis:
    axis = HeaderAxis("tp", operator.index(rank), operator.index(size), operator.index(split_dim))
    if not 0 <= rank < size or split_dim < 0:
        raise InvalidArgumentError(f"there is no rank {rank} of {size} along dimension {split_dim}")
    return axis


def checked_axes(parallelism: TensorParallelism | None) -> list[HeaderAxis]:
    """The axes in the caller's order; none for None."""
    if parallelism is None:
        return []
    axes = []
    for axis in parallelism.axes:
        kind = axis.kind.lower()
        label = {"ep": axis.expert_id, "pp": axis.stage_id}.get(kind, 0)
        if kind not in KINDS or label is None or (kind == "tp") != (axis.split_dim is not None):
            raise InvalidArgumentError(f"{axis} lacks a field that its kind needs, or has one too many")
        tp_axis(axis.rank, axis.size, axis.split_dim or 0)
        axes.append(HeaderAxis(kind, axis.rank, axis.size, axis.split_dim, label))
    if not axes or len({axis.kind for axis in axes}) < len(axes):
        raise InvalidArgumentError("a parallelism has one to four axes, each of another kind")
    return axes


def split_axis(axes: Sequence[HeaderAxis]) -> HeaderAxis | None:
    return next((axis for axis in axes if axis.kind == "tp"), None)


def rank_key(key: str, rank: int) -> str:
    return f"{key}_tp_{rank}"


def _writer_key(key: str) -> str:
    return f"{key}__writer"


def _scope_key(key: str, axes: Sequence[HeaderAxis]) -> str:
    for kind, rank, size, _, label in sorted(axes, key=lambda axis: KINDS.index(axis.kind)):
        key += "__tp" if kind == "tp" else f"__{kind}_{rank}of{size}"
        key += {"ep": f"_eid{label}", "pp": f"_sid{label}"}.get(kind, "")
    return key


def write_whole(key: str, view: View, axes: Sequence[HeaderAxis] = ()) -> list[Write]:
    return [
        (_scope_key(key, axes), view, None, Header(view.dtype, view.shape, view.shape, axes).pack(), False)
    ]


def write_every_rank(key: str, full: View, axes: Sequence[HeaderAxis], split: HeaderAxis) -> list[Write]:
    if split.size > _MAX_RANKS:
        raise InvalidArgumentError(f"a tensor can be split over at most {_MAX_RANKS} ranks")
    writes = []
    for ranked in (split._replace(rank=rank) for rank in range(split.size)):
        writes += _write_shard(key, _slice(full, ranked), [ranked if a is split else a for a in axes], ranked)
    return writes


def write_parallel(
    key: str, view: View, axes: Sequence[HeaderAxis], partition: Any, every_rank: bool
) -> list[Write]:
    """The view is the full tensor; only for a lone `tp` axis without `every_rank` is it the shard."""
    if partition is not None:
        if axes:
            raise InvalidArgumentError("a write takes a parallelism or a writer partition, not both")
        part = tp_axis(partition.rank, partition.size, partition.split_dim)
        return _write_shard(key, _slice(view, part), [part], part, joined_under=_writer_key(key))
    split = split_axis(axes)
    if split is None:
        return write_whole(key, view, axes)
    if every_rank:
        return write_every_rank(key, view, axes, split)
    return _write_shard(key, view if len(axes) == 1 else _slice(view, split), axes, split)


def _dim(view: View, split: HeaderAxis) -> int:
    if split.split_dim is None or split.split_dim >= len(view.shape):
        raise InvalidArgumentError(f"a tensor of shape {view.shape} has no dimension {split.split_dim}")
    return split.split_dim


def _slice(full: View, split: HeaderAxis) -> View:
    dim = _dim(full, split)
    length, rest = divmod(full.shape[dim], split.size)
    if rest:
        raise InvalidArgumentError(f"{split.size} ranks do not divide an extent of {full.shape[dim]}")
    return full.narrow(dim, split.rank * length, length)


def _write_shard(
    key: str, shard: View, axes: Sequence[HeaderAxis], split: HeaderAxis, joined_under: str | None = None
) -> list[Write]:
    dim, full_shape = _dim(shard, split), list(shard.shape)
    full_shape[dim] *= split.size
    header = Header(shard.dtype, full_shape, shard.shape, axes).pack()
    joined_under = joined_under or (_scope_key(key, axes) if len(axes) > 1 else None)
    placement = ([tp(split.rank, split.size, dim)], full_shape, None)
    return [(joined_under or rank_key(key, split.rank), shard, placement, header, joined_under is not None)]


class Read(NamedTuple):
    keys: list[str]
    joined: bool = False
    """False takes one object as it was stored, header and all."""
    axes: Sequence[HeaderAxis] = ()
    """For a joined read: the shard that is wanted, or none for the full tensor."""


def probes(key: str, mode: str, axes: Sequence[HeaderAxis]) -> list[str]:
    """The keys that may hold the tensor, best first, where the target alone does not say."""
    split = split_axis(axes)
    if mode == "full" and not axes:
        return [key, _writer_key(key), rank_key(key, 0)]
    if mode == "as_stored" or split is None or len(axes) > 1:
        return []
    own = [rank_key(key, split.rank)] if mode == "shard" else []
    return [*own, rank_key(key, 0), _writer_key(key), key]


def plan_read(stats: Sequence[Stat | None], key: str, mode: str, axes: Sequence[HeaderAxis]) -> Read:
    """`stats` describes the keys that `probes` gave."""
    if (mode == "as_stored" and axes) or (mode == "shard" and not axes):
        raise InvalidArgumentError("a shard is read with a parallelism, and an object as stored without one")
    split, wanted = split_axis(axes), axes if mode == "shard" else ()
    if not stats:
        return Read([_scope_key(key, axes)], split is not None, wanted)
    found = [(name, stat) for name, stat in zip(probes(key, mode, axes), stats, strict=True) if stat]
    name, stat = found[0] if found else (key, None)
    shard = stat and stat.parts[0].tensor
    if name in (key, _writer_key(key)) or not shard or not shard.axes:
        return Read([name], bool(wanted) or name == _writer_key(key), wanted)
    if wanted and split and shard.axes == (tp(split.rank, split.size, split.split_dim),):
        return Read([name], True, wanted)
    return Read([rank_key(key, rank) for rank in range(min(shard.axes[0].size, _MAX_RANKS))], True, wanted)
