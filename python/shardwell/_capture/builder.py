"""Turns a loader's ordered writes into a plan whose loads run at once. Importing this needs torch."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from .._chains import to_chain
from .._lazy import Copy
from .._reports import TensorSpec
from ..errors import InvalidArgumentError, UnsupportedViewError
from .bindings import layout_of, storage_of
from .effects import Constant, Effects
from .footprint import Cells, byte_range
from .plan import Load, LoadPlan, Window, bits_of, distance

_NOBODY = -1


def build_plan(module: Any, tensors: Mapping[str, TensorSpec], effects: Effects) -> LoadPlan:
    builder = _Builder(tensors, effects)
    by_storage: dict[int, list[Copy | Constant]] = defaultdict(list)
    for write in effects.writes:
        by_storage[storage_of(write.target)].append(write)
    for writes in by_storage.values():
        builder.add_storage(writes)
    if not builder.loads:
        raise InvalidArgumentError("the loader copied none of the tensors")
    for read in effects.dependencies.values():
        if names := sorted(builder.written.keys() & effects.overlapping(read.tensor).keys()):
            raise UnsupportedViewError(f"the loader both writes and reads {names[0]!r}")

    plan = LoadPlan(module, tensors, builder.loads, builder.written)
    plan._constants, plan._ties = builder.constants, builder.ties
    # Holding a named tensor would keep an engine from freeing it.
    plan._dependencies = [d._replace(tensor=None) if d.name else d for d in effects.dependencies.values()]
    named = [*module.named_parameters(), *module.named_buffers()]
    plan.untouched = sorted(name for name, tensor in named if name not in builder.filled and tensor.numel())
    return plan


class _Builder:
    def __init__(self, tensors: Mapping[str, TensorSpec], effects: Effects) -> None:
        self._tensors, self._effects, self._state = tensors, effects, effects.state
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self._state.items():
            self._names[storage_of(tensor)].append(name)
        self.loads: list[Load] = []
        self.constants: list[tuple[Window, Any]] = []
        self.written: dict[str, Any] = {}
        self.ties: set[tuple[str, str, int]] = set()
        self.filled: set[str] = set()

    def add_storage(self, writes: list[Copy | Constant]) -> None:
        """Keeps of each write only what no later one replaces."""
        names = self._names[storage_of(writes[0].target)]
        cells = Cells([*(write.target for write in writes), *(self._state[name] for name in names)])
        last_writer, loaded = cells.table(_NOBODY), cells.table(0)
        for number, write in enumerate(writes):
            last_writer[cells.of(write.target)] = number
        for number, write in enumerate(writes):
            covered = cells.of(write.target)
            lasting = covered[last_writer[covered] == number]
            if isinstance(write, Constant):
                if len(covered):
                    self._add_constant(write, self._window(write, names), cells, lasting, len(covered))
                continue
            load = self._load(write, self._window(write, names))
            if len(covered) and not len(lasting):
                continue
            if loaded[covered].any() or len(covered.unique()) < len(covered):
                raise UnsupportedViewError(
                    f"the loader copies {write.source!r} over part of another copy "
                    f"into {load.window.parameter!r}"
                )
            loaded[covered] = 1
            self.loads.append(load)
        for name in names:
            covered = cells.of(self._state[name])
            if loaded[covered].any() and (last_writer[covered] != _NOBODY).all():
                self.filled.add(name)

    def _window(self, write: Copy | Constant, names: list[str]) -> Window:
        target = write.target
        owner = next((name for name in names if _holds(self._state[name], target)), None)
        if owner is None:
            what = repr(write.source) if isinstance(write, Copy) else "a constant"
            raise UnsupportedViewError(
                f"the loader copies {what} into {self._effects.describe(target)}, "
                "which is no parameter or buffer, or is one seen as another dtype"
            )
        whole = self._state[owner]
        self.written[owner] = layout_of(whole)
        for name in self._effects.overlapping(target).keys() & self._state.keys() - {owner}:
            self.written[name] = layout_of(self._state[name])
            self.ties.add((owner, name, distance(whole, self._state[name]) or 0))
        return Window(owner, target.storage_offset() - whole.storage_offset(), target.shape, target.stride())

    def _load(self, copy: Copy, window: Window) -> Load:
        try:
            chain = to_chain(copy.calls)
            _, shape = chain.window(self._tensors[copy.source].shape)
        except UnsupportedViewError as error:
            raise UnsupportedViewError(f"tensor {copy.source!r}: {error}") from None
        # `copy_` lets either side have dimensions of one element in front.
        padding = len(window.shape) - len(shape)
        if [1] * padding + shape != [1] * -padding + list(window.shape):
            raise UnsupportedViewError(
                f"the loader broadcasts {copy.source!r} from {shape} to {list(window.shape)}"
            )
        strides = [0] * -padding + list(window.strides)[max(0, padding) :]
        return Load(copy.source, chain, window._replace(shape=shape, strides=strides))

    def _add_constant(
        self, write: Constant, window: Window, cells: Cells, lasting: Any, covered: int
    ) -> None:
        if len(lasting) == covered:
            self.constants.append((window, write.values))
            return
        # The values are a broadcast view, and may stand for a whole parameter.
        distinct = write.values[tuple(slice(None if stride else 1) for stride in write.values.stride())]
        bits = bits_of(distinct)
        if len(lasting) and (bits != bits[0]).any():
            raise UnsupportedViewError(
                f"the loader writes varied constants to {window.parameter!r}, and then replaces some of them"
            )
        whole, value = self._state[window.parameter], distinct.flatten()[0].clone()
        for first, count, spacing, length in cells.as_rows(lasting):
            offset, size = first // whole.itemsize - whole.storage_offset(), whole.itemsize
            rows = Window(window.parameter, offset, (count, length // size), (spacing // size, 1))
            self.constants.append((rows, value))


def _holds(parameter: Any, view: Any) -> bool:
    """Parameters may be parts of one flat buffer."""
    outer, inner = byte_range(parameter), byte_range(view)
    is_inside = not inner or (outer.start <= inner.start and inner.stop <= outer.stop)
    return bool(parameter.dtype == view.dtype and is_inside)
