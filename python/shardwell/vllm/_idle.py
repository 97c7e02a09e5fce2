"""Wakes an engine that has nothing to run as soon as a load ends.

vLLM sleeps for a millisecond after each step that ran nothing, and a finished load takes up to three such
steps to reach the scheduler. So while the engine only waits for loads, the workers wait on them in its place.
"""

from collections.abc import Callable, Iterable
from typing import Any

from .._engines.hooks import wrap


class IdleSteps:
    def __init__(self, core: Any, config: Any) -> None:
        self._core = core
        self._loading: set[str] = set()
        self._is_idle = False
        self._is_data_parallel = config.parallel_config.data_parallel_size > 1
        wrap(core, "step", self._on_step)
        wrap(core, "step_with_batch_queue", self._on_step)

    def begin_step(self, new_loads: Iterable[str], tokens: int) -> bool:
        """Takes the ids of the requests that begin to load, and returns whether the workers are to wait."""
        self._loading.update(new_loads)
        has_work = tokens or self._core.scheduler.running
        # These engines do more than skip their sleep when a step says that it ran the model.
        needs_the_truth = self._is_data_parallel or self._core.check_for_draft_tokens
        self._is_idle = bool(self._loading) and not has_work and not needs_the_truth
        return self._is_idle

    def note_finished(self, request_ids: set[str]) -> None:
        self._loading -= request_ids

    def _on_step(self, step: Callable[[], tuple[Any, bool]]) -> tuple[Any, bool]:
        self._is_idle = False
        outputs, ran_model = step()
        return outputs, ran_model or self._is_idle
