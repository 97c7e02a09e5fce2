"""The reads that a store and a lease both offer."""

import importlib.util
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from . import _native
from ._batches import Key, Range, key_list, one_each, only, settle
from ._parallel import Selection, split_selection
from ._views import bytes_of, view_of, wrap
from .errors import InvalidArgumentError, ShardwellError

Framework: TypeAlias = Literal["torch", "numpy"]


class Reader:
    _client: _native.Client

    def get(self, key: Key, start: int = 0, stop: int | None = None) -> bytes:
        """Reads a key's bytes, or the range of them from `start` to `stop`."""
        value: bytes = only(self._read_bytes([(key, start, stop, None)]))
        return value

    def get_into(self, key: Key, out: Any, start: int = 0, stop: int | None = None) -> int:
        """Like `get`, but fills the start of a contiguous buffer or tensor. Returns the number of bytes."""
        return int(only(self._read_bytes([(key, start, stop, bytes_of(out, writable=True))])))

    def get_tensor(
        self, key: Key, select: Selection = None, *, out: Any = None, framework: Framework | None = None
    ) -> Any:
        """Reads a tensor, in whatever layout it was written. Only the selected bytes are moved.

        Args:
            select: An axis such as `tp(1, 2, dim=0)`, a slice, or a tuple of them. Slices apply to the
                leading dimensions, within the shard that the axes pick. None is the whole tensor.
            out: A CPU or GPU tensor of the selection's dtype and shape, to fill and return.
            framework: The kind of CPU tensor to return without `out`. The default is the writer's.
        """
        return only(self._get_tensors([key], [select], [out], framework))

    def batch_get(
        self,
        keys: Iterable[Key],
        *,
        ranges: Iterable[Range] | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`get` for many keys, each with an optional `(start, stop)`. A missing key gives None."""
        keys = key_list(keys)
        items = [
            (key, start, stop, None) for key, (start, stop) in zip(keys, _ranges(keys, ranges), strict=True)
        ]
        return settle(self._read_bytes(items), return_exceptions)

    def batch_get_into(
        self,
        keys: Iterable[Key],
        outs: Iterable[Any],
        *,
        ranges: Iterable[Range] | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`get_into` for many keys. A missing key gives None."""
        keys = key_list(keys)
        reads = zip(keys, _ranges(keys, ranges), one_each(keys, outs, "targets"), strict=True)
        items = [(key, start, stop, bytes_of(out, writable=True)) for key, (start, stop), out in reads]
        return settle(self._read_bytes(items), return_exceptions)

    def batch_get_tensor(
        self,
        keys: Iterable[Key],
        select: Selection | list[Selection] = None,
        *,
        outs: Iterable[Any] | None = None,
        framework: Framework | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`get_tensor` for many keys. `select` is one selection for all, or a list with one for each.

        A key that is missing or incomplete gives None.
        """
        keys = key_list(keys)
        selects = one_each(keys, select, "selections") if isinstance(select, list) else [select] * len(keys)
        targets = [None] * len(keys) if outs is None else one_each(keys, outs, "targets")
        return settle(self._get_tensors(keys, selects, targets, framework), return_exceptions)

    def _read_bytes(self, items: list[Any]) -> list[Any]:
        return self._client.get_bytes(items)

    def _read_tensors(self, items: list[Any]) -> list[Any]:
        return self._client.get_tensors(items)

    def _get_tensors(
        self,
        keys: Sequence[Key],
        selects: Sequence[Selection],
        outs: Sequence[Any],
        framework: Framework | None,
    ) -> list[Any]:
        check_framework(framework)
        whole = split_selection(None)
        items = [
            (
                (key,),
                whole if select is None else split_selection(select),
                None if out is None else view_of(out, writable=True),
                False,
            )
            for key, select, out in zip(keys, selects, outs, strict=True)
        ]
        return [
            report
            if isinstance(report, ShardwellError)
            else to_tensor(report, framework)
            if out is None
            else out
            for report, out in zip(self._read_tensors(items), outs, strict=True)
        ]


def check_framework(framework: Framework | None) -> None:
    if framework not in (None, "torch", "numpy"):
        raise InvalidArgumentError(f"framework is 'torch', 'numpy' or None, not {framework!r}")


def to_tensor(report: Any, framework: Framework | None) -> Any:
    buffer, dtype, shape, _, origin = report
    # What NumPy cannot hold by itself goes to torch too, unless NumPy wrote it.
    suits_torch = origin == "torch" or (not origin and dtype.startswith(("bfloat", "float8", "float4")))
    library = framework or ("torch" if suits_torch and importlib.util.find_spec("torch") else "numpy")
    try:
        return wrap(buffer, dtype, shape, library)
    except InvalidArgumentError as error:
        return error


def _ranges(keys: Sequence[Key], ranges: Iterable[Range] | None) -> list[Range]:
    return [(0, None)] * len(keys) if ranges is None else one_each(keys, ranges, "ranges")
