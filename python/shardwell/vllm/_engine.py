"""Reaches the engine that a connector belongs to.

vLLM tells a connector nothing of weight updates, adapters or local resets, and gives it no way to ask its
workers anything. Wrong KV would follow, so the connector wraps a few methods of its own engine's core. No
class is changed.
"""

from collections.abc import Callable
from typing import Any

from .._engines.hooks import find_caller


def find_core() -> Any:
    """The `EngineCore` that is starting further up this thread's stack, or None."""
    from vllm.v1.engine.core import EngineCore

    return find_caller(EngineCore, "__init__")


def ask_workers(core: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Calls a module's function with each of vLLM's workers, after the steps that they already have."""
    return list(core.model_executor.collective_rpc(function, args=arguments))
