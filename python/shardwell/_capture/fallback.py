"""Splits the published tensors into those that a plan loads, and those that the loader must be given whole.

The split must change nothing. So the two groups touch different parameters, and together they cause
exactly the writes that all tensors do at once. Where that cannot be shown, the loader gets every tensor.
Importing this needs torch.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from .._reports import TensorSpec
from .._views import torch_dtype
from .bindings import place_of
from .builder import build_plan
from .effects import Effects, record, watch
from .plan import LoadPlan

Loader = Callable[[Any], object]


class _Trace(Effects):
    """What a loader touches when it has real tensors, of arbitrary values. Its writes are left out."""

    def __init__(self, module: Any, load: Loader, tensors: Mapping[str, TensorSpec]) -> None:
        super().__init__(module)
        self.touched: set[str] = set()
        self.written: set[str] = set()
        self.operations: Counter[Any] = Counter()
        # Pages that nothing writes to take no memory.
        empty = {
            n: torch.empty(s.shape, dtype=torch_dtype(s.dtype), device="cpu") for n, s in tensors.items()
        }
        watch(module, load, empty, self)

    def read(self, view: Any) -> None:
        self.touched.update(self.overlapping(view))

    def write(self, operator: str, target: Any, args: Any) -> None:
        if names := self.overlapping(target):
            self.touched.update(names)
            self.written.update(names)
            self.operations[operator, place_of(target)] += 1


def plan_with_fallback(module: Any, twin: Any, load: Loader, tensors: Mapping[str, TensorSpec]) -> LoadPlan:
    """The result's `fallback` is set, and its loader is not."""
    try:
        plan = _Splitter(module, twin, load, tensors).split()
    except Exception:
        plan = None
    if plan is None:
        plan = LoadPlan(module, tensors, [], {})
        plan.fallback = list(tensors)
    return plan


class _Splitter:
    def __init__(self, module: Any, twin: Any, load: Loader, tensors: Mapping[str, TensorSpec]) -> None:
        self._module, self._twin, self._load, self._tensors = module, twin, load, tensors

    def split(self) -> LoadPlan | None:
        planned: dict[str, set[str]] = {}
        refused = self._search(list(self._tensors), planned)
        everything, nothing = self._trace(self._tensors).operations, self._trace(()).operations
        # A tensor that is copied nowhere may be another rank's, or may wait in the loader for a partner.
        for whole in (set(refused), self._tensors.keys() - planned.keys()):
            trace = self._trace(whole)
            while shared := {name for name in planned.keys() - whole if planned[name] & trace.touched}:
                whole |= shared
                trace = self._trace(whole)
            if not (direct := planned.keys() - whole):
                return None
            plan = self._plan(direct)
            is_apart = trace.touched.isdisjoint(plan._layouts) and not any(
                dependency.name in trace.written for dependency in plan._dependencies
            )
            if is_apart and everything + nothing == trace.operations + self._trace(direct).operations:
                plan.fallback = list(self._specs(whole))
                plan.untouched = [name for name in plan.untouched if name not in trace.written]
                return plan
        return None

    def _search(self, names: list[str], planned: dict[str, set[str]]) -> list[str]:
        """Returns the names that cannot be planned. `planned` gets the parameters that the others fill."""
        try:
            effects = record(self._twin, self._load, self._specs(names))
            loads = build_plan(self._module, self._tensors, effects)._loads if effects.writes else []
        except Exception:
            if len(names) == 1:
                return names
            return [
                name
                for half in (names[: len(names) // 2], names[len(names) // 2 :])
                for name in self._search(half, planned)
            ]
        for load in loads:
            planned.setdefault(load.source, set()).update(effects.overlapping(load.window.of(effects.state)))
        return []

    def _plan(self, names: Collection[str]) -> LoadPlan:
        return build_plan(self._module, self._tensors, record(self._twin, self._load, self._specs(names)))

    def _trace(self, names: Collection[str]) -> _Trace:
        return _Trace(self._twin, self._load, self._specs(names))

    def _specs(self, names: Collection[str]) -> dict[str, TensorSpec]:
        """In the order of all tensors."""
        wanted = set(names)
        return {name: spec for name, spec in self._tensors.items() if name in wanted}
