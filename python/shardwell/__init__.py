"""A distributed store for tensors.

`open()` gives a store inside this process, and `connect()` joins a cluster.
"""

from . import _native
from ._parallel import Axis, Shard, dp, ep, pp, tp
from ._reports import PartStat, ShardStat, Stat, Traffic
from ._store import Store, connect, open
from .errors import (
    ClosedError,
    ConflictError,
    IncompatibleError,
    IncompleteError,
    InvalidArgumentError,
    LeasedError,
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
    "LeasedError",
    "NoSpaceError",
    "NotFoundError",
    "OutcomeUnknownError",
    "PartStat",
    "Shard",
    "ShardStat",
    "ShardwellError",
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
