"""Transfers in ranges: Mooncake's sessions are native leases and staged writes, found by key."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ... import _native
from ..._batches import Key
from ...errors import ConflictError, InvalidArgumentError, ShardwellError
from .._results import attempt, each, for_keys, key_text, rows, together
from ._codes import EXISTS, INVALID, code_of, counts, statuses
from ._config import Config, put_options
from ._objects import Ints, Keys, Objects, Pieces
from ._types import RangedReadSnapshot

# Seconds after which a put session that was never ended gives its room back, as Mooncake's master does.
_PUT_LIFETIME = 600
# Seconds allowed for the one read of `get_into_ranges`.
_RANGES_LEASE = 60


class Sessions(Objects):
    def _forget(self) -> None:
        super()._forget()
        self._reads: dict[str, _native.Lease] = {}
        self._writes: dict[str, tuple[_native.Staged, float]] = {}

    def batch_get_session_start(self, keys: Keys) -> list[int]:
        leases = for_keys(keys, lambda keys: _native.lease(self._client, keys, None))
        for key, lease in zip(keys, leases, strict=True):
            if isinstance(lease, _native.Lease):
                self._reads[key_text(key)] = lease
            elif key:
                self._reads.pop(key_text(key), None)
        return statuses(leases)

    def batch_get_into_multi_buffer_ranges(
        self, keys: Keys, all_buffer_ptrs: Pieces, all_sizes: Pieces, all_src_offsets: Pieces
    ) -> list[int]:
        columns = keys, all_buffer_ptrs, all_sizes, all_src_offsets
        return self._move(columns, lambda key: _started(self._reads.get(key)), _native.get_leased)

    def batch_get_session_end(self, keys: Keys) -> int:
        # The leader learns of it from the next heartbeat, which spares a trip.
        for key in filter(None, keys):
            self._reads.pop(key_text(key), None)
        return 0

    def batch_put_session_start(self, keys: Keys, sizes: Ints, config: Config = None) -> list[int]:
        now, named = time.monotonic(), set()
        for key, (_, began) in list(self._writes.items()):
            if now - began > _PUT_LIFETIME:
                self._writes.pop(key, None)

        def check(key: Key, size: int, group: str) -> tuple[str, int, str]:
            name = key_text(key)
            if size <= 0 or name in self._writes or name in named:
                raise InvalidArgumentError("the value is empty, or its session has started")
            named.add(name)
            return name, size, group

        def start() -> list[Any]:
            def stage(items: list[Any]) -> list[Any]:
                grouped = options._replace(groups=[group for _, _, group in items])
                return _native.stage(self._client, [(key, size) for key, size, _ in items], grouped)

            options = put_options(config, len(keys))
            return together(each(rows(keys, sizes, options.groups or [""] * len(keys)), check), stage)

        def keep(key: Key, staged: Any) -> int:
            if isinstance(staged, ShardwellError):
                return EXISTS if isinstance(staged, ConflictError) else code_of(staged)
            if staged.needed:
                self._writes[key_text(key)] = staged, now
            return 0 if staged.needed else EXISTS

        return [keep(key, staged) for key, staged in zip(keys, attempt(len(keys), start), strict=True)]

    def batch_put_from_multi_buffer_ranges(
        self, keys: Keys, all_buffer_ptrs: Pieces, all_sizes: Pieces, all_dst_offsets: Pieces
    ) -> list[int]:
        columns = keys, all_buffer_ptrs, all_sizes, all_dst_offsets
        return self._move(columns, lambda key: _started(self._writes.get(key))[0], _native.fill_addresses)

    def batch_put_session_end(self, keys: Keys) -> list[int]:
        return self._end(keys, lambda staged: _native.commit(self._client, staged, True))

    def batch_put_session_revoke(self, keys: Keys) -> list[int]:
        def abort(staged: list[Any]) -> list[Any]:
            _native.abort(self._client, staged)
            return staged

        return self._end(keys, abort)

    def get_into_ranges(
        self,
        buffer_ptrs: Ints,
        all_keys: Sequence[Keys],
        all_dst_offsets: Sequence[Pieces],
        all_src_offsets: Sequence[Pieces],
        all_sizes: Sequence[Pieces],
    ) -> list[list[list[int]]]:
        def fragment(address: int, lease: Any, to: int, start: int, size: int) -> Any:
            if not 0 <= to <= self._client.registered_from(address) - max(size, 1):
                raise InvalidArgumentError("the fragment is not within a registered range")
            return lease if isinstance(lease, ShardwellError) else (lease, [address + to], [size], start)

        def of_key(address: int, key: Key, *columns: Ints) -> list[Any]:
            def fragments() -> list[Any]:
                return each(rows(*columns), lambda *numbers: fragment(address, leases[key], *numbers))

            return attempt(max(1, len(columns[0])), fragments)

        def of_buffer(address: int, keys: Keys, *columns: Pieces) -> list[list[Any]]:
            items = attempt(len(keys), lambda: rows(keys, *columns))
            return [[item] if isinstance(item, ShardwellError) else of_key(address, *item) for item in items]

        columns = all_keys, all_dst_offsets, all_src_offsets, all_sizes
        if any(len(column) != len(buffer_ptrs) for column in columns):
            return [[[INVALID] for _ in keys] for keys in all_keys]
        # Under one lease, all of a key's fragments come from the same value.
        names = list({key: None for keys in all_keys for key in keys})
        held = for_keys(names, lambda keys: _native.lease(self._client, keys, _RANGES_LEASE))
        leases = dict(zip(names, held, strict=True))
        nested = [of_buffer(*item) for item in rows(buffer_ptrs, *columns)]
        flat = [item for buffer in nested for key in buffer for item in key]
        results = iter(counts(together(flat, lambda items: _native.get_leased(self._client, items))))
        return [[[next(results) for _ in key] for key in buffer] for buffer in nested]

    def prepare_get_into_ranges_snapshot(self, keys: Keys) -> RangedReadSnapshot:
        self._exist(keys, True)
        return RangedReadSnapshot()

    def get_into_ranges_from_snapshot(
        self,
        snapshot: RangedReadSnapshot,
        buffer_ptrs: Ints,
        all_keys: Sequence[Keys],
        all_dst_offsets: Sequence[Pieces],
        all_src_offsets: Sequence[Pieces],
        all_sizes: Sequence[Pieces],
    ) -> list[list[list[int]]]:
        return self.get_into_ranges(buffer_ptrs, all_keys, all_dst_offsets, all_src_offsets, all_sizes)

    def _move(
        self, columns: Sequence[Any], handle: Callable[[str], Any], copy: Callable[..., Any]
    ) -> list[int]:
        def move() -> list[Any]:
            items = each(rows(*columns), lambda key, *pieces: (handle(key_text(key)), *pieces))
            return together(items, lambda items: copy(self._client, items))

        return counts(attempt(len(columns[0]), move))

    def _end(self, keys: Keys, finish: Callable[[list[Any]], list[Any]]) -> list[int]:
        staged = each(rows(keys), lambda key: _started(self._writes.pop(key_text(key), None))[0])
        return statuses(together(staged, finish))


def _started(session: Any) -> Any:
    if session is None:
        raise InvalidArgumentError("the key's session has not started")
    return session
