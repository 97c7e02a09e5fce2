"""Runs a loader so that it changes no tensor, and notes what it would do. Importing this needs torch.

Placeholders note the copies of published tensors. Two torch modes see every other operation: they note
constants and reads, let the loader compute on tensors that it has made itself, and refuse the rest.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._lazy import Copy, LazyWeight, Recorder, placeholders, run_loader
from .._reports import TensorSpec
from ..errors import UnsupportedViewError
from .bindings import kept, place_of, state_of, storage_of, tensors_of
from .footprint import byte_range
from .plan import Dependency

# These operators take a tensor for its shape and dtype alone.
_SHAPE_ONLY = frozenset(
    [
        *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "is_same_size"),
        *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_pinned", "is_set_to"),
        "_has_compatible_shallow_copy_type",
    ]
)
# These operators give a tensor other memory.
_MOVES = frozenset(["set_", "resize_", "resize_as_"])
# These methods give access to a tensor's memory that no mode sees.
_UNSEEN = frozenset(["numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_"])


class Constant(NamedTuple):
    """A write of values that come from no published tensor."""

    target: Any
    values: Any


class Effects(Recorder):
    """All that one run of a loader would do."""

    def __init__(self, module: Any) -> None:
        super().__init__(self.refuse)
        self.state = state_of(module)
        self.writes: list[Copy | Constant] = []
        self.dependencies: dict[object, Dependency] = {}
        self.first_refusal: UnsupportedViewError | None = None
        self._thread = threading.get_ident()
        self._by_storage: dict[int, dict[str, Any]] = defaultdict(dict)
        for name, tensor in tensors_of(module).items():
            self._by_storage[storage_of(tensor)][name] = tensor.detach()

    def refuse(self, cause: str) -> Exception:
        """The first refusal is kept, because a loader may catch it and go another way."""
        error = UnsupportedViewError(cause)
        self.first_refusal = self.first_refusal or error
        return error

    def add(self, copy: Copy) -> None:
        if not self.is_watched():
            raise self.refuse(f"the loader copies {copy.source!r} on a thread of its own")
        self.writes.append(copy)

    def is_watched(self) -> bool:
        """Modes apply to one thread."""
        return threading.get_ident() == self._thread

    def overlapping(self, view: Any) -> dict[str, Any]:
        """The module's tensors that may share bytes with a view."""
        span, found = byte_range(view), {}
        for name, tensor in self._by_storage.get(storage_of(view), {}).items():
            other = byte_range(tensor)
            if max(span.start, other.start) < min(span.stop, other.stop):
                found[name] = tensor
        return found

    def describe(self, view: Any) -> str:
        return next(map(repr, self.overlapping(view)), f"a tensor of shape {list(view.shape)}")

    def read(self, view: Any) -> None:
        """Notes that the plan holds only while what the loader has looked at stays the same."""
        named = self.overlapping(view)
        if view.is_meta and named:
            raise self.refuse(f"the loader reads {self.describe(view)}, which has no values on `meta`")
        for name in named.keys() - self.dependencies.keys():
            self.dependencies[name] = Dependency(name, named[name], named[name].clone())
        if not (named or view.is_meta or place_of(view) in self.dependencies):
            self.dependencies[place_of(view)] = Dependency(None, view, view.clone())

    def write(self, operator: str, target: Any, args: Any) -> None:
        """Takes the place of an operator that would change a tensor which the loader did not make."""
        if operator not in ("zero_", "fill_", "copy_"):
            raise self.refuse(f"the loader applies `{operator}` to {self.describe(target)}")
        source = 0 if operator == "zero_" else args[1]
        if not isinstance(source, torch.Tensor):
            values = torch.full([], source, dtype=target.dtype, device="cpu")
        elif source.is_meta:
            raise self.refuse(f"the loader fills {self.describe(target)} from `meta`, which has no values")
        else:
            values = source.to("cpu", target.dtype, copy=True)
        self.writes.append(Constant(target.detach(), values.expand(target.shape)))


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, effects: Effects) -> None:
        super().__init__()
        self._effects = effects
        self._made: set[int] = set()
        self._random: set[int] = set()

    def is_older(self, tensor: Any) -> bool:
        """Whether the tensor has memory that the loader did not make."""
        return not isinstance(tensor, LazyWeight) and storage_of(tensor) not in self._made

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs = list(_tensors([args, kwargs]))
        if name in ("lift_fresh", "lift_fresh_copy"):
            inputs = []
        elif operator.is_view or any(isinstance(tensor, LazyWeight) for tensor in inputs):
            return operator(*args, **kwargs)
        written = _written(operator, args, kwargs)
        # A view that changes its own shape in place writes nothing. `kept` notices if it is the module's own.
        if torch.Tag.inplace_view in operator.tags and not (name in _MOVES and self.is_older(args[0])):
            return operator(*args, **kwargs)
        if name not in _SHAPE_ONLY:
            self._read([tensor for tensor in inputs if not any(tensor is out for out in written)], written)
        for target in filter(self.is_older, written):
            self._effects.write(name, target, args)
            return target
        result = operator(*args, **kwargs)
        made = {storage_of(tensor) for tensor in _tensors(result)} - set(map(storage_of, inputs))
        self._made |= made
        # A new storage may have the address of one that is gone.
        self._random -= made
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self._random |= made | set(map(storage_of, written))
        return result

    def _read(self, sources: list[Any], written: list[Any]) -> None:
        for source in sources:
            if storage_of(source) in self._random:
                target = self._effects.describe([*written, source][0])
                raise self._effects.refuse(f"the loader uses random numbers for {target}")
            if self.is_older(source):
                self._effects.read(source)


