"""SGLang's plug-ins: a weight loader, a HiCache storage back end and a direct linker.

For weights, start SGLang with `--custom-weight-loader shardwell.sglang.load_weights`. Between
`begin_weight_update` and `end_weight_update`, call
`update_weights_from_tensor(request("policy", step), load_format=LOAD_FORMAT)`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._loader import LOAD_FORMAT, load_weights, request

if TYPE_CHECKING:
    from ._linker import ShardwellLinker as ShardwellLinker
    from ._storage import ShardwellStorage as ShardwellStorage

# The two classes need SGLang, and a trainer that imports everything from here may lack it.
__all__ = ["LOAD_FORMAT", "load_weights", "request"]

_MODULES = {"ShardwellLinker": "._linker", "ShardwellStorage": "._storage"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
