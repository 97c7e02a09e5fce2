"""The classes that describe a parallel layout, and other arguments."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class ParallelAxis:
    kind: str = ""
    rank: int = 0
    size: int = 1
    split_dim: int | None = None
    expert_id: int | None = None
    stage_id: int | None = None


@dataclass(slots=True)
class TensorParallelism:
    axes: list[ParallelAxis] = field(default_factory=list)


class ReadTarget:
    __slots__ = ("_mode", "parallelism")

    def __init__(self) -> None:
        self._mode = "as_stored"
        self.parallelism: TensorParallelism | None = None

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if str.lower(mode) not in ("as_stored", "shard", "full"):
            raise RuntimeError(f"mode is 'as_stored', 'shard' or 'full', not {mode!r}")
        self._mode = mode.lower()


@dataclass(slots=True)
class ExistOptions:
    prefetch_to_memory: bool = False


class RangedReadSnapshot:
    """Mooncake keeps keys' locations in it. Here each read looks them up, so it is empty."""
