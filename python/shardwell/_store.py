"""The native API."""

from __future__ import annotations

import builtins
import importlib.util
import json
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict, TypeVar, Unpack

from . import _native
from ._parallel import Selection, Shard, split_selection
from ._reports import Stat, Traffic, to_stat
from ._views import bytes_of, view_of, wrap
from .errors import InvalidArgumentError, NotFoundError, ShardwellError

Key: TypeAlias = str | bytes
Framework: TypeAlias = Literal["torch", "numpy"]
T = TypeVar("T")


class PutOptions(TypedDict, total=False):
    """The keyword arguments of every put and upsert."""

    replicas: int
    """Copies to keep, each on a node of its own. The default is 1."""
    prefer: str | Sequence[str] | None
    """The name of a node to try first, or several in order."""
    pin: Literal["soft", "hard"] | None
    """A soft pin is evicted last, and a hard pin never."""


def open(memory: int | str = "1GiB", *, timeout: float = 30.0) -> Store:
    """Starts a store inside this process. It needs no server, and ends with the process."""
    return Store(_native.Client(None, _size(memory), None, None, timeout, None))


def connect(
    masters: str | Sequence[str] | None = None,
    *,
    memory: int | str = 0,
    listen: str | None = None,
    name: str | None = None,
    timeout: float = 30.0,
    transport: Literal["auto", "tcp"] | None = None,
) -> Store:
    """Joins a cluster.

    Args:
        masters: One or more `HOST:PORT` addresses, as a list or separated by commas. The default is
            `SHARDWELL_MASTERS`, or else `127.0.0.1:50051`.
        memory: DRAM to lend, like `"4GiB"`. What is stored only there goes when this store closes.
        listen: The `HOST:PORT` at which lent memory is served. The default is a free loopback port.
        name: The lent memory's node name. The default is its address.
        timeout: Seconds allowed for connecting, and for each call.
        transport: `"tcp"` rules out shared memory. The default is `SHARDWELL_TRANSPORT`, or else `"auto"`.
    """
    if masters is None:
        masters = os.environ.get("SHARDWELL_MASTERS", "").strip() or _native.DEFAULT_MASTER
    addresses = masters if isinstance(masters, str) else ",".join(masters)
    return Store(_native.Client(addresses, _size(memory), listen, name, timeout, transport))


