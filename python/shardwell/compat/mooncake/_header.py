"""The 304 bytes that Mooncake keeps in front of a tensor's elements."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import InvalidArgumentError

SIZE = 304
KINDS = ("dp", "tp", "ep", "pp")

_MAGIC = 0x4D4F4F4E
_MAX_DIMS = 8
_FIXED = struct.Struct("<IHHiiIIQQ8q8qII")
_AXIS = struct.Struct("<6iq")
# In the order of their codes.
_ITEM_SIZES = {
    "float32": 4,
    "float64": 8,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "bool": 1,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
_DTYPES = list(_ITEM_SIZES)


class HeaderAxis(NamedTuple):
    kind: str
    rank: int
    size: int
    split_dim: int | None = None
    label: int = 0
    """The expert or stage."""


class Header(NamedTuple):
    dtype: str
    full_shape: Sequence[int]
    shape: Sequence[int]
    axes: Sequence[HeaderAxis] = ()
    data_offset: int = SIZE

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * _ITEM_SIZES[self.dtype]

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) * _ITEM_SIZES[self.dtype] for dim in range(len(self.shape))]

    def pack(self) -> bytes:
        if self.dtype not in _ITEM_SIZES or len(self.shape) > _MAX_DIMS:
            raise InvalidArgumentError(
                f"Mooncake's format has no {self.dtype} in {len(self.shape)} dimensions"
            )
        unused = [-1] * (_MAX_DIMS - len(self.shape))
        start = (_MAGIC, 1, SIZE, _DTYPES.index(self.dtype), len(self.shape), bool(self.axes), 0, SIZE)
        try:
            packed = _FIXED.pack(
                *start, self.data_size, *self.full_shape, *unused, *self.shape, *unused, len(self.axes), 0
            )
            for position, (kind, rank, size, dim, label) in enumerate(self.axes):
                split_dim, extent = (-1, 0) if dim is None else (dim, self.shape[dim])
                packed += _AXIS.pack(KINDS.index(kind), position, rank, size, split_dim, label, extent)
        except struct.error as error:
            raise InvalidArgumentError(f"a number does not fit Mooncake's header: {error}") from None
        return packed.ljust(SIZE, b"\0")


def parse(start: bytes | memoryview, object_size: int) -> Header:
    """Reads the header at the start of an object of `object_size` bytes."""
    _require(min(len(start), object_size) >= SIZE)
    magic, version, size, code, ndim, layout, flags, offset, data_size, *rest = _FIXED.unpack_from(start)
    _require((magic, version, size, flags) == (_MAGIC, 1, SIZE, 0) and layout in (0, 1))
    _require(0 <= code < len(_DTYPES) and 0 <= ndim <= _MAX_DIMS and rest[16] <= len(KINDS))
    axes = []
    for position in range(rest[16]):
        kind, _, rank, ranks, dim, label, _ = _AXIS.unpack_from(start, _FIXED.size + position * _AXIS.size)
        _require(0 <= kind < len(KINDS) and 0 <= rank < ranks and -1 <= dim < ndim)
        axes.append(HeaderAxis(KINDS[kind], rank, ranks, None if dim < 0 else dim, label))
    header = Header(_DTYPES[code], rest[:ndim], rest[8 : 8 + ndim], axes, offset)
    _require(min((0, *header.full_shape, *header.shape)) == 0 and SIZE <= offset <= object_size)
    _require(data_size == object_size - offset == header.data_size)
    # An empty tensor's other extents are not bounded by its size.
    _require(math.prod(max(extent, 1) for extent in header.shape) < 1 << 52)
    return header


def _require(condition: bool) -> None:
    if not condition:
        raise InvalidArgumentError("the bytes are not a tensor in Mooncake's format")
