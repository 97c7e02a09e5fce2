"""Where a rank stands in a parallel layout, and what it holds or wants."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .errors import InvalidArgumentError


@dataclass(frozen=True)
class Axis:
    """One rank's place along one axis of a parallel layout.

    With a `dim` the axis splits the tensor as `torch.chunk` does. Without one it tells whole tensors apart:
    copies under `dp` and `tp`, different experts under `ep`, different stages under `pp`.
    """

    kind: Literal["dp", "tp", "ep", "pp"]
    rank: int
    size: int
    dim: int | None = None


def tp(rank: int, size: int, dim: int | None) -> Axis:
    """A tensor-parallel rank. `dim` is None for a tensor that every rank holds whole."""
    return Axis("tp", rank, size, dim)


def dp(rank: int, size: int, dim: int | None = None) -> Axis:
    """A data-parallel rank. Give `dim` if the ranks shard the tensor, as in FSDP."""
    return Axis("dp", rank, size, dim)


def ep(rank: int, size: int, dim: int | None = None) -> Axis:
    """An expert-parallel rank. Give `dim` if the experts are stacked in one tensor."""
    return Axis("ep", rank, size, dim)


def pp(rank: int, size: int, dim: int | None = None) -> Axis:
    """A pipeline stage. Give `dim` if the layers are stacked in one tensor."""
    return Axis("pp", rank, size, dim)


class Shard:
    """One rank's part of a tensor, to put, to publish, or to pull into.

    `full_shape` is needed when the split is uneven. `offset`, the index of the part's first element, is
    needed when the split does not follow the axes.
    """

    def __init__(
        self,
        tensor: Any,
        *axes: Axis,
        full_shape: Sequence[int] | None = None,
        offset: Sequence[int] | None = None,
    ) -> None:
        if not all(isinstance(axis, Axis) for axis in axes):
            raise TypeError("a Shard takes a tensor and then axes, as in Shard(tensor, tp(0, 4, dim=1))")
        self.tensor = tensor
        self.axes = axes
        self.full_shape = full_shape
        self.offset = offset


Selection: TypeAlias = Axis | slice | tuple[Axis | slice, ...] | None
_LARGEST_INDEX = 2**63 - 1


def split_selection(select: Selection) -> tuple[list[Axis], list[tuple[int | None, int | None]]]:
    """Sorts a selection into its axes and the bounds of its slices."""
    axes, bounds = [], []
    for part in select if isinstance(select, tuple) else () if select is None else (select,):
        if isinstance(part, Axis):
            axes.append(part)
        elif not isinstance(part, slice):
            raise TypeError(f"a selection is made of axes and slices, not {type(part).__name__}")
        elif part.step not in (None, 1):
            raise InvalidArgumentError(f"a slice cannot have a step of {part.step}")
        else:
            bounds.append((clamp_index(part.start), clamp_index(part.stop)))
    return axes, bounds


def clamp_index(index: int | None) -> int | None:
    return None if index is None else max(-_LARGEST_INDEX, min(operator.index(index), _LARGEST_INDEX))
