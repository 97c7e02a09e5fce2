"""LMCache's KV formats, layer groups and staging buffer, in one module. It needs torch."""

from ._context import GPUCacheContext, _TempGPUBuffer
from ._formats import EngineKVFormat, EngineType
from ._groups import EngineGroupInfo, KVLayerGroupsManager

__all__ = [
    "EngineGroupInfo",
    "EngineKVFormat",
    "EngineType",
    "GPUCacheContext",
    "KVLayerGroupsManager",
    "_TempGPUBuffer",
]
