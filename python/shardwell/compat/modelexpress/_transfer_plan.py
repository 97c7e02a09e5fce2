"""A whole model's runs, sorted by how ModelExpress's receiver would fetch them."""

import ctypes
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import _native
from ._slice_plan import intersect, plan_pull, source_box
from ._types import CaptureResult, PullSegment, RecordedCopy, Shard, UnsupportedReshard


@dataclass
class SourceInfo:
    global_shape: Sequence[int]
    dtype: Any
    elsize: int
    shards: Sequence[Shard]


@dataclass
class ConvertSource:
    """Its segments fill a row-major buffer of `src_dtype`, to be cast into that view of the parameter."""

    param_name: str
    dest_offset: int
    dest_shape: Sequence[int]
    dest_stride: Sequence[int]
    src_dtype: Any
    segments: list[PullSegment]


@dataclass
class FullPullSource:
    """Its segments fill a buffer with the whole source, from which `copies` are then made."""

    src_name: str
    global_shape: Sequence[int]
    dtype: Any
    elsize: int
    segments: list[PullSegment]
    copies: list[RecordedCopy]


@dataclass
class TransferPlan:
    segments: list[PullSegment] = field(default_factory=list)
    converts: list[ConvertSource] = field(default_factory=list)
    full_pulls: list[FullPullSource] = field(default_factory=list)
    unbounded_sources: list[str] = field(default_factory=list)
    fallback: list[str] = field(default_factory=list)
    exact_descriptor_count: int = 0
    exact_bytes: int = 0

    def bytes_planned(self) -> int:
        return sum(segment.nbytes for segment in self._all_segments())

    def descriptor_count(self) -> int:
        return len(self._all_segments())

    def descriptor_savings(self) -> int:
        return max(0, self.exact_descriptor_count - self.descriptor_count())

    def extra_wire_bytes(self) -> int:
        return max(0, self.bytes_planned() - self.exact_bytes)

    def sessions(self) -> set[str]:
        return {segment.session for segment in self._all_segments()}

    def _all_segments(self) -> list[PullSegment]:
        staged = [part.segments for part in self.converts] + [part.segments for part in self.full_pulls]
        return [segment for segments in (self.segments, *staged) for segment in segments]


def plan_transfer(
    capture: CaptureResult, sources: Mapping[str, SourceInfo], *, max_segments_per_copy: int | None = None
) -> TransferPlan:
    """Copies of a shard are read once, from each holder in turn. A source with a gap goes to `fallback`."""
    limit = max_segments_per_copy
    if limit is None:
        limit = int(os.environ.get("MX_RESHARD_MAX_SEGMENTS_PER_COPY", "").strip() or 64)
    if limit < 1:
        raise ValueError(f"the limit of segments for a copy must be at least 1, not {limit}")
    plan = TransferPlan(fallback=list(capture.unsupported))
    by_source: dict[str, list[RecordedCopy]] = {}
    for copy in capture.copies:
        by_source.setdefault(copy.src_name, []).append(copy)
    for turn, (name, copies) in enumerate(by_source.items()):
        try:
            if name not in sources or name in capture.unsupported:
                raise UnsupportedReshard
            _add(plan, name, copies, _without_copies(sources[name], turn), limit)
        except UnsupportedReshard:
            plan.fallback += [] if name in capture.unsupported else [name]
    return plan


def _without_copies(source: SourceInfo, turn: int) -> SourceInfo:
    holders: dict[Any, list[Shard]] = {}
    for shard in source.shards:
        holders.setdefault((tuple(shard.shard_offset), tuple(shard.shape)), []).append(shard)
    chosen = [same[(turn + position) % len(same)] for position, same in enumerate(holders.values())]
    return dataclasses.replace(source, shards=chosen)


def _add(plan: TransferPlan, name: str, copies: list[RecordedCopy], source: SourceInfo, limit: int) -> None:
    def runs(copy: RecordedCopy) -> list[PullSegment]:
        if not _covers(source.shards, source_box(copy, source.global_shape)[1]):
            raise UnsupportedReshard
        if copy.dest_dtype != source.dtype:
            copy = dataclasses.replace(
                copy, dest_offset=0, dest_stride=_row_major(copy.dest_shape), dest_dtype=source.dtype
            )
        return plan_pull(copy, source.global_shape, source.dtype, source.elsize, source.shards)

    exact, shape = [runs(copy) for copy in copies], source.global_shape
    plan.exact_descriptor_count += sum(map(len, exact))
    plan.exact_bytes += sum(segment.nbytes for segments in exact for segment in segments)
    if max(map(len, exact)) > limit:
        by_rows = all(list(shard.shape[1:]) == list(shape[1:]) for shard in source.shards)
        if by_rows and _covers(source.shards, [(0, extent) for extent in shape]):
            whole = RecordedCopy(name, (), name, 0, shape, _row_major(shape), source.dtype)
            plan.full_pulls.append(
                FullPullSource(name, shape, source.dtype, source.elsize, runs(whole), copies)
            )
            return
        plan.unbounded_sources.append(name)
    for copy, segments in zip(copies, exact, strict=True):
        if copy.dest_dtype == source.dtype:
            plan.segments += segments
        else:
            place = copy.dest_offset, copy.dest_shape, copy.dest_stride
            plan.converts.append(ConvertSource(copy.param_name, *place, source.dtype, segments))


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _covers(shards: Sequence[Shard], box: Sequence[tuple[int, int]]) -> bool:
    spans = ([(start, start + n) for start, n in zip(s.shard_offset, s.shape, strict=True)] for s in shards)
    shared = [part for part in (intersect(span, box) for span in spans) if part is not None]
    places = [
        (
            [low - base for (low, _), (base, _) in zip(part, box, strict=True)],
            [high - low for low, high in part],
        )
        for part in shared
    ]
    return _native.tiles([high - low for low, high in box], places)


@dataclass(slots=True)
class ReadDescriptor:
    session: str
    src_addr: int
    dst_addr: int
    nbytes: int


class InMemoryReferenceTransport:
    """For tests: every session is this process."""

    def __init__(self) -> None:
        self.bytes_moved = self.reads_issued = 0

    def read(self, descriptors: Sequence[ReadDescriptor]) -> None:
        for read in descriptors:
            ctypes.memmove(read.dst_addr, read.src_addr, read.nbytes)
            self.bytes_moved, self.reads_issued = self.bytes_moved + read.nbytes, self.reads_issued + 1


def execute_transfer(
    plan: TransferPlan, resolve_param_ptr: Callable[[str], int], transport: Any
) -> dict[str, Any]:
    """Sends the plan's `segments`. Its `converts` and `full_pulls` are left to the caller."""
    starts = {
        name: resolve_param_ptr(name) for name in {segment.param_name: None for segment in plan.segments}
    }
    reads = [
        ReadDescriptor(s.session, s.src_addr, starts[s.param_name] + s.dst_byte, s.nbytes)
        for s in plan.segments
    ]
    transport.read(reads)
    return {
        "segments": len(reads),
        "bytes": sum(read.nbytes for read in reads),
        "fallback": list(plan.fallback),
    }
