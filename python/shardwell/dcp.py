"""A storage writer and reader for `torch.distributed.checkpoint`. A checkpoint is a version of a model.

    dcp.save(state, storage_writer=StoreWriter(store, "policy", step))
    dcp.load(state, storage_reader=StoreReader(store, "policy"))

Tensors keep their names, so `pull` reads a checkpoint, and `StoreReader` reads what `publish` wrote.
"""

import dataclasses
import io
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.distributed.checkpoint import StorageReader, StorageWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import WriteResult

from ._parallel import Shard
from ._store import Store
from ._views import torch_dtype
from ._weights import Version
from .errors import ConflictError, InvalidArgumentError

__all__ = ["StoreReader", "StoreWriter"]

# These names are a stored format. A value that is no tensor has the bytes that the planner made of it.
_VALUE = ".value/"
# In JSON, where each flattened name belongs in the nested state dict.
_PATHS = ".paths"

_CheckpointId = str | os.PathLike[str] | None


class _Place:
    """A `checkpoint_id` is a step."""

    def __init__(self, store: Store, model: str, step: int | None) -> None:
        self._store, self._model, self._step = store, model, step

    def reset(self, checkpoint_id: _CheckpointId = None) -> None:
        if checkpoint_id is None:
            return
        if not self.validate_checkpoint_id(checkpoint_id):
            raise InvalidArgumentError(f"a checkpoint's id is its step, not {checkpoint_id!r}")
        self._step = int(str(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _CheckpointId) -> bool:
        return str(checkpoint_id).strip().isdecimal()


class StoreWriter(_Place, StorageWriter):  # type: ignore[misc]
    """Publishes `step`, or the one that `checkpoint_id` names. `options` are those of `Store.publish`."""

    def __init__(self, store: Store, model: str, step: int | None = None, **options: Any) -> None:
        super().__init__(store, model, step)
        self._options = options

    def set_up_storage_writer(
        self, is_coordinator: bool, *_: Any, use_collectives: bool = True, **__: Any
    ) -> None:
        if self._step is None:
            raise InvalidArgumentError("a checkpoint needs a step, or a checkpoint_id that is one")
        if not use_collectives:
            raise InvalidArgumentError("the ranks publish one version together, so they need use_collectives")

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        run = self._options.get("run") or uuid.uuid4().hex
        paths = {
            name: path
            for plan in plans
            if isinstance(plan.planner_data, dict)
            for name, path in plan.planner_data.items()
        }
        return [
            dataclasses.replace(
                plan, storage_data=({"rank": rank, "ranks": len(plans), "run": run}, {} if rank else paths)
            )
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        (place, paths), results = plan.storage_data, []

        def resolve() -> dict[str, Any]:
            state: dict[str, list[Any]] = defaultdict(list)
            for item in plan.items:
                data = planner.resolve_data(item)
                if isinstance(data, io.BytesIO):
                    state[_VALUE + item.index.fqn].append(data := numpy.frombuffer(data.getvalue(), "uint8"))
                else:
                    whole, offset = item.tensor_data.size, item.tensor_data.chunk.offsets
                    state[item.index.fqn].append(Shard(data, full_shape=tuple(whole), offset=tuple(offset)))
                results.append(WriteResult(item.index, data.nbytes, None))
            return state | (
                {_PATHS: [numpy.frombuffer(json.dumps(paths).encode(), "uint8")]} if paths else {}
            )

        assert self._step is not None
        self._store.publish(self._model, self._step, _Lazy(resolve), **self._options | place)
        return _done(results)

    def finish(self, metadata: Any, results: Any) -> None:
        """The version has been visible since the last rank wrote its part."""


class StoreReader(_Place, StorageReader):  # type: ignore[misc]
    """Reads `step`, the one that `checkpoint_id` names, or the latest. All ranks read the same one."""

    def __init__(
        self, store: Store, model: str, step: int | None = None, *, wait: float | None = None
    ) -> None:
        super().__init__(store, model, step)
        self._wait = wait
        self._version: Version

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        self._version = version = self._store.version(self._model, self._step, wait=self._wait)
        entries, paths = {}, None
        for name, (dtype, shape) in (
            (name, (spec.dtype, spec.shape)) for name, spec in version.tensors.items()
        ):
            if name == _PATHS:
                paths = {key: tuple(path) for key, path in json.loads(_bytes(version, name)).items()}
            elif name.startswith(_VALUE):
                entries[name.removeprefix(_VALUE)] = BytesStorageMetadata()
            else:
                whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
                entries[name] = TensorStorageMetadata(
                    TensorProperties(torch_dtype(dtype)), whole.sizes, [whole]
                )
        return Metadata(entries, paths or {name: (name,) for name in entries})

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *_: Any, **__: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=(self._version._id, self._version.step))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """A step may have come out between one rank's look and another's."""
        newest = max(plan.storage_data for plan in plans)
        return [dataclasses.replace(plan, storage_data=newest) for plan in plans]

    def read_data(self, plan: Any, planner: Any) -> Any:
        identity, step = plan.storage_data
        with (
            self._version as seen,
            seen if seen._id == identity else self._store.version(self._model, step) as version,
        ):
            if version._id != identity or version.tensors.keys() != seen.tensors.keys():
                raise ConflictError(f"model {self._model!r} changed while its ranks opened it; load it again")
            tensors = [
                (item, planner.resolve_tensor(item).detach())
                for item in plan.items
                if item.type == LoadItemType.TENSOR
            ]
            version._copy(
                [(item.storage_index.fqn, item.storage_offsets, item.lengths, out) for item, out in tensors]
            )
            for item, tensor in tensors:
                planner.commit_tensor(item, tensor)
            for item in (item for item in plan.items if item.type == LoadItemType.BYTE_IO):
                planner.load_bytes(item, io.BytesIO(_bytes(version, _VALUE + item.storage_index.fqn)))
        return _done(None)


class _Lazy(Mapping[str, Any]):
    """Is made within `publish`, which tells the other ranks if that fails."""

    def __init__(self, make: Callable[[], Mapping[str, Any]]) -> None:
        self._make = make
        self._made: Mapping[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        self._made = self._made or self._make()
        return iter(self._made)

    def __getitem__(self, name: str) -> Any:
        return self._made[name]

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _bytes(version: Version, name: str) -> bytes:
    return bytes(version.get(name, framework="numpy"))


def _done(result: object) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future
