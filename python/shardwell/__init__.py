"""A distributed store for tensors.

`open()` gives a store inside this process, and `connect()` joins a cluster. `shardwell.aio` has both for
asyncio.
"""

from . import _native
from ._lease import Lease
from ._parallel import Axis, Shard, dp, ep, pp, tp
from ._reports import PartStat, ShardStat, Stat, Traffic
from ._staged import StagedWrite
from ._store import Store, connect, open
from .errors import (
    ClosedError,
    ConflictError,
    IncompatibleError,
    IncompleteError,
    InvalidArgumentError,
    LeasedError,
    LeaseExpiredError,
    NoSpaceError,
    NotFoundError,
    OutcomeUnknownError,
    ShardwellError,
    UnavailableError,
)

__version__ = _native.VERSION

__all__ = [
    "Axis",
    "ClosedError",
    "ConflictError",
    "IncompatibleError",
    "IncompleteError",
    "InvalidArgumentError",
    "Lease",
    "LeaseExpiredError",
    "LeasedError",
    "NoSpaceError",
    "NotFoundError",
    "OutcomeUnknownError",
    "PartStat",
    "Shard",
    "ShardStat",
    "ShardwellError",
    "StagedWrite",
    "Stat",
    "Store",
    "Traffic",
    "UnavailableError",
    "connect",
    "dp",
    "ep",
    "open",
    "pp",
    "tp",
]
