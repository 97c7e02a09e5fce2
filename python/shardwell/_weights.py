"""Versions of models: what a state dict means to publish, and to pull into."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias

from . import _native
from ._batches import only
from ._capture import LoadPlan
from ._dtensor import has_turn, is_dtensor, local_shard
from ._parallel import Selection, Shard, split_selection
from ._reader import Framework, check_framework, to_tensor
from ._reports import TensorSpec
from ._views import View, view_of
from .errors import InvalidArgumentError, ShardwellError

Targets: TypeAlias = Mapping[str, Any] | LoadPlan
_WHOLE = split_selection(None)


def _parts(state: Mapping[str, Any]) -> Iterator[tuple[str, Any, Shard]]:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a mapping from names to tensors, not {type(state).__name__}")
    for name, values in state.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {name!r}")
        for value in values if isinstance(values, list) else [values]:
            if not is_dtensor(value):
                yield name, value, value if isinstance(value, Shard) else Shard(value)
            elif shard := local_shard(name, value):
                yield name, value, shard


def _view(name: str, tensor: Any, writable: bool) -> View:
    try:
        return view_of(tensor, writable=writable)
    except (TypeError, InvalidArgumentError) as error:
        raise type(error)(f"tensor {name!r}: {error}") from None


def to_publish(state: Mapping[str, Any]) -> list[Any]:
    return [
        (
            name,
            _view(name, shard.tensor, False),
            (shard.axes, shard.full_shape, shard.offset),
            has_turn(name, value) if is_dtensor(value) else None,
        )
        for name, value, shard in _parts(state)
    ]


class Version:
    """One published step of a model, from `Store.version`. It stays in the cluster until it is released.

    As a context manager it is released at the end of its block.
    """

    def __init__(self, client: _native.Client, opened: _native.Version) -> None:
        self._client, self._opened = client, opened
        self.model, self.step, _, _ = opened.info()

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorSpec]:
        """The dtype and whole shape of each tensor, by name."""
        return {name: TensorSpec(dtype, tuple(shape)) for name, dtype, shape in self._opened.tensors()}

    def pull(self, targets: Targets) -> None:
        """Fills CPU or GPU tensors in place, and moves only the bytes that they need.

        `targets` is a `LoadPlan`, or maps names to what `Store.publish` takes: whole tensors, `Shard`s,
        DTensors, or lists of them. Between float32, bfloat16 and float16, elements are converted. All targets
        are checked before any is touched. Of targets that share memory, the last counts.
        """
        items: list[Any]
        if isinstance(targets, LoadPlan):
            items = [
                (name, _WHOLE, chain, _view(name, out, True))
                for name, chain, out in targets._targets(self.tensors)
            ]
        else:
            items = [self._item(name, shard) for name, _, shard in _parts(targets)]
        self._opened.pull(self._client, items)
        if isinstance(targets, LoadPlan):
            targets._write_constants()

    def get(self, name: str, select: Selection = None, *, framework: Framework | None = None) -> Any:
        """Reads a tensor, or a selection of it, into new CPU memory, like `Store.get_tensor`."""
        check_framework(framework)
        return only([to_tensor(self._opened.get(self._client, name, split_selection(select)), framework)])

    def release(self) -> None:
        """Lets it go. Losing the last reference does the same, a moment later."""
        with contextlib.suppress(ShardwellError):
            self._opened.release(self._client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _item(self, name: str, shard: Shard) -> Any:
        view = _view(name, shard.tensor, True)
        if (
            shard.full_shape is not None
            and name in self.tensors
            and tuple(shard.full_shape) != self.tensors[name].shape
        ):
            raise InvalidArgumentError(
                f"tensor {name!r} has shape {self.tensors[name].shape}, not {tuple(shard.full_shape)}"
            )
        if shard.offset is None:
            return name, (shard.axes, []), None, view
        if len(shard.offset) != len(view.shape) or min(shard.offset, default=0) < 0:
            raise InvalidArgumentError(
                f"tensor {name!r}: {shard.offset} is not the offset of a shard of shape {view.shape}"
            )
        return (
            name,
            ([], [(start, start + n) for start, n in zip(shard.offset, view.shape, strict=True)]),
            None,
            view,
        )
