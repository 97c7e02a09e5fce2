"""An engine's paged KV cache, saved and restored by token ids and block ids."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, Unpack

from . import _native
from ._options import PutOptions, to_options
from ._prompts import listed, to_prompt
from ._routing import Route, to_route
from ._store import Store
from ._views import is_torch, view_of
from .errors import InvalidArgumentError, ShardwellError

_BACKGROUND_THREADS = 4


@dataclass(frozen=True)
class KVGroup:
    """Layers that share one of the engine's block tables."""

    layers: Sequence[int]
    window: int | None = None
    """How many of the latest tokens they attend to, if not all."""
    tokens_per_block: int | None = None
    """Needed if compression makes that more than a block's slots."""


def nested(tensors: Any) -> list[list[Any]]:
    """One tensor, a list of them or a list of lists, as the last."""
    items = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [list(item) if isinstance(item, list | tuple) else [item] for item in items]


class KVLoad:
    """A load in the background, from `KVCache.start_load`. As a context manager it waits at its end."""

    _job: _native.KvJob

    def __init__(self, tokens: int, layers: int) -> None:
        self.tokens = tokens
        """The length of the prefix that is being loaded."""
        self._layers = layers

    def poll(self) -> int:
        """How many of the first layers are in place. It does not wait."""
        return self._job.layers_loaded()

    def done(self) -> bool:
        """Whether the load has ended, well or not, and no longer touches the blocks."""
        return self._job.is_done()

    def results(self) -> list[ShardwellError | None]:
        """Waits for the end, and gives each chunk's failure or None. Those before a failure are whole."""
        self._job.wait()
        return [result if isinstance(result, ShardwellError) else None for result in self._job.results()]

    def wait_layer(self, layer: int) -> None:
        """Returns when this layer and those before it are in place, for work on any stream."""
        if not 0 <= layer < self._layers:
            raise InvalidArgumentError(f"there is no layer {layer} of {self._layers}")
        self._job.wait(layer + 1)
        if self.poll() <= layer:
            raise next(filter(None, self.results()), ShardwellError("the load did not finish"))

    def wait(self) -> int:
        """Waits for all layers, and returns `tokens`."""
        self.wait_layer(self._layers - 1)
        return self.tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()


