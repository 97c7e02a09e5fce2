"""What vLLM finds by this package's entry point: a connector, a weight transfer engine and a loader."""

import contextlib
from typing import TYPE_CHECKING, Any

from .._engines.hooks import after_import

if TYPE_CHECKING:
    from ._connector import ShardwellConnector

__all__ = ["ShardwellConnector"]


def _register() -> None:
    """vLLM calls this plug-in in every process, whichever connector it uses."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("ShardwellConnector", __name__, "ShardwellConnector")
    # An older vLLM, which may use this package through Mooncake's API, must still start.
    with contextlib.suppress(ImportError):
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        engine = f"{__name__}._transfer", "ShardwellWeightTransferEngine"
        WeightTransferEngineFactory.register_engine("shardwell", *engine)
    # vLLM takes a loader only as a class, which processes that load no model need not import.
    after_import("vllm.model_executor.model_loader", _register_loader)


def _register_loader() -> None:
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import register_model_loader

        from ._loader import ShardwellModelLoader

        register_model_loader("shardwell")(ShardwellModelLoader)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._connector import ShardwellConnector

    return ShardwellConnector
