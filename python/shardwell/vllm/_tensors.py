"""Describes a worker's KV tensors to the store."""

import math
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

from .. import _native
from .._views import View, view_of
from ._support import Group, refuse

# A head's keys and values stay side by side, so that a page is one run of bytes.
_FORMAT = "NL_X_NB_BS_NH_HS"
# Other engines have them apart, and so has what is stored for all.
_SHARED_FORMAT = "NL_X_NB_BS_NH_CS"


class Tensors:
    """A worker's layers. A group has one block table for each way in which kernels split its blocks."""

    def __init__(
        self,
        config: Any,
        blocks: int,
        groups: list[Group],
        chunk: int,
        by_name: dict[str, Any],
        copies: int,
        is_shared: bool,
        fp8: bool,
    ) -> None:
        """`copies` is how many neighbouring ranks have the same KV. Shared KV is stored for any engine."""
        tables: dict[tuple[int, int], list[int]] = {}
        views: list[list[View]] = []
        kinds, names, sizes = [], [], [0] * len(groups)
        self._pages: list[Any] = []
        for number, group in enumerate(groups):
            # Layers that share another's cache come again under their own names.
            for name in {by_name[name].data_ptr(): name for name in group.specs}.values():
                spec = group.specs[name]
                pages, split = _as_pages(name, by_name[name], spec, blocks)
                tables.setdefault((number, split), []).append(len(views))
                views.append([view_of(pages.view(spec.dtype) if is_shared or fp8 else pages, writable=True)])
                self._pages.append(pages)
                # It counts for hand-overs too, or KV that builds on rounded KV would reach the plain keys.
                kinds.append((name, group.block_tokens, _kind(spec, config) + ("fp8",) * fp8))
                names.append(name)
                sizes[number] += pages.numel()
        self.size = max(sizes)
        self._tables = list(tables)
        rank, ranks = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
        self._copies, self._copy = copies, rank % copies

        backends = [backend.full_cls_name() for backend in get_current_attn_backends(config, names)]
        # The CPU's attention kernels arrange a page to suit the instruction set.
        processor = torch.backends.cpu.get_cpu_capability() if current_platform.is_cpu() else ""
        engine_groups = [
            (table, layers, groups[number].block_tokens // split, groups[number].window, 0, False)
            for table, ((number, split), layers) in enumerate(tables.items())
        ]
        self._ranks = rank // self._copies, ranks // self._copies
        options = [_SHARED_FORMAT if is_shared else _FORMAT], chunk, 1, engine_groups, *self._ranks
        layout = _native.SHARED_MODEL_PREFIX if is_shared else repr((kinds, backends, processor))
        self.cache = _native.KvCache(layout, views, options, fp8)
        self.positions = {name: position for position, name in enumerate(names)}
        self._layer_tables = {
            layer: table for table, layers in enumerate(tables.values()) for layer in layers
        }
        self._config, self._kinds, self._processor = config, kinds, processor

    def expose(self, endpoint: _native.Endpoint, is_offered: bool) -> _native.PagedCache:
        """Layers that lie in one allocation share a region, so that a peer maps it once."""
        buffers: dict[int, View] = {}
        layers = []
        for position, (pages, kind) in enumerate(zip(self._pages, self._kinds, strict=True)):
            storage = pages.untyped_storage()
            whole = pages.as_strided([storage.nbytes()], [1], 0)
            buffers.setdefault(storage.data_ptr(), view_of(whole, writable=True))
            # Each layer stands alone, so the engines may have other pipeline stages.
            backends = [
                backend.full_cls_name() for backend in get_current_attn_backends(self._config, kind[:1])
            ]
            place = (
                list(buffers).index(storage.data_ptr()),
                pages.storage_offset(),
                pages.shape,
                pages.stride(),
            )
            layers.append((repr((kind, backends, self._processor)), self._layer_tables[position], *place))
        return _native.PagedCache(endpoint, list(buffers.values()), layers, self._ranks, is_offered)

    def tables(self, by_group: list[list[int]]) -> list[list[int]]:
        """Turns the scheduler's blocks into the kernels'."""
        return [
            by_group[group]
            if split == 1
            else [
                -1 if block < 0 else block * split + part
                for block in by_group[group]
                for part in range(split)
            ]
            for group, split in self._tables
        ]

    def own_share(self, by_group: list[list[int]], chunks: int) -> list[list[int]]:
        """Ranks that have the same heads take turns at saving chunks."""
        if self._copies == 1:
            return by_group
        return [
            [
                block if at * chunks // len(table) % self._copies == self._copy else -1
                for at, block in enumerate(table)
            ]
            for table in by_group
        ]


def _as_pages(name: str, tensor: Any, spec: Any, blocks: int) -> tuple[Any, int]:
    """The layer as blocks, slots, heads and bytes, and how many such blocks make one of the scheduler's."""
    split = len(tensor) // blocks
    page_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    if tensor.dim() != 4 or len(tensor) != split * blocks or split * page_bytes != spec.real_page_size_bytes:
        refuse(
            f"the KV tensor of {name}, whose shape {tuple(tensor.shape)} is not that of its {blocks} pages"
        )
    return tensor.view(torch.uint8).transpose(1, 2), split


def _kind(spec: Any, config: Any) -> tuple[Any, ...]:
    """What a layer's bytes mean. Only plain heads mean the same at every tensor-parallel size."""
    kind = (type(spec).__name__, getattr(spec, "dtype", None), getattr(spec, "dtypes", None))
    if not isinstance(spec, AttentionSpec):
        return (*kind, config.parallel_config.tensor_parallel_size)
    is_plain = spec.num_head_slots is None and spec.kv_quant_mode in (
        KVQuantMode.NONE,
        KVQuantMode.FP8_PER_TENSOR,
    )
    return (*kind, spec.kv_quant_mode.name, None if is_plain else config.parallel_config.tensor_parallel_size)
