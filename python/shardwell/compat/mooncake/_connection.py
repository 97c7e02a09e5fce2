"""The store's life cycle, and the memory that it lends."""

import contextlib
import fcntl
import ipaddress
import os
import random
import socket
import threading
import uuid
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from ... import _native
from ...errors import ClosedError, InvalidArgumentError, ShardwellError
from .._results import log, namespace_for, rdma_choice, warn_once
from ._codes import INTERNAL, INVALID, UNSUPPORTED, code_of, status
from ._memory import MooncakeHostMemAllocator
from .mooncake_config import setup_arguments

_TIMEOUT = 30.0
_DEFAULT_SIZE = 16 << 20
# Callers check that a segment's name has a port in this range.
_PORTS = range(12300, 14301)
_MAX_DISKS = 1024
_HA_BACKENDS = ("etcd", "redis", "k8s")


class Connection:
    def __init__(self) -> None:
        self._connected: _native.Client | None = None
        self._cleanup = contextlib.ExitStack()
        self._forget()

    def _forget(self) -> None:
        self._name = self._host = self._masters = ""
        self._local_buffer_size = self._pool_left = 0
        self._has_disk = False
        self._devices: str | None = None
        self._segments: dict[str, _native.Client] = {}
        self._pool = MooncakeHostMemAllocator()

    @property
    def _client(self) -> _native.Client:
        client = self._connected
        if client is None:
            raise ClosedError("the store is not set up")
        return client

    @overload
    def setup(self, config: Mapping[str, Any]) -> int: ...

    @overload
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
    ) -> int: ...

    def setup(self, *args: Any, **kwargs: Any) -> int:
        """Joins the cluster and lends it memory. Shardwell needs no metadata server or engine."""
        config = args[0] if args else kwargs.get("config")
        if len(args) + len(kwargs) != 1 or not isinstance(config, Mapping):
            return self._setup(*args, **kwargs)
        try:
            arguments = setup_arguments(config)
        except ValueError as error:
            return _refuse(error)
        return self._setup(**arguments)

    def _setup(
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
        if enable_client_http_server:
            return _refuse("enable_client_http_server is not supported")
        disks = (
            str.strip(ssd_offload_path) or os.environ.get("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH", "").strip()
        )
        if enable_ssd_offload and not disks:
            return _refuse("enable_ssd_offload needs an ssd_offload_path")
        if str.strip(protocol).lower() not in ("tcp", "rdma"):
            return _refuse(f"protocol {protocol!r} is not tcp or rdma", INTERNAL)
        return self._join(
            str.strip(local_hostname),
            master_server_addr,
            global_segment_size,
            local_buffer_size,
            devices=rdma_choice(protocol.strip().lower() == "rdma", str.strip(rdma_devices)),
            tenant=str.strip(tenant_id),
            disks=disks if enable_ssd_offload and global_segment_size else None,
        )

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Joins the cluster of the `shardwell node` at this address, and lends nothing."""
        code = self._join("localhost", server_address, 0, local_buffer_size, through_node=True)
        self._pool_left = self._pool_left if code else mem_pool_size
        return code

    def init_all(self, protocol: str, device_name: str, mount_segment_size: int, /) -> int:
        master = _native.DEFAULT_MASTER
        return self._setup("localhost", "", mount_segment_size, _DEFAULT_SIZE, protocol, device_name, master)

    def _join(
        self,
        hostname: str,
        masters: str,
        memory: int,
        buffer: int,
        *,
        through_node: bool = False,
        devices: str | None = None,
        tenant: str | None = None,
        disks: str | None = None,
    ) -> int:
        if self._connected is not None:
            return _refuse("the store is already set up")
        with contextlib.ExitStack() as cleanup:
            try:
                masters = masters if through_node else _without_ha_backend(masters)
                host, name = _split_hostname(hostname)
                name = name or _claim_name(host, cleanup)
                disk, size = (_claim_disk(Path(disks), cleanup), _disk_size()) if disks else (None, None)
                arguments = masters, memory, f"{host}:0", name, _TIMEOUT, None
                client = _native.Client(
                    *arguments,
                    through_node=through_node,
                    rdma_devices=devices,
                    namespace=namespace_for(tenant),
                    disk=disk,
                    disk_size=size,
                )
            except ShardwellError as error:
                return _refuse(error, code_of(error))
            except OSError as error:
                return _refuse(error)
            cleanup.callback(client.close)
            self._cleanup = cleanup.pop_all()
        weakref.finalize(self, self._cleanup.close)
        self._name, self._host, self._local_buffer_size = name, host, buffer
        self._has_disk, self._devices = disk is not None, devices
        self._connected, self._masters = client, "" if through_node else masters
        return 0

    def close(self) -> int:
        self._connected = None
        self._cleanup.close()
        self._forget()
        return 0

    def get_hostname(self) -> str:
        return self._name

    def health_check(self) -> int:
        try:
            return 0 if self._client.is_reachable() else 2
        except ShardwellError:
            return 1

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        return status(lambda: self._client.register(buffer_ptr, size))

    def unregister_buffer(self, buffer_ptr: int) -> int:
        return status(lambda: self._client.unregister(buffer_ptr))

    def alloc_from_mem_pool(self, size: int, /) -> int:
        """An address in a thin client's pool, valid until `close`, or 0."""
        if not 0 < size <= self._pool_left:
            return 0
        self._pool_left -= size
        return self._pool.alloc(size)

    def allocate_and_mount_segment(
        self, size: int, protocol: str = "tcp", location: str = ""
    ) -> dict[str, Any]:
        def mount() -> None:
            if not self._masters or size <= 0 or location.strip().lower().startswith("cuda"):
                raise InvalidArgumentError("a store that was set up with a master can mount DRAM")
            lender = _native.Client(
                self._masters, size, f"{self._host}:0", self._name, _TIMEOUT, None, rdma_devices=self._devices
            )
            self._segments[name] = lender
            self._cleanup.callback(lender.close)

        name = str(uuid.uuid4())
        code = status(mount)
        return {"ret": code, "segment_ids": [] if code else [name], "allocated_size": 0 if code else size}

    def unmount_and_free_segment(self, segment_ids: Sequence[str], grace_period_seconds: float = 0) -> int:
        lenders = [self._segments.pop(name, None) for name in segment_ids]
        for lender in filter(None, lenders):
            if grace_period_seconds > 0:
                timer = threading.Timer(grace_period_seconds, lender.close)
                timer.daemon = True
                timer.start()
            else:
                lender.close()
        return 0 if all(lenders) else INTERNAL

    def unmount_segment(self, segment_ids: Sequence[str], grace_period_seconds: float = 0) -> int:
        return self.unmount_and_free_segment(segment_ids, grace_period_seconds)

    def mount_segment(
        self, path: str, size: int, offset: int = 0, protocol: str = "tcp", location: str = ""
    ) -> dict[str, Any]:
        log.error("mount_segment is not supported: use allocate_and_mount_segment, or `shardwell node`")
        return {"ret": UNSUPPORTED, "segment_ids": []}

    def unmount_local_disk_segment(self, grace_period_seconds: float = 0) -> int:
        """A disk goes only with its store."""
        return (UNSUPPORTED if self._has_disk else 0) if self._connected else INVALID

    def get_offload_rpc_read_count(self) -> int:
        """Reads from disks are not counted apart."""
        return 0


def _refuse(cause: object, code: int = INVALID) -> int:
    log.error("setup failed: %s", cause)
    return code


def _without_ha_backend(address: str) -> str:
    """Mooncake's HA mode names the service that elects its master, as in `etcd://...`."""
    backend, is_url, _ = str.strip(address).lower().partition("://")
    if not is_url or backend not in _HA_BACKENDS:
        return address
    if not (masters := os.environ.get("SHARDWELL_MASTERS", "").strip()):
        raise InvalidArgumentError(
            f"master_server_address names {backend}, and Shardwell's masters elect their leader themselves; "
            "list them there as HOST:PORT,HOST:PORT, or in SHARDWELL_MASTERS"
        )
    warn_once(f"master_server_address names {backend}; using SHARDWELL_MASTERS in its place")
    return masters


def _split_hostname(hostname: str) -> tuple[str, str | None]:
    """The host to listen on, and the segment's name if the caller has fixed it by giving a port."""
    host, _, port = hostname.rpartition(":")
    if port.isdigit() and host and (":" not in host or host.endswith("]")):
        return host, hostname
    if port.isdigit() and _is_ipv6(host) and not _is_ipv6(hostname):
        return f"[{host}]", hostname
    return f"[{hostname}]" if ":" in hostname and not hostname.startswith("[") else hostname, None


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False


def _claim_name(host: str, cleanup: contextlib.ExitStack) -> str:
    """A name that no other store on this host has. Nothing listens on its port."""
    claim = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    # A generator of its own leaves the caller's seeded one alone.
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError):
            claim.bind(f"\0shardwell-segment-{port}")
            return f"{host}:{port}"
    raise ShardwellError(f"{len(_PORTS)} stores on this host have names already; give local_hostname a port")


def _claim_disk(parent: Path, cleanup: contextlib.ExitStack) -> Path:
    """The first folder that no other store has, since an engine's ranks are all given the same path."""
    for number in range(_MAX_DISKS):
        folder = parent / f"shardwell-{number}"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            cleanup.callback(os.close, descriptor)
            return folder
    raise ShardwellError(f"{_MAX_DISKS} stores are using {parent} already")


def _disk_size() -> int | None:
    size = os.environ.get("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", "").strip()
    return _native.parse_size(size) if size else None
