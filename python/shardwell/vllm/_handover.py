"""A worker's part in handing KV from a prefill engine to a decode engine."""

import contextlib
import ipaddress
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from .. import _native
from ..errors import InvalidArgumentError, ShardwellError
from ._messages import Orders, Take
from ._settings import Settings
from ._tensors import Tensors

logger = init_logger("vllm.shardwell")


class Handover:
    def __init__(self, config: Any, settings: Settings, fence: Callable[[], _native.Fence | None]) -> None:
        parallel, is_producer = config.parallel_config, settings.is_producer(config.kv_transfer_config)
        self._reader = parallel.rank % parallel.world_size, parallel.world_size
        self._patience, self._fence = settings.handover_timeout, fence
        listen, advertise = _addresses(settings.listen, is_producer, parallel, self._reader[0])
        self._endpoint = _native.Endpoint(
            listen, self._patience, advertise=advertise, transport=settings.transport
        )
        self.address = self._endpoint.address()
        self.producer = _native.Producer(self._endpoint, self._patience) if is_producer else None
        # With several micro-batches, a layer's first call may be for other requests.
        self._goes_by_layer = not parallel.use_ubatching
        self._tensors: Tensors | None = None
        self._cache: _native.PagedCache | None = None
        self._parts: dict[int, _native.OfferedPart | None] = {}
        self._computing: list[_native.OfferedPart] = []
        self._first_open_part = 0
        self._counts: Counter[str] = Counter()
        self._counted_bytes = 0

    def wake(self, tensors: Tensors) -> None:
        self.sleep()
        self._tensors, self._cache = tensors, tensors.expose(self._endpoint, is_offered=bool(self.producer))
        if self.producer:
            self.producer.set_cache(self._cache)

    def sleep(self) -> None:
        """Returns when nothing touches the tensors."""
        if self.producer:
            self.producer.set_cache(None)
        if self._cache:
            self._cache.release()
        self._tensors = self._cache = None

    def close(self) -> None:
        self._endpoint.close()

    def begin_step(self, orders: Orders, is_sound: bool) -> None:
        """Nothing is offered unless the weights are those that the scheduler knows."""
        if not self.producer:
            return
        self._computing = []
        for name in orders.withdrawn:
            self.producer.withdraw(name)
        for number, name, digest, tables, is_last in orders.parts:
            part = None
            if self._tensors and is_sound and number >= self._first_open_part:
                part = self.producer.offer(name, digest, self._tensors.tables(tables), is_last)
            if part:
                self._computing.append(part)
            else:
                self.producer.withdraw(name)
            self._parts[number] = part

    def end_layer(self, name: str) -> None:
        """A step that is replayed from one CUDA graph makes no such call."""
        layer = self._tensors.positions.get(name) if self._computing and self._tensors else None
        if layer is not None and self._goes_by_layer and self.producer:
            self.producer.computed(self._computing, layer, self._fence())

    def end_step(self) -> None:
        if self._computing and self.producer:
            self.producer.computed(self._computing, None, self._fence())
        self._computing = []

    def withdraw_parts(self, end: int) -> None:
        """No part below this number is handed over any more."""
        self._first_open_part = end
        if self.producer:
            self.producer.withdraw_all()

    def finished_parts(self) -> list[int]:
        finished = [number for number, part in self._parts.items() if part is None or part.is_over()]
        for number in finished:
            del self._parts[number]
        return finished

    def take(self, take: Take, is_wanted: bool) -> _native.Transfer:
        """Unless it `is_wanted`, this only lets the prefill engine free its blocks."""
        tables = self._tensors.tables(take.tables) if self._tensors and take.tables and is_wanted else []
        wanted = take.prefill.address, take.prefill.name, take.digest, tables, take.prefill.is_due
        return _native.take_handover(self._endpoint, self._cache, wanted, self._reader, self._patience)

    def count(self, transfer: _native.Transfer) -> bool:
        """Returns whether the transfer, which is done, has failed."""
        self._counts["handovers"] += 1
        if error := transfer.error():
            self._counts["failed_handovers"] += 1
            logger.warning("Shardwell computes a prompt whose hand-over failed: %s", error)
        return error is not None

    def take_counts(self) -> Counter[str]:
        counts, self._counts, before = self._counts, Counter(), self._counted_bytes
        if counts:
            self._counted_bytes = sum(self._endpoint.moved())
            counts["handed_bytes"] = self._counted_bytes - before
        return counts

    @staticmethod
    def stop(transfer: _native.Transfer) -> None:
        transfer.cancel()
        with contextlib.suppress(ShardwellError):
            transfer.wait()


def _addresses(listen: str | None, is_producer: bool, parallel: Any, rank: int) -> tuple[str, str | None]:
    """Where a worker listens, and what it advertises. Only an engine's first worker has the named port."""
    if listen is None:
        is_guarded = any(
            os.environ.get(name, "").strip() for name in ("SHARDWELL_TOKEN", "SHARDWELL_TOKEN_FILE")
        )
        listen = "[::]:0" if is_producer and is_guarded else "127.0.0.1:0"
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal():
        raise InvalidArgumentError(f"ShardwellConnector's listen cannot be {listen!r}; write it as HOST:PORT")
    own_port = int(port) + parallel.data_parallel_index if int(port) and rank == 0 else 0
    try:
        is_wildcard = ipaddress.ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        is_wildcard = False
    return f"{host}:{own_port}", get_ip() if is_wildcard else None
