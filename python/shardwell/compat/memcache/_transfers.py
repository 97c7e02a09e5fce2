"""The calls that go by address: allocations are native staged writes, and leases are native leases."""

import contextlib
import threading
import time
import weakref
from typing import Any

from ... import _native
from ..._options import Options
from ...errors import IncompleteError, InvalidArgumentError, LeaseExpiredError, NotFoundError, ShardwellError
from .._results import attempt, each, rows, together, usable
from ._addresses import AddressBook, Known
from ._codes import READS, WRITES, Direction, checked, first_failure, statuses
from ._config import LocalConfig
from ._objects import Ints, Keys, Layers, Objects, singly

_DEFAULT_WRITE_SECONDS = 10
# The master decides how long a lease without a time lasts. This only bounds how long it is remembered.
_DEFAULT_LEASE_MEMORY = 600
_SWEEP_SECONDS = 0.25


class DistributedObjectStore(Objects):
    """Any number of threads may share it. Failures are reported by value."""

    def __init__(self) -> None:
        super().__init__()
        self._book, self._lock, self._finishing = AddressBook(), threading.Lock(), threading.Lock()

    def _connect(self, config: LocalConfig, lend: bool) -> None:
        super()._connect(config, lend)
        threading.Thread(
            target=_sweep, args=[weakref.ref(self), self._client], name="shardwell-holds", daemon=True
        ).start()

    def close(self) -> int:
        self._book = AddressBook()
        return super().close()

    def batch_alloc(self, keys: Keys, sizes: Ints, media: int = 1, leaseTtlMs: int = 0) -> list[int]:
        def hold(key: str, staged: _native.Staged) -> int:
            known = self._book.note(key, *staged.place, until)
            known.write_holds, known.writable_until = known.write_holds + 1, max(known.writable_until, until)
            if not staged.needed:
                known.published = True
            elif known.staged is None:
                known.staged = staged
            else:
                surplus.append(staged)
            return known.address

        def allocate() -> list[Any]:
            items = checked(keys, sizes)
            if len(usable(items)) < len(items) or leaseTtlMs < 0:
                raise InvalidArgumentError("a key or the time is bad")
            # A key that is named twice is staged once, and held twice.
            wanted = {key: size for key, size in reversed(items) if size > 0}
            staged = dict(
                zip(wanted, _native.stage(self._client, list(wanted.items()), Options()), strict=True)
            )
            with self._lock:
                addresses = [
                    hold(key, handle) if isinstance(handle := staged.get(key), _native.Staged) else 0
                    for key, _ in items
                ]
                kept = {id(known.staged) for key in wanted for known in self._book.of_key(key)}
            self._abort([handle for handle in surplus if id(handle) not in kept])
            return addresses

        surplus: list[_native.Staged] = []
        until = time.monotonic() + (leaseTtlMs / 1000 or _DEFAULT_WRITE_SECONDS)
        return [address if isinstance(address, int) else 0 for address in attempt(len(keys), allocate)]

    def batch_copy(
        self, gva_ptrs: Ints, buffer_ptrs: Ints, sizes: Ints, direct: int = 1, flag: int = 0
    ) -> int:
        return self.batch_copy_layers(gva_ptrs, singly(buffer_ptrs), singly(sizes), direct, flag)

    def batch_copy_layers(
        self, gva_ptrs: Ints, buffer_ptrs: Layers, sizes: Layers, direct: int = 1, flag: int = 0
    ) -> int:
        def copy() -> list[Any]:
            client = self._client
            fills: list[Any] = []
            reads: list[Any] = []
            with self._lock:
                for address, pieces, lengths in rows(gva_ptrs, buffer_ptrs, sizes):
                    if len(pieces) != len(lengths) or direct not in (*READS, *WRITES):
                        raise InvalidArgumentError("the lists differ in length, or the direction is unknown")
                    known = self._book.find(address, sum(lengths))
                    offset = int(address - known.address)
                    if direct not in WRITES or (direct == Direction.AUTO and not known.write_holds):
                        reads.append((_lease_to_read(known), pieces, lengths, offset))
                    elif known.staged:
                        fills.append((known.staged, pieces, lengths, offset))
                    elif not known.published:
                        raise NotFoundError("the allocation has ended")
            written = _native.fill_addresses(client, fills) if fills else []
            return [*written, *(_native.get_leased(client, reads) if reads else ())]

        return first_failure(statuses(attempt(1, copy)))

    def batch_write_finish(self, keys: Keys, res: Ints) -> list[int]:
        def end_hold(key: str, result: int) -> Any:
            known = next((known for known in self._book.of_key(key) if known.write_holds), None)
            if known is None:
                raise NotFoundError("this client has not allocated the key")
            staged, known.staged, known.write_holds = known.staged, None, known.write_holds - 1
            if staged:
                (failed if result else finished).append((known, staged))
            return known, result

        def outcome(known: Known, result: int) -> Any:
            return 0 if result or known.published else errors.get(known) or NotFoundError("it was discarded")

        def finish() -> list[Any]:
            client = self._client
            # Held across the commit, so that a second finish of a key learns how the first went.
            with self._finishing:
                with self._lock:
                    ended = each(checked(keys, res), end_hold)
                self._abort([staged for _, staged in failed])
                commits = together(
                    [staged for _, staged in finished], lambda staged: _native.commit(client, staged, True)
                )
                for (known, _), commit in zip(finished, commits, strict=True):
                    if isinstance(commit, ShardwellError):
                        errors[known] = commit
                    else:
                        known.published = True
                return each(ended, outcome)

        finished: list[tuple[Known, _native.Staged]] = []
        failed: list[tuple[Known, _native.Staged]] = []
        errors: dict[Known, ShardwellError] = {}
        return statuses(attempt(len(keys), finish))

    def batch_add_lease(self, keys: Keys, leaseTtlMs: int = 0) -> list[int]:
        def lease(keys: Keys) -> list[Any]:
            leases = _native.lease(self._client, keys, leaseTtlMs / 1000 or None)
            until = time.monotonic() + (leaseTtlMs / 1000 or _DEFAULT_LEASE_MEMORY)
            with self._lock:
                for key, lease in zip(keys, leases, strict=True):
                    if isinstance(lease, _native.Lease):
                        known = self._book.note(key, *lease.place, until)
                        known.leases.append(lease)
                        known.published = True
            return leases

        return statuses(self._for_keys(keys, lease))

    def batch_remove_lease(self, keys: Keys) -> int:
        def take(key: str) -> _native.Lease:
            known = next((known for known in self._book.of_key(key) if known.leases), None)
            if known is None:
                raise NotFoundError("this client has not leased the key")
            return known.leases.pop(0)

        def release() -> list[Any]:
            client = self._client
            with self._lock:
                leases = each(checked(keys), take)
            # The leader ends them unasked if it cannot be told now.
            with contextlib.suppress(ShardwellError):
                _native.release(client, usable(leases))
            return leases

        return first_failure(statuses(attempt(1, release)))

    def _abort(self, staged: list[_native.Staged]) -> None:
        with contextlib.suppress(ShardwellError):
            if staged:
                _native.abort(self._client, staged)


def _lease_to_read(known: Known) -> _native.Lease:
    if not known.leases:
        raise IncompleteError("it is not published") if known.staged else NotFoundError("it is not leased")
    lease = next((lease for lease in reversed(known.leases) if lease.valid), None)
    if lease is None:
        raise LeaseExpiredError("its leases have run out")
    return lease


def _sweep(reference: weakref.ref[DistributedObjectStore], client: _native.Client) -> None:
    """Ends write holds whose time has passed, even while the caller is idle."""
    while (store := reference()) is not None and store._connected is client:
        with store._lock:
            overdue = store._book.sweep()
        store._abort(overdue)
        del store, overdue
        time.sleep(_SWEEP_SECONDS)
