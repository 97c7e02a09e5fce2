"""The native API."""

from __future__ import annotations

import builtins
import itertools
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, Unpack

from . import _native
from ._batches import Key, key_list, one_each, only, settle
from ._events import Events
from ._lease import Lease
from ._options import PutOptions, to_options
from ._parallel import Shard
from ._prompts import to_prompt
from ._publish import Background, next_items, rooms_within, to_items
from ._reader import Reader
from ._reports import Stat, Statistics, Traffic, VersionInfo, to_stat, to_statistics
from ._routing import Route, to_route
from ._staged import StagedWrite
from ._started import StartedPuts
from ._views import bytes_of, view_of
from ._weights import Targets, Version
from ._world import place_in_world, run_of_world
from .errors import InvalidArgumentError, ShardwellError


def open(
    memory: int | str = "1GiB",
    *,
    disk: str | os.PathLike[str] | None = None,
    disk_size: int | str | None = None,
    timeout: float = 30.0,
) -> Store:
    """Starts a store inside this process. It needs no server, and its objects end with the process.

    `disk` and `disk_size` are as for `connect`.
    """
    size = None if disk_size is None else _size(disk_size)
    return Store(_native.Client(None, _size(memory), None, None, timeout, None, disk=disk, disk_size=size))


def connect(
    masters: str | Sequence[str] | None = None,
    *,
    namespace: str | None = None,
    memory: int | str = 0,
    disk: str | os.PathLike[str] | None = None,
    disk_size: int | str | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    name: str | None = None,
    domain: str | None = None,
    timeout: float = 30.0,
    transport: Literal["auto", "tcp", "rdma"] | None = None,
    rdma_devices: str | Sequence[str] | None = None,
    token: str | None = None,
    tls: bool | None = None,
    insecure: bool | None = None,
) -> Store:
    """Joins a cluster.

    Args:
        masters: One or more `HOST:PORT` addresses, as a list or separated by commas. The default is
            `SHARDWELL_MASTERS`, or else `127.0.0.1:50051`.
        namespace: The space of keys and models to use, if not the one called `"default"`.
        memory: DRAM to lend, like `"4GiB"`. What is stored only there goes when this store closes.
        disk: A directory for what that memory has no room for.
        disk_size: How much of it to use. The default is as before, and at first 8 times the memory.
        listen: The `HOST:PORT` at which lent memory is served. The default is a free loopback port.
        advertise: The `HOST` or `HOST:PORT` at which others reach it, if not `listen`.
        name: The lent memory's node name. The default is its address.
        domain: Its failure domain, such as a rack. The default is `SHARDWELL_DOMAIN`, or its address's host.
        timeout: Seconds allowed for connecting, and for each call.
        transport: `"tcp"` or `"rdma"` rules out the rest. The default is `SHARDWELL_TRANSPORT`, or `"auto"`.
        rdma_devices: Like `"mlx5_0,mlx5_1"`, or `"none"`. The default is `SHARDWELL_RDMA_DEVICES`, or all.
        token: The cluster's secret. The default is `SHARDWELL_TOKEN`, or from `SHARDWELL_TOKEN_FILE`.
        tls: Whether the cluster encrypts its connections. The default is `SHARDWELL_TLS`.
        insecure: Lets `listen` be beyond loopback without a token. The default is `SHARDWELL_INSECURE`.
    """
    if masters is None:
        masters = os.environ.get("SHARDWELL_MASTERS", "").strip() or _native.DEFAULT_MASTER
    addresses = masters if isinstance(masters, str) else ",".join(masters)
    size = None if disk_size is None else _size(disk_size)
    arguments = addresses, _size(memory), listen, name, timeout, transport
    devices = rdma_devices if isinstance(rdma_devices, str | None) else ",".join(rdma_devices) or "none"
    return Store(
        _native.Client(
            *arguments,
            rdma_devices=devices,
            namespace=namespace,
            disk=disk,
            disk_size=size,
            advertise=advertise,
            domain=domain,
            token=token,
            tls=tls,
            insecure=insecure,
        )
    )


