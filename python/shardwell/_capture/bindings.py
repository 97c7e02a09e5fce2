"""Which tensors a module's attributes refer to."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import UnsupportedViewError

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def state_of(module: Any) -> dict[str, Any]:
    """Parameters and buffers, under each of their names."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {name: tensor.detach() for name, tensor in named}


def tensors_of(module: Any) -> dict[str, Any]:
    """The state, and the tensors in plain attributes and in their lists and dicts."""
    torch = sys.modules["torch"]
    return {
        f"{prefix}{key}": value
        for prefix, container in _containers(module)
        for key, value in _entries(container)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }


def storage_of(tensor: Any) -> int:
    """Identifies the memory even on the `meta` device, where all addresses are 0."""
    return int(tensor.untyped_storage()._cdata)


def layout_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def place_of(tensor: Any) -> tuple[Any, ...]:
    return storage_of(tensor), tensor.storage_offset(), *layout_of(tensor)


@contextlib.contextmanager
def kept(module: Any) -> Iterator[None]:
    """Undoes and refuses any change to which memory the module's attributes refer to."""
    before = tensors_of(module)
    aliases = {name: tensor.detach() for name, tensor in before.items()}
    containers = [(container, container.copy()) for _, container in _containers(module)]
    try:
        yield
    finally:
        after = tensors_of(module)
        moved = [name for name, alias in aliases.items() if place_of(before[name]) != place_of(alias)]
        rebound = [name for name in before | after if before.get(name) is not after.get(name)]
        for name in moved:
            before[name].data = aliases[name]
        for container, saved in containers if rebound else []:
            _restore(container, saved)
    if moved or rebound:
        raise UnsupportedViewError(f"the loader binds {[*moved, *rebound][0]!r} to another tensor")


def _containers(module: Any) -> Iterator[tuple[str, Any]]:
    owners = [*module.named_modules(remove_duplicate=False), *module.named_parameters(remove_duplicate=False)]
    for path, owner in owners:
        prefix = path and f"{path}."
        yield prefix, vars(owner)
        for key, value in _entries(vars(owner)):
            if isinstance(value, dict | list):
                yield prefix if key in _REGISTRIES else f"{prefix}{key}.", value


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _restore(container: Any, saved: Any) -> None:
    """Never empties the container, since another thread may be running the module."""
    if isinstance(container, list):
        container[:] = saved
        return
    container.update(saved)
    for added in container.keys() - saved.keys():
        del container[added]
