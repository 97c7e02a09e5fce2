"""What a pull does in place of a loader."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._reports import TensorSpec
from ..errors import InvalidArgumentError
from .bindings import layout_of, state_of, storage_of, tensors_of


class Window(NamedTuple):
    """A view of a parameter or buffer."""

    parameter: str
    offset: int
    """Counted from the parameter's first element."""
    shape: Sequence[int]
    strides: Sequence[int]

    def of(self, state: Mapping[str, Any]) -> Any:
        whole = state[self.parameter]
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


class Load(NamedTuple):
    source: str
    chain: _native.Chain
    window: Window


class Dependency(NamedTuple):
    """A tensor that the loader has read, such as a map of experts, and its values at that time."""

    name: str | None
    """None if the module does not hold the tensor."""
    tensor: Any
    values: Any


class LoadPlan:
    """Which part of which published tensor goes where in a module, from `capture`. Give it to `pull`."""

    def __init__(
        self, module: Any, tensors: Mapping[str, TensorSpec], loads: list[Load], layouts: dict[str, Any]
    ) -> None:
        self._module, self._loads, self._layouts = module, loads, layouts
        self._shapes = {load.source: tensors[load.source].shape for load in loads}
        # Constants are written after all loads, in this order.
        self._constants: list[tuple[Window, Any]] = []
        self._dependencies: list[Dependency] = []
        # Each is two names for the same memory, and the bytes from the start of one to that of the other.
        self._ties: set[tuple[str, str, int]] = set()
        self.untouched: list[str] = []
        """The parameters and buffers that get nothing from a published tensor, or are only partly written."""
        self.fallback: list[str] = []
        """The published tensors that each pull gives to the loader itself, whole."""
        self._loader: Callable[[Any], object] | None = None

    def _holds(self) -> bool:
        """Whether the module is still as it was captured."""
        try:
            self._check_layouts(state_of(self._module))
            self._check_dependencies()
        except InvalidArgumentError:
            return False
        return True

    def _load_fallback(self, weights: Callable[..., Iterator[tuple[str, Any]]]) -> None:
        if self._loader and self.fallback:
            torch = sys.modules["torch"]
            with torch.no_grad():
                self._loader(weights(self.fallback))
            for gpu in {tensor.device for tensor in state_of(self._module).values() if tensor.is_cuda}:
                torch.cuda.current_stream(gpu).synchronize()

    def _targets(self, tensors: Mapping[str, TensorSpec]) -> Iterator[tuple[str, _native.Chain, Any]]:
        """Parameters are looked up anew each time, since an engine may free and reallocate them."""
        live = state_of(self._module)
        for name, shape in self._shapes.items():
            if name in tensors and tensors[name].shape != shape:
                raise InvalidArgumentError(f"tensor {name!r} had shape {shape} when the plan was captured")
        self._check_layouts(live)
        self._check_dependencies()
        for source, chain, window in self._loads:
            yield source, chain, window.of(live)

    def _write_constants(self) -> None:
        live = state_of(self._module) if self._constants else {}
        targets = [window.of(live).copy_(values) for window, values in self._constants]
        # What a pull has written is in place for work on any stream.
        for gpu in {target.device for target in targets if target.is_cuda}:
            sys.modules["torch"].cuda.current_stream(gpu).synchronize()

    def _check_layouts(self, live: Mapping[str, Any]) -> None:
        for name, layout in self._layouts.items():
            if name not in live or layout_of(live[name]) != layout:
                raise InvalidArgumentError(
                    f"parameter {name!r} is missing, or is not laid out as it was captured"
                )
        for one, other, gap in self._ties:
            if distance(live[one], live[other]) != gap:
                raise InvalidArgumentError(f"{one!r} and {other!r} shared memory when the plan was captured")

    def _check_dependencies(self) -> None:
        live = tensors_of(self._module) if self._dependencies else {}
        for name, tensor, values in self._dependencies:
            now = tensor if name is None else live.get(name)
            if now is None or not _same_bits(now.detach(), values):
                raise InvalidArgumentError(
                    f"the loader read {repr(name) if name else 'a tensor'}, which has changed; capture again"
                )


def distance(one: Any, other: Any) -> int | None:
    """The bytes from the start of one tensor to that of another in the same storage."""
    if storage_of(one) != storage_of(other):
        return None
    return int(other.storage_offset() * other.itemsize - one.storage_offset() * one.itemsize)


def bits_of(tensor: Any) -> Any:
    """A row of bytes for each element, so that NaNs and signed zeros compare as they are stored."""
    torch = sys.modules["torch"]
    rows = tensor.reshape(tensor.numel(), 1).clone(memory_format=torch.contiguous_format)
    return rows.view(torch.uint8).cpu()


def _same_bits(one: Any, other: Any) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and bool(bits_of(one).equal(bits_of(other)))
