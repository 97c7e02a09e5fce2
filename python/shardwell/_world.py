"""A publishing rank's place among the others, where `torch.distributed` knows it."""

import sys
import uuid
import weakref
from collections.abc import Mapping
from typing import Any

from ._dtensor import is_dtensor
from ._state import unwrap
from .errors import InvalidArgumentError

_runs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def place_in_world(state: object, rank: int | None, ranks: int | None) -> tuple[int, int]:
    if rank is not None and ranks is not None:
        return rank, ranks
    if rank is not None or ranks is not None:
        raise InvalidArgumentError("give both rank and ranks, or neither")
    values = state.values() if isinstance(state, Mapping) else []
    if not any(is_dtensor(part) for value in values for part, _ in unwrap(value)):
        return 0, 1
    import torch.distributed

    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def run_of_world(rank: int, ranks: int) -> str | None:
    """A name that the ranks agree on through their process group's store, if they are that whole group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    if ranks == 1 or (rank, ranks) != (distributed.get_rank(), distributed.get_world_size()):
        return None
    world = distributed.group.WORLD
    if world not in _runs:
        store = distributed.distributed_c10d._get_default_store()
        _runs[world] = store.compare_set("shardwell/run", "", uuid.uuid4().hex).decode()
    return _runs[world]
