"""The connector's settings, from `kv_connector_extra_config`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from .. import _native
from .._options import to_options
from ..errors import InvalidArgumentError


def _text(value: Any) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ValueError("it is not text")
    return str(value).strip()


def _addresses(value: Any) -> str:
    return ",".join(map(_text, value)) if isinstance(value, list) else _text(value)


def _size(value: Any) -> int:
    return _native.parse_size(_text(value))


def _count(value: Any) -> int:
    if (count := int(_text(value))) < 1:
        raise ValueError("it must be at least 1")
    return count


def _seconds(value: Any) -> float:
    if not (seconds := float(value)) > 0:
        raise ValueError("it must be above 0")
    return seconds


def _switch(value: Any) -> bool:
    return _native.parse_switch(str(value))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "masters": _addresses,
    "namespace": _text,
    "transport": _text,
    "replicas": _count,
    "memory": _size,
    "disk": lambda value: os.path.expanduser(_text(value)),
    "disk_size": _size,
    "chunk": _count,
    "timeout": float,
    "save_decoded": _switch,
    "weights_version": _text,
    "listen": _text,
    "handover_timeout": _seconds,
}


@dataclass(frozen=True)
class Settings:
    """docs/vllm.md explains each."""

    masters: str = ""
    namespace: str | None = None
    transport: str | None = None
    replicas: int = 1
    memory: int | None = None
    disk: str | None = None
    disk_size: int | None = None
    chunk: int | None = None
    timeout: float = 1.0
    save_decoded: bool = False
    weights_version: str = ""
    listen: str | None = None
    handover_timeout: float = 30.0

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {}
        for typed, value in extra_config.items():
            name = typed.strip().lower().replace("-", "_")
            if name not in _PARSERS:
                raise InvalidArgumentError(
                    f"ShardwellConnector has no setting {typed!r}; its settings are {', '.join(_PARSERS)}"
                )
            if name in values:
                raise InvalidArgumentError(f"ShardwellConnector's setting {name!r} is given twice")
            try:
                if value is not None:
                    values[name] = _PARSERS[name](value)
            except (TypeError, ValueError) as error:
                raise InvalidArgumentError(
                    f"ShardwellConnector's {name} cannot be {value!r}: {error}"
                ) from None
        values.setdefault("masters", os.environ.get("SHARDWELL_MASTERS", "").strip())
        settings = cls(**values)
        settings._check()
        return settings

    def hands_over(self, transfer_config: Any) -> bool:
        """Whether the engine gives prompts' KV to other engines, or takes it from them."""
        return bool(transfer_config.kv_role != "kv_both" or self.listen)

    def is_producer(self, transfer_config: Any) -> bool:
        return self.hands_over(transfer_config) and transfer_config.kv_role != "kv_consumer"

    def is_consumer(self, transfer_config: Any) -> bool:
        return self.hands_over(transfer_config) and transfer_config.kv_role != "kv_producer"

    def connect(
        self, model: str, gpu: int | None, embedded: tuple[str, str] | None = None
    ) -> _native.Offload:
        """Joins the cluster, or the embedded store with this address and token."""
        masters, token = embedded or (self.masters, None)
        transport = "auto" if embedded else self.transport
        options = to_options(True, replicas=self.replicas)._replace(fewest_replicas=1)
        return _native.Offload(
            masters,
            model,
            gpu,
            self.timeout,
            options,
            namespace=self.namespace,
            transport=transport,
            token=token,
        )

    def _check(self) -> None:
        if self.masters and (self.memory is not None or self.disk):
            raise InvalidArgumentError(
                f"ShardwellConnector's memory and disk are for its embedded store, but the cluster "
                f"{self.masters!r} is named; run `shardwell node` to lend memory to a cluster"
            )
        if self.disk_size is not None and not self.disk:
            raise InvalidArgumentError("ShardwellConnector's disk_size needs a disk")
