from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._chains import Call


class UnsupportedReshard(NotImplementedError):
    """A loader does something that cannot be planned as copies of boxes."""


class IncompleteRefit(RuntimeError):
    """A refit would leave too much of the model as it was."""


@dataclass
class RecordedCopy:
    """The offset and strides count elements."""

    src_name: str
    op_chain: Sequence[Call]
    param_name: str
    dest_offset: int
    dest_shape: Sequence[int]
    dest_stride: Sequence[int]
    dest_dtype: Any


@dataclass
class CaptureResult:
    copies: list[RecordedCopy] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    unattributed: int = 0
    unsupported_reasons: dict[str, str] = field(default_factory=dict)


@dataclass
class Shard:
    """A box of a tensor, stored row-major from `addr` at the endpoint `session`."""

    shard_offset: Sequence[int]
    shape: Sequence[int]
    session: str
    addr: int
    elsize: int
    digest: Any = None


@dataclass(slots=True)
class PullSegment:
    session: str
    src_addr: int
    param_name: str
    dst_byte: int
    nbytes: int
