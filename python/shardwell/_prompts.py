"""Token ids and salts, as the binding takes them."""

from typing import Any

from . import _native
from .errors import InvalidArgumentError


def listed(numbers: Any) -> Any:
    if isinstance(numbers, list):
        return numbers
    return numbers.tolist() if hasattr(numbers, "tolist") else list(numbers)


def to_prompt(tokens: Any, salt: str | bytes) -> tuple[bytes, bytes]:
    try:
        packed = _native.pack_tokens(listed(tokens))
    except (OverflowError, TypeError) as error:
        raise InvalidArgumentError(f"tokens are one row of numbers from 0 to 2**32 - 1: {error}") from None
    return packed, salt.encode() if isinstance(salt, str) else salt
