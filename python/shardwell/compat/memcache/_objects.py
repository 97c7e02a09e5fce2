"""The calls that go by key."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..._options import Options
from ..._views import bytes_of
from ...errors import InvalidArgumentError, NotFoundError, ShardwellError
from .._results import attempt, each, log, together
from ._codes import INVALID, MAX_LAYERS, READS, WRITES, checked, first_failure, statuses
from ._connection import NO_RANK, Connection

Keys = Sequence[str]
Ints = Sequence[int]
Layers = Sequence[Ints]
_DRAM, _SSD = 1, 2
_MAX_REPLICAS = 8


@dataclasses.dataclass(slots=True)
class ReplicateConfig:
    replicaNum: int = 1
    preferredLocalServiceIDs: list[int] = dataclasses.field(default_factory=list)


Config = ReplicateConfig | None


@dataclasses.dataclass(frozen=True)
class KeyInfo:
    """Its lists have an entry for each replica."""

    _size: int = 0
    _address: int = 0
    _ranks: Sequence[int] = ()
    _media: Sequence[int] = ()

    def size(self) -> int:
        return self._size

    def gva_list(self) -> list[int]:
        return [self._address] * len(self._ranks)

    def loc_list(self) -> list[int]:
        return list(self._ranks)

    def type_list(self) -> list[int]:
        return list(self._media)


class Objects(Connection):
    def put(self, key: str, buf: Any, replicateConfig: Config = None) -> int:
        return self.put_batch([key], [buf], replicateConfig)

    def put_batch(self, keys: Keys, values: Sequence[Any], replicateConfig: Config = None) -> int:
        def content(key: str, value: Any) -> Any:
            view = bytes_of(value)
            if not math.prod(view.shape):
                raise InvalidArgumentError("a value cannot be empty")
            return key, view

        def put() -> list[Any]:
            options = self._options(replicateConfig)
            return together(
                each(checked(keys, values), content), lambda items: self._client.put_bytes(items, options)
            )

        return first_failure(statuses(attempt(1, put)))

    def put_from(
        self, key: str, buffer_ptr: int, size: int, direct: int = 3, replicateConfig: Config = None
    ) -> int:
        return self.put_from_layers(key, [buffer_ptr], [size], direct, replicateConfig)

    def batch_put_from(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, direct: int = 3, replicateConfig: Config = None
    ) -> list[int]:
        return self.batch_put_from_layers(keys, singly(buffer_ptrs), singly(sizes), direct, replicateConfig)

    def put_from_layers(
        self, key: str, buffer_ptrs: Ints, sizes: Ints, direct: int = 3, replicateConfig: Config = None
    ) -> int:
        return self.batch_put_from_layers([key], [buffer_ptrs], [sizes], direct, replicateConfig)[0]

    def batch_put_from_layers(
        self, keys: Keys, buffer_ptrs: Layers, sizes: Layers, direct: int = 3, replicateConfig: Config = None
    ) -> list[int]:
        def put() -> list[Any]:
            items, options = (
                _layered(keys, buffer_ptrs, sizes, direct in WRITES),
                self._options(replicateConfig),
            )
            return together(items, lambda items: self._client.put_addresses(items, options))

        return statuses(attempt(len(keys), put))

    def get(self, key: str) -> bytes:
        return self.get_batch([key])[0]

    def get_batch(self, keys: Keys) -> list[bytes]:
        values = self._for_keys(
            keys, lambda keys: self._client.get_bytes([(key, 0, None, None) for key in keys])
        )
        return [value if isinstance(value, bytes) else b"" for value in values]

    def get_into(self, key: str, buffer_ptr: int, size: int, direct: int = 2) -> int:
        return statuses(self._read([key], [[buffer_ptr]], [[size]], direct))[0]

    def batch_get_into(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, direct: int = 2) -> list[int]:
        return self.batch_get_into_layers(keys, singly(buffer_ptrs), singly(sizes), direct)

    def get_into_layers(self, key: str, buffer_ptrs: Ints, sizes: Ints, direct: int = 2) -> int:
        return self.batch_get_into_layers([key], [buffer_ptrs], [sizes], direct)[0]

    def batch_get_into_layers(
        self, keys: Keys, buffer_ptrs: Layers, sizes: Layers, direct: int = 2
    ) -> list[int]:
        results = self._read(keys, buffer_ptrs, sizes, direct)
        # No count is returned, so a caller could not tell that its last layers were left unfilled.
        return [
            code or (0 if results[i] == sum(sizes[i]) else INVALID)
            for i, code in enumerate(statuses(results))
        ]

    def is_exist(self, key: str) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Keys) -> list[int]:
        results = self._for_keys(keys, lambda keys: self._client.exists(keys, True))
        return [code or int(found) for found, code in zip(results, statuses(results), strict=True)]

    def get_key_info(self, key: str, flag: int = 1) -> KeyInfo:
        return self.batch_get_key_info([key], flag)[0]

    def batch_get_key_info(self, keys: Keys, flag: int = 1) -> list[KeyInfo]:
        def describe(report: Any) -> KeyInfo:
            _, _, [(size, _, replicas, _, tiers), *_], address = report
            ranks = [self._rank_of(nodes[0].removesuffix("/disk") if nodes else None) for nodes in replicas]
            media = [_SSD if tier == "disk" else _DRAM for tier in tiers]
            # Only its writer knows where an unpublished value is.
            return KeyInfo(size, address, ranks or [NO_RANK], media or [_DRAM])

        infos = self._for_keys(
            keys, lambda keys: [report and describe(report) for report in self._client.stat(keys, False)]
        )
        return [info if isinstance(info, KeyInfo) else KeyInfo() for info in infos]

    def remove(self, key: str) -> int:
        return self.remove_batch([key])[0]

    def remove_batch(self, keys: Keys) -> list[int]:
        results = self._for_keys(keys, lambda keys: self._client.remove(keys, False))
        return statuses([result or NotFoundError() for result in results])

    def remove_all(self) -> int:
        return statuses(attempt(1, lambda: [self._client.remove_prefix("", False)]))[0]

    def evict(self, keys: Keys, src_media: int = _DRAM, dst_media: int = _SSD, flags: int = 0) -> int:
        log.error("evict is not supported: nodes move objects to their disks by themselves")
        return INVALID

    def prefetch(self, keys: Keys, src_media: int = _SSD, dst_media: int = _DRAM, flags: int = 0) -> int:
        """Reading any byte of an object promotes all of it."""
        if (src_media, dst_media) != (_SSD, _DRAM):
            return INVALID
        results = self._for_keys(keys, lambda keys: self._client.get_bytes([(k, 0, 1, None) for k in keys]))
        return first_failure(statuses(results))

    def _for_keys(self, keys: Keys, call: Any) -> list[Any]:
        return attempt(
            len(keys), lambda: together(checked(keys), lambda items: call([key for (key,) in items]))
        )

    def _read(self, keys: Keys, addresses: Layers, sizes: Layers, direct: int) -> list[int | ShardwellError]:
        def read() -> list[Any]:
            return together(_layered(keys, addresses, sizes, direct in READS), self._client.get_addresses)

        return attempt(len(keys), read)

    def _options(self, config: Config) -> Options:
        config = config or ReplicateConfig()
        if not 1 <= config.replicaNum <= _MAX_REPLICAS:
            raise InvalidArgumentError(f"replicaNum is from 1 to {_MAX_REPLICAS}")
        preferred = [name for rank in config.preferredLocalServiceIDs for name in self._name_of(rank)]
        return Options("defer", config.replicaNum, None, preferred)


def singly(numbers: Ints) -> Layers:
    return [[number] for number in numbers]


def _layered(keys: Keys, addresses: Layers, sizes: Layers, right_direction: bool) -> list[Any]:
    def check(key: str, addresses: Ints, sizes: Ints) -> Any:
        if not right_direction or len(addresses) > MAX_LAYERS:
            raise InvalidArgumentError(f"the direction is wrong, or there are more than {MAX_LAYERS} layers")
        return key, addresses, sizes

    return each(checked(keys, addresses, sizes), check)
