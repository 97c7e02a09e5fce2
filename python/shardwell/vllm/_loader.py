"""`--load-format shardwell`: an engine starts from a published version, and needs no weights on its disk."""

import copy
from collections.abc import Iterator
from typing import Any

from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .._store import connect
from ..errors import InvalidArgumentError
from . import _steps

_SETTINGS = {"model": str, "step": int, "masters": str, "namespace": str, "wait": float, "timeout": float}


class ShardwellModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """It keeps the default loader's check that every parameter was loaded."""

    def __init__(self, load_config: Any) -> None:
        self._settings: dict[str, Any] = {}
        for typed, value in dict(load_config.model_loader_extra_config or {}).items():
            if (name := typed.strip().lower()) not in _SETTINGS:
                raise InvalidArgumentError(
                    f"load format shardwell has no setting {typed!r}; its settings are {', '.join(_SETTINGS)}"
                )
            try:
                self._settings |= {} if value is None else {name: _SETTINGS[name](str(value).strip())}
            except ValueError:
                raise InvalidArgumentError(f"load format shardwell's {name} cannot be {value!r}") from None
        load_config = copy.copy(load_config)
        load_config.model_loader_extra_config = {}
        super().__init__(load_config)

    def download_model(self, model_config: Any) -> None:
        pass

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        settings, device = self._settings, next(model.parameters()).device
        name, wait = settings.get("model", model_config.served_model_name), settings.get("wait")
        options = {key: settings[key] for key in ("masters", "namespace", "timeout") if key in settings}
        with connect(**options) as store, store.version(name, settings.get("step"), wait=wait) as seen:
            # A step may come out between one rank's look and another's.
            step = get_world_group().broadcast_object(seen.step)
            with store.version(name, step) as version:
                yield from version.weights(device="cpu" if device.type == "meta" else device)
        _steps.held[model] = name, step
