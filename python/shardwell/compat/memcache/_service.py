"""MemCache's master, as `shardwell master`."""

import os
from pathlib import Path
from typing import ClassVar

from ... import _native
from .._results import log
from ._codes import INVALID
from ._config import MetaConfig, addresses, load, tidy


class MetaService:
    _config: ClassVar[MetaConfig | None] = None

    @staticmethod
    def setup(config: MetaConfig) -> int:
        try:
            MetaService._config = tidy(config)
        except ValueError as error:
            log.error("setup failed: %s", error)
            return INVALID
        return 0

    @staticmethod
    def main() -> int:
        """Runs a lone master until SIGINT or SIGTERM. Without `setup` it reads `MMC_META_CONFIG_PATH`."""
        path = os.environ.get("MMC_META_CONFIG_PATH")
        try:
            config = MetaService._config or tidy(load(MetaConfig, path) if path else MetaConfig())
        except (OSError, ValueError) as error:
            log.error("cannot start: %s", error)
            return INVALID
        flags = {
            "listen": addresses(config.meta_service_url),
            "http": addresses(config.metrics_url) or "off",
            "lease-ttl": f"{config.lease_ttl_ms}ms",
        }
        return -_native.main(
            ["shardwell", "master", *(f"--{f}={value}" for f, value in flags.items())], Path()
        )
