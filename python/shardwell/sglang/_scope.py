"""What a rank's KV depends on besides a request, and which heads the rank has."""

from collections.abc import Callable
from typing import Any

from .. import _native
from ._pools import refuse


class Scope:
    """That of pools without an engine, whose weights only their owner can name."""

    def __init__(self, model_name: str, described: Any, rank: int, ranks: int) -> None:
        self.model_name, self.rank, self.ranks = model_name, rank, ranks
        self.copies = 1
        """How many neighbouring ranks have the same heads."""
        self.layout = "sglang"
        """What the stored bytes mean."""
        self.value: bytes | None = repr(("sglang", model_name, described)).encode()
        """None while the weights are changing."""
        self.saving: bytes | None = self.value
        """The same, unless SGLang's own cache may hold KV of other weights."""
        self.has_loaded = False
        """Whether anything has been loaded since SGLang's own cache was flushed."""
        self.listener: Callable[[], None] | None = None
        """It is called when the value has changed, or the pool's memory may have."""
        self.engines, self.engine_number = 1, None
        """The data-parallel engines, and this one's number if there are several."""

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. All ranks have to call it."""
        if self.ranks > 1:
            refuse("an embedded store for several ranks outside an engine; set SHARDWELL_MASTERS")
        return [value]


def named_scope(model_name: str | None, dtype: Any, weights_version: str, rank: int, ranks: int) -> Scope:
    if not weights_version:
        refuse("use outside SGLang's scheduler, unless weights_version names the weights")
    scope = Scope(model_name or "sglang", (weights_version, str(dtype), ranks), rank, ranks)
    # As with `KVCache`, the identity that an engine logs stands for that engine's model.
    if weights_version.startswith(_native.SHARED_MODEL_PREFIX):
        scope.layout = _native.SHARED_MODEL_PREFIX
        scope.value = scope.saving = weights_version.encode()
    return scope
