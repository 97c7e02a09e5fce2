"""Learns once what an engine's own weight loader does, so that every step can skip it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _native
from ._chains import to_chain
from ._reports import TensorSpec
from .errors import InvalidArgumentError, UnsupportedViewError


class _Load(NamedTuple):
    source: str
    chain: _native.Chain
    parameter: str
    offset: int
    """Counted from the parameter's first element."""
    shape: Sequence[int]
    strides: Sequence[int]


class LoadPlan:
    """Which part of which published tensor goes where in a module, from `capture`. Give it to `pull`."""

    def __init__(
        self, module: Any, tensors: Mapping[str, TensorSpec], loads: list[_Load], layouts: dict[str, Any]
    ) -> None:
        self._module, self._loads, self._layouts = module, loads, layouts
        self._shapes = {load.source: tensors[load.source].shape for load in loads}
        self.untouched: list[str] = sorted({name for name, _ in module.named_parameters()} - set(layouts))
        """The parameters that the loader copies nothing into."""

    def _targets(self, tensors: Mapping[str, TensorSpec]) -> Iterator[tuple[str, _native.Chain, Any]]:
        """Parameters are looked up anew each time, since an engine may free and reallocate them."""
        live = _state(self._module)
        for name, shape in self._shapes.items():
            if name in tensors and tensors[name].shape != shape:
                raise InvalidArgumentError(f"tensor {name!r} had shape {shape} when the plan was captured")
        for name, layout in self._layouts.items():
            if name not in live or _layout(live[name]) != layout:
                raise InvalidArgumentError(
                    f"parameter {name!r} is missing, or is not laid out as it was captured"
                )
        for source, chain, name, offset, extents, strides in self._loads:
            yield source, chain, live[name].as_strided(extents, strides, live[name].storage_offset() + offset)


def capture(
    module: Any,
    tensors: Mapping[str, TensorSpec],
    *,
    load: Callable[[list[tuple[str, Any]]], object] | None = None,
    twin: Any = None,
) -> LoadPlan:
    """Runs a torch module's weight loader on placeholders, and records its copies. No data moves.

    Args:
        module: The module that pulls will fill.
        tensors: What is published, from `Version.tensors`.
        load: Takes a list of `(name, tensor)`. The default is the method `load_weights`.
        twin: A copy of the module to run the loader on instead, such as one on the `meta` device.
    """
    from ._lazy import Recorder, placeholders, run_loader

    recorder, twin = Recorder(), module if twin is None else twin
    weights = placeholders([(name, spec.dtype, spec.shape) for name, spec in tensors.items()], recorder)
    run_loader(load or twin.load_weights, weights.items())

    state = _state(twin)
    by_storage: dict[int, list[str]] = {}
    for name, tensor in state.items():
        by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(name)
    loads: list[_Load] = []
    layouts: dict[str, Any] = {}
    for copy in recorder.copies:
        chain, target = to_chain(copy.calls), copy.target
        try:
            _, shape = chain.window(tensors[copy.source].shape)
        except UnsupportedViewError as error:
            raise UnsupportedViewError(f"tensor {copy.source!r}: {error}") from None
        owners = [
            name
            for name in by_storage.get(target.untyped_storage()._cdata, [])
            if _holds(state[name], target)
        ]
        if not owners:
            raise UnsupportedViewError(
                f"the loader copies {copy.source!r} into memory that is no parameter or buffer"
            )
        # `copy_` lets either side have dimensions of one element in front.
        padding = len(target.shape) - len(shape)
        if [1] * padding + shape != [1] * -padding + list(target.shape):
            raise UnsupportedViewError(
                f"the loader broadcasts {copy.source!r} from {shape} to {list(target.shape)}"
            )
        strides = [0] * -padding + list(target.stride())[max(0, padding) :]
        offset = target.storage_offset() - state[owners[0]].storage_offset()
        loads.append(_Load(copy.source, chain, owners[0], offset, shape, strides))
        layouts |= {name: _layout(state[name]) for name in owners}
    if not loads:
        raise InvalidArgumentError("the loader copied none of the tensors")
    return LoadPlan(module, tensors, loads, layouts)


def _state(module: Any) -> dict[str, Any]:
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {name: tensor.detach() for name, tensor in named}


def _layout(tensor: Any) -> Any:
    return tensor.dtype, tensor.shape, tensor.stride()


def _holds(parameter: Any, view: Any) -> bool:
    """Parameters may be parts of one flat buffer."""

    def end(tensor: Any) -> int:
        return int(
            tensor.storage_offset()
            + sum(max(n - 1, 0) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        )

    inside = parameter.storage_offset() <= view.storage_offset() and end(view) <= end(parameter)
    return bool(parameter.dtype == view.dtype and (inside or view.numel() == 0))
