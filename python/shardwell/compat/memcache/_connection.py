"""The store's life cycle."""

import json
import os
import socket
import weakref

from ... import _native
from ...errors import ClosedError, ShardwellError
from .._results import attempt, log, namespace_for, rdma_choice, warn_once
from ._codes import INVALID, statuses
from ._config import LocalConfig, addresses, load, tidy

NO_RANK = 2**32 - 1
_PROTOCOLS = (
    "host_tcp",
    "host_shm",
    "host_rdma",
    "host_urma",
    "device_rdma",
    "device_sdma",
    "device_urma",
    "device_uboe",
)


class Connection:
    def __init__(self) -> None:
        self._config: LocalConfig | None = None
        self._connected: _native.Client | None = None
        self._ranks: dict[str, int] = {}

    @property
    def _client(self) -> _native.Client:
        client = self._connected
        if client is None:
            raise ClosedError("the store is not initialised")
        return client

    def setup(self, config: LocalConfig) -> int:
        if not isinstance(config, LocalConfig):
            raise TypeError(f"config is a LocalConfig, not {type(config).__name__}")
        try:
            self._config = _checked(config)
        except ValueError as error:
            log.error("setup failed: %s", error)
            return INVALID
        return 0

    def init(self, device_id: int, init_bm: bool = True) -> int:
        """Joins the cluster. Each copy finds its own device from its addresses."""
        try:
            if self._connected is None:
                self._connect(self._config or _checked(_from_file()), init_bm)
        except ShardwellError as error:
            log.error("init failed: %s", error)
            return statuses([error])[0]
        except (OSError, ValueError) as error:
            log.error("init failed: %s", error)
            return INVALID
        return 0

    def _connect(self, config: LocalConfig, lend: bool) -> None:
        masters, memory = addresses(config.meta_service_url), int(config.dram_size) + int(config.hbm_size)
        listen = f"{_own_host(masters)}:0" if lend and memory else None
        client = _native.Client(
            masters,
            memory if lend else 0,
            listen,
            None,
            config.client_timeout_seconds,
            None,
            rdma_devices=rdma_choice(config.protocol not in _PROTOCOLS[:2]),
            namespace=namespace_for(),
        )
        self._connected, self._disconnect = client, weakref.finalize(self, client.close)

    def close(self) -> int:
        if self._connected is not None:
            self._connected = None
            self._disconnect()
        return 0

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        return statuses(attempt(1, lambda: [self._client.register(buffer_ptr, size)]))[0]  # type: ignore[func-returns-value]

    def unregister_buffer(self, buffer_ptr: int, size: int) -> int:
        return statuses(attempt(1, lambda: [self._client.unregister(buffer_ptr)]))[0]  # type: ignore[func-returns-value]

    def get_local_service_id(self) -> int:
        """The number of this client's node in the cluster, or 2**32 - 1 if it lends nothing."""
        [rank] = attempt(1, lambda: [self._rank_of(self._client.node_name())])
        return rank if isinstance(rank, int) else NO_RANK

    def _learn_ranks(self) -> dict[str, int]:
        # The upper half of a node's id counts the members that the cluster has admitted.
        nodes = json.loads(self._client.status())["nodes"]
        self._ranks = {node["name"]: int(node["id"], 16) >> 32 for node in nodes}
        return self._ranks

    def _rank_of(self, node: str | None) -> int:
        if node is None:
            return NO_RANK
        return self._ranks.get(node) or self._learn_ranks().get(node, NO_RANK)

    def _name_of(self, rank: int) -> list[str]:
        ranks = self._ranks if rank in self._ranks.values() else self._learn_ranks()
        return [name for name in ranks if ranks[name] == rank]


def _from_file() -> LocalConfig:
    if not (path := os.environ.get("MMC_LOCAL_CONFIG_PATH")):
        raise ValueError("call setup() first, or set MMC_LOCAL_CONFIG_PATH")
    return load(LocalConfig, path)


def _checked(config: LocalConfig) -> LocalConfig:
    config = tidy(config)
    config.protocol = config.protocol.lower()
    if config.protocol not in _PROTOCOLS:
        raise ValueError(f"protocol {config.protocol!r} is not one of {', '.join(_PROTOCOLS)}")
    if config.protocol not in _PROTOCOLS[:2] and "rdma" not in config.protocol:
        warn_once(f"there is no {config.protocol} transport; using shared memory, RDMA and TCP")
    config.dram_size, config.hbm_size = (
        _native.parse_size(str(s)) for s in (config.dram_size, config.hbm_size)
    )
    if config.hbm_size:
        warn_once("hbm_size is lent as DRAM")
    return config


def _own_host(masters: str) -> str:
    """MemCache's settings name no local address, so it is the one that leads to the first master."""
    host, _, port = masters.split(",")[0].rpartition(":")
    family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    # Connecting a datagram socket only picks a route, and sends nothing.
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        own: str = probe.getsockname()[0]
    return f"[{own}]" if ":" in own else own