class KVCache:
    """An engine's KV tensors, on the CPU or a GPU, joined to a store.

    Every call takes a request's token ids from the first on. `blocks` is its block table, or with `groups` a
    list of them, in which -1 marks a block to leave out. `salt` stands for whatever else the KV depends on.
    """

    def __init__(
        self,
        store: Store,
        model: str,
        tensors: Any,
        *,
        format: str | Sequence[str] | None = None,
        chunk: int = 256,
        block_size: int = 1,
        groups: Sequence[KVGroup] = (),
        rank: int = 0,
        ranks: int = 1,
        fp8: bool = False,
    ) -> None:
        """
        Args:
            model: A name that differs whenever the weights do, or the identity that an engine logs.
            tensors: One tensor, a list or a list of lists, as the engine has them.
            format: Their arrangement, or each layer's. The default is vLLM's, slots before heads.
            chunk: Tokens that are saved and found together.
            block_size: Slots in a block, for the formats that do not show it.
            rank: This rank among the tensor-parallel `ranks` that hold different heads.
            fp8: Whether to store chunks in FP8, which about halves them and rounds their values.
        """
        items = [[view_of(tensor, writable=True) for tensor in item] for item in nested(tensors)]
        views = [view for item in items for view in item]
        if len({view.device for view in views}) > 1:
            raise InvalidArgumentError("the KV tensors must all be on one device")
        formats = [format] if isinstance(format, str) else format or []
        tables = [(n, list(g.layers), g.tokens_per_block, g.window, 0, False) for n, g in enumerate(groups)]
        # An alias keeps the memory, even if the engine points its own tensor elsewhere.
        owned = [[v._replace(owner=_storage(v.owner)) for v in item] for item in items]
        self._cache = _native.KvCache(model, owned, (formats, chunk, block_size, tables, rank, ranks), fp8)
        self._cache.prepare(store._client)
        self._places: list[tuple[Any, int]] = [
            (v.owner, v.address) for item in owned for v in item if v.library == "torch"
        ]
        self._client, self._grouped = store._client, bool(groups)
        self._sample = views[0]._replace(owner=None)
        self._threads = ThreadPoolExecutor(_BACKGROUND_THREADS, "shardwell-kv")
        self.layers = self._cache.layers()

    def lookup(self, tokens: Any, *, salt: str | bytes = "") -> int:
        """How many of the first tokens are cached, with the heads of all ranks. It takes one trip."""
        return self._cache.lookup(self._client, to_prompt(tokens, salt))

    def route(self, tokens: Any, *, salt: str | bytes = "") -> Route:
        """How many of those tokens each host holds. It makes no chunk recent."""
        return to_route(_native.route_kv(self._client, self._cache, to_prompt(tokens, salt)))

    def save(self, tokens: Any, blocks: Any, *, salt: str | bytes = "", **options: Unpack[PutOptions]) -> int:
        """Stores the whole chunks that are not stored yet, and returns how many tokens they have."""
        return self._saver(tokens, blocks, salt, options)(self._current_stream())

    def start_save(
        self, tokens: Any, blocks: Any, *, salt: str | bytes = "", **options: Unpack[PutOptions]
    ) -> Future[int]:
        """`save`, in the background. The blocks must not change until it is done."""
        save, fence = self._saver(tokens, blocks, salt, options), self._fence()

        def run() -> int:
            if fence:
                fence.wait(self._client)
            return save(None)

        return self._threads.submit(run)

    def load(self, tokens: Any, blocks: Any, *, salt: str | bytes = "") -> int:
        """Fills the blocks of the longest cached prefix, and returns its length."""
        prompt, tables = to_prompt(tokens, salt), self._tables(blocks)
        return self._cache.restore(self._client, prompt, tables, self._current_stream())

    def start_load(
        self, tokens: Any, blocks: Any, *, salt: str | bytes = "", layers_at_once: int = 1
    ) -> KVLoad:
        """Finds the prefix now, and loads it in the background, first layer first."""
        if layers_at_once < 1:
            raise InvalidArgumentError(f"layers_at_once cannot be {layers_at_once}")
        prompt, tables = to_prompt(tokens, salt), self._tables(blocks)
        length, job = self._cache.start_load(self._client, prompt, tables, layers_at_once, self._fence())
        load = KVLoad(length, self.layers)
        load._job = job
        return load

    def _saver(
        self, tokens: Any, blocks: Any, salt: str | bytes, options: PutOptions
    ) -> Callable[[int | None], int]:
        if "group" in options:
            raise InvalidArgumentError("KV chunks are grouped by their layout, and take no group")
        arguments = to_prompt(tokens, salt), self._tables(blocks), to_options(False, **options)
        return lambda stream: self._cache.save(self._client, *arguments, stream)

    def _check_memory(self) -> None:
        if any(not t.untyped_storage().nbytes() or t.data_ptr() != address for t, address in self._places):
            raise InvalidArgumentError("a KV tensor's storage was freed or moved; make a new KVCache")

    def _tables(self, blocks: Any) -> list[list[int]]:
        self._check_memory()
        # Copies, since the engine goes on changing its own.
        return [list(listed(table)) for table in (blocks if self._grouped else [blocks])]

    def _current_stream(self) -> int | None:
        gpu, stream = self._sample.device, self._sample.stream
        if gpu >= 0 and self._sample.library == "torch":
            stream = sys.modules["torch"].cuda.current_stream(gpu).cuda_stream
        return stream if gpu >= 0 else None

    def _fence(self) -> _native.Fence | None:
        """Lets a background call follow the caller's work so far, and none of its later work."""
        stream = self._current_stream()
        return None if stream is None else _native.Fence(self._sample.device, stream)


def _storage(owner: Any) -> Any:
    return owner.detach() if is_torch(owner) else owner
