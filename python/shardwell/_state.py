"""What the values of a state dict mean, to publish and to pull into."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ._dtensor import has_turn, is_dtensor, local_shard
from ._parallel import Shard
from ._views import View, view_of
from .errors import InvalidArgumentError


class BlockFP8:
    """Marks a tensor, `Shard` or DTensor as one that involves block-scaled FP8.

    That is `float8_e4m3fn` values, and a float32 scale for each 128 x 128 block of the last two dimensions. A
    version has the scales under the tensor's name plus `_scale_inv`.

    | Given to | `BlockFP8(floats)` | `BlockFP8(values, scales)` |
    |---|---|---|
    | `publish` | Stores them quantised | |
    | `pull` | Fills them from such a tensor | Fills both, and quantises if the version has floats |
    """

    def __init__(self, tensor: Any, scales: Any = None) -> None:
        self.tensor = tensor
        self.scales = scales


class Part(NamedTuple):
    name: str
    shard: Shard
    has_turn: bool | None
    fp8: BlockFP8 | None

    def view(self, *, writable: bool) -> View:
        return named_view(self.name, self.shard.tensor, writable)


def parts_of(state: Mapping[str, Any]) -> Iterator[Part]:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a mapping from names to tensors, not {type(state).__name__}")
    for name, values in state.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {name!r}")
        for value, fp8 in unwrap(values):
            if not is_dtensor(value):
                yield Part(name, value if isinstance(value, Shard) else Shard(value), None, fp8)
            elif shard := local_shard(name, value):
                yield Part(name, shard, has_turn(name, value), fp8)


def unwrap(values: Any) -> Iterator[tuple[Any, BlockFP8 | None]]:
    """Each tensor, `Shard` or DTensor in one value of a state dict."""
    for value in values if isinstance(values, list) else [values]:
        yield (value.tensor, value) if isinstance(value, BlockFP8) else (value, None)


def named_view(name: str, tensor: Any, writable: bool) -> View:
    try:
        return view_of(tensor, writable=writable)
    except (TypeError, InvalidArgumentError) as error:
        raise type(error)(f"tensor {name!r}: {error}") from None
