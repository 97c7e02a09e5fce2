"""Whole tensors, and the simple tensor-parallel calls."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._batches import Key
from ..._views import View
from ...errors import ShardwellError
from .._results import attempt, each, key_text, log, rows
from . import _layouts, _tensor_io
from ._codes import INVALID, NO_FILE, counts, statuses
from ._config import Config
from ._layouts import Read, Write
from ._objects import Ints, Keys, Objects


class Tensors(Objects):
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

    def upsert_tensor(self, key: Key, tensor: Any) -> int:
        return self.upsert_pub_tensor(key, tensor)

    def batch_upsert_tensor(self, keys: Keys, tensors_list: Sequence[Any]) -> list[int]:
        return self.batch_upsert_pub_tensor(keys, tensors_list)

    def upsert_pub_tensor(self, key: Key, tensor: Any, config: Config = None) -> int:
        return self.batch_upsert_pub_tensor([key], [tensor], config)[0]

    def batch_upsert_pub_tensor(
        self, keys: Keys, tensors_list: Sequence[Any], config: Config = None
    ) -> list[int]:
        return self._write_split([keys, tensors_list], config, True)

    def upsert_tensor_from(self, key: Key, buffer_ptr: int, size: int) -> int:
        return self.batch_upsert_tensor_from([key], [buffer_ptr], [size])[0]

    def batch_upsert_tensor_from(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        return self._write_split([keys, buffer_ptrs, sizes], None, True)

    def get_tensor(self, key: Key) -> Any:
        return self.get_tensor_with_tp(key)

    def batch_get_tensor(self, keys: Keys) -> list[Any]:
        return self.batch_get_tensor_with_tp(keys)

    def get_tensor_into(self, key: Key, buffer_ptr: int, size: int) -> Any:
        return self.get_tensor_with_tp_into(key, buffer_ptr, size)

    def batch_get_tensor_into(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[Any]:
        return self.batch_get_tensor_with_tp_into(keys, buffer_ptrs, sizes)

    def get_tensor_into_cuda(self, key: Key, tensor: Any) -> int:
        return self.batch_get_tensor_into_cuda([key], [tensor])[0]

    def batch_get_tensor_into_cuda(self, keys: Keys, tensors_list: Sequence[Any]) -> list[int]:
        results = attempt(len(keys), lambda: _tensor_io.read_elements(self._client, rows(keys, tensors_list)))
        return [code and INVALID for code in statuses(results)]

    def save_tensor_to_safetensor(self, key: Key, file_name: str | None = None) -> int:
        tensor = self.get_tensor(key)
        if tensor is None:
            return NO_FILE
        try:
            from safetensors.torch import save_file

            save_file({key_text(key): tensor}, file_name or key_text(key))
        except Exception as error:
            log.error("cannot save key %r: %s", key, error)
            return INVALID
        return 0

    def load_tensor_from_safetensor(self, key: Key | None = None, file_name: str | None = None) -> Any:
        if file_name is None:
            raise TypeError("load_tensor_from_safetensor() needs a file_name")
        try:
            from safetensors import safe_open

            with safe_open(file_name, "pt") as file:
                names = file.keys()
                tensor = file.get_tensor(key if key in names else names[0])
        except Exception as error:
            log.error("cannot load a tensor from %r: %s", file_name, error)
            return None
        return None if self.put_tensor(file_name if key is None else key, tensor) else tensor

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
        return self._write_split([base_keys, tensors_list], config, False, tp_size, split_dim)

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
        return self._write_split([base_keys, buffer_ptrs, sizes], None, False, tp_size, split_dim)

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

    def _view(self, *source: Any) -> View:
        """Of a tensor, or of the header and data at an address with a size."""
        return (
            _tensor_io.tensor_view(*source)
            if len(source) == 1
            else _tensor_io.image_view(self._client, *source)
        )

    def _write_split(
        self, columns: list[Any], config: Config, replace: bool, size: int = 1, dim: int = 0
    ) -> list[int]:
        def plan(key: Key, *source: Any) -> list[Write]:
            return _split(key, self._view(*source), size, dim)

        return self._write(len(columns[0]), columns, plan, config, replace)

    def _write(
        self, count: int, columns: list[Any], plan: Callable[..., list[Write]], config: Config, replace: bool
    ) -> list[int]:
        return counts(
            attempt(count, lambda: _tensor_io.write(self._client, rows(*columns), plan, config, replace))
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

        results = attempt(len(keys), lambda: _tensor_io.read(self._client, each(rows(keys), name), buffers))
        return [tensor(result) for result in results]


def _split(key: Key, full: View, size: int, dim: int) -> list[Write]:
    if size == 1:
        return _layouts.write_whole(key_text(key), full)
    axis = _layouts.tp_axis(0, size, dim)
    return _layouts.write_every_rank(key_text(key), full, [axis], axis)
