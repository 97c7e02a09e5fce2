"""The weight transfer engine `shardwell`. Each worker pulls its own slices, by vLLM's own load plan."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.logger import init_logger
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from .._store import Store, connect
from .._views import torch_dtype
from .._weights import Version
from ..errors import InvalidArgumentError
from . import _steps

logger = init_logger("vllm.shardwell")


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    masters: str | None = None
    namespace: str | None = None
    timeout: float = 30.0


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    model: str
    step: int
    wait: float = 600.0


class ShardwellWeightTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._store: Store | None = None
        self._plans: dict[Any, tuple[Any, Any]] = {}
        """For each model, the tensors that it was last given, and their plan if it can have one."""
        self._received: tuple[str, int] | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        self._store = connect(init_info.masters, namespace=init_info.namespace, timeout=init_info.timeout)

    def start_weight_update(self) -> None:
        """The model is left alone until the version is known to exist."""
        self._received = None

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The inherited method needs an accelerator.
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if not isinstance(update_info.step, int):
            raise InvalidArgumentError("update_info needs a step, or ranks could take different ones")
        self._store = self._store or connect()
        with self._store.version(update_info.model, update_info.step, wait=update_info.wait) as version:
            if self._received is None:
                reload.start_reload(self.model)
            with torch.no_grad():
                self._load(version)
            self._received = version.model, version.step

    def finish_weight_update(self) -> None:
        if self._received is None:
            raise InvalidArgumentError("the update has received no version")
        reload.finish_reload(self.model, self.model_config, self.device)
        _steps.held[self.model] = self._received

    def shutdown(self) -> None:
        if self._store:
            self._store.close()
        self._store = None

    def _load(self, version: Version) -> None:
        plan, whole, boxes = self._plan(version), [], []
        for name in version._parameters:
            if plan is None or (destinations := plan.get_dest(name)) is None:
                whole.append(name)
                continue
            for box, tensor in destinations:
                boxes.append((name, [start for start, _ in box], [end - start for start, end in box], tensor))
            for write in plan.entries[name].writes:
                mark_loaded(self.model, f"{write.module}.{write.tensor}".removeprefix("."))
        version._copy(boxes)
        if whole:
            self.model.load_weights(version.weights(whole, device=self.device))

    def _plan(self, version: Version) -> Any:
        tensors = version._parameters
        if self._plans.get(self.model, (None,))[0] != tensors:
            metas = [ParamMeta(name, torch_dtype(spec.dtype), spec.shape) for name, spec in tensors.items()]
            try:
                self._plans[self.model] = tensors, reload.plan_loads(self.model, metas)
            except RuntimeError as refusal:
                logger.info("Shardwell gives the model's loader whole tensors: %s", refusal)
                self._plans[self.model] = tensors, None
        return self._plans[self.model][1]
