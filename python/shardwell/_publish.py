"""Turns a state dict into what the native client publishes, and finishes publications in the background."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any

from . import _native
from ._state import Part, parts_of
from ._views import FLOATS, View, is_torch, view_of
from .errors import InvalidArgumentError

_logger = logging.getLogger("shardwell")


def to_items(state: Mapping[str, Any], dtype: Any) -> list[Any]:
    return [_item(part, dtype) for part in parts_of(state)]


def next_items(pairs: Iterator[tuple[str, Any]], dtype: Any) -> list[Any]:
    """One pair's, since an iterator may reuse its memory for the next. There are none at the end."""
    return next(filter(None, (to_items({name: value}, dtype) for name, value in pairs)), [])


def _item(part: Part, dtype: Any) -> Any:
    view, shard = part.view(writable=False), part.shard
    if is_torch(view.owner):
        # A parameter can be given other memory, and an alias then keeps this one alive.
        view = view._replace(owner=view.owner.detach())  # type: ignore[attr-defined]
    if part.fp8 and part.fp8.scales is not None:
        raise InvalidArgumentError(
            f"tensor {part.name!r} is quantised already; give its scales their own name"
        )
    if part.fp8:
        form = "block_fp8"
    elif isinstance(dtype, Mapping):
        form = _name_of(dtype.get(part.name))
    else:
        form = _name_of(dtype if view.dtype in FLOATS else None)
    return (part.name, (shard.axes, shard.full_shape, shard.offset), part.has_turn, form), view


def _name_of(dtype: Any) -> Any:
    return (
        None
        if dtype is None
        else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").strip().lower()
    )


def rooms_within(budget: int | None) -> Callable[[Mapping[int, int]], list[View]]:
    """Takes memory for a snapshot from torch, whose cache has what the step's activations have left."""

    def room(gpu: int, needed: int) -> Any:
        torch = sys.modules["torch"]
        cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        size = needed if budget is None else min(needed, budget)
        if budget is None and size > cached // 2:
            size = min(size, (cached + torch.cuda.mem_get_info(gpu)[0]) // 2)
        while True:
            try:
                return torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu}")
            except torch.OutOfMemoryError:
                size //= 2

    return lambda needs: [view_of(room(*need)) for need in needs.items() if "torch" in sys.modules]


class Background:
    """The publications that a store has started, by model and rank."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, int], futures.Future[None]] = {}

    def wait(self, place: tuple[str, int] | None = None) -> None:
        """Steps appear in the order of their calls, and one snapshot is held at a time."""
        futures.wait([future for key, future in list(self._running.items()) if place in (None, key)])

    def finish(
        self, place: tuple[str, int], publisher: _native.Publisher, store: object
    ) -> futures.Future[None]:
        future = self._running[place] = futures.Future[None]()
        future.set_running_or_notify_cancel()
        # The program waits for the thread at its end, and the thread keeps the store open.
        finish = functools.partial(_finish, publisher, future, store)
        threading.Thread(target=finish, name="shardwell-publish", daemon=False).start()
        return future


def _finish(publisher: _native.Publisher, future: futures.Future[None], _store: object) -> None:
    try:
        publisher.finish()
    except BaseException as error:
        # A trainer may never look at the future.
        _logger.error("a publish in the background failed: %s", error)
        future.set_exception(error.with_traceback(None))
    else:
        future.set_result(None)
