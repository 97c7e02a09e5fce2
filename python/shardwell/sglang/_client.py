"""What both plug-ins do with the store: look up, load and save pages by SGLang's hashes."""

import logging
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .. import _native
from .._engines.settings import StoreSettings
from .._views import view_of
from ._pools import Pages, refuse
from ._scope import Scope

logger = logging.getLogger("sglang.shardwell")

# A lookup ends by its own timeout long before.
_FOREVER = 3600.0


@dataclass(frozen=True)
class Settings(StoreSettings):
    OWNER = "Shardwell's SGLang plug-in"

    @classmethod
    def without(cls, config: Mapping[str, Any] | None, foreign: Sequence[str] = ()) -> Self:
        return cls.parse({name: value for name, value in (config or {}).items() if name not in foreign})


class Client:
    """One rank's pages, joined to the store. Calls may come from any thread, and wait at most a timeout."""

    def __init__(self, settings: Settings, scope: Scope, pages: Pages, savers: int) -> None:
        """`savers` is how many neighbouring ranks are asked to save the same bytes."""
        self._scope, self.pages, self._savers = scope, pages, savers
        self._fp8 = settings.fp8
        self._cache: _native.KvCache | None = None
        self._names = [_native.kv_names(self._tensors())]
        self._was_cleared = False
        self._embedded: _native.EmbeddedStore | None = None
        place = None if settings.masters else self._start_embedded(settings)
        device = pages.layers[0][0].device
        self._store = settings.connect(
            scope.model_name, device.index if device.type == "cuda" else None, place
        )
        if scope.rank == 0:
            self._store.count_engine()
        scope.listener = self._on_change
        self._on_change()

    def lookup(self, keys: Sequence[str]) -> int:
        """How many of the first pages can be loaded."""
        if not keys or (scope := self._scope.value) is None:
            return 0
        answer = self._store.lookup(self._names, (scope, _hashes(keys))).poll(_FOREVER)
        return answer[0] if answer else 0

    def count(self, hit_pages: int, pages: int) -> None:
        if self._scope.rank == 0:
            self._store.count_request(hit_pages * self.pages.size, (pages - hit_pages) * self.pages.size)

    def load(self, keys: Sequence[str], slots: Any, by_layer: bool = False) -> _native.KvJob | None:
        """None if nothing may be loaded now."""
        self._scope.has_loaded = True
        if (scope := self._scope.value) is None:
            return None
        return self._store.load(
            self._tensors(), (scope, _hashes(keys)), [self.pages.numbers(slots)], by_layer
        )

    def save(self, keys: Sequence[str], slots: Any, scope: bytes) -> _native.KvJob:
        """`scope` is that under which the pages were computed."""
        hashes, turn = _hashes(keys), self._scope.rank % self._savers
        pages = zip(self.pages.numbers(slots), hashes, strict=True)
        table = [page if digest[0] % self._savers == turn else -1 for page, digest in pages]
        # What a clear has hidden is still stored, and shows again only once it is replaced.
        return self._store.save(self._tensors(), (scope, hashes), [table], self._was_cleared, None)

    def clear(self) -> None:
        self._was_cleared = True
        self._store.reset()

    def close(self) -> None:
        self._scope.listener = None
        self._store.close()
        self._cache = None
        if self._embedded:
            self._embedded.close()

    def _tensors(self) -> _native.KvCache:
        if (cache := self._cache) is None:
            pages, scope = self.pages, self._scope
            views = [
                [view_of(tensor[:, :, 0] if pages.is_mla else tensor, writable=True) for tensor in layer]
                for layer in pages.layers
            ]
            form = "NL_X_NB_BS_HS" if pages.is_mla else "NL_X_TWO_X_NB_BS_NH_HS"
            options = (
                [form],
                pages.size,
                1,
                list[Any](),
                scope.rank // scope.copies,
                scope.ranks // scope.copies,
            )
            cache = self._cache = _native.KvCache(scope.layout, views, options, self._fp8)
        return cache

    def _on_change(self) -> None:
        # SGLang may give the pool other memory at the same addresses, which NICs then have to be told of.
        self._cache = None
        if self._scope.rank == 0:
            self._store.describe(self._names, self._scope.value, self.pages.size)

    def _start_embedded(self, settings: Settings) -> Any:
        """The first rank runs the store. Returns its address and token."""
        scope, place = self._scope, None
        if len(set(scope.gather(socket.gethostname()))) > 1:
            refuse("an embedded store for an engine on several hosts; set SHARDWELL_MASTERS")
        if scope.rank == 0:
            self._embedded, place, memory = settings.start_embedded(
                self.pages.nbytes * scope.ranks // scope.copies, scope.engines, scope.engine_number
            )
            logger.info(
                "Shardwell runs an embedded store with %.1f GiB, since no cluster is named", memory / 2**30
            )
        return scope.gather(place)[0]


def whole_pages(job: _native.KvJob | None, pages: int) -> int:
    """Waits for a job, and counts the pages before its first failure."""
    if job is None:
        return 0
    job.wait()
    failure = job.first_failure()
    return pages if failure is None else failure


def _hashes(keys: Sequence[str]) -> list[bytes]:
    return [bytes.fromhex(key) for key in keys]
