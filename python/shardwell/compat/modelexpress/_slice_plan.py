"""The native planner's answers, as lists of runs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ... import _native
from ..._chains import Call, to_chain
from ...errors import UnsupportedViewError
from ._types import PullSegment, RecordedCopy, Shard, UnsupportedReshard

Box = Sequence[tuple[int, int]]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UnsupportedViewError as error:
        raise UnsupportedReshard(str(error)) from None


def intersect(box_a: Box, box_b: Box) -> list[tuple[int, int]] | None:
    if len(box_a) != len(box_b):
        raise ValueError(f"boxes of {len(box_a)} and {len(box_b)} dimensions cannot be intersected")
    shared = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box_a, box_b, strict=True)]
    return shared if all(low < high for low, high in shared) else None


def op_chain_to_box(op_chain: Sequence[Call], global_shape: Sequence[int]) -> list[tuple[int, int]]:
    """For chains of `narrow`, slices and `contiguous` alone. Bounds wrap and are clamped as in torch."""
    for name, args, _ in op_chain:
        items = [item for index in args for item in (index if isinstance(index, tuple) else [index])]
        if name not in ("narrow", "contiguous") and not (
            name == "__getitem__" and all(isinstance(i, slice) for i in items)
        ):
            raise UnsupportedReshard(f"{name}{args} does not keep every dimension in its place")
    with _refusing():
        # Such a chain still selects the same box after a copy.
        (offset, _), shape = to_chain([call for call in op_chain if call[0] != "contiguous"]).window(
            global_shape
        )
    return [(start, start + extent) for start, extent in zip(offset, shape, strict=True)]


def source_box(copy: RecordedCopy, global_shape: Sequence[int]) -> tuple[_native.Chain, Box]:
    with _refusing():
        chain = to_chain(copy.op_chain)
        (offset, extents), shape = chain.window(global_shape)
    if shape != list(copy.dest_shape):
        raise UnsupportedReshard(
            f"a view of shape {tuple(shape)} is copied to one of {tuple(copy.dest_shape)}"
        )
    return chain, [(start, start + extent) for start, extent in zip(offset, extents, strict=True)]


def plan_pull(
    copy: RecordedCopy, global_shape: Sequence[int], src_dtype: Any, elsize: int, shards: Sequence[Shard]
) -> list[PullSegment]:
    """Every shard gives its share, so a gap makes a short plan, and copies of a shard are each read."""
    if src_dtype != copy.dest_dtype:
        raise UnsupportedReshard(f"{copy.src_name!r} is {src_dtype}, and its destination {copy.dest_dtype}")
    chain, _ = source_box(copy, global_shape)
    runs = chain.runs(
        global_shape, copy.dest_stride, copy.dest_offset, [(s.shard_offset, s.shape) for s in shards]
    )
    return [
        PullSegment(
            shard.session, shard.addr + source * elsize, copy.param_name, target * elsize, length * elsize
        )
        for shard, shards_runs in zip(shards, runs, strict=True)
        for source, target, length in shards_runs
    ]


def paired_runs(
    overlap: Box,
    src_origin: Sequence[int],
    src_strides: Sequence[int],
    dst_origin: Sequence[int],
    dst_strides: Sequence[int],
) -> Iterator[tuple[int, int, int]]:
    """`(source element, destination element, length)` for a box that lies in two strided tensors."""

    def first(origin: Sequence[int], strides: Sequence[int]) -> int:
        return sum(
            (low - start) * stride for (low, _), start, stride in zip(overlap, origin, strides, strict=True)
        )

    dims = [
        (max(0, high - low), *strides)
        for (low, high), *strides in zip(overlap, src_strides, dst_strides, strict=True)
    ]
    return iter(_native.paired_runs(first(src_origin, src_strides), first(dst_origin, dst_strides), dims))