class Store:
    """A connection to a store, from `open` or `connect`. Any number of threads may share it.

    A batch call gives one result for each key, in order. Its items succeed or fail alone; it raises the
    first failure, or with `return_exceptions=True` puts each in the place of its result.
    """

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._close = weakref.finalize(self, client.close)

    def close(self) -> None:
        """Leaves the cluster. It also happens when the store is collected or the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, key: Key, value: Any, **options: Unpack[PutOptions]) -> bool:
        """Stores the bytes of any buffer or tensor. Returns False, and changes nothing, if the key exists."""
        return bool(_only(self._put_bytes([key], [value], False, options)))

    def upsert(self, key: Key, value: Any, **options: Unpack[PutOptions]) -> None:
        """Stores bytes in place of whatever the key holds."""
        _only(self._put_bytes([key], [value], True, options))

    def get(self, key: Key, start: int = 0, stop: int | None = None) -> bytes:
        """Reads a key's bytes, or the range of them from `start` to `stop`."""
        value: bytes = _only(self._client.get_bytes([(key, start, stop, None)]))
        return value

    def get_into(self, key: Key, out: Any, start: int = 0, stop: int | None = None) -> int:
        """Like `get`, but fills the start of a contiguous buffer or tensor. Returns the number of bytes."""
        return int(_only(self._client.get_bytes([(key, start, stop, bytes_of(out, writable=True))])))

    def exists(self, key: Key) -> bool:
        """Whether the key holds a whole value. If so, it is not evicted until read or its lease ends."""
        return self._client.exists([key])[0]

    def remove(self, key: Key) -> bool:
        """Removes a key with all its shards. Returns whether it existed."""
        return bool(_only(self._client.remove([key], False)))

    def put_tensor(self, key: Key, tensor: Any, **options: Unpack[PutOptions]) -> bool:
        """Stores a tensor, or adds a `Shard` to the key. Returns False if it was already there."""
        return bool(_only(self._put_tensors([key], [tensor], False, options)))

    def upsert_tensor(self, key: Key, tensor: Any, **options: Unpack[PutOptions]) -> None:
        """Like `put_tensor`, but replaces. A shard replaces the same shard, and any that it cannot join."""
        _only(self._put_tensors([key], [tensor], True, options))

    def get_tensor(
        self, key: Key, select: Selection = None, *, out: Any = None, framework: Framework | None = None
    ) -> Any:
        """Reads a tensor, in whatever layout it was written. Only the selected bytes are moved.

        Args:
            select: An axis such as `tp(1, 2, dim=0)`, a slice, or a tuple of them. Slices apply to the
                leading dimensions, within the shard that the axes pick. None is the whole tensor.
            out: A CPU or GPU tensor of the selection's dtype and shape, to fill and return.
            framework: The kind of CPU tensor to return without `out`. The default is the writer's.
        """
        return _only(self._get_tensors([key], [select], [out], framework))

    def batch_put(
        self,
        keys: Iterable[Key],
        values: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`put` for many keys."""
        return _settle(self._put_bytes(keys, values, False, options), return_exceptions)

    def batch_upsert(
        self,
        keys: Iterable[Key],
        values: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`upsert` for many keys. A success is True."""
        return _settle(self._put_bytes(keys, values, True, options), return_exceptions)

    def batch_get(
        self,
        keys: Iterable[Key],
        *,
        ranges: Iterable[tuple[int, int | None]] | None = None,
        return_exceptions: bool = False,
    ) -> builtins.list[Any]:
        """`get` for many keys, each with an optional `(start, stop)`. A missing key gives None."""
        keys = _keys(keys)
        items = [
            (key, start, stop, None) for key, (start, stop) in zip(keys, _ranges(keys, ranges), strict=True)
        ]
        return _settle(self._client.get_bytes(items), return_exceptions)

    def batch_get_into(
        self,
        keys: Iterable[Key],
        outs: Iterable[Any],
        *,
        ranges: Iterable[tuple[int, int | None]] | None = None,
        return_exceptions: bool = False,
    ) -> builtins.list[Any]:
        """`get_into` for many keys. A missing key gives None."""
        keys = _keys(keys)
        reads = zip(keys, _ranges(keys, ranges), _one_each(keys, outs, "targets"), strict=True)
        items = [(key, start, stop, bytes_of(out, writable=True)) for key, (start, stop), out in reads]
        return _settle(self._client.get_bytes(items), return_exceptions)

    def batch_exists(self, keys: Iterable[Key]) -> builtins.list[bool]:
        """`exists` for many keys."""
        return self._client.exists(_keys(keys))

    def batch_remove(self, keys: Iterable[Key], *, return_exceptions: bool = False) -> builtins.list[Any]:
        """`remove` for many keys."""
        return _settle(self._client.remove(_keys(keys), False), return_exceptions)

    def batch_put_tensor(
        self,
        keys: Iterable[Key],
        tensors: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`put_tensor` for many keys."""
        return _settle(self._put_tensors(keys, tensors, False, options), return_exceptions)

    def batch_upsert_tensor(
        self,
        keys: Iterable[Key],
        tensors: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`upsert_tensor` for many keys. A success is True."""
        return _settle(self._put_tensors(keys, tensors, True, options), return_exceptions)

    def batch_get_tensor(
        self,
        keys: Iterable[Key],
        select: Selection | builtins.list[Selection] = None,
        *,
        outs: Iterable[Any] | None = None,
        framework: Framework | None = None,
        return_exceptions: bool = False,
    ) -> builtins.list[Any]:
        """`get_tensor` for many keys. `select` is one selection for all, or a list with one for each.

        A key that is missing or incomplete gives None.
        """
        keys = _keys(keys)
        selects = _one_each(keys, select, "selections") if isinstance(select, list) else [select] * len(keys)
        targets = [None] * len(keys) if outs is None else _one_each(keys, outs, "targets")
        return _settle(self._get_tensors(keys, selects, targets, framework), return_exceptions)

    def list(self, prefix: Key = "") -> builtins.list[str]:
        """The keys that start with `prefix`, in order."""
        return self._client.list_keys(prefix)

    def remove_prefix(self, prefix: Key) -> int:
        """Removes the keys that start with `prefix`, and returns how many they were."""
        return self._client.remove_prefix(prefix, False)

    def stat(self, key: Key) -> Stat | None:
        """Describes a key without leasing it. None if it is missing."""
        return self.batch_stat([key])[0]

    def batch_stat(self, keys: Iterable[Key]) -> builtins.list[Stat | None]:
        """`stat` for many keys."""
        return [to_stat(report) for report in self._client.stat(_keys(keys))]

    def status(self) -> dict[str, Any]:
        """The cluster as its leader sees it, in the form that `shardwell status --json` prints."""
        status: dict[str, Any] = json.loads(self._client.status())
        return status

    def traffic(self) -> Traffic:
        """The payload that this store object has moved, by path."""
        return Traffic(*self._client.traffic())

    @property
    def node_name(self) -> str | None:
        """The name of the node that this process lends its memory as, if it does."""
        return self._client.node_name()

    def _put_bytes(
        self, keys: Iterable[Key], values: Iterable[Any], replace: bool, options: PutOptions
    ) -> builtins.list[bool | ShardwellError]:
        keys = _keys(keys)
        views = [v if type(v) is bytes else bytes_of(v) for v in _one_each(keys, values, "values")]
        return self._client.put_bytes([*zip(keys, views, strict=True)], _options(replace, **options))

    def _put_tensors(
        self, keys: Iterable[Key], tensors: Iterable[Any], replace: bool, options: PutOptions
    ) -> builtins.list[bool | ShardwellError]:
        keys = _keys(keys)
        items = [
            (key, view_of(value.tensor), (value.axes, value.full_shape, value.offset), b"", True)
            if isinstance(value, Shard)
            else (key, view_of(value), None, b"", False)
            for key, value in zip(keys, _one_each(keys, tensors, "tensors"), strict=True)
        ]
        return self._client.put_tensors(items, _options(replace, **options))

    def _get_tensors(
        self,
        keys: Sequence[Key],
        selects: Sequence[Selection],
        outs: Sequence[Any],
        framework: Framework | None,
    ) -> builtins.list[Any]:
        if framework not in (None, "torch", "numpy"):
            raise InvalidArgumentError(f"framework is 'torch', 'numpy' or None, not {framework!r}")
        items = [
            ([key], split_selection(select), None if out is None else view_of(out, writable=True), False)
            for key, select, out in zip(keys, selects, outs, strict=True)
        ]
        return [
            report if isinstance(report, ShardwellError) else _wrap(report, framework) if out is None else out
            for report, out in zip(self._client.get_tensors(items), outs, strict=True)
        ]


def _wrap(report: _native._Tensor, framework: Framework | None) -> Any:
    buffer, dtype, shape, _, origin = report
    # What NumPy cannot hold by itself goes to torch too, unless NumPy wrote it.
    suits_torch = origin == "torch" or (not origin and dtype.startswith(("bfloat", "float8")))
    library = framework or ("torch" if suits_torch and importlib.util.find_spec("torch") else "numpy")
    try:
        return wrap(buffer, dtype, shape, library)
    except InvalidArgumentError as error:
        return error


def _size(size: int | str) -> int:
    return _native.parse_size(size) if isinstance(size, str) else size


def _options(
    replace: bool, /, replicas: int = 1, prefer: str | Sequence[str] | None = None, pin: str | None = None
) -> _native._Options:
    return replace, replicas, None, [prefer] if isinstance(prefer, str) else prefer or [], pin


def _keys(keys: Iterable[Key]) -> list[Key]:
    if isinstance(keys, str | bytes):
        raise TypeError("a batch call takes a list of keys, not one key")
    return list(keys)


def _one_each(keys: Sequence[Key], values: Iterable[T], what: str) -> list[T]:
    values = list(values)
    if len(values) != len(keys):
        raise InvalidArgumentError(f"{len(keys)} keys were given with {len(values)} {what}")
    return values


def _ranges(
    keys: Sequence[Key], ranges: Iterable[tuple[int, int | None]] | None
) -> list[tuple[int, int | None]]:
    return [(0, None)] * len(keys) if ranges is None else _one_each(keys, ranges, "ranges")


def _only(results: Sequence[Any]) -> Any:
    if isinstance(results[0], ShardwellError):
        raise results[0]
    return results[0]


def _settle(results: Sequence[Any], return_exceptions: bool) -> list[Any]:
    settled = [None if isinstance(result, NotFoundError) else result for result in results]
    for result in () if return_exceptions else settled:
        if isinstance(result, ShardwellError):
            raise result
    return settled
