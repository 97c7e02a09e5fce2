"""Tensors under Mooncake's unified parallelism."""

from collections.abc import Sequence
from typing import Any

from ..._batches import Key
from ...errors import ShardwellError
from .._results import attempt, key_text, rows
from . import _layouts, _tensor_io
from ._codes import INVALID
from ._config import Config
from ._layouts import Write
from ._objects import Ints, Keys
from ._tensors import Tensors
from ._types import ReadTarget, TensorParallelism

Layout = TensorParallelism | None
Layouts = Sequence[Layout] | None
Partitions = Sequence[Any] | None


class ParallelTensors(Tensors):
    def put_tensor_with_parallelism(
        self,
        key: Key,
        tensor: Any,
        parallelism: Layout = None,
        config: Config = None,
        writer_partition: Any = None,
    ) -> int:
        return self.batch_put_tensor_with_parallelism(
            [key], [tensor], _listed(parallelism), config, _listed(writer_partition)
        )[0]

    def batch_put_tensor_with_parallelism(
        self,
        keys: Keys,
        tensors_list: Sequence[Any],
        parallelisms: Layouts = None,
        config: Config = None,
        writer_partitions: Partitions = None,
    ) -> list[int]:
        return self._write_parallel([keys, tensors_list], parallelisms, writer_partitions, config, False)

    def put_tensor_with_parallelism_from(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        parallelism: Layout = None,
        config: Config = None,
        writer_partition: Any = None,
    ) -> int:
        return self.batch_put_tensor_with_parallelism_from(
            [key], [buffer_ptr], [size], _listed(parallelism), config, _listed(writer_partition)
        )[0]

    def batch_put_tensor_with_parallelism_from(
        self,
        keys: Keys,
        buffer_ptrs: Ints,
        sizes: Ints,
        parallelisms: Layouts = None,
        config: Config = None,
        writer_partitions: Partitions = None,
    ) -> list[int]:
        return self._write_parallel(
            [keys, buffer_ptrs, sizes], parallelisms, writer_partitions, config, False
        )

    def upsert_tensor_with_parallelism(
        self,
        key: Key,
        tensor: Any,
        parallelism: Layout = None,
        config: Config = None,
        writer_partition: Any = None,
    ) -> int:
        return self.batch_upsert_tensor_with_parallelism(
            [key], [tensor], _listed(parallelism), config, _listed(writer_partition)
        )[0]

    def batch_upsert_tensor_with_parallelism(
        self,
        keys: Keys,
        tensors_list: Sequence[Any],
        parallelisms: Layouts = None,
        config: Config = None,
        writer_partitions: Partitions = None,
    ) -> list[int]:
        return self._write_parallel([keys, tensors_list], parallelisms, writer_partitions, config, True)

    def upsert_tensor_with_parallelism_from(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        parallelism: Layout = None,
        config: Config = None,
        writer_partition: Any = None,
    ) -> int:
        return self.batch_upsert_tensor_with_parallelism_from(
            [key], [buffer_ptr], [size], _listed(parallelism), config, _listed(writer_partition)
        )[0]

    def batch_upsert_tensor_with_parallelism_from(
        self,
        keys: Keys,
        buffer_ptrs: Ints,
        sizes: Ints,
        parallelisms: Layouts = None,
        config: Config = None,
        writer_partitions: Partitions = None,
    ) -> list[int]:
        return self._write_parallel([keys, buffer_ptrs, sizes], parallelisms, writer_partitions, config, True)

    def get_tensor_with_parallelism(self, key: Key, target: ReadTarget | None = None) -> Any:
        return self.batch_get_tensor_with_parallelism([key], [target])[0]

    def batch_get_tensor_with_parallelism(
        self, keys: Keys, targets: Sequence[ReadTarget | None] | None = None
    ) -> list[Any]:
        return self._read_targets(keys, targets, None)

    def get_tensor_with_parallelism_into(
        self, key: Key, buffer_ptr: int, size: int, target: ReadTarget | None = None
    ) -> Any:
        return self.batch_get_tensor_with_parallelism_into([key], [buffer_ptr], [size], [target])[0]

    def batch_get_tensor_with_parallelism_into(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, targets: Sequence[ReadTarget | None] | None = None
    ) -> list[Any]:
        if not len(keys) == len(buffer_ptrs) == len(sizes):
            return [None] * len(keys)
        return self._read_targets(keys, targets, rows(buffer_ptrs, sizes))

    def _write_parallel(
        self, columns: list[Any], layouts: Layouts, partitions: Partitions, config: Config, replace: bool
    ) -> list[int]:
        def plan(layout: Layout, partition: Any, key: Key, *source: Any) -> list[Write]:
            view, axes = self._view(*source), _layouts.checked_axes(layout)
            return _layouts.write_parallel(key_text(key), view, axes, partition, every_rank=len(source) == 2)

        keys = columns[0]
        if layouts is not None and partitions is not None:
            return [INVALID] * len(keys)
        return self._write(
            len(keys),
            [_or_nones(layouts, keys), _or_nones(partitions, keys), *columns],
            plan,
            config,
            replace,
        )

    def _read_targets(
        self,
        keys: Keys,
        targets: Sequence[ReadTarget | None] | None,
        buffers: Sequence[_tensor_io.Buffer] | None,
    ) -> list[Any]:
        def read() -> list[Any]:
            reads = _tensor_io.resolve(self._client, rows(keys, _or_nones(targets, keys)))
            return _tensor_io.read(self._client, reads, buffers)

        return [
            None if isinstance(result, ShardwellError) else result[1] for result in attempt(len(keys), read)
        ]


def _or_nones(values: Sequence[Any] | None, keys: Keys) -> Sequence[Any]:
    return [None] * len(keys) if values is None else values


def _listed(value: Any) -> list[Any] | None:
    return None if value is None else [value]
