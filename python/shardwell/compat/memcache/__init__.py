"""MemCache's Python API. `shardwell run` offers this module under the name `memcache_hybrid`."""

from ._codes import Direction
from ._config import LocalConfig, MetaConfig
from ._objects import KeyInfo, ReplicateConfig
from ._service import MetaService
from ._transfers import DistributedObjectStore

__all__ = [
    "AUTO",
    "G2H",
    "G2L",
    "H2G",
    "L2G",
    "DistributedObjectStore",
    "KeyInfo",
    "LocalConfig",
    "MetaConfig",
    "MetaService",
    "ReplicateConfig",
]

L2G, G2L, G2H, H2G, AUTO = Direction
