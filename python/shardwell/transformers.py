"""Shares the KV of prompts between Hugging Face transformers models in any number of processes."""

import contextlib
import inspect
import weakref
from typing import Any, Unpack

import torch
from transformers import DynamicCache

from ._engines.identity import obstacle, shared_identity
from ._fingerprint import Shard, digest_shards
from ._kv import KVCache
from ._options import PutOptions
from ._store import Store
from .errors import (
    InvalidArgumentError,
    LeaseExpiredError,
    NoSpaceError,
    OutcomeUnknownError,
    UnavailableError,
)

__all__ = ["PrefixCache", "identity"]

_CHANGE_KV = {"inputs_embeds", "position_ids"}


def identity(model: Any) -> str:
    """The name that vLLM and SGLang give this model's KV, for `KVCache`. It reads all weights."""
    _check_shareable(model)
    weights = (Shard(f"model.{name}", weight) for name, weight in model.named_parameters())
    return shared_identity(model.config.to_dict(), [digest_shards(weights)])


class PrefixCache:
    """For a decoder with attention in every layer, on one device, and one prompt without padding at a time.

    With a `name` of None it has the model's `identity`, and so shares chunks with vLLM and SGLang. A `name`
    works for any such model, and must differ whenever the weights do.
    """

    def __init__(
        self,
        store: Store,
        model: Any,
        name: str | None,
        *,
        chunk: int = 256,
        fp8: bool = False,
        **options: Unpack[PutOptions],
    ) -> None:
        self._store, self._model, self._chunk, self._options = store, model, chunk, options
        self._fp8 = fp8
        self._name = identity(model) if name is None else name
        self._stamps = _stamps(model) if name is None else None
        self._origins: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """For each cache from `restore`, the model's name at that time."""
        # Releases of transformers differ in what they call it.
        self._keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        # One token's pass shows the shapes, whatever the architecture calls them.
        probe = DynamicCache()
        with torch.no_grad():
            model(
                torch.zeros(1, 1, dtype=torch.long, device=model.device),
                use_cache=True,
                **{self._keyword: probe},
            )
        self._samples = _pairs(probe)
        self._finder = self._open(self._samples)

    def restore(self, input_ids: Any) -> Any:
        """A cache with the longest stored prefix, short of the last token. Give it to the model."""
        self._follow_weights()
        tokens, cache = _tokens(input_ids)[:-1], DynamicCache()
        self._origins[cache] = self._name
        if not (length := self._finder.lookup(tokens)):
            return cache
        pairs = [[t.new_empty(1, t.shape[1], length, t.shape[3]) for t in pair] for pair in self._samples]
        length = self._open(pairs).load(tokens[:length], range(length))
        for layer, (keys, values) in enumerate(pairs if length else []):
            cache.update(keys[:, :, :length], values[:, :, :length], layer)
        return cache

    def save(self, input_ids: Any, cache: Any) -> int:
        """Stores what a cache from `restore` now holds of these tokens, and returns how many were new."""
        pairs, length = _pairs(cache), cache.get_seq_length()
        if any(tensor.shape[2] != length for pair in pairs for tensor in pair):
            raise InvalidArgumentError("this cache has dropped tokens; use one from `restore`")
        self._follow_weights()
        if self._stamps and self._origins.get(cache) != self._name:
            return 0
        return self._open(pairs).save(_tokens(input_ids)[:length], range(length), **self._options)

    def generate(self, input_ids: Any, **arguments: Any) -> Any:
        """The model's `generate`, between `restore` and `save`. A full or dead store only costs time."""
        mask = arguments.setdefault("attention_mask", torch.ones_like(input_ids))
        if not mask.all():
            raise InvalidArgumentError("a prompt with padding cannot use the cache")
        if self._stamps and (given := _CHANGE_KV & arguments.keys()):
            raise InvalidArgumentError(
                f"KV that depends on {given.pop()} cannot be shared with other engines"
            )
        try:
            cache = self.restore(input_ids)
        except (UnavailableError, LeaseExpiredError):
            cache = DynamicCache()
        output = self._model.generate(input_ids, **{self._keyword: cache}, **arguments)
        with contextlib.suppress(UnavailableError, NoSpaceError, OutcomeUnknownError):
            self.save(input_ids, cache)
        return output

    def _follow_weights(self) -> None:
        """Takes the identity anew if torch has seen a weight change."""
        if self._stamps is not None:
            _check_shareable(self._model)
            if (stamps := _stamps(self._model)) != self._stamps:
                self._name, self._stamps = identity(self._model), stamps
                self._finder = self._open(self._samples)

    def _open(self, pairs: list[list[Any]]) -> KVCache:
        # Each token is a block of its own.
        layers = [[tensor[0].transpose(0, 1).unsqueeze(1) for tensor in pair] for pair in pairs]
        return KVCache(
            self._store, self._name, layers, format="NL_X_TWO_X_NB_BS_NH_HS", chunk=self._chunk, fp8=self._fp8
        )


def _check_shareable(model: Any) -> None:
    if reason := obstacle(model.config.to_dict()) or _obstacle(model):
        raise InvalidArgumentError(f"the model's KV needs a name and is not shared, since {reason}")


def _obstacle(model: Any) -> str | None:
    if not type(model).__module__.startswith("transformers.models."):
        return "its code is not transformers' own"
    if getattr(model, "peft_config", None):
        return "it has adapters"
    if model.training or torch.is_autocast_enabled(model.device.type):
        return "it is in training mode, or under autocast"
    if any(weight.is_meta or type(weight.data) is not torch.Tensor for weight in model.parameters()):
        return "some of its weights are not plain tensors in memory"
    if any(
        name.endswith("inv_freq") and buffer.dtype != torch.float32 for name, buffer in model.named_buffers()
    ):
        return "a cast has rounded its rotary frequencies, which loading it in that dtype does not"
    return None


def _stamps(model: Any) -> list[tuple[int, int]]:
    return [
        (weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in model.parameters()
    ]


def _tokens(input_ids: Any) -> list[int]:
    if input_ids.ndim != 2 or len(input_ids) != 1:
        raise InvalidArgumentError(f"expected one prompt, of shape (1, tokens), not {tuple(input_ids.shape)}")
    return list(input_ids[0].tolist())


def _pairs(cache: Any) -> list[list[Any]]:
    pairs = [[getattr(layer, "keys", None), getattr(layer, "values", None)] for layer in cache.layers]
    if not pairs or any(tensor is None or tensor.ndim != 4 for pair in pairs for tensor in pair):
        raise InvalidArgumentError("the cache does not have keys and values for every layer")
    return pairs
