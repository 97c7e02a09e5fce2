"""The blocks that are held for saves or hand-overs which workers have not finished."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class _Unfinished:
    blocks: list[Any]
    workers: int


class Holds:
    """Blocks are held like a request's, so they outlast preemption, aborts and a sliding window."""

    def __init__(self, block_pool: Any, workers: int) -> None:
        self._pool, self._workers = block_pool, workers
        self._unfinished: dict[int, _Unfinished] = {}
        self._held = 0
        self.next_number = 0

    def __bool__(self) -> bool:
        return bool(self._unfinished)

    def share(self) -> float:
        """How much of the engine's cache they are."""
        return float(self._held / self._pool.num_gpu_blocks)

    def begin(self, tables: list[list[int]]) -> int:
        """Returns the number by which workers report its end."""
        blocks = [self._pool.blocks[block] for table in tables for block in table if block >= 0]
        self._pool.touch(blocks)
        self._held += len(blocks)
        self._unfinished[self.next_number] = _Unfinished(blocks, self._workers)
        self.next_number += 1
        return self.next_number - 1

    def hear(self, finished: Mapping[int, int]) -> None:
        for number, workers in finished.items():
            if hold := self._unfinished.get(number):
                hold.workers -= workers
                if hold.workers <= 0:
                    self._release(number)

    def release_all(self) -> None:
        """No worker may be reading any more."""
        for number in reversed(list(self._unfinished)):
            self._release(number)

    def _release(self, number: int) -> None:
        blocks = self._unfinished.pop(number).blocks
        self._held -= len(blocks)
        # vLLM evicts in the order of freeing, and a prefix is of no use without its head.
        self._pool.free_blocks(reversed(blocks))
