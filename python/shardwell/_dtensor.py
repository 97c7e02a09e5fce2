"""Reads a torch DTensor's place in its whole off its placements."""

import functools
import sys
import zlib
from typing import Any

from ._parallel import Shard
from .errors import InvalidArgumentError


def is_dtensor(value: object) -> bool:
    # A program that has not imported the module has none of its tensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shard(name: str, tensor: Any) -> Shard | None:
    """This rank's part, or None if it is not in the tensor's mesh."""
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise InvalidArgumentError(f"tensor {name!r} is {placement}; redistribute it first")
        if not placement.is_replicate():
            cuts[placement.dim].append(
                (coordinate[axis], mesh.size(axis), getattr(placement, "split_factor", 1))
            )
    local = tensor.detach().to_local()
    spans = [_span(extent, tuple(cut)) for extent, cut in zip(tensor.shape, cuts, strict=True)]
    if [span and span[1] for span in spans] != list(local.shape):
        raise InvalidArgumentError(
            f"under {tensor.placements} a rank's part of tensor {name!r} is not one box"
        )
    return Shard(local, full_shape=tuple(tensor.shape), offset=[span[0] for span in spans if span])


def has_turn(name: str, tensor: Any) -> bool | None:
    """Whether this rank should write its part, or None if no other has it. Names spread the turns."""
    mesh, turn = tensor.device_mesh, zlib.crc32(name.encode(errors="replace"))
    axes = [
        axis for axis, place in enumerate(tensor.placements) if place.is_replicate() and mesh.size(axis) > 1
    ]
    for axis in axes:
        turn, chosen = divmod(turn, mesh.size(axis))
        if mesh.get_coordinate()[axis] != chosen:
            return False
    return True if axes else None


@functools.lru_cache(maxsize=4096)
def _span(extent: int, cuts: tuple[tuple[int, int, int], ...]) -> tuple[int, int] | None:
    """The start and length of what the cuts leave of a dimension, or None if that has gaps.

    Each is a rank, a number of ranks, and a number of stripes of which every rank takes its chunk. There are
    several stripes where FSDP shards a dimension that tensor parallelism has already split.
    """
    runs = [range(extent)]
    for rank, ranks, stripes in cuts:
        positions = range(sum(map(len, runs)))
        taken = [_chunk(_chunk(positions, stripe, stripes), rank, ranks) for stripe in range(stripes)]
        runs = [piece for wanted in taken for piece in _pick(runs, wanted) if piece]
    length = sum(map(len, runs))
    return (
        (0, 0) if not runs else (runs[0].start, length) if runs[-1].stop - runs[0].start == length else None
    )


def _chunk(whole: range, rank: int, ranks: int) -> range:
    size = -(-len(whole) // ranks)
    return whole[rank * size : (rank + 1) * size]


def _pick(runs: list[range], wanted: range) -> list[range]:
    """The parts of runs that, laid end to end, are at the wanted positions."""
    pieces, start = [], 0
    for run in runs:
        pieces.append(run[max(0, wanted.start - start) : max(0, wanted.stop - start)])
        start += len(run)
    return pieces
