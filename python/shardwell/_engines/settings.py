"""The settings that say where a plug-in's store is, and how people may type them."""

import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from .. import _native
from .._options import to_options
from ..errors import InvalidArgumentError


def text(value: Any) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ValueError("it is not text")
    return str(value).strip()


def _addresses(value: Any) -> str:
    return ",".join(map(text, value)) if isinstance(value, list) else text(value)


def _size(value: Any) -> int:
    return _native.parse_size(text(value))


def count(value: Any) -> int:
    if (number := int(text(value))) < 1:
        raise ValueError("it must be at least 1")
    return number


def seconds(value: Any) -> float:
    if not (number := float(value)) > 0:
        raise ValueError("it must be above 0")
    return number


def switch(value: Any) -> bool:
    return _native.parse_switch(str(value))


@dataclass(frozen=True)
class StoreSettings:
    """docs/vllm.md explains each."""

    OWNER: ClassVar[str] = "The Shardwell plug-in"
    PARSERS: ClassVar[dict[str, Callable[[Any], Any]]] = {
        "masters": _addresses,
        "namespace": text,
        "transport": text,
        "replicas": count,
        "memory": _size,
        "disk": lambda value: os.path.expanduser(text(value)),
        "disk_size": _size,
        "timeout": float,
        "weights_version": text,
        "fp8": switch,
    }

    masters: str = ""
    namespace: str | None = None
    transport: str | None = None
    replicas: int = 1
    memory: int | None = None
    disk: str | None = None
    disk_size: int | None = None
    timeout: float = 1.0
    weights_version: str = ""
    fp8: bool = False

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {}
        for typed, value in extra_config.items():
            name = typed.strip().lower().replace("-", "_")
            if name not in cls.PARSERS:
                raise InvalidArgumentError(
                    f"{cls.OWNER} has no setting {typed!r}; its settings are {', '.join(cls.PARSERS)}"
                )
            if name in values:
                raise InvalidArgumentError(f"{cls.OWNER}'s setting {name!r} is given twice")
            try:
                if value is not None:
                    values[name] = cls.PARSERS[name](value)
            except (TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{cls.OWNER}'s {name} cannot be {value!r}: {error}") from None
        values.setdefault("masters", os.environ.get("SHARDWELL_MASTERS", "").strip())
        settings = cls(**values)
        settings._check()
        return settings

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

    def start_embedded(
        self, engine_bytes: int, engines_on_host: int = 1, engine_number: int | None = None
    ) -> tuple[_native.EmbeddedStore, tuple[str, str], int]:
        """The store of an engine without a cluster, its address and token, and its memory.

        `engine_bytes` is the size of the engine's own cache. Data-parallel engines have a number.
        """
        memory, disk = self.memory, self.disk
        if memory is None:
            # A cache that is smaller than the engine's own would hold little that the engine lacks.
            wanted = 2 * engine_bytes
            memory = min(wanted, (_native.available_memory() or 4 * wanted) // 4 // max(1, engines_on_host))
        if disk and engine_number is not None:
            disk = os.path.join(disk, f"engine-{engine_number}")
        token = secrets.token_hex(16)
        store = _native.EmbeddedStore(memory, disk, self.disk_size, token)
        return store, (store.address(), token), memory

    def _check(self) -> None:
        if self.masters and (self.memory is not None or self.disk):
            raise InvalidArgumentError(
                f"{self.OWNER}'s memory and disk are for its embedded store, but the cluster "
                f"{self.masters!r} is named; run `shardwell node` to lend memory to a cluster"
            )
        if self.disk_size is not None and not self.disk:
            raise InvalidArgumentError(f"{self.OWNER}'s disk_size needs a disk")
