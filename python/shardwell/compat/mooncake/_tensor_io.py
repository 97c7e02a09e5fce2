"""Runs the tensor writes and reads that `_layouts` names, in batches."""

import ctypes
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from ... import _native, tp
from ..._reports import to_stat
from ..._views import View, is_torch, torch_dtype, view_at, view_of, wrap
from ...errors import InvalidArgumentError, ShardwellError
from .._results import each, for_keys, key_text, together, usable
from . import _header
from ._codes import statuses
from ._config import Config, put_options
from ._header import Header
from ._layouts import Read, Write, checked_axes, plan_read, probes, split_axis
from ._types import ReadTarget

Buffer = tuple[int, int]
"""An address and a size."""
_LEASE_SECONDS = 60


def tensor_view(tensor: object) -> View:
    if not is_torch(tensor):
        raise InvalidArgumentError("only torch tensors can be stored")
    return view_of(tensor)


def image_view(client: _native.Client, address: int, size: int) -> View:
    """The elements of the header and data at an address."""
    image = _room(address, size)
    header = _header.parse(client.peek(image, _header.SIZE), size)
    if header.data_offset != _header.SIZE:
        raise InvalidArgumentError("the elements must follow the header directly")
    return image._replace(
        address=address + _header.SIZE,
        dtype=header.dtype,
        shape=header.shape,
        strides=header.strides,
        library="torch",
    )


def _room(address: int, size: int) -> View:
    if address <= 0 or size < _header.SIZE:
        raise InvalidArgumentError("the buffer cannot hold a tensor's header")
    return view_at(address, size)


def write(
    client: _native.Client,
    items: Sequence[Any],
    plan: Callable[..., list[Write]],
    config: Config,
    replace: bool,
) -> list[int]:
    """Stores what `plan` makes of each item, all in one batch. Gives one status for each item."""
    options = put_options(config, len(items), replace)
    if config and len(config.preferred_segments) not in (0, config.replica_num):
        raise InvalidArgumentError("preferred_segments must name one segment for each replica")
    plans = each(items, plan)
    grouped = zip(plans, options.groups, strict=False)
    groups = [group for writes, group in grouped if isinstance(writes, list) for _ in writes]
    batch = [write for writes in usable(plans) for write in writes]
    codes = iter(statuses(client.put_tensors(batch, options._replace(groups=groups))))
    return [
        statuses([writes])[0] if isinstance(writes, ShardwellError) else min([next(codes) for _ in writes])
        for writes in plans
    ]


def read_elements(client: _native.Client, items: Sequence[tuple[str | bytes, Any]]) -> list[Any]:
    """Fills each item's tensor, which must match the stored one, with the elements alone."""

    def read(ranges: list[Any]) -> list[Any]:
        return client.get_bytes([item for item, _ in ranges], [lease for _, lease in ranges])

    def elements(start: bytes, key: str, lease: _native.Lease, tensor: Any) -> Any:
        header, view = _header.parse(start, lease.place[1]), tensor_view(tensor)
        if (header.dtype, list(header.shape)) != (view.dtype, list(view.shape)) or not tensor.is_contiguous():
            raise InvalidArgumentError("the target must be contiguous, with the stored dtype and shape")
        return (key, header.data_offset, None, view_of(tensor, writable=True)), lease

    # The lease keeps an upsert from coming between the header and the elements.
    leases = for_keys([key for key, _ in items], lambda keys: _native.lease(client, keys, _LEASE_SECONDS))
    held = _paired(leases, items)
    starts = together(each(held, lambda lease, key, _: ((key, 0, _header.SIZE, None), lease)), read)
    targets = [(key, lease, tensor) for (key, tensor), lease in zip(items, leases, strict=True)]
    return together(each(_paired(starts, targets), elements), read)


def resolve(client: _native.Client, targets: Sequence[tuple[str | bytes, ReadTarget | None]]) -> list[Any]:
    """The `Read` for each key and target, or the reason why there is none."""

    def check(key: str | bytes, target: ReadTarget | None) -> Any:
        target = target or ReadTarget()
        return key_text(key), target.mode, checked_axes(target.parallelism)

    checked = each(targets, check)
    names = list({name: None for item in usable(checked) for name in probes(*item)})
    stats = dict(zip(names, map(to_stat, client.stat(names, False)), strict=True))
    return each(checked, lambda *item: plan_read([stats[name] for name in probes(*item)], *item))


def read(client: _native.Client, reads: Sequence[Any], buffers: Sequence[Buffer] | None) -> list[Any]:
    """Each read's header and tensor, or its failure. With `buffers`, the tensors lie in those."""
    rooms = [None] * len(reads) if buffers is None else each(buffers, _room)
    results: list[Any] = [
        room if isinstance(room, ShardwellError) else item for item, room in zip(reads, rooms, strict=True)
    ]
    for joined, run in ((False, _read_stored), (True, _read_joined)):
        chosen = [i for i, item in enumerate(results) if isinstance(item, Read) and item.joined == joined]
        if chosen:
            for i, result in zip(chosen, run(client, [(results[i], rooms[i]) for i in chosen]), strict=True):
                results[i] = result
    return results


def _paired(results: Sequence[Any], items: Sequence[tuple[Any, ...]]) -> list[Any]:
    return [
        r if isinstance(r, ShardwellError) else (r, *item) for r, item in zip(results, items, strict=True)
    ]


def _read_stored(client: _native.Client, items: Sequence[tuple[Read, View | None]]) -> list[Any]:
    def finish(got: Any, _: Read, room: View | None) -> tuple[Header, Any]:
        if room:
            header = _header.parse(client.peek(room, _header.SIZE), got)
            return header, _alias(client, room.address, header)
        header = _header.parse(memoryview(got), len(got))
        return header, wrap(got, header.dtype, header.shape, "torch", header.data_offset)

    if items[0][1]:
        results = client.get_bytes([(item.keys[0], 0, None, room) for item, room in items])
    else:
        results = client.get_buffers([item.keys[0] for item, _ in items])
    return each(_paired(results, items), finish)


def _read_joined(client: _native.Client, items: Sequence[tuple[Read, View | None]]) -> list[Any]:
    def request(item: Read, room: View | None) -> Any:
        split = split_axis(item.axes)
        axes = [tp(split.rank, split.size, split.split_dim)] if split else []
        return (
            item.keys,
            (axes, []),
            room and room.narrow(0, _header.SIZE, room.shape[0] - _header.SIZE),
            True,
        )

    def finish(got: Any, item: Read, room: View | None) -> tuple[Header, Any]:
        buffer, dtype, shape, full_shape, _ = got
        header, split = Header(dtype, full_shape, shape, item.axes), split_axis(item.axes)
        if split and full_shape[split.split_dim] % split.size:
            raise InvalidArgumentError(f"{split.size} ranks do not divide the tensor")
        if room:
            client.poke(room, header.pack())
            return header, _alias(client, room.address, header)
        return header, wrap(buffer, dtype, shape, "torch")

    return each(_paired(client.get_tensors([request(*item) for item in items]), items), finish)


def _alias(client: _native.Client, image: int, header: Header) -> Any:
    """A tensor over the elements of the header and data at an address."""
    address, size, device = image + header.data_offset, header.data_size, client.device_of(image)
    if device is None or size == 0:
        return wrap((ctypes.c_char * size).from_address(address), header.dtype, header.shape, "torch")
    import torch

    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device}")
    return raw.view(torch_dtype(header.dtype)).view(header.shape)
