"""Stands in for the `mooncake` package under `shardwell run`."""

import os
import pkgutil

from shardwell._native import parse_switch

from .buffer_pool import BufferPool, RegisteredBufferPool

__all__ = ["BufferPool", "RegisteredBufferPool"]

# Ours come first, and the rest of an installed Mooncake stays importable.
__path__ = pkgutil.extend_path(__path__, __name__)
# A process that has Mooncake's engine may have peers that speak its protocol, so ours comes last
# unless it is asked for.
__path__.insert(
    0 if parse_switch(os.environ.get("SHARDWELL_REPLACE_ENGINE", "")) else len(__path__),
    os.path.join(os.path.dirname(__file__), "_engine"),
)
