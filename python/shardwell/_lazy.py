"""Placeholders that record what a weight loader would copy where. Importing this needs torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ._chains import SEVERAL_OUTPUTS, VIEW_METHODS, Call
from ._views import torch_dtype
from .errors import UnsupportedViewError

# What the placeholder itself can answer.
_FACTS = frozenset(
    [
        *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta"),
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "itemsize", "nbytes", "__len__"),
        *("is_floating_point", "is_complex", "is_sparse", "is_quantized", "is_nested", "__hash__"),
    ]
)
# What depends on the strides, which only its stand-in has.
_STRIDED_FACTS = frozenset(["stride", "is_contiguous", "storage_offset"])


@dataclass(frozen=True)
class Copy:
    source: str
    calls: tuple[Call, ...]
    target: Any
    loader: str | None
    """The parameter whose weight loader was running."""


@dataclass
class Recorder:
    refusal: Callable[[str], Exception] = UnsupportedViewError
    copies: list[Copy] = field(default_factory=list)
    loader: str | None = None

    def add(self, copy: Copy) -> None:
        self.copies.append(copy)


class LazyWeight(torch.Tensor):  # type: ignore[misc]
    """A tensor without values. It remembers its source, and the views that led to it."""

    source: str
    calls: tuple[Call, ...]
    recorder: Recorder
    _meta: Any

    @staticmethod
    def __new__(cls, source: str, meta: Any, recorder: Recorder, calls: tuple[Call, ...] = ()) -> Any:
        lazy = torch.Tensor._make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device="cpu")
        lazy.source, lazy._meta, lazy.recorder, lazy.calls = source, meta, recorder, calls
        return lazy

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"LazyWeight({self.source!r}, {self._meta.dtype}, {tuple(self._meta.shape)})"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __iter__(self) -> Any:
        return iter(self.unbind(0))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        lazies = list(_lazies([args, list(kwargs.values())]))
        lazy = lazies[0]
        if len(lazies) == 1 and args and args[0] is lazy:
            if name in _FACTS:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if name in _STRIDED_FACTS:
                return function(lazy._meta, *args[1:], **kwargs)
            if name in ("data", "detach"):
                return lazy
            if name == "T":
                return lazy.permute(*reversed(range(lazy.ndim)))
            if name in VIEW_METHODS:
                return lazy._follow(
                    (name, tuple(args[1:]), tuple(kwargs.items())), function(lazy._meta, *args[1:], **kwargs)
                )
        elif len(lazies) == 1 and name == "copy_" and args[1:2] and args[1] is lazy:
            return lazy._copy_to(args[0])
        elif len(lazies) == 1 and name == "__setitem__" and args[2] is lazy:
            target = args[0][args[1]]
            if target._is_view():
                lazy._copy_to(target)
                return None
        raise lazy.recorder.refusal(f"`{name}` needs the values of {lazy.source!r}")

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazy = next(_lazies([args, list((kwargs or {}).values())]))
        raise lazy.recorder.refusal(f"`{function}` needs the values of {lazy.source!r}")

    def _follow(self, call: Call, result: Any) -> Any:
        def lazy(meta: Any, *picks: Call) -> LazyWeight:
            return LazyWeight(self.source, meta, self.recorder, (*self.calls, call, *picks))

        if call[0] not in SEVERAL_OUTPUTS:
            return lazy(result)
        return tuple(lazy(meta, ("__getitem__", (output,), ())) for output, meta in enumerate(result))

    def _copy_to(self, target: Any) -> Any:
        # The loader may go on to reshape its view in place.
        self.recorder.add(Copy(self.source, self.calls, target.detach(), self.recorder.loader))
        return target


def _lazies(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, LazyWeight):
            yield value
        elif isinstance(value, list | tuple):
            yield from _lazies(value)


def placeholders(manifest: Iterable[tuple[str, Any, Any]], recorder: Recorder) -> dict[str, LazyWeight]:
    """One for each `(name, dtype, shape)`. A dtype is torch's, or its name."""

    def meta(dtype: Any, shape: Any) -> Any:
        dtype = torch_dtype(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
        return torch.empty(tuple(shape), dtype=dtype, device="meta")

    return {name: LazyWeight(name, meta(dtype, shape), recorder) for name, dtype, shape in manifest}


def run_loader(load: Callable[[Any], object], weights: Iterable[tuple[str, LazyWeight]]) -> None:
    with torch.no_grad():
        load(list(weights))
