"""Batches of objects that are scattered over pages of one buffer, as an engine's KV blocks are."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from .harness import KiB, MiB, check

BUFFER = 256 * MiB


class Shape(NamedTuple):
    pages: int
    page: int


LARGE, BLOCKS = Shape(1, 16 * MiB), Shape(64, 32 * KiB)
# 16 tokens of DeepSeek-V3's 61 layers, and of one of Llama-8B's 8 heads.
MLA, TP8 = Shape(61, 18 * KiB), Shape(64, 4 * KiB)


def register_buffers(client: Any, device: str = "cpu") -> Any:
    """A source and a target."""
    import torch

    buffers = torch.randint(1 << 62, (2, BUFFER // 8), device=device).view(torch.uint8)
    check(client.register_buffer(buffers.data_ptr(), buffers.nbytes) == 0, "cannot register a buffer")
    return buffers


class Batch:
    """As many objects of one shape as the buffers hold."""

    def __init__(self, client: Any, buffers: Any, shape: Shape) -> None:
        count = BUFFER // (shape.pages * shape.page)
        order = np.random.default_rng(0).permutation(count * shape.pages).reshape(count, -1) * shape.page
        self.size = count * shape.pages * shape.page
        self._client, self._buffers, self._rounds = client, buffers[:, : self.size], itertools.count()
        self._sources, self._targets = ((order + buffer.data_ptr()).tolist() for buffer in buffers)
        self._sizes = [[shape.page] * shape.pages] * count
        self._begin_round()

    def put(self) -> None:
        self._client.batch_put_from_multi_buffers(self._keys, self._sources, self._sizes)

    def get(self) -> None:
        self._client.batch_get_into_multi_buffers(self._keys, self._targets, self._sizes)

    def end_round(self) -> None:
        """Checks what was read, and empties the store."""
        import torch

        check(torch.equal(*self._buffers.view(torch.int64)))
        self._client.remove_all(True)
        self._begin_round()

    def _begin_round(self) -> None:
        number = next(self._rounds)
        self._keys = [f"{len(self._sizes)}/{number}/{index}" for index in range(len(self._sizes))]
        # Reading a value back waits for a GPU.
        self._buffers[1].zero_()[0].item()
