"""The store's life cycle and its byte objects."""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Sequence
from typing import Any

from ... import _native
from ..._views import bytes_of
from ...errors import ClosedError, InvalidArgumentError, NotFoundError, ShardwellError
from ._codes import INTERNAL, INVALID, attempt, code_of, counts, rows, statuses
from ._types import ReplicateConfig

Key = str | bytes
_TIMEOUT = 30.0
_MAX_REPLICAS = 16
_log = logging.getLogger("shardwell")


def put_options(config: ReplicateConfig | None) -> _native._Options:
    if config is None:
        return False, 1, 1, [], None
    preferred = [name for name in (config.preferred_segment, *config.preferred_segments) if name]
    # Mooncake takes the number of replicas as a wish, and settles for one.
    return (
        False,
        min(config.replica_num, _MAX_REPLICAS),
        1,
        preferred,
        "hard" if config.with_hard_pin else None,
    )


class ObjectStore:
    def __init__(self) -> None:
        self._connected: _native.Client | None = None
        self._disconnect: Any = None
        self._local_buffer_size = 0

    @property
    def _client(self) -> _native.Client:
        client = self._connected
        if client is None:
            raise ClosedError("the store is not set up")
        return client

    def setup(
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: int,
        local_buffer_size: int,
        protocol: str,
        rdma_devices: str,
        master_server_addr: str,
        engine: object = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 9300,
    ) -> int:
        """Joins the cluster and lends it memory. Shardwell needs no metadata server or engine."""
        unsupported = {
            "enable_ssd_offload": enable_ssd_offload,
            "enable_client_http_server": enable_client_http_server,
            "a tenant_id other than 'default'": tenant_id not in ("", "default"),
            "a second setup before close": self._connected is not None,
        }
        if refused := [name for name, asked in unsupported.items() if asked]:
            _log.error("setup failed: Shardwell does not support %s", " or ".join(refused))
            return INVALID
        if protocol.strip().lower() not in ("tcp", "rdma"):
            _log.error("setup failed: protocol %r is not tcp or rdma", protocol)
            return INTERNAL
        if protocol.strip().lower() == "rdma":
            _log.warning("this build has no RDMA transport; using shared memory and TCP")
        host, name = _split_hostname(local_hostname.strip())
        try:
            client = _native.Client(
                master_server_addr, global_segment_size, f"{host}:0", name, _TIMEOUT, None
            )
        except ShardwellError as error:
            _log.error("setup failed: %s", error)
            return code_of(error)
        self._connected, self._local_buffer_size = client, local_buffer_size
        self._disconnect = weakref.finalize(self, client.close)
        return 0

    def close(self) -> int:
        self._connected = None
        if self._disconnect:
            self._disconnect()
        return 0

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        return statuses(attempt(1, lambda: [self._client.register(buffer_ptr, size)]))[0]  # type: ignore[func-returns-value]

    def unregister_buffer(self, buffer_ptr: int) -> int:
        return statuses(attempt(1, lambda: [self._client.unregister(buffer_ptr)]))[0]  # type: ignore[func-returns-value]

    def put(self, key: Key, value: Any, config: ReplicateConfig | None = None) -> int:
        def put() -> list[Any]:
            content = value if type(value) is bytes else bytes_of(value)
            size = len(content) if isinstance(content, bytes) else math.prod(content.shape)
            if not 0 < size <= self._local_buffer_size:
                raise InvalidArgumentError("a value cannot be empty or larger than the local buffer")
            return self._client.put_bytes([(key, content)], put_options(config))

        return statuses(attempt(1, put))[0]

    def get(self, key: Key, /) -> bytes:
        [value] = attempt(1, lambda: self._client.get_bytes([(key, 0, None, None)]))
        return value if isinstance(value, bytes) else b""

    def batch_put_from_multi_buffers(
        self,
        keys: Sequence[Key],
        all_buffer_ptrs: Sequence[Sequence[int]],
        all_sizes: Sequence[Sequence[int]],
        config: ReplicateConfig | None = None,
    ) -> list[int]:
        def put() -> list[Any]:
            # An empty key is how one item of a batch is made to fail as invalid.
            items = [
                (key if any(sizes) else "", at, sizes)
                for key, at, sizes in rows(keys, all_buffer_ptrs, all_sizes)
            ]
            return self._client.put_addresses(items, put_options(config))

        return statuses(attempt(len(keys), put))

    def batch_get_into_multi_buffers(
        self,
        keys: Sequence[Key],
        all_buffer_ptrs: Sequence[Sequence[int]],
        all_sizes: Sequence[Sequence[int]],
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        return counts(
            attempt(len(keys), lambda: self._client.get_addresses(rows(keys, all_buffer_ptrs, all_sizes)))
        )

    def batch_put_from(
        self,
        keys: Sequence[Key],
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: ReplicateConfig | None = None,
    ) -> list[int]:
        return self.batch_put_from_multi_buffers(
            keys, [[at] for at in buffer_ptrs], [[n] for n in sizes], config
        )

    def batch_get_into(
        self, keys: Sequence[Key], buffer_ptrs: Sequence[int], sizes: Sequence[int]
    ) -> list[int]:
        return self.batch_get_into_multi_buffers(keys, [[at] for at in buffer_ptrs], [[n] for n in sizes])

    def is_exist(self, key: Key, /) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Sequence[Key]) -> list[int]:
        try:
            # Bytes turn the booleans into integers without a loop in Python.
            return list(bytes(self._client.exists(keys)))
        except InvalidArgumentError:
            return [INVALID] if len(keys) == 1 else [self.is_exist(key) for key in keys]
        except ShardwellError as error:
            return [code_of(error)] * len(keys)

    def remove(self, key: Key, force: bool = False) -> int:
        [removed] = attempt(1, lambda: self._client.remove([key], not force))
        return statuses([removed or NotFoundError()])[0]

    def remove_all(self, force: bool = False) -> int:
        return counts(attempt(1, lambda: [self._client.remove_prefix("", not force)]))[0]


def _split_hostname(hostname: str) -> tuple[str, str | None]:
    """The host to listen on, and the segment's name if the caller has fixed it by giving a port."""
    host, _, port = hostname.rpartition(":")
    if port.isdigit() and host and (":" not in host or host.endswith("]")):
        return host, hostname
    return f"[{hostname}]" if ":" in hostname and not hostname.startswith("[") else hostname, None
