"""The native layout's groups, under LMCache's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ... import _native
from ..._kv import nested
from ..._views import torch_dtype
from ._formats import KV_SIZES, EngineKVFormat, layout_of

_T = TypeVar("_T")


@dataclass(frozen=True)
class EngineGroupInfo:
    engine_group_id: int
    layer_indices: Sequence[int] = ()
    tokens_per_block: int = 0
    sw_size_tokens: int = -1
    extra_object_group_tag: int = 0
    recurrent_state: bool = False


class ShapeDesc(NamedTuple):
    kv_size: int
    nl: int
    nb: int
    bs: int
    nh: int
    hs: int
    element_size: int
    block_stride_elems: int


class KernelGroup:
    def __init__(self, described: tuple[list[int], int, int, int | None, str, str, list[int], int]) -> None:
        self.layer_indices, self.engine_group_idx, self.tokens_per_block, window = described[:4]
        format, dtype, (blocks, slots, heads, width), stride = described[4:]
        self.engine_kv_format, self.dtype = EngineKVFormat[format], torch_dtype(dtype)
        self.num_layers, self.sw_size_tokens = len(self.layer_indices), window or -1
        self.slots_per_block, self.hidden_dim_size = slots, heads * width
        kv_size, size = KV_SIZES[self.engine_kv_format], self.dtype.itemsize
        self.shape_desc = ShapeDesc(
            kv_size, self.num_layers, blocks, slots, heads, width, size, stride // size
        )


class ObjectGroup(NamedTuple):
    kernel_group_indices: list[int]
    sw_size_chunks: int


def pick(items: Sequence[_T], index: int, name: str) -> _T:
    if not 0 <= index < len(items):
        raise ValueError(f"Invalid {name} {index}: there are {len(items)}")
    return items[index]


class KVLayerGroupsManager:
    def __init__(
        self,
        kv_caches: Any,
        engine_kv_formats: Sequence[Any],
        engine_group_infos: Sequence[EngineGroupInfo] = (),
        lmcache_tokens_per_chunk: int = 256,
        separate_object_groups: bool = False,
    ) -> None:
        def given(number: int) -> int | None:
            return number if number > 0 else None

        groups = [
            (
                i.engine_group_id,
                i.layer_indices,
                given(i.tokens_per_block),
                given(i.sw_size_tokens),
                i.extra_object_group_tag,
                i.recurrent_state,
            )
            for i in engine_group_infos
        ]
        items = [[layout_of(tensor) for tensor in item] for item in nested(kv_caches)]
        formats = [EngineKVFormat(format).name for format in engine_kv_formats]
        self._chunk, self._whole_windows = lmcache_tokens_per_chunk, False
        self._layout = _native.KvLayout(items, formats, groups, self._chunk, separate_object_groups)
        self.kernel_groups = [KernelGroup(group) for group in self._layout.kernel_groups()]
        self.object_groups = [ObjectGroup(members, n or -1) for members, n in self._layout.object_groups()]
        self.num_kernel_groups, self.num_object_groups = len(self.kernel_groups), len(self.object_groups)
        self.num_blocks = self.kernel_groups[0].shape_desc.nb
        named, found = (
            [sorted(i.layer_indices) for i in engine_group_infos],
            [g.layer_indices for g in self.kernel_groups],
        )
        if named and named != found:
            raise ValueError(f"the infos name layers {named}, but the kernel groups are {found}")

    def enable_full_sw_kv(self) -> None:
        """Makes staging hold whole chunks, also of layers with a shorter window."""
        self._whole_windows = True

    def calculate_num_blocks(self, kernel_group_idx: int, num_tokens: int) -> int:
        return num_tokens // pick(self.kernel_groups, kernel_group_idx, "kernel_group_idx").tokens_per_block
