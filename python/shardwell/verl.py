"""verl's checkpoint engine `shardwell`. Under `actor_rollout_ref.rollout.checkpoint_engine`, set:

backend: shardwell
custom_backend_module: shardwell.verl
engine_kwargs: {shardwell: {model: NAME}}
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from ._store import connect

__all__ = ["ShardwellCheckpointEngine"]


class ShardwellCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """Each trainer rank publishes its share of the tensors, and rollout workers pull them whole.

    Args:
        model: A name that no other job uses.
        options: Those of `Store.publish`, such as `delta`, `replicas` and `keep`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        model: str,
        masters: str | None = None,
        namespace: str | None = None,
        wait: float = 600.0,
        **options: Any,
    ) -> None:
        self._store = connect(masters, namespace=namespace)
        self._bucket_size, self._is_master = bucket_size, is_master
        self._model, self._wait, self._options = model, wait, options

    def prepare(self) -> dict[str, Any]:
        """verl's own step may be missing or repeat, so versions are numbered on from the latest."""
        versions = self._store.versions(self._model) if self._is_master else []
        return {"step": max((version.step + 1 for version in versions), default=0)}

    @classmethod
    def build_topology(
        cls, trainers: int, rollouts: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        step, run = max(prepared["step"] for prepared in metadata), uuid.uuid4().hex
        places = [{"rank": rank, "ranks": trainers, "run": run} for rank in range(trainers)]
        return {"step": [step] * trainers, "place": places}, {"step": [step] * rollouts}

    def init_process_group(self, step: int, place: dict[str, Any] | None = None) -> None:
        self._step, self._place = step, place or {}

    def finalize(self) -> None:
        pass

    async def send_weights(self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None) -> None:
        # The generator gathers on this thread's device, so it cannot move to another.
        options = self._options | self._place
        self._store.publish(self._model, self._step, self._own_share(weights), wait=self._wait, **options)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Any]]:
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
        with await asyncio.to_thread(
            self._store.version, self._model, self._step, wait=self._wait
        ) as version:
            for pair in version.weights(device=device, batch=self._bucket_size):
                yield pair

    def _own_share(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Every rank sees the same tensors in the same order, and so deals them out alike."""
        loads = [0] * self._place["ranks"]
        for name, tensor in weights:
            rank = loads.index(min(loads))
            loads[rank] += tensor.nbytes
            if rank == self._place["rank"]:
                yield name, tensor


CheckpointEngineRegistry.register("shardwell")(ShardwellCheckpointEngine)
