"""Learns once what an engine's own weight loader does, so that every step can skip it."""

from collections.abc import Callable, Mapping
from typing import Any

from .._reports import TensorSpec
from ..errors import InvalidArgumentError, UnsupportedViewError
from .plan import LoadPlan

__all__ = ["LoadPlan", "capture"]


def capture(
    module: Any,
    tensors: Mapping[str, TensorSpec],
    *,
    load: Callable[[list[tuple[str, Any]]], object] | None = None,
    twin: Any = None,
    fallback: bool = False,
) -> LoadPlan:
    """Runs a torch module's weight loader on placeholders, and records its writes. No tensor changes.

    Args:
        module: The module that pulls will fill.
        tensors: What is published, from `Version.tensors`.
        load: Takes a list of `(name, tensor)`. The default is the method `load_weights`.
        twin: A copy of the module to run the loader on instead, such as one on the `meta` device.
        fallback: Whether pulls give the loader itself, whole, the tensors that no plan can stand in for.

    Raises:
        UnsupportedViewError: A plan could not give exactly what the loader does, and `fallback` is False.
            It names the tensor.
    """
    # These import torch, which the package does without.
    from .builder import build_plan
    from .effects import record
    from .fallback import plan_with_fallback

    if fallback and load and twin is not None:
        raise InvalidArgumentError("a fallback needs the module's own loader, and `load` is the twin's")
    twin = module if twin is None else twin
    try:
        return build_plan(module, tensors, record(twin, load or twin.load_weights, tensors))
    except (UnsupportedViewError, InvalidArgumentError):
        if not fallback:
            raise
    plan = plan_with_fallback(module, twin, load or twin.load_weights, tensors)
    plan._loader = load or module.load_weights
    return plan
