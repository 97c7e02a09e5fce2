"""Learns once what an engine's own weight loader does, so that every step can skip it."""

from collections.abc import Callable, Mapping
from typing import Any

from .._reports import TensorSpec
from .plan import LoadPlan

__all__ = ["LoadPlan", "capture"]


def capture(
    module: Any,
    tensors: Mapping[str, TensorSpec],
    *,
    load: Callable[[list[tuple[str, Any]]], object] | None = None,
    twin: Any = None,
) -> LoadPlan:
    """Runs a torch module's weight loader on placeholders, and records its writes. No tensor changes.

    Args:
        module: The module that pulls will fill.
        tensors: What is published, from `Version.tensors`.
        load: Takes a list of `(name, tensor)`. The default is the method `load_weights`.
        twin: A copy of the module to run the loader on instead, such as one on the `meta` device.

    Raises:
        UnsupportedViewError: A plan could not give exactly what the loader does. It names the tensor.
    """
    # These import torch, which the package does without.
    from .builder import build_plan
    from .effects import record

    twin = module if twin is None else twin
    return build_plan(module, tensors, record(twin, load or twin.load_weights, tensors))
