"""A distributed store for tensors.

`open()` gives a store inside this process, and `connect()` joins a cluster. `shardwell.aio` has both for
asyncio, and `shardwell.direct` moves memory between processes with no store.
"""

from . import _native
from ._capture import LoadPlan, capture
from ._events import Event, Events, Location
from ._kv import KVCache, KVGroup, KVLoad
from ._lease import Lease
from ._parallel import Axis, Shard, dp, ep, pp, tp
from ._reports import Latency, PartStat, ShardStat, Stat, Statistics, TensorSpec, Traffic, VersionInfo
from ._routing import HostPrefix, Route
from ._staged import StagedWrite
from ._state import BlockFP8
from ._store import Store, connect, open
from ._weights import Version
from .errors import (
    AbortedError,
    AccessDeniedError,
    ClosedError,
    ConflictError,
    IncompatibleError,
    IncompleteError,
    InvalidArgumentError,
    LeaseExpiredError,
    NoSpaceError,
    NotFoundError,
    OutcomeUnknownError,
    OverQuotaError,
    ShardwellError,
    StaleError,
    UnavailableError,
    UnsupportedViewError,
)

__version__ = _native.VERSION

__all__ = [
    "AbortedError",
    "AccessDeniedError",
    "Axis",
    "BlockFP8",
    "ClosedError",
    "ConflictError",
    "Event",
    "Events",
    "HostPrefix",
    "IncompatibleError",
    "IncompleteError",
    "InvalidArgumentError",
    "KVCache",
    "KVGroup",
    "KVLoad",
    "Latency",
    "Lease",
    "LeaseExpiredError",
    "LoadPlan",
    "Location",
    "NoSpaceError",
    "NotFoundError",
    "OutcomeUnknownError",
    "OverQuotaError",
    "PartStat",
    "Route",
    "Shard",
    "ShardStat",
    "ShardwellError",
    "StagedWrite",
    "StaleError",
    "Stat",
    "Statistics",
    "Store",
    "TensorSpec",
    "Traffic",
    "UnavailableError",
    "UnsupportedViewError",
    "Version",
    "VersionInfo",
    "capture",
    "connect",
    "dp",
    "ep",
    "open",
    "pp",
    "tp",
]
