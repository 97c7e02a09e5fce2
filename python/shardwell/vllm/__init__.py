"""`ShardwellConnector`, the KV connector that vLLM finds through this package's entry point."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._connector import ShardwellConnector

__all__ = ["ShardwellConnector"]


def _register() -> None:
    """vLLM calls this plug-in in every process, whichever connector it uses."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("ShardwellConnector", __name__, "ShardwellConnector")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._connector import ShardwellConnector

    return ShardwellConnector
