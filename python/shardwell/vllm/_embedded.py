"""The store of an engine that has no cluster. It lives in the scheduler's process."""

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
    parallel = config.parallel_config
    is_one_of_several = parallel.data_parallel_size > 1 or parallel.data_parallel_index
    store, place, memory = settings.start_embedded(
        sum(worker.size for worker in workers),
        parallel.data_parallel_size_local,
        parallel.data_parallel_index if is_one_of_several else None,
    )
    logger.info("Shardwell runs an embedded store with %.1f GiB, since no cluster is named", memory / 2**30)
    return store, place
