"""`mooncake.store`. Failures are reported by value, as Mooncake does: a negative code, `None` or `b""`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._views import View
from ...errors import ShardwellError
from . import _layouts, _tensor_io
from ._codes import INVALID, attempt, counts, rows
from ._layouts import Read, Write, key_text
from ._objects import Key, ObjectStore
from ._types import ParallelAxis, ReadTarget, ReplicateConfig, TensorParallelism

__all__ = ["MooncakeDistributedStore", "ParallelAxis", "ReadTarget", "ReplicateConfig", "TensorParallelism"]

Keys = Sequence[Key]
Ints = Sequence[int]
Config = ReplicateConfig | None


class MooncakeDistributedStore(ObjectStore):
    """Every single call is a batch of one, and every plain call is its `tp` form with one rank."""

    def put_tensor(self, key: Key, tensor: Any) -> int:
        return self.pub_tensor(key, tensor)

    def batch_put_tensor(self, keys: Keys, tensors_list: Sequence[Any]) -> list[int]:
        return self.batch_pub_tensor(keys, tensors_list)

    def pub_tensor(self, key: Key, tensor: Any, config: Config = None) -> int:
        return self.batch_pub_tensor([key], [tensor], config)[0]

    def batch_pub_tensor(self, keys: Keys, tensors_list: Sequence[Any], config: Config = None) -> list[int]:
        return self.batch_pub_tensor_with_tp(keys, tensors_list, config)

    def put_tensor_from(self, key: Key, buffer_ptr: int, size: int) -> int:
        return self.put_tensor_with_tp_from(key, buffer_ptr, size)

    def batch_put_tensor_from(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        return self.batch_put_tensor_with_tp_from(keys, buffer_ptrs, sizes)

    def get_tensor(self, key: Key) -> Any:
        return self.get_tensor_with_tp(key)

    def batch_get_tensor(self, keys: Keys) -> list[Any]:
        return self.batch_get_tensor_with_tp(keys)

    def get_tensor_into(self, key: Key, buffer_ptr: int, size: int) -> Any:
        return self.get_tensor_with_tp_into(key, buffer_ptr, size)

    def batch_get_tensor_into(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[Any]:
        return self.batch_get_tensor_with_tp_into(keys, buffer_ptrs, sizes)

    def put_tensor_with_tp(
        self, key: Key, tensor: Any, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> int:
        return self.pub_tensor_with_tp(key, tensor, None, tp_rank, tp_size, split_dim)

    def batch_put_tensor_with_tp(
        self,
        base_keys: Keys,
        tensors_list: Sequence[Any],
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        return self.batch_pub_tensor_with_tp(base_keys, tensors_list, None, tp_rank, tp_size, split_dim)

    def pub_tensor_with_tp(
        self,
        key: Key,
        tensor: Any,
        config: Config = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> int:
        return self.batch_pub_tensor_with_tp([key], [tensor], config, tp_rank, tp_size, split_dim)[0]

    def batch_pub_tensor_with_tp(
        self,
        base_keys: Keys,
        tensors_list: Sequence[Any],
        config: Config = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        def plan(key: Key, tensor: Any) -> list[Write]:
            return _split(key, _tensor_io.tensor_view(tensor), tp_size, split_dim)

        return self._write([base_keys, tensors_list], plan, config)

    def put_tensor_with_tp_from(
        self, key: Key, buffer_ptr: int, size: int, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> int:
        return self.batch_put_tensor_with_tp_from([key], [buffer_ptr], [size], tp_rank, tp_size, split_dim)[0]

    def batch_put_tensor_with_tp_from(
        self,
        base_keys: Keys,
        buffer_ptrs: Ints,
        sizes: Ints,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        def plan(key: Key, address: int, size: int) -> list[Write]:
            return _split(key, _tensor_io.image_view(self._client, address, size), tp_size, split_dim)

        return self._write([base_keys, buffer_ptrs, sizes], plan, None)

    def get_tensor_with_tp(self, key: Key, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0) -> Any:
        return self.batch_get_tensor_with_tp([key], tp_rank, tp_size)[0]

    def batch_get_tensor_with_tp(self, base_keys: Keys, tp_rank: int = 0, tp_size: int = 1) -> list[Any]:
        return self._read_ranks(base_keys, None, tp_rank, tp_size)

    def get_tensor_with_tp_into(
        self, key: Key, buffer_ptr: int, size: int, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> Any:
        return self.batch_get_tensor_with_tp_into([key], [buffer_ptr], [size], tp_rank, tp_size)[0]

    def batch_get_tensor_with_tp_into(
        self, base_keys: Keys, buffer_ptrs: Ints, sizes: Ints, tp_rank: int = 0, tp_size: int = 1
    ) -> list[Any]:
        if not len(base_keys) == len(buffer_ptrs) == len(sizes):
            return [INVALID] * len(base_keys)
        return self._read_ranks(base_keys, rows(buffer_ptrs, sizes), tp_rank, tp_size)

    def put_tensor_with_parallelism(
        self,
        key: Key,
        tensor: Any,
        parallelism: TensorParallelism | None = None,
        config: Config = None,
        writer_partition: Any = None,
    ) -> int:
        partitions = None if writer_partition is None else [writer_partition]
        parallelisms = None if parallelism is None else [parallelism]
        return self.batch_put_tensor_with_parallelism([key], [tensor], parallelisms, config, partitions)[0]

    def batch_put_tensor_with_parallelism(
        self,
        keys: Keys,
        tensors_list: Sequence[Any],
        parallelisms: Sequence[TensorParallelism | None] | None = None,
        config: Config = None,
        writer_partitions: Sequence[Any] | None = None,
    ) -> list[int]:
        def plan(key: Key, tensor: Any, parallelism: TensorParallelism | None, partition: Any) -> list[Write]:
            view, axes = _tensor_io.tensor_view(tensor), _layouts.checked_axes(parallelism)
            return _layouts.write_parallel(key_text(key), view, axes, partition, every_rank=False)

        if parallelisms is not None and writer_partitions is not None:
            return [INVALID] * len(keys)
        return self._write(
            [keys, tensors_list, _or_nones(parallelisms, keys), _or_nones(writer_partitions, keys)],
            plan,
            config,
        )

    def put_tensor_with_parallelism_from(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        parallelism: TensorParallelism | None = None,
        config: Config = None,
        writer_partition: Any = None,
    ) -> int:
        def plan(key: Key) -> list[Write]:
            view, axes = (
                _tensor_io.image_view(self._client, buffer_ptr, size),
                _layouts.checked_axes(parallelism),
            )
            return _layouts.write_parallel(key_text(key), view, axes, writer_partition, every_rank=True)

        return self._write([[key]], plan, config)[0]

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

    def _write(self, columns: list[Any], plan: Callable[..., list[Write]], config: Config) -> list[int]:
        return counts(
            attempt(len(columns[0]), lambda: _tensor_io.write(self._client, rows(*columns), plan, config))
        )

    def _read_ranks(
        self, keys: Keys, buffers: Sequence[_tensor_io.Buffer] | None, rank: int, size: int
    ) -> list[Any]:
        def name(key: Key) -> Read:
            _layouts.tp_axis(0 if size == 1 else rank, size, 0)
            return Read([key_text(key) if size == 1 else _layouts.rank_key(key_text(key), rank)])

        def tensor(result: Any) -> Any:
            if isinstance(result, ShardwellError):
                return None
            # A shard that was written for another number of ranks has the wrong shape.
            split = _layouts.split_axis(result[0].axes)
            return None if size > 1 and split and split.size != size else result[1]

        results = attempt(
            len(keys), lambda: _tensor_io.read(self._client, _tensor_io.each(rows(keys), name), buffers)
        )
        return [tensor(result) for result in results]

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


def _split(key: Key, full: View, size: int, dim: int) -> list[Write]:
    if size == 1:
        return _layouts.write_whole(key_text(key), full)
    axis = _layouts.tp_axis(0, size, dim)
    return _layouts.write_every_rank(key_text(key), full, [axis], axis)


def _or_nones(values: Sequence[Any] | None, keys: Keys) -> Sequence[Any]:
    return [None] * len(keys) if values is None else values
