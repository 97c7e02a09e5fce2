"""The hand-over below vLLM's connector. `interop/test_connector_split.py` has it in whole engines."""

import random

import numpy as np
import pytest

from cluster import wait_for
from shardwell import IncompatibleError, IncompleteError, StaleError, UnavailableError, _native
from shardwell._views import view_of

BLOCKS, SLOTS, HEADS, WIDTH, LAYERS = 24, 4, 4, 16, 3
KV = np.random.default_rng(0).integers(1, 256, (LAYERS, 10, SLOTS, HEADS, WIDTH), "uint8")


class Worker:
    def __init__(self, rank, ranks, is_producer, layers, heads_first, patience):
        shares = min(ranks, HEADS)
        share, heads = rank * shares // ranks, HEADS // shares
        self.layers, self.heads = layers, slice(share * heads, (share + 1) * heads)
        page = (heads, SLOTS) if heads_first else (SLOTS, heads)
        memory = np.zeros((len(layers), BLOCKS, *page, WIDTH), "uint8")
        self.pages = memory.swapaxes(2, 3) if heads_first else memory
        self.endpoint = _native.Endpoint("127.0.0.1:0", 30)
        places = [
            (f"layer {layer}", 0, 0, at * memory.strides[0], self.pages.shape[1:], self.pages.strides[1:])
            for at, layer in enumerate(layers)
        ]
        self.cache = _native.PagedCache(
            self.endpoint, [view_of(memory)], places, (share, shares), is_producer
        )
        if is_producer:
            self.producer = _native.Producer(self.endpoint, patience)
            self.producer.set_cache(self.cache)

    def offer(self, table, first, end):
        self.pages[:, table[first:end]] = KV[self.layers, first:end][:, :, :, self.heads]
        digest = None if first else b"digest"
        return self.producer.offer("request", digest, [[-1] * first + table[first:end]], end == len(table))

    def has(self, table, layer):
        return (self.pages[self.layers.index(layer), table] == KV[layer][:, :, self.heads]).all()


def engine(ranks, is_producer, stages=([0, 1, 2],), heads_first=False, patience=60):
    workers = [
        Worker(rank, ranks, is_producer, layers, heads_first, patience)
        for layers in stages
        for rank in range(ranks)
    ]
    if is_producer:
        workers[0].producer.set_workers([worker.endpoint.address() for worker in workers])
    return workers


def take(prefill, decode, table, digest=b"digest", is_due=False, patience=60):
    wanted = prefill[0].endpoint.address(), "request", digest, [table], is_due
    return [
        _native.take_handover(worker.endpoint, worker.cache, wanted, (reader, len(decode)), patience)
        for reader, worker in enumerate(decode)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_any_two_engines_hand_over_in_parts_and_then_free_their_blocks(seed):
    rng, stages = random.Random(seed), [([0, 1, 2],), ([0], [1, 2]), ([0, 1], [2])]
    prefill, decode = (
        engine(rng.choice([1, 2, 4, 8]), role, rng.choice(stages), rng.random() < 0.5)
        for role in (True, False)
    )
    theirs, ours = (rng.sample(range(BLOCKS), 10) if seed % 2 else [*range(at, at + 10)] for at in (3, 9))
    transfers, parts = take(prefill, decode, ours), []
    for first, end in [(0, 4), (4, 10)]:
        for worker in prefill:
            parts.append(worker.offer(theirs, first, end))
            worker.producer.computed(parts[-1:], None, None)
    for worker, transfer in zip(decode, transfers, strict=True):
        transfer.wait()
        assert all(worker.has(ours, layer) for layer in worker.layers)
        assert not np.delete(worker.pages, ours, axis=1).any()
    wait_for(lambda: all(part.is_over() for part in parts), "every offer has ended", 20)


@pytest.fixture
def offered():
    """One worker on each side, and an offer of which only the first layer is computed and taken."""
    (prefill,), (decode,), table = engine(1, True), engine(1, False), [*range(10)]
    part = prefill.offer(table, 0, 10)
    (transfer,) = take([prefill], [decode], table)
    prefill.producer.computed([part], 0, None)
    wait_for(lambda: decode.has(table, 0), "the first layer has arrived")
    assert not decode.pages[1:].any() and not transfer.is_done() and not part.is_over()
    yield prefill, part, transfer
    decode.endpoint.close()


def test_a_layer_is_taken_while_later_ones_are_computed(offered):
    prefill, part, transfer = offered
    prefill.producer.computed([part], None, None)
    transfer.wait()
    assert part.is_over()


@pytest.mark.parametrize(
    "fault",
    [
        lambda prefill: prefill.producer.withdraw("request"),
        lambda prefill: prefill.producer.set_cache(None),
        lambda prefill: prefill.offer([*range(10)], 0, 10),
        lambda prefill: prefill.endpoint.close(),
    ],
)
def test_a_hand_over_fails_when_its_offer_ends(offered, fault):
    prefill, _, transfer = offered
    fault(prefill)
    with pytest.raises((StaleError, UnavailableError)):
        transfer.wait()


def test_a_cancelled_hand_over_frees_the_prefill_engines_blocks(offered):
    _, part, transfer = offered
    transfer.cancel()
    wait_for(lambda: transfer.is_done() and part.is_over(), "both sides have ended", 20)


def test_what_does_not_match_is_not_taken():
    (prefill,), decode, table = engine(1, True), engine(1, False), [*range(10)]
    with pytest.raises(UnavailableError, match="computed nothing"):
        take([prefill], decode, table, patience=0.01)[0].wait()
    for error, workers, options in [
        (IncompatibleError, decode, {"table": table, "digest": b"other"}),
        (IncompatibleError, engine(1, False, stages=([7],)), {"table": table}),
        (IncompleteError, decode, {"table": [-1] * 10 + [11]}),
    ]:
        (prefill,) = engine(1, True)
        prefill.producer.computed([prefill.offer(table, 0, 10)], None, None)
        with pytest.raises(error):
            take([prefill], workers, **options)[0].wait()
    assert not decode[0].pages.any()


def test_an_offer_that_nobody_takes_expires_and_one_that_was_declined_ends_at_once():
    (prefill,), decode, table = engine(1, True, patience=0.05), engine(1, False), [*range(10)]
    wait_for(prefill.offer(table, 0, 10).is_over, "it has expired")
    with pytest.raises(StaleError):
        take([prefill], decode, table, is_due=True)[0].wait()

    (prefill,), decode = engine(1, True, patience=3600), engine(2, False)
    for transfer in take([prefill], decode, []):
        transfer.wait()
    wait_for(prefill.offer(table, 0, 10).is_over, "it has ended")
