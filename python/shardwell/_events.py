"""The catalog's feed of stores, moves and removals."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from . import _native


class Location(NamedTuple):
    """A node that has some of a value's bytes: its name, the host in its address, and its tier."""

    node: str
    host: str
    tier: Literal["gpu", "dram", "disk"]


@dataclass(frozen=True, slots=True)
class Event:
    """One change to a key. A `reset` has no key, and tells the reader to forget all that it knows."""

    number: int | None
    """Numbers rise, and skip what the reader does not follow. A reset and the listing after it have none."""
    kind: Literal["reset", "stored", "moved", "removed"]
    namespace: str
    key: str
    version: int
    size: int
    locations: tuple[Location, ...]
    """Where the value lies now."""
    previous: tuple[Location, ...]
    """Where the key's value lay before."""


class Events:
    """A reader's place in the feed, from `Store.events`. Iterating over it waits for each next event.

    It holds nothing in the cluster. A call that fails loses no event, so it can simply be repeated.
    """

    def __init__(self, native: _native.Events, after: int | None) -> None:
        self._native = native
        self._unread: deque[Event] = deque()
        self._end = self._position = after

    @property
    def position(self) -> int | None:
        """The `after` that goes on behind the last event returned. None until a listing has ended."""
        return self._position if self._unread else self._end

    def poll(self, wait: float = 0.0) -> list[Event]:
        """The next events. If there are none within `wait` seconds, the reader has caught up."""
        self._fetch(wait)
        return self._take()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._unread:
            self._fetch(math.inf)
        event = self._unread.popleft()
        self._position = event.number
        return event

    def _take(self) -> list[Event]:
        events = [*self._unread]
        self._unread.clear()
        return events

    def _fetch(self, wait: float) -> None:
        if not self._unread:
            self._position = self._end
            reports, self._end = self._native.poll(wait)
            self._unread.extend(
                Event(*report[:6], *(tuple(map(Location._make, places)) for places in report[6:]))
                for report in reports
            )
