"""The scheduler's half: looks prompts up, and decides what workers load, save and hand over."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger

from .. import _native
from .._engines.hooks import wrap
from . import _worker
from ._adapters import Adapters
from ._embedded import start_embedded
from ._engine import ask_workers, find_core
from ._events import Events
from ._holds import Holds
from ._idle import IdleSteps
from ._messages import Load, Orders, Prompt, Report, Save, Take
from ._offers import Offers
from ._remote import Prefill, digest, handed_tokens, prefill_of
from ._scope import Scope
from ._settings import Settings
from ._sharing import Hashes
from ._support import NAME_THE_WEIGHTS, Group, refuse
from ._tables import handed_blocks, named_blocks

logger = init_logger("vllm.shardwell")

# An engine with nothing to run would sleep before it asked again, so it may as well wait for a lookup.
_IDLE_PATIENCE = 0.002
# An answer that has lain in the queue for longer is asked for again.
_FRESH_FOR = 1.0
# A slow store must not take the engine's memory. Past this share of the blocks, saves are put off or dropped.
_MOST_HELD = 0.25
# vLLM's readiness probe makes this call, which changes nothing.
_PROBE = "has_incomplete_weight_update"


@dataclass
class _Attempt:
    """A request from its arrival or its last preemption."""

    generation: int
    preemptions: int
    prompt: Prompt | None
    """What was looked up. None if the request cannot use the store."""
    lookup: _native.Lookup | None = None
    stamp: list[bytes] = field(default_factory=list)
    handover_scope: bytes = b""
    began: float = field(default_factory=time.monotonic)
    hit_chunks: int = 0
    overwrite: bool = False
    """Whether the store has chunks from before this engine's last reset, which saves must replace."""
    local_tokens: int | None = None
    is_admitted: bool = False
    may_save: bool = False
    saved_chunks: int | None = None
    watched_chunks: int = 0

    def poll(self, patience: float) -> bool:
        if self.lookup and (answer := self.lookup.poll(patience)):
            (self.hit_chunks, self.overwrite), self.lookup = answer, None
        return self.lookup is None