class _Methods(TorchFunctionMode):  # type: ignore[misc]
    """Sees the methods that reach a tensor's memory without an operator."""

    def __init__(self, effects: Effects, operators: _Operators) -> None:
        super().__init__()
        self._effects, self._is_older = effects, operators.is_older

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, effects = getattr(function, "__name__", ""), self._effects
        if args and isinstance(tensor := args[0], torch.Tensor) and self._is_older(tensor):
            if name == "__set__" and function.__self__.__name__ == "data":
                if isinstance(args[1], LazyWeight) or place_of(args[1]) != place_of(tensor):
                    raise effects.refuse(f"the loader binds {effects.describe(tensor)} to another tensor")
            elif name in _UNSEEN:
                raise effects.refuse(f"the loader calls `{name}` on {effects.describe(tensor)}")
            elif name == "tolist":
                effects.read(tensor)
            # torch would put the number into a tensor on the target's device, and `meta` would lose it.
            elif (
                name == "__setitem__"
                and tensor.is_meta
                and isinstance(args[2], int | float)
                and storage_of(target := tensor[args[1]]) == storage_of(tensor)
            ):
                target.fill_(args[2])
                return None
        return function(*args, **(kwargs or {}))


def _tensors(tree: Any) -> Iterator[Any]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _written(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    return list(_tensors([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]))


def _inline_pools(effects: Effects) -> Any:
    """Runs what the loader submits to a thread pool on the loader's own thread, where the modes see it."""
    submit = ThreadPoolExecutor.submit

    def run(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not effects.is_watched():
            return submit(pool, work, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done

    return mock.patch.object(ThreadPoolExecutor, "submit", run)


# Two captures at once would restore each other's `submit`.
_one_at_a_time = threading.RLock()


def record(module: Any, load: Callable[[Any], object], tensors: Mapping[str, TensorSpec]) -> Effects:
    effects = Effects(module)
    weights = placeholders([(name, spec.dtype, spec.shape) for name, spec in tensors.items()], effects)
    watch(module, load, weights, effects)
    return effects


def watch(module: Any, load: Callable[[Any], object], weights: Mapping[str, Any], effects: Effects) -> None:
    operators = _Operators(effects)
    with _one_at_a_time, kept(module), _inline_pools(effects), _Methods(effects, operators), operators:
        run_loader(load, weights.items())
    if effects.first_refusal:
        raise effects.first_refusal
