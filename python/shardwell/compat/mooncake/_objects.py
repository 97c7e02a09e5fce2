"""Byte objects."""

import math
import re
from collections.abc import Sequence
from typing import Any

from ... import _native
from ..._batches import Key
from ..._reports import Stat, to_stat
from ..._views import bytes_of
from ...errors import InvalidArgumentError, ShardwellError
from .._results import attempt, for_keys, rows
from ._codes import INVALID, MISSING, UNFINISHED, code_of, count, counts, lookup_answers, statuses
from ._config import Config, put_options
from ._connection import Connection
from ._types import ExistOptions

Keys = Sequence[Key]
Ints = Sequence[int]
Pieces = Sequence[Ints]


class Objects(Connection):
    def put(self, key: Key, value: Any, config: Config = None) -> int:
        return self._put_values([key], [value], config, False)

    def upsert(self, key: Key, value: Any, config: Config = None) -> int:
        return self._put_values([key], [value], config, True)

    def put_batch(self, keys: Keys, values: Sequence[Any], config: Config = None) -> int:
        return self._put_values(keys, values, config, False)

    def upsert_batch(self, keys: Keys, values: Sequence[Any], config: Config = None) -> int:
        return self._put_values(keys, values, config, True)

    def put_parts(self, key: Key, *parts: Any, config: Config = None) -> int:
        return self._put_parts(key, parts, config, False)

    def upsert_parts(self, key: Key, *parts: Any, config: Config = None) -> int:
        return self._put_parts(key, parts, config, True)

    def put_from(self, key: Key, buffer_ptr: int, size: int, config: Config = None) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0]

    def upsert_from(self, key: Key, buffer_ptr: int, size: int, config: Config = None) -> int:
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_put_from(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, config: Config = None) -> list[int]:
        return self._put_pieces(keys, _singly(buffer_ptrs), _singly(sizes), config, False)

    def batch_upsert_from(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, config: Config = None
    ) -> list[int]:
        return self._put_pieces(keys, _singly(buffer_ptrs), _singly(sizes), config, True)

    def batch_put_from_multi_buffers(
        self, keys: Keys, all_buffer_ptrs: Pieces, all_sizes: Pieces, config: Config = None
    ) -> list[int]:
        return self._put_pieces(keys, all_buffer_ptrs, all_sizes, config, False)

    def put_from_with_metadata(
        self,
        key: Key,
        buffer_ptr: int,
        metadata_buffer_ptr: int,
        size: int,
        metadata_size: int,
        config: Config = None,
    ) -> int:
        addresses, sizes = [metadata_buffer_ptr, buffer_ptr], [metadata_size, size]
        return self._put_pieces([key], [addresses], [sizes], config, False)[0] if size else INVALID

    def get(self, key: Key, /) -> bytes:
        return self.get_batch([key])[0]

    def get_batch(self, keys: Keys, /) -> list[bytes]:
        values = attempt(
            len(keys), lambda: self._client.get_bytes([(key, 0, None, None) for (key,) in rows(keys)])
        )
        return [value if isinstance(value, bytes) else b"" for value in values]

    def get_buffer(self, key: Key, /) -> _native.Buffer | None:
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Keys, /) -> list[_native.Buffer | None]:
        buffers = attempt(len(keys), lambda: self._client.get_buffers(keys))
        return [None if isinstance(buffer, ShardwellError) else buffer for buffer in buffers]

    def get_into(self, key: Key, buffer_ptr: int, size: int) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        return self.batch_get_into_multi_buffers(keys, _singly(buffer_ptrs), _singly(sizes))

    def batch_get_into_multi_buffers(
        self, keys: Keys, all_buffer_ptrs: Pieces, all_sizes: Pieces, prefer_alloc_in_same_node: bool = False
    ) -> list[int]:
        return counts(
            attempt(len(keys), lambda: self._client.get_addresses(rows(keys, all_buffer_ptrs, all_sizes)))
        )

    def is_exist(self, key: Key, options: ExistOptions | None = None) -> int:
        return self._exist([key], True, options)[0]

    def batch_is_exist(self, keys: Keys, options: ExistOptions | None = None) -> list[int]:
        return self._exist(keys, True, options)

    def probe_key(self, key: Key) -> int:
        return self._exist([key], False)[0]

    def batch_probe_key(self, keys: Keys, policy: str = "none", candidate_size: int = 1) -> list[int]:
        if policy == "none":
            return self._exist(keys, False)
        if policy != "LastHitOnly":
            raise ValueError(f"the policy is 'none' or 'LastHitOnly', not {policy!r}")
        if candidate_size < 1 or len(keys) % candidate_size:
            return lookup_answers([InvalidArgumentError("the keys are not whole candidates")] * len(keys))
        answers = self._exist(keys, False)
        for start in reversed(range(0, len(keys), candidate_size)):
            if all(answers[candidate := slice(start, start + candidate_size)]):
                answers[candidate] = self._exist(keys[candidate], True)
                if all(answers[candidate]):
                    break
        return answers

    def get_size(self, key: Key, /) -> int:
        [stat] = self._stat([key], lease=True)
        return stat if isinstance(stat, int) else stat.size

    def remove(self, key: Key, force: bool = False) -> int:
        return self.batch_remove([key], force)[0]

    def batch_remove(self, keys: Keys, force: bool = False) -> list[int]:
        results = for_keys(keys, lambda keys: self._client.remove(keys, not force))
        absent = iter(self._stat([key for key, result in zip(keys, results, strict=True) if result is False]))
        return [
            (UNFINISHED if next(absent) == UNFINISHED else MISSING) if result is False else code
            for result, code in zip(results, statuses(results), strict=True)
        ]

    def remove_all(self, force: bool = False) -> int:
        return count(lambda: self._client.remove_prefix("", not force))

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        try:
            pattern = re.compile(regex_pattern)
        except (re.error, RecursionError, OverflowError):
            return INVALID

        def remove() -> int:
            keys = [key for key in self._client.list_keys("") if pattern.search(key)]
            return for_keys(keys, lambda keys: self._client.remove(keys, not force)).count(True)

        return count(remove)

    def _put_values(self, keys: Keys, values: Sequence[Any], config: Config, replace: bool) -> int:
        def put() -> list[Any]:
            items = [
                (key, value if type(value) is bytes else bytes_of(value)) for key, value in rows(keys, values)
            ]
            for _, value in items:
                self._check_size(len(value) if isinstance(value, bytes) else math.prod(value.shape))
            return self._client.put_bytes(items, put_options(config, len(keys), replace))

        return next(filter(None, statuses(attempt(1, put))), 0)

    def _put_parts(self, key: Key, parts: Sequence[Any], config: Config, replace: bool) -> int:
        buffers = [memoryview(part) for part in parts]
        if any(buffer.ndim != 1 or buffer.itemsize != 1 for buffer in buffers):
            raise RuntimeError("each part must be one-dimensional, with items of one byte")
        views = [bytes_of(buffer if buffer.contiguous else bytes(buffer)) for buffer in buffers]
        addresses, sizes = [view.address for view in views], [len(buffer) for buffer in buffers]
        if sum(sizes) > self._local_buffer_size:
            return INVALID
        return self._put_pieces([key], [addresses], [sizes], config, replace)[0]

    def _check_size(self, size: int) -> None:
        if not 0 < size <= self._local_buffer_size:
            raise InvalidArgumentError("a value cannot be empty or larger than the local buffer")

    def _put_pieces(
        self, keys: Keys, addresses: Pieces, sizes: Pieces, config: Config, replace: bool
    ) -> list[int]:
        def put() -> list[Any]:
            return self._client.put_addresses(
                rows(keys, addresses, sizes), put_options(config, len(keys), replace)
            )

        return statuses(attempt(len(keys), put))

    def _exist(self, keys: Keys, lease: bool, options: ExistOptions | None = None) -> list[int]:
        if options and options.prefetch_to_memory:
            results = for_keys(keys, lambda keys: self._client.exists_and_prefetch(keys))
        else:
            results = for_keys(keys, lambda keys: self._client.exists(keys, lease))
        try:
            # Bytes turn the booleans into integers without a loop in Python.
            return list(bytes(results))
        except TypeError:
            return lookup_answers(results)

    def _stat(self, keys: Keys, lease: bool = False) -> list[Stat | int]:
        """What each key holds, or the code for why it cannot be read."""

        def describe(report: Any) -> Stat | int:
            if isinstance(report, ShardwellError):
                return code_of(report)
            stat = to_stat(report)
            return MISSING if stat is None else stat if stat.complete else UNFINISHED

        return [describe(report) for report in for_keys(keys, lambda keys: self._client.stat(keys, lease))]


def _singly(numbers: Ints) -> Pieces:
    return [[number] for number in numbers]
