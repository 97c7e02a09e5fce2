"""Which bytes of one storage each of several strided views covers. Importing this needs torch."""

from collections.abc import Sequence
from typing import Any

import torch


def byte_range(view: Any) -> range:
    """From the view's first byte in its storage to its last."""
    if view.numel() == 0:
        return range(0)
    first = view.storage_offset()
    last = first + sum((n - 1) * stride for n, stride in zip(view.shape, view.stride(), strict=True))
    return range(first * view.itemsize, (last + 1) * view.itemsize)


def _runs(view: Any) -> tuple[Any, Any]:
    """The starts and ends of a view's contiguous runs, in bytes."""
    starts, length = torch.full([min(view.numel(), 1)], view.storage_offset(), device="cpu"), 1
    for stride, count in sorted(zip(view.stride(), view.shape, strict=True)):
        if stride == length and len(starts) == 1:
            length *= count
        else:
            starts = (torch.arange(count, device="cpu")[:, None] * stride + starts).flatten()
    return starts * view.itemsize, (starts + length) * view.itemsize


class Cells:
    """Cuts a storage wherever a run of some view begins or ends, so that each view is a set of cells."""

    def __init__(self, views: Sequence[Any]) -> None:
        self._edges = torch.cat([edges for view in views for edges in _runs(view)]).unique()

    def table(self, value: int) -> Any:
        """A number for each cell."""
        return self._edges.new_full(self._edges.shape, value)

    def of(self, view: Any) -> Any:
        """The cells of one of the views. A cell repeats where the view overlaps itself."""
        first, end = (torch.searchsorted(self._edges, edges) for edges in _runs(view))
        counts = end - first
        shifts = (end - counts.cumsum(0)).repeat_interleave(counts)
        return shifts + torch.arange(len(shifts), device="cpu")

    def as_rows(self, cells: Any) -> list[tuple[int, int, int, int]]:
        """The cells as sets of evenly spaced rows: the first byte, the count, the spacing and the length."""
        cells, sets = cells.unique(), list[tuple[int, int, int, int]]()
        for start, end in zip(self._edges[cells].tolist(), self._edges[cells + 1].tolist(), strict=True):
            first, count, spacing, length = sets[-1] if sets else (0, 0, 0, 0)
            if length == end - start and (count == 1 or start == first + count * spacing):
                sets[-1] = first, count + 1, (start - first) // count, length
            else:
                sets.append((start, 1, 0, end - start))
        return sets
