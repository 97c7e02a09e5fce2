"""Reaches the engine that a plug-in belongs to, for what the plug-in's interface does not say."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any


def find_caller(kind: type, method: str | None = None) -> Any:
    """The nearest object of this class whose method, or any, is running on this thread, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if method in (None, frame.f_code.co_name) and isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
    return None


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends the calls of one object's method to `wrapper`, which gets the method as its first argument."""
    method = getattr(owner, name)

    # vLLM reads the signatures of the methods that its front end calls.
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)


def after_import(name: str, action: Callable[[], None]) -> None:
    """Runs `action` once a module of a package has been imported, and does not import it."""

    def run(execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        sys.meta_path.remove(finder)
        action()

    def find_spec(wanted: str, path: Any, target: Any = None) -> Any:
        if spec := PathFinder.find_spec(wanted, path) if wanted == name else None:
            wrap(spec.loader, "exec_module", run)
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
