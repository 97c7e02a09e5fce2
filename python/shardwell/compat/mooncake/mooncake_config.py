"""Mooncake's client settings, from a JSON file or the environment."""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from ... import _native

__all__ = ["MooncakeConfig"]

_VARIABLES = {
    "local_hostname": "MOONCAKE_LOCAL_HOSTNAME",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "local_buffer_size": "MOONCAKE_LOCAL_BUFFER_SIZE",
    "protocol": "MOONCAKE_PROTOCOL",
    "device_name": "MOONCAKE_DEVICE",
    "master_server_address": "MOONCAKE_MASTER",
    "enable_ssd_offload": "MOONCAKE_OFFLOAD_ENABLED",
    "ssd_offload_path": "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
    "tenant_id": "MOONCAKE_TENANT_ID",
    "enable_client_http_server": "MOONCAKE_ENABLE_CLIENT_HTTP_SERVER",
    "client_http_port": "MOONCAKE_CLIENT_HTTP_PORT",
}
_ALIASES = {"master_server_addr": "master_server_address", "rdma_devices": "device_name"}
_REQUIRED = ("local_hostname", "metadata_server", "master_server_address")
_DEFAULTS = {
    "global_segment_size": 3355443200,
    "local_buffer_size": 1 << 30,
    "protocol": "tcp",
    "device_name": "",
}
_TRUTH = dict.fromkeys(["true", "1", "yes", "on", "enable"], True)
_TRUTH |= dict.fromkeys(["false", "0", "no", "off", "disable"], False)
# Mooncake gives a size's number to `float`, which also takes `1e9`, `1_000` and `+1`.
_PYTHON_NUMBER = re.compile(r"^(?=[\d.]*[e_+])\+?[\d._]+(e[+-]?\d+)?", re.IGNORECASE)
_MAX_FILE_BYTES = 1 << 20


@dataclasses.dataclass
class MooncakeConfig:
    local_hostname: str
    metadata_server: str
    global_segment_size: int
    local_buffer_size: int
    protocol: str
    device_name: str
    master_server_address: str
    enable_ssd_offload: bool = False
    ssd_offload_path: str = ""
    tenant_id: str = "default"
    enable_client_http_server: bool = False
    client_http_port: int = 9300

    @staticmethod
    def from_file(file_path: str | os.PathLike[str]) -> "MooncakeConfig":
        """Reads a JSON object keyed by field name. Other keys are left to the engines that share the file."""
        with Path(file_path).open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(f"{file_path} is larger than {_MAX_FILE_BYTES} bytes")
        try:
            # Given bytes, the parser works out the encoding and skips a byte-order mark.
            settings = json.loads(text, object_pairs_hook=_tidy_keys)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"cannot read {file_path}: {error}") from None
        if not isinstance(settings, dict):
            raise ValueError(f"{file_path} must hold a JSON object")
        return _build(settings)

    @staticmethod
    def load_from_env() -> "MooncakeConfig":
        """Reads the file that `MOONCAKE_CONFIG_PATH` names, or else the `MOONCAKE_*` variables."""
        if path := os.environ.get("MOONCAKE_CONFIG_PATH"):
            return MooncakeConfig.from_file(path)
        if "MOONCAKE_MASTER" not in os.environ:
            raise ValueError("set MOONCAKE_CONFIG_PATH or MOONCAKE_MASTER")
        given = {field: os.environ[name] for field, name in _VARIABLES.items() if name in os.environ}
        return _build({"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"} | given)


def setup_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """The dictionary form of `setup` as its keyword arguments. Either name of a setting will do."""
    renamed = [(_ALIASES.get(str(key).strip().lower(), str(key)), value) for key, value in config.items()]
    given = {key: value for key, value in _tidy_keys(renamed).items() if str(value).strip()}
    if "metadata_server" not in _tidy_keys(renamed):
        raise ValueError("Missing required config field: metadata_server")
    defaults = dict.fromkeys(["global_segment_size", "local_buffer_size"], 16 << 20)
    settings = _build(
        {"metadata_server": "-", "master_server_address": _native.DEFAULT_MASTER} | defaults | given
    )
    names = {field: argument for argument, field in _ALIASES.items()}
    return {names.get(field, field): value for field, value in vars(settings).items()}


def _tidy_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    tidy: dict[str, Any] = {}
    for key, value in pairs:
        field = key.strip().lower()
        if field in _VARIABLES and field in tidy and tidy[field] != value:
            raise ValueError(f"{field} is given twice, as {tidy[field]!r} and {value!r}")
        tidy[field] = value
    return tidy


def _build(settings: Mapping[str, Any]) -> MooncakeConfig:
    values: dict[str, Any] = dict(_DEFAULTS)
    for field in dataclasses.fields(MooncakeConfig):
        given = settings.get(field.name)
        if given is not None and str(given).strip():
            try:
                values[field.name] = _convert(field, given)
            except ValueError as error:
                raise ValueError(f"Invalid config field {field.name}: {error}") from None
        elif field.name in _REQUIRED:
            raise ValueError(f"Missing required config field: {field.name}")
    values["protocol"] = values["protocol"].lower()
    if values["protocol"] not in ("tcp", "rdma"):
        warnings.warn(f"unknown protocol {values['protocol']!r}", stacklevel=3)
    return MooncakeConfig(**values)


def _in_plain_digits(number: re.Match[str]) -> str:
    return f"{Decimal(str(float(number[0]))):f}"


def _convert(field: dataclasses.Field[Any], given: Any) -> Any:
    text = str(given).strip()
    if isinstance(given, list | dict):
        raise ValueError(f"expected one value, not {text}")
    if field.name.endswith("_size"):
        return _native.parse_size(_PYTHON_NUMBER.sub(_in_plain_digits, text))
    if field.type is bool:
        if text.lower() not in _TRUTH:
            raise ValueError(f"{text!r} is neither true nor false")
        return _TRUTH[text.lower()]
    return int(text) if field.type is int else text
