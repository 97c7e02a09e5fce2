"""Stands in for the `mooncake` package under `shardwell run`."""

import pkgutil

from .buffer_pool import BufferPool, RegisteredBufferPool

__all__ = ["BufferPool", "RegisteredBufferPool"]

# Ours come first; the rest of an installed Mooncake, such as `mooncake.engine`, stays importable.
__path__ = pkgutil.extend_path(__path__, __name__)
