"""One lookup that many reads share."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

from . import _native
from ._batches import Key, one_each, settle
from ._reader import Reader
from ._views import bytes_of
from .errors import InvalidArgumentError, NotFoundError, ShardwellError


class Lease(Reader):
    """The values that some keys held at one moment, from `Store.lease`.

    It reads like a store, but without trips to a master. While it lasts its values are not evicted, and stay
    readable even if their keys are removed or replaced. As a context manager it is released at the end of
    its block.
    """

    def __init__(self, client: _native.Client, keys: list[Key], ttl: float | None) -> None:
        leases = settle(_native.lease(client, keys, ttl), False)
        self._client, self._keys, self._leases = client, keys, leases
        self._by_key: dict[Key, _native.Lease | None] = dict(zip(keys, leases, strict=True))
        self._layer_starts = [0] * len(keys)
        self.sizes: list[int | None] = [lease and lease.place[1] for lease in leases]
        """The bytes under each key, or None if it was missing."""

    def read_layer(self, outs: Iterable[Any]) -> list[bool]:
        """Fills one contiguous target for each key, in order, with the bytes after that key's last layer.

        Says which keys were there. The targets of the others are not touched, and may be None.
        """
        items, targets = [], one_each(self._keys, outs, "targets")
        for key, start, size, out in zip(self._keys, self._layer_starts, self.sizes, targets, strict=True):
            view = None if size is None else bytes_of(out, writable=True)
            items.append((key, start, start + (math.prod(view.shape) if view else 0), view))
        counts = settle(self._read_bytes(items), False)
        self._layer_starts = [stop for _, _, stop, _ in items]
        return [count is not None for count in counts]

    def release(self) -> None:
        """Ends the lease. Losing the last reference does the same, a moment later."""
        # The leader ends it unasked if it cannot be told now.
        with contextlib.suppress(ShardwellError):
            _native.release(self._client, [lease for lease in self._leases if lease])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _read_bytes(self, items: list[Any]) -> list[Any]:
        return self._read([item[0] for item in items], items, self._client.get_bytes)

    def _read_tensors(self, items: list[Any]) -> list[Any]:
        return self._read([item[0][0] for item in items], items, self._client.get_tensors)

    def _read(self, keys: list[Key], items: list[Any], read: Callable[..., list[Any]]) -> list[Any]:
        if unknown := [key for key in keys if key not in self._by_key]:
            raise InvalidArgumentError(f"key {unknown[0]!r} is not part of this lease")
        leases = [self._by_key[key] for key in keys]
        found = [item for item, lease in zip(items, leases, strict=True) if lease]
        results = iter(read(found, [lease for lease in leases if lease]))
        return [
            next(results) if lease else NotFoundError(f"key {key!r} did not exist when it was leased")
            for key, lease in zip(keys, leases, strict=True)
        ]
