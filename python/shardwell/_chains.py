"""Turns recorded calls of torch's view methods into the native planner's operations."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _native
from ._parallel import clamp_index
from .errors import UnsupportedViewError

Call: TypeAlias = tuple[str, tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""A method's name, arguments and keyword arguments. One with several outputs is followed by a pick."""

SEVERAL_OUTPUTS = ("split", "chunk", "unbind")


def _spread(*numbers: Any, **named: Any) -> list[Any]:
    """Numbers that may be given one by one or as a sequence."""
    numbers = (*numbers, *named.values())
    return list(numbers[0] if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers)


def _split(output: int, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None) -> Any:
    sizes = split_size_or_sections if split_size is None else split_size
    return (
        ("split_sizes", [*sizes, dim, output])
        if isinstance(sizes, Sequence)
        else ("split", [sizes, dim, output])
    )


_OPERATIONS: dict[str, Callable[..., tuple[str, list[Any]]]] = {
    "narrow": lambda dim, start, length: ("narrow", [dim, start, length]),
    "select": lambda dim, index: ("select", [dim, index]),
    "unbind": lambda output, dim=0: ("select", [dim, output]),
    "split": _split,
    "chunk": lambda output, chunks, dim=0: ("chunk", [chunks, dim, output]),
    "transpose": lambda dim0, dim1: ("transpose", [dim0, dim1]),
    "t": lambda: ("t", []),
    "permute": lambda *dims, **named: ("permute", _spread(*dims, **named)),
    "contiguous": lambda: ("contiguous", []),
    "reshape": lambda *shape, **named: ("reshape", _spread(*shape, **named)),
    "view": lambda *shape, **named: ("reshape", _spread(*shape, **named)),
    "flatten": lambda start_dim=0, end_dim=-1: ("flatten", [start_dim, end_dim]),
    "unsqueeze": lambda dim: ("unsqueeze", [dim]),
    "squeeze": lambda *dims, **named: (
        ("squeeze", _spread(*dims, **named)) if dims or named else ("squeeze_all", [])
    ),
}
VIEW_METHODS = frozenset([*_OPERATIONS, "__getitem__"])


def _index(item: Any) -> tuple[str, int | None, int | None]:
    if item is None or item is ...:
        return "new" if item is None else "...", None, None
    if isinstance(item, slice) and item.step in (None, 1):
        return "slice", clamp_index(item.start), clamp_index(item.stop)
    # A mask, a list or a tensor of positions makes a copy, even with one element.
    if (
        isinstance(item, slice | bool)
        or getattr(item, "ndim", 0) > 0
        or "bool" in str(getattr(item, "dtype", ""))
    ):
        raise TypeError("only numbers, `...`, `None` and slices without a step keep it a box")
    return "at", operator.index(item), None


def to_chain(calls: Sequence[Call]) -> _native.Chain:
    operations: list[Any] = []
    remaining = iter(calls)
    for name, args, kwargs in remaining:
        try:
            if name not in VIEW_METHODS:
                raise TypeError("it is not a view that can be followed")
            if name == "__getitem__":
                [index] = args
                operations.append(
                    ("index", [], [*map(_index, index if isinstance(index, tuple) else [index])])
                )
                continue
            if name in SEVERAL_OUTPUTS:
                pick, output, _ = next(remaining, ("", (), ()))
                if pick != "__getitem__":
                    raise TypeError("none of its outputs is picked")
                args = (*output, *args)
            operation, numbers = _OPERATIONS[name](*args, **dict(kwargs))
            operations.append((operation, [operator.index(number) for number in numbers], []))
        except (TypeError, ValueError) as error:
            raise UnsupportedViewError(f"cannot follow {name}{args}: {error}") from None
    return _native.Chain(operations)
