"""What a store says about its keys, versions and traffic."""

from dataclasses import dataclass
from typing import Any, Literal

from ._parallel import Axis


@dataclass(frozen=True)
class ShardStat:
    """Which elements of which tensor an object holds."""

    dtype: str
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class PartStat:
    """One stored object. Each replica lists the names of its nodes: one, unless none could take it whole."""

    size: int
    pin: Literal["soft", "hard"] | None
    replicas: list[list[str]]
    tensor: ShardStat | None
    tiers: list[Literal["dram", "gpu", "disk"]]
    """One for each replica. An object may be both in a node's memory and on its disk."""


@dataclass(frozen=True)
class Stat:
    """What a key holds: one object, or each shard. `complete` is False until all of it is written."""

    version: int
    complete: bool
    parts: list[PartStat]

    @property
    def size(self) -> int:
        """Bytes in all parts, counting one replica of each."""
        return sum(part.size for part in self.parts)


@dataclass(frozen=True)
class Traffic:
    """The payload that a store object has moved, in bytes."""

    shm_read: int
    shm_written: int
    tcp_read: int
    tcp_written: int
    rdma_read: int
    rdma_written: int
    rdma_fallbacks: int
    """Not bytes: requests that went over TCP because RDMA had failed."""


@dataclass(frozen=True)
class Latency:
    """How long the calls of one kind took."""

    calls: int
    seconds: float
    buckets: dict[float, int]
    """For each time in seconds, how many calls took at most that."""


@dataclass(frozen=True)
class Statistics:
    """What a store object has done. Each item of a batch counts, except in `latency`."""

    hits: dict[str, int]
    """Reads, by the slowest tier that they found their bytes in: `dram`, `gpu` or `disk`."""
    misses: int
    found: int
    """Keys that `exists` found."""
    absent: int
    stored: int
    refusals: dict[str, int]
    """Failed writes: `no_space`, `over_quota`, `conflict`, `invalid`, `unavailable` or `other`."""
    traffic: Traffic
    latency: dict[str, Latency]
    """Of `read`, `write`, `exists` and `remove` calls."""


@dataclass(frozen=True)
class VersionInfo:
    """One published version of a model. `bytes` counts each element once."""

    model: str
    step: int
    tensors: int
    bytes: int


@dataclass(frozen=True)
class TensorSpec:
    """One whole tensor of a version."""

    dtype: str
    shape: tuple[int, ...]


def to_statistics(report: dict[str, Any]) -> Statistics:
    latency = {
        call: Latency(times["calls"], times["seconds"], dict(times["buckets"]))
        for call, times in report["latency"].items()
    }
    typed: dict[str, Any] = {"traffic": Traffic(**report["traffic"]), "latency": latency}
    return Statistics(**report | typed)


def to_stat(report: Any) -> Stat | None:
    if report is None:
        return None
    version, complete, parts, _ = report
    return Stat(
        version,
        complete,
        [
            PartStat(size, pin, replicas, shard and _to_shard(*shard), tiers)
            for size, pin, replicas, shard, tiers in parts
        ],
    )


def _to_shard(dtype: str, full_shape: list[int], offset: list[int], shape: list[int], axes: Any) -> ShardStat:
    return ShardStat(dtype, tuple(full_shape), tuple(offset), tuple(shape), tuple(Axis(*a) for a in axes))
