"""What the users of native endpoints share."""

import atexit
import weakref
from collections.abc import Sequence
from typing import Any

from . import _native
from .errors import InvalidArgumentError

_closers: weakref.WeakKeyDictionary[object, _native.Endpoint] = weakref.WeakKeyDictionary()


def close_at_exit(owner: object, endpoint: _native.Endpoint) -> None:
    """Peers must not reach memory that the interpreter is freeing."""
    _closers[owner] = endpoint


@atexit.register
def _close_all() -> None:
    for endpoint in list(_closers.values()):
        endpoint.close()


def numbers(values: Any) -> Sequence[int] | bytes:
    """A list, array or tensor of addresses, sizes or page numbers, in a form that converts quickly."""
    if isinstance(values, str | bytes):
        raise TypeError("expected a list or an array of numbers")
    if not hasattr(values, "dtype"):
        return values if isinstance(values, list) else list(values)
    import numpy

    array = numpy.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise InvalidArgumentError("expected one row of whole numbers that are not negative")
    return array.astype("uint64", copy=False).tobytes()
