"""`ReplicateConfig`, and what it means for a native write."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._options import Mode, Options
from ...errors import InvalidArgumentError
from .._results import warn_once

_MAX_REPLICAS = 16


class ObjectDataType(enum.IntEnum):
    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


class SoftPinAction(enum.IntEnum):
    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


@dataclass(slots=True, repr=False)
class ReplicateConfig:
    """Assigning a field that is not here raises, so none is ignored."""

    replica_num: int = 1
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    group_ids: Sequence[str] | None = None
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    with_hard_pin: bool = False
    prefer_alloc_in_same_node: bool = False
    nof_replica_num: int = 0
    dfs_replica_num: int = 0
    preferred_nof_segments: list[str] = field(default_factory=list)

    def __setattr__(self, name: str, value: Any) -> None:
        unsigned = name.endswith("_num") or (name == "soft_pin_ttl_ms" and value is not None)
        if unsigned and not (isinstance(value, int) and 0 <= value < 1 << 64):
            raise TypeError(f"{name} is a whole number from 0 to 2**64 - 1, not {value!r}")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {getattr(self, name)}" for name in self.__dataclass_fields__)
        return f"ReplicateConfig: {{ {fields} }}"

    @property
    def with_soft_pin(self) -> bool:
        """The older releases' name for `soft_pin_action`."""
        return self.soft_pin_action == SoftPinAction.ENABLE

    @with_soft_pin.setter
    def with_soft_pin(self, pinned: bool) -> None:
        self.soft_pin_action = SoftPinAction.ENABLE if pinned else SoftPinAction.PRESERVE


Config = ReplicateConfig | None
_PLAIN = Options("defer", 1, 1)


def put_options(config: Config, keys: int, replace: bool = False) -> Options:
    if config is None:
        return Options("update", 1, 1) if replace else _PLAIN
    if not isinstance(config, ReplicateConfig):
        raise TypeError(f"config is a ReplicateConfig, not {type(config).__name__}")
    if config.nof_replica_num or config.dfs_replica_num or config.preferred_nof_segments:
        cause = "nof_replica_num, preferred_nof_segments and dfs_replica_num are not supported"
        warn_once(f"refusing puts: {cause}")
        raise InvalidArgumentError(cause)
    # Callers reassign it while other threads are writing, so it is read once.
    groups, soft, ttl_ms = config.group_ids, config.with_soft_pin, config.soft_pin_ttl_ms
    if (groups is not None and len(groups) != keys) or (ttl_ms is not None and not soft):
        raise InvalidArgumentError("group_ids has one entry for each key, and soft_pin_ttl_ms needs ENABLE")
    mode: Mode = "replace" if config.soft_pin_action == SoftPinAction.DISABLE else "update"
    return Options(
        mode if replace else "defer",
        min(config.replica_num, _MAX_REPLICAS),
        # Mooncake takes the number of replicas as a wish, and settles for one.
        1,
        [name for name in (config.preferred_segment, *config.preferred_segments) if name],
        "hard" if config.with_hard_pin else "soft" if soft else None,
        None if ttl_ms is None else ttl_ms / 1000,
        groups or (),
    )
