"""MemCache's settings, as objects and as files of `name = value` lines."""

import codecs
import dataclasses
import re
from pathlib import Path
from typing import Any, TypeVar

from .._results import log

_MAX_FILE_BYTES = 1 << 20
_PREFIX = "ock.mmc."
_TRUTH = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(
    ["false", "0", "no", "off", ""], False
)


def _key(name: str, default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"key": _PREFIX + name})


@dataclasses.dataclass
class _Shared:
    meta_service_url: str = _key("meta_service_url", "tcp://127.0.0.1:5000")
    log_level: str = _key("log_level", "info")
    log_path: str = _key("log_path", "")
    tls_enable: bool = _key("tls.enable", False)
    config_store_tls_enable: bool = _key("config_store.tls.enable", False)


@dataclasses.dataclass
class LocalConfig(_Shared):
    config_store_url: str = _key("local_service.config_store_url", "tcp://127.0.0.1:6000")
    protocol: str = _key("local_service.protocol", "host_rdma")
    dram_size: str | int = _key("local_service.dram.size", "1GB")
    hbm_size: str | int = _key("local_service.hbm.size", "0")
    world_size: int = _key("local_service.world_size", 256)
    max_dram_size: str | int = _key("local_service.max.dram.size", "0")
    max_hbm_size: str | int = _key("local_service.max.hbm.size", "0")
    hcom_url: str = _key("local_service.hcom_url", "tcp://127.0.0.1:7000")
    hcom_tls_enable: bool = _key("local_service.hcom.tls.enable", False)
    storage_enabled: bool = _key("local_service.storage.enabled", False)
    client_timeout_seconds: int = _key("client.timeout.seconds", 60)
    client_retry_milliseconds: int = _key("client.retry_milliseconds", 0)
    read_thread_pool_size: int = _key("client.read_thread_pool.size", 32)
    write_thread_pool_size: int = _key("client.write_thread_pool.size", 4)
    aggregate_io: bool = _key("client.aggregate.io", True)
    aggregate_num: int = _key("client.aggregate.num", 122)
    backend_id: str = _key("local_service.backend_id", "")
    tag: str = _key("local_service.tag", "")
    tag_op_info: str = _key("local_service.tag_op_info", "")


@dataclasses.dataclass
class MetaConfig(_Shared):
    config_store_url: str = _key("meta_service.config_store_url", "tcp://127.0.0.1:6000")
    metrics_url: str = _key("meta_service.metrics_url", "http://127.0.0.1:8000")
    metrics_tls_enable: bool = _key("metrics.tls.enable", False)
    lease_ttl_ms: int = _key("meta.lease_ttl_ms", 10_000)
    evict_threshold_high: int = _key("evict_threshold_high", 90)
    evict_threshold_low: int = _key("evict_threshold_low", 80)
    ha_enable: bool = _key("meta.ha.enable", False)
    kv_events_enable: bool = _key("kv_events.enable", False)


_Config = TypeVar("_Config", LocalConfig, MetaConfig)


def load(kind: type[_Config], path: str) -> _Config:
    """Raises `ValueError` or `OSError`, naming the cause."""
    with Path(path).open("rb") as file:
        raw = file.read(_MAX_FILE_BYTES + 1)
    if len(raw) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_FILE_BYTES} bytes")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    given: dict[str, str] = {}
    # Comments in these files are often in a local encoding.
    for number, line in enumerate(
        re.split("\r\n?|\n", raw.decode("utf-16" if wide else "utf-8-sig", "replace")), 1
    ):
        name, equals, value = (part.strip() for part in re.split(r"(?:^|\s)#", line)[0].partition("="))
        name, value = name.lower(), value.strip("\"'").strip()
        if (name or equals) and not (equals and name.startswith(_PREFIX)):
            raise ValueError(f"line {number} of {path} is not `{_PREFIX}NAME = VALUE`")
        if name and given.setdefault(name, value).lower() != value.lower():
            raise ValueError(f"{path} gives {name!r} twice, as {given[name]!r} and {value!r}")

    config = kind()
    for field in dataclasses.fields(kind):
        if text := given.pop(field.metadata["key"], ""):
            setattr(config, field.name, _convert(field.name, text, field.type))
    if given:
        log.warning("these settings in %s have no effect here: %s", path, ", ".join(map(repr, given)))
    return config


def _convert(name: str, value: Any, kind: Any) -> Any:
    text = str(value).strip()
    try:
        return _TRUTH[text.lower()] if kind is bool else int(text) if kind is int else text
    except (KeyError, ValueError):
        raise ValueError(f"{name} cannot be {text!r}") from None


def tidy(config: _Config) -> _Config:
    """A copy whose fields have their own types. Raises `ValueError` if it asks for what is not there."""
    values = {f.name: _convert(f.name, getattr(config, f.name), f.type) for f in dataclasses.fields(config)}
    for name, value in values.items():
        if name.endswith(("_enable", "_enabled")) and value:
            advice = "; start 3 masters with `shardwell master --peers`" if name == "ha_enable" else ""
            raise ValueError(f"{name} is not supported{advice}")
    return type(config)(**values)


def addresses(urls: str) -> str:
    """`tcp://a:1, tcp://b:1` as `a:1,b:1`."""
    return ",".join(re.sub("(?i)^(tcp|http)://", "", url.strip()).rstrip("/") for url in urls.split(","))
