"""The store of an engine that has no cluster. It lives in the scheduler's process."""

import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any

from vllm.logger import init_logger

from .. import _native
from ._messages import Description
from ._settings import Settings
from ._support import refuse

logger = init_logger("vllm.shardwell")


def start_embedded(
    config: Any, settings: Settings, workers: Sequence[Description]
) -> tuple[_native.EmbeddedStore, tuple[str, str]]:
    """Returns the store with its address and token."""
    if any(worker.host != socket.gethostname() for worker in workers):
        refuse("an embedded store for an engine on several hosts; set SHARDWELL_MASTERS")
    parallel, memory, disk = config.parallel_config, settings.memory, settings.disk
    if memory is None:
        # A cache that is smaller than the engine's own would hold little that the engine lacks.
        wanted = 2 * sum(worker.size for worker in workers)
        share = (_native.available_memory() or 4 * wanted) // 4 // max(1, parallel.data_parallel_size_local)
        memory = min(wanted, share)
    if disk and (parallel.data_parallel_size > 1 or parallel.data_parallel_index):
        disk = os.path.join(disk, f"engine-{parallel.data_parallel_index}")
    token = secrets.token_hex(16)
    store = _native.EmbeddedStore(memory, disk, settings.disk_size, token)
    logger.info("Shardwell runs an embedded store with %.1f GiB, since no cluster is named", memory / 2**30)
    return store, (store.address(), token)