class Scheduler:
    def __init__(
        self, config: Any, kv_cache_config: Any, settings: Settings, groups: list[Group], chunk: int
    ) -> None:
        self._core = core = find_core() or refuse("a scheduler outside vLLM's EngineCore")
        self._settings, self._groups, self._chunk = settings, groups, chunk
        self._hashes = Hashes(config, chunk, kv_cache_config.hash_block_size)
        # vLLM reads this just after it has made the connector. Its default would fail the request.
        core.vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"

        workers = ask_workers(core, _worker.attach)
        self._workers = len(workers)
        self._address = workers[0].address if settings.is_producer(config.kv_transfer_config) else None
        if self._address:
            ask_workers(
                core, _worker.introduce_workers, [worker.address for worker in workers if worker.names]
            )
        self._is_consumer = settings.is_consumer(config.kv_transfer_config)
        self._stages = list(dict.fromkeys(worker.names for worker in workers if worker.names))
        if not settings.weights_version and (
            hidden := next(filter(None, ask_workers(core, _worker.find_hidden)), None)
        ):
            refuse(f"kernels that hide their weights, as that of {hidden} does, unless {NAME_THE_WEIGHTS}")
        self._embedded, place = None, None
        if not settings.masters:
            self._embedded, place = start_embedded(config, settings, workers)
            ask_workers(core, _worker.join_embedded, place)
        self.store = settings.connect(config.model_config.served_model_name, None, place)
        self.store.count_engine()
        self._announced = b""
        wants_events = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self._events = Events(core, self.store, self._stages, groups, chunk) if wants_events else None
        self._scope = Scope(
            config,
            settings.weights_version,
            next(filter(None, (worker.obstacle for worker in workers)), None),
            lambda: ask_workers(core, _worker.digest_weights),
            self._on_scope,
        )

        self._follows_steps = getattr(config.weight_transfer_config, "backend", None) == "shardwell"
        self._adapters = Adapters()
        self._attempts: weakref.WeakKeyDictionary[Any, _Attempt] = weakref.WeakKeyDictionary()
        self._unsaved: dict[str, Any] = {}
        """The requests that may still have chunks to save."""
        self._loads: list[Load] = []
        self._takes: list[Take] = []
        self._taken: weakref.WeakSet[Any] = weakref.WeakSet()
        """The requests whose prefill engines have been asked, which happens once."""
        self._idle = IdleSteps(core, config)
        wrap(core, "preprocess_add_request", self._on_arrival)
        wrap(core, "collective_rpc", self._on_rpc)
        wrap(core, "add_lora", self._on_adapter)
        wrap(core, "reset_prefix_cache", self._on_local_reset)

    def bind(self, block_pool: Any) -> None:
        self._saves, self._null_block = Holds(block_pool, self._workers), block_pool.null_block.block_id
        self._offers = (
            Offers(self._address, self._groups, block_pool, self._workers) if self._address else None
        )

    def needs_steps(self) -> bool:
        """Workers get their orders, and report what they have finished, only in steps."""
        return bool(self._saves or self._offers or self._takes)

    def take_counts(self) -> dict[str, int]:
        return self.store.take_counts()

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many more tokens can be loaded, or None if that is not known yet."""
        self._scope.settle()
        if lora := request.lora_request:
            self._meet_adapter(lora)
            if self._adapters.is_pending(lora):
                return None
        attempt = self._attempts.get(request)
        if attempt is None or not self._is_current(attempt, request):
            attempt = self._attempts[request] = self._begin(request)
        attempt.local_tokens = local_tokens
        # A request that is asked about again after its admission has had a load fail.
        if attempt.prompt is None or attempt.is_admitted or request.skip_reading_external_kv:
            return 0
        if self._prefill_of(request):
            return max(0, handed_tokens(request) - local_tokens)
        # A load costs two steps, in which a few tokens are as soon computed.
        least = local_tokens + self._chunk // 2
        if len(attempt.prompt.hashes) * self._chunk < least:
            return 0
        if not attempt.poll(0 if self._core.scheduler.running else _IDLE_PATIENCE):
            return None
        hit_tokens = attempt.hit_chunks * self._chunk
        return hit_tokens - local_tokens if hit_tokens >= least else 0

    def admit(self, request: Any, blocks: Any, tokens_to_load: int) -> None:
        attempt = self._attempts.get(request)
        if attempt is None or attempt.prompt is None:
            return
        local_tokens = attempt.local_tokens or 0
        if tokens_to_load and (prefill := self._prefill_of(request)):
            end = local_tokens + tokens_to_load
            tables = handed_blocks(self._groups, blocks.get_block_ids(), self._null_block, local_tokens, end)
            self._takes.append(
                Take(request.request_id, prefill, digest(request, attempt.handover_scope), tables)
            )
            self._taken.add(request)
            # The prefill engine saves the prompt.
            attempt.saved_chunks, tokens_to_load = request.num_prompt_tokens // self._chunk, 0
            attempt.is_admitted = attempt.may_save = True
        self._decline(request)
        if not attempt.is_admitted:
            self.store.count_request(tokens_to_load, request.num_tokens - local_tokens - tokens_to_load)
            attempt.is_admitted = attempt.may_save = True
        if local_tokens and self._scope.has_stale_blocks:
            attempt.may_save = False
        if attempt.may_save:
            self._unsaved[request.request_id] = request
            if self._offers is not None:
                self._offers.admit(request, attempt.handover_scope, attempt.generation)
        if tokens_to_load:
            end = local_tokens + tokens_to_load
            prompt = Prompt(attempt.prompt.scope, attempt.prompt.hashes[: -(-end // self._chunk)])
            tables = self._tables(blocks.get_block_ids(), local_tokens, end, len(prompt.hashes))
            self._loads.append(Load(request.request_id, prompt, tables))

    def orders(self, step: Any) -> Orders:
        orders, self._loads, self._takes = Orders(self._loads, takes=self._takes), [], []
        loading = [load.request_id for load in orders.loads]
        loading += [take.request_id for take in orders.takes if take.tables]
        orders.is_idle = self._idle.begin_step(loading, step.total_num_scheduled_tokens)
        if step.total_num_scheduled_tokens or loading:
            self._scope.settle()
            self._scope.has_local_blocks = True
        if self._offers is not None:
            self._offers.plan(step, self._scope.generation, orders)
        for request in [
            request for name, request in self._unsaved.items() if name in step.num_scheduled_tokens
        ]:
            self._plan_saves(request, step, orders)
        return orders

    def hear(self, finished_loads: set[str] | None, report: Report | None) -> None:
        self._idle.note_finished(finished_loads or set())
        if report:
            self._saves.hear(report.finished_saves)
            if self._offers is not None:
                self._offers.holds.hear(report.finished_parts)
            self._scope.is_in_doubt |= report.were_weights_loaded

    def forget(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the request's answer."""
        self._decline(request)
        self._attempts.pop(request, None)
        self._unsaved.pop(request.request_id, None)
        return None if self._offers is None else self._offers.finish(request)

    def reset(self) -> None:
        self._release_blocks()
        self.store.reset()
        self._retract_events()
        self._scope.generation += 1

    def close(self) -> None:
        if self._events:
            self._events.close()
        self._adapters.close()
        self.store.close()
        if self._embedded:
            self._embedded.close()

    def _begin(self, request: Any) -> _Attempt:
        generation, lora = self._scope.generation, request.lora_request
        if (adapter := self._adapters.digest(lora) if lora else b"") is None:
            return _Attempt(generation, request.num_preemptions, None)
        scope = self._scope.value + adapter
        # vLLM always computes the last token.
        prompt = Prompt(scope, self._hashes.of(request, (request.num_tokens - 1) // self._chunk))
        is_wanted = prompt.hashes and not self._prefill_of(request)
        lookup = self.store.lookup(self._stages, prompt) if is_wanted else None
        stamp = self._hashes.stamp(request, len(prompt.hashes))
        return _Attempt(generation, request.num_preemptions, prompt, lookup, stamp, self._scope.own + adapter)

    def _prefill_of(self, request: Any) -> Prefill | None:
        return prefill_of(request) if self._is_consumer and request not in self._taken else None

    def _decline(self, request: Any) -> None:
        """Lets the request's prefill engine free its blocks, unless they are being taken."""
        if prefill := self._prefill_of(request):
            self._takes.append(Take(request.request_id, prefill, b"", []))
            self._taken.add(request)

    def _is_current(self, attempt: _Attempt, request: Any) -> bool:
        if (attempt.generation, attempt.preemptions) != (self._scope.generation, request.num_preemptions):
            return False
        if attempt.local_tokens is None and time.monotonic() > attempt.began + _FRESH_FOR:
            return False
        # A streaming request's tokens can change.
        return attempt.prompt is None or attempt.stamp == self._hashes.stamp(
            request, len(attempt.prompt.hashes)
        )

    def _tables(self, blocks: Any, first_token: int, end_token: int, chunks: int) -> list[list[int]]:
        """Block tables of `chunks` chunks that name only the blocks of a range of tokens."""
        tables = []
        for group, table in zip(self._groups, blocks, strict=True):
            named = named_blocks(group, table, self._null_block, first_token, end_token)
            tables.append(named + [-1] * (chunks * self._chunk // group.block_tokens - len(named)))
        return tables

    def _plan_saves(self, request: Any, step: Any, orders: Orders) -> None:
        attempt, name = self._attempts[request], request.request_id
        is_shared = not request.lora_request or self._adapters.digest(request.lora_request) is not None
        if (
            attempt.prompt is None
            or attempt.generation != self._scope.generation
            or not attempt.may_save
            or not is_shared
        ):
            del self._unsaved[name]
            return
        if attempt.saved_chunks is None:
            attempt.poll(0)
            # After a failed load, fewer tokens are computed than the lookup found.
            attempt.saved_chunks = min(attempt.hit_chunks, request.num_computed_tokens // self._chunk)
        wanted = request.num_tokens if self._settings.save_decoded else request.num_prompt_tokens
        computed = min(wanted, request.num_computed_tokens + step.num_scheduled_tokens[name])
        chunks = min(computed // self._chunk, self._hashes.count(request))
        if self._events and chunks > attempt.watched_chunks:
            self._events.watch(request, Prompt(attempt.prompt.scope, self._hashes.of(request, chunks)))
            attempt.watched_chunks = chunks
        states = step.kv_connector_block_state.boundary_state_offloads.get(name, ())
        if (chunks > attempt.saved_chunks or states) and self._saves.share() < _MOST_HELD:
            # A recurrent group's table changes as the request goes on, so vLLM names the states to keep.
            blocks = step.kv_connector_block_state.get_block_ids(name)
            blocks = [
                [] if group.is_recurrent else table for group, table in zip(self._groups, blocks, strict=True)
            ]
            tables = self._tables(
                blocks, min(chunks, attempt.saved_chunks) * self._chunk, chunks * self._chunk, chunks
            )
            for group, block, tokens in states:
                if tokens % self._chunk == 0 and 0 < tokens <= chunks * self._chunk:
                    tables[group][tokens // self._groups[group].block_tokens - 1] = block
            prompt = Prompt(attempt.prompt.scope, self._hashes.of(request, chunks))
            orders.saves.append(Save(self._saves.begin(tables), prompt, tables, attempt.overwrite))
            attempt.saved_chunks = max(chunks, attempt.saved_chunks)
        if (
            not self._settings.save_decoded
            and computed == wanted
            and attempt.saved_chunks >= wanted // self._chunk
        ):
            del self._unsaved[name]

    def _release_blocks(self) -> None:
        if self._saves:
            ask_workers(self._core, _worker.finish_saves, self._saves.next_number)
            self._saves.release_all()
        if self._offers is not None and self._offers.holds:
            ask_workers(self._core, _worker.withdraw_parts, self._offers.holds.next_number)
            self._offers.forget_all()

    def _retract_events(self) -> None:
        if self._events:
            self._events.clear()

    def _on_scope(self, scope: bytes) -> None:
        self.store.describe(self._stages, scope if self._hashes.follow_from_tokens else None, self._chunk)
        if scope != self._announced:
            self._announced = scope
            self._retract_events()

    def _meet_adapter(self, lora: Any) -> None:
        if self._adapters.meet(lora):
            self._scope.note_stale_blocks()

    def _on_arrival(self, preprocess: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """This runs on vLLM's input thread, so the answer is usually there when the scheduler first asks."""
        request, wave = preprocess(*args, **kwargs)
        if not self._scope.is_in_doubt and not request.lora_request:
            self._attempts[request] = self._begin(request)
        return request, wave

    def _on_rpc(self, call: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
        """Every way to update weights from outside the workers is such a call."""
        self._scope.is_in_doubt |= method != _PROBE
        result = call(method, *args, **kwargs)
        if method == "finish_weight_update" and self._follows_steps:
            self._forget_old_step()
        return result

    def _forget_old_step(self) -> None:
        """vLLM leaves its own cache to the caller, and lets running requests go on from the old step's KV."""
        try:
            self._core.reset_prefix_cache(reset_running_requests=True)
        except RuntimeError as refusal:
            logger.warning("Requests whose KV is on its way may go on from that of the old step: %s", refusal)
            pool = self._core.scheduler.kv_cache_manager.block_pool
            pool.evict_blocks(set(range(len(pool.blocks))))

    def _on_adapter(self, add: Callable[..., Any], lora_request: Any) -> Any:
        self._meet_adapter(lora_request)
        return add(lora_request)

    def _on_local_reset(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """Whoever changes weights by other means has to reset vLLM's own cache, so that is a sign too."""
        # vLLM refuses while any block is held.
        self._release_blocks()
        self._scope.is_in_doubt = True
        is_reset = reset(*args, **kwargs)
        if is_reset:
            self._scope.note_local_reset()
            # vLLM has told routers to forget all of this engine's tiers.
            self._retract_events()
        # This caller waits for the digest, so that no request does. A sleeping engine has no weights.
        if not self._core.is_sleeping():
            self._scope.settle()
        return is_reset
