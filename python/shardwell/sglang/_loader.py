"""SGLang's custom weight loader."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import torch

from .._capture import LoadPlan, capture
from .._store import Store, connect
from ..errors import InvalidArgumentError

LOAD_FORMAT = f"{__package__}.load_weights"
_NAME = "shardwell"
_plans: dict[Any, tuple[Any, LoadPlan]] = {}


def request(
    model: str, step: int, *, masters: str | None = None, namespace: str | None = None, wait: float = 600.0
) -> list[tuple[str, Any]]:
    """What takes the place of the weights. Without `masters`, SGLang's own `SHARDWELL_MASTERS` counts."""
    text = json.dumps([model, step, masters, namespace, wait])
    return [(_NAME, torch.tensor(list(text.encode()), dtype=torch.uint8))]


def load_weights(model: Any, named_tensors: Iterable[tuple[str, Any]]) -> None:
    """Each of SGLang's ranks calls this, and pulls its own slices."""
    given = dict(named_tensors)
    if given.keys() != {_NAME}:
        raise InvalidArgumentError(f"{LOAD_FORMAT} takes the result of {__package__}.request, and no weights")
    name, step, masters, namespace, wait = json.loads(bytes(given[_NAME].tolist()))
    with _store(masters, namespace).version(name, step, wait=wait) as version:
        tensors, plan = _plans.get(model, (None, None))
        if plan is None or tensors != version._parameters or not plan._holds():
            plan = capture(model, version._parameters, fallback=True)
            _plans[model] = version._parameters, plan
        version.pull(plan)


@functools.cache
def _store(masters: str | None, namespace: str | None) -> Store:
    return connect(masters, namespace=namespace)
