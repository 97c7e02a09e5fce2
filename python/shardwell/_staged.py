"""Writes that are filled piece by piece."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from . import _native
from ._batches import Key, one_each, settle
from ._options import Options
from ._views import bytes_of
from .errors import InvalidArgumentError, ShardwellError


class StagedWrite:
    """Values that have their room and are not visible yet, from `Store.stage`.

    Writing to them makes no trip to a master. As a context manager it commits at the end of its block, or
    aborts if the block raises.
    """

    def __init__(self, client: _native.Client, sizes: Mapping[Key, int], options: Options) -> None:
        results = _native.stage(client, list(sizes.items()), options)
        try:
            staged = settle(results, False)
        except ShardwellError:
            with contextlib.suppress(ShardwellError):
                _native.abort(client, [result for result in results if isinstance(result, _native.Staged)])
            raise
        self._client = client
        self._staged: dict[Key, _native.Staged] = dict(zip(sizes, staged, strict=True))
        self._layer_starts = [0] * len(staged)
        self._ended = False
        self.needed = [handle.needed for handle in staged]
        """For each key, False if it already exists. Writes to those are skipped."""

    def write(self, key: Key, offset: int, value: Any) -> None:
        """Puts the bytes of a buffer or tensor at `offset` in a key's value."""
        self.batch_write([key], [offset], [value])

    def batch_write(self, keys: Iterable[Key], offsets: Iterable[int], values: Iterable[Any]) -> None:
        """`write` for many pieces. A key may be named more than once, for ranges that do not overlap."""
        keys = list(keys)
        if unknown := [key for key in keys if key not in self._staged]:
            raise InvalidArgumentError(f"key {unknown[0]!r} is not part of this write")
        handles = [self._staged[key] for key in keys]
        pieces = [v if type(v) is bytes else bytes_of(v) for v in one_each(keys, values, "values")]
        items = zip(handles, one_each(keys, offsets, "offsets"), pieces, strict=True)
        settle(_native.fill(self._client, list(items)), False)

    def write_layer(self, values: Iterable[Any]) -> None:
        """Writes one value for each key, in order, each after that key's last layer."""
        views = [bytes_of(value) for value in one_each(list(self._staged), values, "values")]
        items = list(zip(self._staged.values(), self._layer_starts, views, strict=True))
        settle(_native.fill(self._client, items), False)
        self._layer_starts = [start + math.prod(view.shape) for _, start, view in items]

    def commit(self, *, return_exceptions: bool = False) -> list[Any]:
        """Publishes the values, and says of each whether it was stored. One with a gap is refused."""
        self._ended = True
        return settle(_native.commit(self._client, list(self._staged.values()), False), return_exceptions)

    def abort(self) -> None:
        """Discards whatever is not committed. Losing the last reference does the same, a moment later."""
        self._ended = True
        # The leader does it unasked if it cannot be told now.
        with contextlib.suppress(ShardwellError):
            _native.abort(self._client, list(self._staged.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not self._ended:
            self.abort() if failure else self.commit()
