"""The saves that workers have not finished, and the blocks that they hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._messages import Prompt, Save

# A slow store must not take the engine's memory. Past this share of the blocks, saves are put off or dropped.
_MOST_HELD = 0.25


@dataclass
class _Unfinished:
    blocks: list[Any]
    workers: int


class Saves:
    """A save holds its blocks as a request would, so they outlast preemption, aborts and a sliding window."""

    def __init__(self, block_pool: Any, workers: int) -> None:
        self._pool, self._workers = block_pool, workers
        self._unfinished: dict[int, _Unfinished] = {}
        self._held = 0
        self.next_number = 0

    def __bool__(self) -> bool:
        return bool(self._unfinished)

    def has_room(self) -> bool:
        return bool(self._held < _MOST_HELD * self._pool.num_gpu_blocks)

    def begin(self, prompt: Prompt, tables: list[list[int]], overwrite: bool) -> Save:
        blocks = [self._pool.blocks[block] for table in tables for block in table if block >= 0]
        self._pool.touch(blocks)
        self._held += len(blocks)
        self._unfinished[self.next_number] = _Unfinished(blocks, self._workers)
        self.next_number += 1
        return Save(self.next_number - 1, prompt, tables, overwrite)

    def hear(self, finished: Mapping[int, int]) -> None:
        for number, workers in finished.items():
            if save := self._unfinished.get(number):
                save.workers -= workers
                if save.workers <= 0:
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
