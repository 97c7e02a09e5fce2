"""Which published step each of this process's models holds. The connector keys KV by it."""

import weakref
from typing import Any

held: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