class Store(Reader):
    """A connection to a store, from `open` or `connect`. Any number of threads may share it.

    A batch call gives one result for each key, in order. Its items succeed or fail alone; it raises the
    first failure, or with `return_exceptions=True` puts each in the place of its result.
    """

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._close = weakref.finalize(self, client.close)
        self._background = Background()
        self._started = StartedPuts()

    def close(self) -> None:
        """Leaves the cluster. It also happens when the store is collected or the program ends.

        It first waits for what `start_put` and `start_publish` have begun.
        """
        self._started.wait()
        self._background.wait()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, key: Key, value: Any, **options: Unpack[PutOptions]) -> bool:
        """Stores the bytes of any buffer or tensor. Returns False, and changes nothing, if the key exists."""
        return bool(only(self._put_bytes([key], [value], False, options)))

    def upsert(self, key: Key, value: Any, **options: Unpack[PutOptions]) -> None:
        """Stores bytes in place of whatever the key holds."""
        only(self._put_bytes([key], [value], True, options))

    def start_put(
        self, key: Key, value: Any, *, replace: bool = False, **options: Unpack[PutOptions]
    ) -> Future[bool]:
        """Like `put`, but returns once it has copied the value aside. With `replace`, it is an upsert.

        Started puts are committed in batches, and those of one key in order. Other calls are sure to see a
        value only once its future has ended. A value has at most 16 MiB, and the call waits while 64 MiB are
        queued.
        """
        value = value if type(value) is bytes else bytes_of(value)
        return self._started.follow(self._client.start_put(key, value, to_options(replace, **options)), self)

    def exists(self, key: Key) -> bool:
        """Whether the key holds a whole value. If so, it is not evicted until read or its lease ends."""
        return self._client.exists([key], True)[0]

    def remove(self, key: Key) -> bool:
        """Removes a key with all its shards. Returns whether it existed."""
        return bool(only(self._client.remove([key], False)))

    def put_tensor(self, key: Key, tensor: Any, **options: Unpack[PutOptions]) -> bool:
        """Stores a tensor, or adds a `Shard` to the key. Returns False if it was already there."""
        return bool(only(self._put_tensors([key], [tensor], False, options)))

    def upsert_tensor(self, key: Key, tensor: Any, **options: Unpack[PutOptions]) -> None:
        """Like `put_tensor`, but replaces. A shard replaces the same shard, and any that it cannot join."""
        only(self._put_tensors([key], [tensor], True, options))

    def batch_put(
        self,
        keys: Iterable[Key],
        values: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`put` for many keys."""
        return settle(self._put_bytes(keys, values, False, options), return_exceptions)

    def batch_upsert(
        self,
        keys: Iterable[Key],
        values: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`upsert` for many keys. A success is True."""
        return settle(self._put_bytes(keys, values, True, options), return_exceptions)

    def batch_exists(self, keys: Iterable[Key]) -> builtins.list[bool]:
        """`exists` for many keys."""
        return self._client.exists(key_list(keys), True)

    def batch_remove(self, keys: Iterable[Key], *, return_exceptions: bool = False) -> builtins.list[Any]:
        """`remove` for many keys."""
        return settle(self._client.remove(key_list(keys), False), return_exceptions)

    def batch_put_tensor(
        self,
        keys: Iterable[Key],
        tensors: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`put_tensor` for many keys."""
        return settle(self._put_tensors(keys, tensors, False, options), return_exceptions)

    def batch_upsert_tensor(
        self,
        keys: Iterable[Key],
        tensors: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[PutOptions],
    ) -> builtins.list[Any]:
        """`upsert_tensor` for many keys. A success is True."""
        return settle(self._put_tensors(keys, tensors, True, options), return_exceptions)

    def stage(
        self, sizes: Mapping[Key, int], *, replace: bool = False, **options: Unpack[PutOptions]
    ) -> StagedWrite:
        """Sets room aside for values of the given sizes, to be written piece by piece and then committed.

        If any key gets no room, none is staged. With `replace`, the commit is an upsert.
        """
        return StagedWrite(self._client, sizes, to_options(replace, **options))

    def lease(self, keys: Iterable[Key], ttl: float | None = None) -> Lease:
        """Holds what the keys have now, for `ttl` seconds or else the master's lease time."""
        return Lease(self._client, key_list(keys), ttl)

    def publish(
        self,
        model: str,
        step: int,
        state: Mapping[str, Any] | Iterator[tuple[str, Any]],
        *,
        rank: int | None = None,
        ranks: int | None = None,
        keep: int = 2,
        replicas: int = 1,
        prefer: str | Sequence[str] | None = None,
        wait: float = 600.0,
        run: str | None = None,
        dtype: Any = None,
        delta: bool = False,
        in_place: bool = False,
    ) -> None:
        """Publishes this rank's part of one training step. It returns once the whole version is visible.

        Args:
            state: Maps names to whole tensors, `Shard`s, torch DTensors, `BlockFP8`s, or lists of them. An
                iterator of names and such values is written one pair at a time.
            rank: This rank among `ranks`, all of which must call this at once. The default is the place in
                `torch.distributed` if `state` has DTensors, and else a lone publisher.
            keep: How many of the model's versions stay, this one included.
            replicas: Copies of each shard, on different nodes.
            prefer: Nodes to try first. Without any, shards are spread over all nodes.
            wait: Seconds to wait for the other ranks: to begin, and again to finish.
            run: A name that all ranks share, and that is new each time the trainer starts. Ranks of
                different runs never share a version. The ranks of `torch.distributed` have one by default.
            dtype: What to store all float32, bfloat16 and float16 tensors as, or a mapping of that by name.
            delta: Stores only what has changed since this store's last step, which it keeps in host memory.
            in_place: Copies nothing. Readers take the tensors from this process, and get `StaleError` once
                those change. Their memory must not be freed until the next step is published.
        """
        if in_place and isinstance(state, Iterator):
            raise InvalidArgumentError("an iterator cannot be published in place")
        # An iterator's first pair shows whether it has DTensors.
        first = dict(itertools.islice(state, 1)) if isinstance(state, Iterator) else state
        _, publisher = self._publisher(
            model, step, first, rank, ranks, keep, replicas, prefer, wait, run, delta
        )
        if isinstance(state, Iterator):
            pairs = itertools.chain(first.items(), state)
            publisher.publish_gradually(lambda: next_items(pairs, dtype))
        else:
            (publisher.publish_in_place if in_place else publisher.publish)(lambda: to_items(state, dtype))

    def start_publish(
        self,
        model: str,
        step: int,
        state: Mapping[str, Any],
        *,
        budget: int | str | None = None,
        rank: int | None = None,
        ranks: int | None = None,
        keep: int = 2,
        replicas: int = 1,
        prefer: str | Sequence[str] | None = None,
        wait: float = 600.0,
        run: str | None = None,
        dtype: Any = None,
        delta: bool = False,
    ) -> Future[None]:
        """Like `publish`, but returns once the tensors may change. The future ends when the step is visible.

        Tensors are copied aside on their own device. `budget` limits that on each, and is by default half of
        the free memory. What does not fit is written to the store before this returns. The rank's step
        before this one is waited for first.
        """
        place, publisher = self._publisher(
            model, step, state, rank, ranks, keep, replicas, prefer, wait, run, delta
        )
        limit = None if budget is None else _size(budget)
        publisher.start(lambda: to_items(state, dtype), rooms_within(limit), limit)
        return self._background.finish(place, publisher, self)

    def version(
        self,
        model: str,
        step: int | None = None,
        *,
        after: int | None = None,
        wait: float | None = None,
        relay: bool = True,
    ) -> Version:
        """Opens the latest version of a model, the one with `step`, or the latest once it is `after` a step.

        A version that a trainer publishes after going back counts as after the steps that it went back from.
        If there is none, it waits for `wait` seconds, and then raises `NotFoundError`. The default is no
        wait, or with `after` ten minutes.

        On a host that has a node, readers share what they fetch from other hosts, unless `relay` is False.
        """
        if step is not None and after is not None:
            raise InvalidArgumentError("give a step, or a step to come after, but not both")
        seconds = wait if wait is not None else 0 if after is None else 600
        return Version(self._client, _native.open_version(self._client, model, step, after, seconds, relay))

    def pull(
        self,
        model: str,
        targets: Targets,
        step: int | None = None,
        *,
        after: int | None = None,
        wait: float | None = None,
        relay: bool = True,
    ) -> int:
        """Opens a `version`, fills `targets` from it as `Version.pull` does, and returns its step."""
        with self.version(model, step, after=after, wait=wait, relay=relay) as version:
            version.pull(targets)
            return version.step

    def versions(self, model: str | None = None) -> builtins.list[VersionInfo]:
        """The versions of every model or of one: by model, and then in the order of publication."""
        return [VersionInfo(*info) for info in _native.versions(self._client, model)]

    def remove_versions(self, model: str, step: int | None = None) -> int:
        """Removes one step of a model or all of them, and returns how many. Open ones stay readable."""
        return _native.remove_versions(self._client, model, step)

    def copy(self, key: Key, node: str) -> None:
        """Gives a key one more replica, on the node with this name, unless it has one there."""
        self._client.relocate(key, None, node)

    def move(self, key: Key, source: str, target: str) -> None:
        """Moves a key's replica from one named node to another. The key stays readable throughout."""
        self._client.relocate(key, source, target)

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
        return [to_stat(report) for report in self._client.stat(key_list(keys), False)]

    def events(
        self, after: int | None = None, *, prefix: Key = "", list: bool = True, all_namespaces: bool = False
    ) -> Events:
        """Follows the stores, moves and removals of the keys that start with `prefix`.

        Args:
            after: An event's number or a reader's position, to go on from. Without it, or if the masters no
                longer have all that followed it, the first event is a reset.
            list: Whether a reset is followed by a `stored` for each key that is there.
        """
        return Events(_native.Events(self._client, after, prefix, list, all_namespaces), after)

    def route(self, keys: Iterable[Key]) -> Route:
        """For keys that each need all before them: how long a prefix is stored, and what each host holds.

        It takes one trip, and neither leases a key nor makes it recent.
        """
        return to_route(_native.route(self._client, key_list(keys)))

    def route_prompt(self, model: str, tokens: Any, *, salt: str | bytes = "") -> Route:
        """`route` in tokens, for a request to the running engines that serve a model under this name."""
        return to_route(_native.route_prompt(self._client, model, to_prompt(tokens, salt)))

    def status(self) -> dict[str, Any]:
        """The cluster as its leader sees it, in the form that `shardwell status --json` prints."""
        status: dict[str, Any] = json.loads(self._client.status())
        return status

    def traffic(self) -> Traffic:
        """The payload that this store object has moved, by path."""
        return self.statistics().traffic

    def statistics(self) -> Statistics:
        """This store object's hits, misses, refusals, traffic and latencies."""
        return to_statistics(json.loads(self._client.statistics()))

    @property
    def node_name(self) -> str | None:
        """The name of the node that this process lends its memory as, if it does."""
        return self._client.node_name()

    def _publisher(
        self,
        model: str,
        step: int,
        state: object,
        rank: int | None,
        ranks: int | None,
        keep: int,
        replicas: int,
        prefer: str | Sequence[str] | None,
        wait: float,
        run: str | None,
        delta: bool,
    ) -> tuple[tuple[str, int], _native.Publisher]:
        (rank, ranks), preferred = (
            place_in_world(state, rank, ranks),
            to_options(False, prefer=prefer).preferred,
        )
        run = run_of_world(rank, ranks) if run is None else run
        publisher = _native.Publisher(
            self._client, model, step, (rank, ranks, keep, replicas, preferred, wait, run, delta)
        )
        self._background.wait((model, rank))
        return (model, rank), publisher

    def _put_bytes(
        self, keys: Iterable[Key], values: Iterable[Any], replace: bool, options: PutOptions
    ) -> builtins.list[bool | ShardwellError]:
        keys = key_list(keys)
        views = [v if type(v) is bytes else bytes_of(v) for v in one_each(keys, values, "values")]
        return self._client.put_bytes([*zip(keys, views, strict=True)], to_options(replace, **options))

    def _put_tensors(
        self, keys: Iterable[Key], tensors: Iterable[Any], replace: bool, options: PutOptions
    ) -> builtins.list[bool | ShardwellError]:
        keys = key_list(keys)
        items = [
            (key, view_of(value.tensor), (value.axes, value.full_shape, value.offset), b"", True)
            if isinstance(value, Shard)
            else (key, view_of(value), None, b"", False)
            for key, value in zip(keys, one_each(keys, tensors, "tensors"), strict=True)
        ]
        return self._client.put_tensors(items, to_options(replace, **options))


def _size(size: int | str) -> int:
    return _native.parse_size(size) if isinstance(size, str) else size
