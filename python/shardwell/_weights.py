"""An open version of a model, and pulls from it."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from . import _native
from ._batches import only
from ._capture import LoadPlan
from ._dtensor import is_dtensor
from ._parallel import Selection, Shard, split_selection
from ._reader import Framework, check_framework, to_tensor
from ._reports import TensorSpec
from ._state import Part, named_view, parts_of
from ._views import FLOATS, torch_dtype
from .errors import InvalidArgumentError, NotFoundError, ShardwellError

Targets: TypeAlias = Mapping[str, Any] | LoadPlan
_WHOLE = split_selection(None)


class Version:
    """One published step of a model, from `Store.version`. It stays in the cluster until it is released.

    As a context manager it is released at the end of its block.
    """

    def __init__(self, client: _native.Client, opened: _native.Version) -> None:
        self._client, self._opened = client, opened
        self.model, self.step, _, _ = opened.info()
        self._id = opened.id()

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorSpec]:
        """The dtype and whole shape of each tensor, by name."""
        return {name: TensorSpec(dtype, tuple(shape)) for name, dtype, shape in self._opened.tensors()}

    def pull(self, targets: Targets) -> None:
        """Fills CPU or GPU tensors in place, and moves only the bytes that they need.

        `targets` is a `LoadPlan`, or maps names to what `Store.publish` takes: whole tensors, `Shard`s,
        DTensors, `BlockFP8`s, or lists of them. Between float32, bfloat16 and float16, elements are
        converted. All targets are checked before any is touched. Of targets that share memory, the last
        counts.
        """
        if not isinstance(targets, LoadPlan):
            self._opened.pull(self._client, [self._item(part) for part in parts_of(targets)])
            return
        for name in targets.fallback:
            self._spec(name)
        self._fill(targets._targets(self.tensors))
        targets._write_constants()
        targets._load_fallback(self.weights)

    def weights(
        self, names: Iterable[str] | None = None, *, device: Any = "cpu", batch: int = 256 << 20
    ) -> Iterator[tuple[str, Any]]:
        """Yields names and new, whole torch tensors, as an engine's `load_weights` takes them.

        It pulls about `batch` bytes at a time. By default it leaves out only names that begin with a dot.
        """
        import torch

        tensors, size = {}, 0
        for name in self._parameters if names is None else names:
            spec = self._spec(name)
            tensors[name] = torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)
            if (size := size + tensors[name].nbytes) >= batch:
                self.pull(tensors)
                yield from tensors.items()
                tensors, size = {}, 0
        self.pull(tensors)
        yield from tensors.items()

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

    @functools.cached_property
    def _parameters(self) -> Mapping[str, TensorSpec]:
        """A checkpoint keeps what is no tensor under names that begin with a dot."""
        return {name: spec for name, spec in self.tensors.items() if not name.startswith(".")}

    def _spec(self, name: str) -> TensorSpec:
        if name not in self.tensors:
            raise NotFoundError(f"step {self.step} of model {self.model!r} has no tensor {name!r}")
        return self.tensors[name]

    def _fill(self, views: Iterable[tuple[str, _native.Chain, Any]]) -> None:
        items = [
            (name, _WHOLE, chain, named_view(name, out, True), False, None) for name, chain, out in views
        ]
        self._opened.pull(self._client, items)

    def _copy(self, boxes: Iterable[tuple[str, Sequence[int], Sequence[int], Any]]) -> None:
        """Has the effect of `out.copy_(box.reshape(out.shape))` for each name, offset, shape and `out`."""
        direct: dict[str, list[Shard]] = {}
        for name, offset, shape, out in boxes:
            stored, wanted = self._spec(name).dtype, str(out.dtype).removeprefix("torch.")
            if tuple(shape) == out.shape and (stored == wanted or {stored, wanted} <= FLOATS):
                direct.setdefault(name, []).append(Shard(out, offset=offset))
            elif math.prod(shape):
                box = sys.modules["torch"].empty(tuple(shape), dtype=torch_dtype(stored), device=out.device)
                self.pull({name: Shard(box, offset=offset)})
                out.copy_(box.reshape(out.shape))
        self.pull(direct)

    def _item(self, part: Part) -> Any:
        name, shard, view = part.name, part.shard, part.view(writable=True)
        if (
            shard.full_shape is not None
            and name in self.tensors
            and tuple(shard.full_shape) != self.tensors[name].shape
        ):
            raise InvalidArgumentError(
                f"tensor {name!r} has shape {self.tensors[name].shape}, not {tuple(shard.full_shape)}"
            )
        selection: Any = (shard.axes, [])
        if shard.offset is not None:
            if len(shard.offset) != len(view.shape) or min(shard.offset, default=0) < 0:
                raise InvalidArgumentError(
                    f"tensor {name!r}: {shard.offset} is not the offset of a shard of shape {view.shape}"
                )
            selection = [], [(start, start + n) for start, n in zip(shard.offset, view.shape, strict=True)]
        scales = part.fp8.scales if part.fp8 else None
        if scales is not None:
            scales = named_view(name, scales.detach().to_local() if is_dtensor(scales) else scales, True)
        return name, selection, None, view, bool(part.fp8), scales
