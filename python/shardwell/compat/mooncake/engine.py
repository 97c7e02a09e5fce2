"""`mooncake.engine`. Failures are reported by value, as Mooncake does, and their causes are logged.

Its peers must be Shardwell's too, since it does not speak Mooncake's protocol.
"""

import contextlib
import ctypes
import enum
import functools
import itertools
import mmap
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ... import _native
from ..._endpoints import close_at_exit, numbers
from ...errors import ClosedError, ConflictError, InvalidArgumentError, ShardwellError
from .._results import log, rdma_choice, rows

__all__ = ["TransferEngine", "TransferOpcode"]

_FAILED, _OVERLAPS = -1, -7
_PEER_TO_PEER = "P2PHANDSHAKE"
_DEFAULT_TIMEOUT, _SHORTEST_TIMEOUT = 30, 5


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


class TransferEngine:
    """Any number of threads may share it."""

    def __init__(self) -> None:
        self._endpoint: _native.Endpoint | None = None
        self._opened: _native.ByAddress | None = None
        self._port, self._is_loopback_only = 0, False
        self._buffers: dict[int, mmap.mmap] = {}
        self._batches: dict[int, _native.Transfer] = {}
        self._batch_ids = itertools.count(1)

    def initialize(self, local_hostname: str, metadata_server: str, protocol: str, device_name: str) -> int:
        """With `P2PHANDSHAKE` it listens on a free port. Otherwise it listens at its name."""
        return _status(lambda: self._open(local_hostname.strip(), metadata_server, protocol, device_name))

    def initialize_ext(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, metadata_type: str
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    def get_rpc_port(self) -> int:
        return self._port

    def get_engine(self) -> object:
        """The store's `setup` takes it, and has no use for it."""
        return self

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    def unregister_memory(self, buffer_addr: int) -> int:
        """When it returns, no transfer touches the range."""
        return _status(lambda: self._engine.unregister(buffer_addr))

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """A range that overlaps a registered one is left out, and the others are registered."""
        if len(buffer_addresses) != len(capacities):
            return _status(lambda: rows(buffer_addresses, capacities))
        codes = {
            _status(functools.partial(self._register, *row)) for row in rows(buffer_addresses, capacities)
        }
        return _FAILED if _FAILED in codes else min(codes, default=0)

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        return min(map(self.unregister_memory, buffer_addresses), default=0)

    def allocate_managed_buffer(self, length: int) -> int:
        """The address of new registered memory, or 0."""
        try:
            buffer = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        except (OSError, ValueError, OverflowError) as error:
            log.error("TransferEngine cannot allocate %s bytes: %s", length, error)
            return 0
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        if self.register_memory(address, length) != 0:
            return 0
        self._buffers[address] = buffer
        return address

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        if (buffer := self._buffers.pop(buffer_addr, None)) is None:
            return _FAILED
        with buffer:
            return self.unregister_memory(buffer_addr)

    def write_bytes_to_buffer(self, dest_address: int, src: bytes | str, length: int) -> int:
        data = src.encode() if isinstance(src, str) else bytes(src)
        if not 0 <= length <= len(data):
            return _FAILED
        return _status(lambda: self._engine.write_bytes(dest_address, data[:length]))

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        """It has no code to fail with, so it raises if the range is not registered."""
        return self._engine.read_bytes(source_address, length)

    def get_first_buffer_address(self, segment_name: str) -> int:
        """The address of the first range that a peer registered, or 0."""
        regions: list[tuple[int, int]] = []
        _status(lambda: regions.extend(self._engine.regions(self._reach(segment_name))))
        return regions[0][0] if regions else 0

    def send_probe(self, peer_server_name: str) -> int:
        return _status(lambda: self._engine.ping(self._reach(peer_server_name)).wait())

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: TransferOpcode,
        notify: object = None,
        transport_hint: str = "",
    ) -> int:
        if notify is not None:
            log.error("TransferEngine does not support notifications")
            return _FAILED
        return _status(
            lambda: self._submit(target_hostname, buffers, peer_buffer_addresses, lengths, opcode).wait()
        )

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: TransferOpcode,
        transport_hint: str = "",
    ) -> int:
        """An id for `get_batch_transfer_status`, or 0."""
        batch = next(self._batch_ids)

        def submit() -> None:
            self._batches[batch] = self._submit(
                target_hostname, buffers, peer_buffer_addresses, lengths, opcode
            )

        return batch if _status(submit) == 0 else 0

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Waits for all of them, and forgets them."""
        transfers = [self._batches.pop(batch, None) for batch in batch_ids]
        return min((_status(transfer.wait) if transfer else _FAILED for transfer in transfers), default=0)

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while it runs. Then 1 or -1, and it is forgotten."""
        if (transfer := self._batches.get(batch_id)) and not transfer.is_done():
            return 0
        return 1 if self.get_batch_transfer_status([batch_id]) == 0 else _FAILED

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Write
        )

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Read
        )

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Write
        )

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Read
        )

    batch_transfer_sync_write_arrays = batch_transfer_sync_write

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: TransferOpcode,
        notify: object = None,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync_write(target_hostname, [buffer], [peer_buffer_address], [length])

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync_read(target_hostname, [buffer], [peer_buffer_address], [length])

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async_write(target_hostname, [buffer], [peer_buffer_address], [length])

    @property
    def _engine(self) -> _native.ByAddress:
        if self._opened is None:
            raise ClosedError("the engine is not initialized")
        return self._opened

    def _open(self, name: str, metadata_server: str, protocol: str, devices: str) -> None:
        protocol = protocol.strip().lower()
        if self._opened is not None:
            raise InvalidArgumentError("the engine is already initialized")
        if protocol not in ("tcp", "rdma"):
            raise InvalidArgumentError(f"protocol {protocol!r} is not tcp or rdma")
        host, port = _split(name)
        if metadata_server.strip() == _PEER_TO_PEER:
            port = "0"
        elif not port:
            raise InvalidArgumentError(f"peers find an engine by its name, so {name!r} needs a port")
        is_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
        endpoint = _native.Endpoint(
            f"{host if is_loopback else '[::]'}:{port}",
            _timeout(),
            advertise=host,
            rdma_devices=rdma_choice(
                protocol == "rdma" and "MC_FORCE_TCP" not in os.environ, devices.strip()
            ),
            by_address=True,
        )
        close_at_exit(self, endpoint)
        bound, port = _split(endpoint.address())
        self._endpoint, self._opened, self._port = endpoint, _native.ByAddress(endpoint), int(port)
        self._is_loopback_only = bound == "127.0.0.1" and not is_loopback

    def __del__(self) -> None:
        # Its caller may free the registered memory next.
        if self._endpoint:
            self._endpoint.close()

    def _register(self, address: int, size: int) -> None:
        self._engine.register(address, size)

    def _reach(self, session: str) -> str:
        """Without a token, the engines of this host listen on loopback whatever their names say."""
        host, _, port = session.strip().rpartition(":")
        return f"127.0.0.1:{port}" if self._is_loopback_only and _is_this_host(host) else session.strip()

    def _submit(
        self, session: str, local: Any, remote: Any, sizes: Any, opcode: TransferOpcode
    ) -> _native.Transfer:
        is_write = TransferOpcode(opcode) == TransferOpcode.Write
        return self._engine.submit(
            self._reach(session), is_write, numbers(local), numbers(remote), numbers(sizes)
        )


def _status(call: Callable[[], object]) -> int:
    try:
        call()
    except ConflictError:
        return _OVERLAPS
    except ShardwellError as error:
        log.error("TransferEngine: %s", error)
        return _FAILED
    return 0


def _split(name: str) -> tuple[str, str]:
    """A host, in brackets if it is IPv6, and the port if there is one."""
    if name.count(":") > 1 and not name.startswith("["):
        return f"[{name}]", ""
    host, colon, port = name.rpartition(":")
    return (host, port) if colon and not name.endswith("]") else (name, "")


def _timeout() -> int:
    text = os.environ.get("MC_TRANSFER_TIMEOUT", "").strip() or str(_DEFAULT_TIMEOUT)
    try:
        return max(int(text), _SHORTEST_TIMEOUT)
    except ValueError:
        raise InvalidArgumentError(f"MC_TRANSFER_TIMEOUT is a number of seconds, not {text!r}") from None


@functools.lru_cache(maxsize=1024)
def _is_this_host(host: str) -> bool:
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        return True
    return False
