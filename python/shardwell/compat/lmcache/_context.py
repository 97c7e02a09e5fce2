"""Staging slots for packed chunks, and the context that holds them with an engine's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._kv import nested
from ._formats import BACKENDS, MLA, EngineType, detect, spell
from ._groups import EngineGroupInfo, KVLayerGroupsManager, pick


class _TempGPUBuffer:
    def __init__(
        self,
        kv_layer_groups_manager: KVLayerGroupsManager,
        lmcache_tokens_per_chunk: int,
        device: Any,
        max_batch_size: int = 4,
    ) -> None:
        manager = self._manager = kv_layer_groups_manager
        if lmcache_tokens_per_chunk != manager._chunk:
            raise ValueError(
                f"the manager's chunk has {manager._chunk} tokens, not {lmcache_tokens_per_chunk}"
            )
        if max_batch_size < 1:
            raise ValueError(f"max_batch_size cannot be {max_batch_size}")
        self.max_batch_size, self._places = max_batch_size, manager._layout.staging(manager._whole_windows)
        self._slot_bytes = max(end for _, end, _ in self._places)
        self.buffer = torch.empty(max_batch_size * self._slot_bytes, dtype=torch.uint8, device=device)

    def get_temp_kernel_group_buffer(self, batch_idx: int, kernel_group_idx: int) -> Any:
        slot, (start, end, shape) = (
            self._slot(batch_idx),
            pick(self._places, kernel_group_idx, "kernel_group_idx"),
        )
        return slot[start:end].view(self._manager.kernel_groups[kernel_group_idx].dtype).view(shape)

    def get_temp_object_group_buffer(self, batch_idx: int, object_group_idx: int) -> Any:
        slot = self._slot(batch_idx)
        members = pick(self._manager.object_groups, object_group_idx, "object_group_idx").kernel_group_indices
        return slot[self._places[members[0]][0] : self._places[members[-1]][1]]

    def get_kernel_group_shape_dtype(self, num_tokens: int, kernel_group_idx: int) -> tuple[Any, Any]:
        _, _, (parts, layers, slots, width) = pick(self._places, kernel_group_idx, "kernel_group_idx")
        chunks, rest = divmod(num_tokens, self._manager._chunk)
        if rest or chunks < 0:
            raise ValueError(
                f"num_tokens ({num_tokens}) must be a multiple of the chunk ({self._manager._chunk})"
            )
        return torch.Size((parts, layers, slots * chunks, width)), self._manager.kernel_groups[
            kernel_group_idx
        ].dtype

    def get_cache_size_per_token(self) -> int:
        return self._slot_bytes // self._manager._chunk

    def _slot(self, batch_idx: int) -> Any:
        return self.buffer.narrow(
            0, pick(range(self.max_batch_size), batch_idx, "batch_idx") * self._slot_bytes, self._slot_bytes
        )


def _opened(handles: Any) -> Any:
    return [_opened(item) for item in handles] if isinstance(handles, list | tuple) else handles.to_tensor()


class GPUCacheContext:
    def __init__(
        self,
        kv_caches: Sequence[Any],
        lmcache_tokens_per_chunk: int = 256,
        layout_hints: Mapping[str, Any] | None = None,
        engine_group_infos: Sequence[EngineGroupInfo] = (),
        engine_type: EngineType = EngineType.VLLM,
        separate_object_groups: bool = False,
        full_sw_kv: bool = False,
    ) -> None:
        self._handles, chunk = (
            [handle for item in nested(kv_caches) for handle in item],
            lmcache_tokens_per_chunk,
        )
        self.kv_tensors, formats = detect(_opened(kv_caches), engine_type, layout_hints or {})
        manager = KVLayerGroupsManager(
            self.kv_tensors, formats, engine_group_infos, chunk, separate_object_groups
        )
        if full_sw_kv:
            manager.enable_full_sw_kv()
        tensors, layers = [t for item in nested(self.kv_tensors) for t in item], manager._layout.layers()
        self.kv_layer_groups_manager, self.device = manager, tensors[0].device
        if any(tensor.device != self.device for tensor in tensors):
            raise ValueError("the KV tensors must all be on one device")
        self.num_layers, self.num_blocks = len(layers), manager.num_blocks
        self.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        def pointers(members: list[int]) -> Any:
            # Each tensor once, with the first of every layer before the second.
            positions = dict.fromkeys(
                n for part in zip(*(layers[m] for m in members), strict=True) for n in part
            )
            return torch.tensor(
                [tensors[n].data_ptr() for n in positions], dtype=torch.long, device=self.device
            )

        self._pointers = [pointers(group.layer_indices) for group in manager.kernel_groups]
        staging = _TempGPUBuffer(manager, chunk, self.device)
        self.max_batch_size, self.cache_size_per_token = (
            staging.max_batch_size,
            staging.get_cache_size_per_token,
        )
        self.get_temp_kernel_group_buffer = staging.get_temp_kernel_group_buffer
        self.get_temp_object_group_buffer = staging.get_temp_object_group_buffer
        self.get_kernel_group_shape_dtype = staging.get_kernel_group_shape_dtype

    def get_kernel_group_kv_pointers(self, kernel_group_idx: int) -> Any:
        return pick(self._pointers, kernel_group_idx, "kernel_group_idx")

    def calculate_num_blocks(self, num_tokens: int, kernel_group_idx: int) -> int:
        return self.kv_layer_groups_manager.calculate_num_blocks(kernel_group_idx, num_tokens)

    def close(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()
        while self._handles:
            getattr(self._handles.pop(0), "close", lambda: None)()

    def report_status(self) -> dict[str, Any]:
        return {
            "num_layers": self.num_layers,
            "num_blocks": self.num_blocks,
            "cache_size_per_token": self.cache_size_per_token(),
            "kernel_groups": [self._report(n) for n in range(self.kv_layer_groups_manager.num_kernel_groups)],
        }

    def _report(self, number: int) -> dict[str, Any]:
        manager = self.kv_layer_groups_manager
        group, objects = manager.kernel_groups[number], manager.object_groups
        format, (_, layers, blocks, slots, heads, width, _, _) = group.engine_kv_format, group.shape_desc
        sizes = {"NL": layers, "NB": blocks, "BS": slots, "NBBS": blocks * slots, "NH": heads, "CS": width}
        sizes["HS"] = width // 2 if format.name.endswith("TWO_HS") else width
        return {
            "kernel_group_idx": number,
            "engine_group_idx": group.engine_group_idx,
            "object_group_idx": next(n for n, o in enumerate(objects) if number in o.kernel_group_indices),
            "num_layers": layers,
            "layer_indices": list(group.layer_indices),
            "tokens_per_block": group.tokens_per_block,
            "slots_per_block": slots,
            "dtype": str(group.dtype),
            "is_mla": MLA[format],
            "engine_kv_format": format.name,
            "engine_kv_shape": spell(format, {}),
            "engine_kv_concrete_shape": spell(format, sizes),
            "attention_backend": BACKENDS[format],
        }
