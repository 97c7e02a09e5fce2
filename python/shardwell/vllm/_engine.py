"""Reaches the engine that a connector belongs to.

vLLM tells a connector nothing of weight updates, adapters or local resets, and gives it no way to ask its
workers anything. Wrong KV would follow, so the connector wraps a few methods of its own engine's core. No
class is changed.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def find_core() -> Any:
    """The `EngineCore` that is starting further up this thread's stack, or None."""
    from vllm.v1.engine.core import EngineCore

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(core := frame.f_locals.get("self"), EngineCore):
            return core
    return None


def ask_workers(core: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Calls a module's function with each of vLLM's workers, after the steps that they already have."""
    return list(core.model_executor.collective_rpc(function, args=arguments))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends the calls of one object's method to `wrapper`, which gets the method as its first argument."""
    method = getattr(owner, name)

    # vLLM reads the signatures of the methods that its front end calls.
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)
