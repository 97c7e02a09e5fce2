"""The connector's settings, from `kv_connector_extra_config`."""

from dataclasses import dataclass
from typing import Any

from .._engines.settings import StoreSettings, count, seconds, switch, text


@dataclass(frozen=True)
class Settings(StoreSettings):
    """docs/vllm.md explains each."""

    OWNER = "ShardwellConnector"
    PARSERS = StoreSettings.PARSERS | {
        "chunk": count,
        "save_decoded": switch,
        "listen": text,
        "handover_timeout": seconds,
    }

    chunk: int | None = None
    save_decoded: bool = False
    listen: str | None = None
    handover_timeout: float = 30.0

    def hands_over(self, transfer_config: Any) -> bool:
        """Whether the engine gives prompts' KV to other engines, or takes it from them."""
        return bool(transfer_config.kv_role != "kv_both" or self.listen)

    def is_producer(self, transfer_config: Any) -> bool:
        return self.hands_over(transfer_config) and transfer_config.kv_role != "kv_consumer"

    def is_consumer(self, transfer_config: Any) -> bool:
        return self.hands_over(transfer_config) and transfer_config.kv_role != "kv_producer"
