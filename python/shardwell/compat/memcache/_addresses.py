"""Turns cluster-wide addresses back into this client's staged writes and leases."""

import bisect
import dataclasses
import heapq
import time

from ... import _native
from ...errors import NotFoundError

# Seconds for which an address is still recognised after its last hold has run out.
_REMEMBERED = 60


@dataclasses.dataclass(eq=False, slots=True)
class Known:
    """One value of one key."""

    key: str
    address: int
    size: int
    staged: _native.Staged | None = None
    """Present while this client has bytes to publish."""
    published: bool = False
    write_holds: int = 0
    writable_until: float = 0
    leases: list[_native.Lease] = dataclasses.field(default_factory=list)
    known_until: float = 0


class AddressBook:
    """Its caller locks it."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._by_address: dict[int, Known] = {}
        self._by_key: dict[str, list[Known]] = {}
        self._due: list[tuple[float, int]] = []

    def of_key(self, key: str) -> list[Known]:
        """Oldest first."""
        return self._by_key.get(key, [])

    def find(self, address: int, size: int) -> Known:
        position = bisect.bisect_right(self._starts, address)
        known = self._by_address[self._starts[position - 1]] if position else None
        if known is None or address + max(size, 1) > known.address + known.size:
            raise NotFoundError(f"{size} bytes at {address:#x} are not within a value that this client holds")
        return known

    def note(self, key: str, address: int, size: int, until: float) -> Known:
        """The record of a value that is held until a moment of `time.monotonic`."""
        known = self._by_address.get(address)
        if known and (known.key, known.size) != (key, size):
            # The masters were wiped, and count addresses from the start again.
            self._forget(known)
            known = None
        if known is None:
            known = self._by_address[address] = Known(key, address, size)
            self._by_key.setdefault(key, []).append(known)
            bisect.insort(self._starts, address)
        known.known_until = max(known.known_until, until + _REMEMBERED)
        heapq.heappush(self._due, (until, address))
        return known

    def sweep(self) -> list[_native.Staged]:
        """Ends what has run out, and returns the writes to abort."""
        now, overdue = time.monotonic(), []
        while self._due and self._due[0][0] <= now:
            until, address = heapq.heappop(self._due)
            if (known := self._by_address.get(address)) is None:
                continue
            if known.writable_until <= now:
                overdue += [known.staged] if known.staged else []
                known.staged, known.write_holds = None, 0
            if known.known_until <= now:
                self._forget(known)
            elif known.known_until <= until + _REMEMBERED:
                heapq.heappush(self._due, (known.known_until, address))
        return overdue

    def _forget(self, known: Known) -> None:
        del self._by_address[known.address]
        del self._starts[bisect.bisect_left(self._starts, known.address)]
        self._by_key[known.key].remove(known)
        if not self._by_key[known.key]:
            del self._by_key[known.key]
