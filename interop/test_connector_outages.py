"""A cache never fails a request, and never makes each one wait."""

import shutil
import signal

import pytest

from cluster import freeze, wait_for
from vllm_engine import CACHED, LENGTH, make_model, prompt


def until_it_hits(engine):
    wait_for(lambda: engine.ask(engine.saved()) == CACHED, "the engine uses the store again")


@pytest.mark.parametrize("fault", ["killed", "frozen"])
@pytest.mark.parametrize("server", ["node", "master"])
def test_requests_are_computed_during_an_outage_and_hit_after_it(start, folder, cluster, server, fault):
    # Shared memory would stay readable without its node.
    engine = start(make_model(folder), settings={"transport": "tcp"})
    stored, name = [engine.saved() for _ in range(5)], "node" if server == "node" else cluster.masters
    cluster.kill(name) if fault == "killed" else freeze(cluster.processes[name])

    assert [engine.ask(tokens) for tokens in [*stored, *(prompt() for _ in range(20))]][1:] == [0] * 24
    # Each call that waited out its limit would have taken half a second or more.
    assert engine.count("lookup_seconds") + engine.count("load_seconds") < 5

    if fault == "frozen":
        cluster.processes[name].send_signal(signal.SIGCONT)
    elif server == "node":
        cluster.start_node("again", "256MiB")
    else:
        cluster.start_master(name)
    until_it_hits(engine)


def test_an_engine_starts_without_its_cluster_and_joins_it_later(start, folder, cluster):
    cluster.kill(cluster.masters)
    engine = start(make_model(folder))
    assert engine.ask(engine.saved()) == 0
    cluster.start_master(cluster.masters)
    until_it_hits(engine)


def test_an_engine_that_was_reset_uses_a_cluster_that_began_again_from_nothing(start, folder, cluster):
    engine = start(make_model(folder))
    cluster.observer.put("advances the versions", bytes(200 << 20))
    engine.call(lambda llm: llm.reset_prefix_cache(reset_connector=True))
    until_it_hits(engine)
    cluster.kill(cluster.masters)
    cluster.kill("node")
    shutil.rmtree(cluster.data_dir(cluster.masters))
    cluster.start_master(cluster.masters)
    cluster.observer = cluster.connect()
    cluster.start_node("new", "256MiB")
    tokens = prompt()
    wait_for(lambda: engine.ask(engine.saved(tokens)) == CACHED, "the engine uses the new cluster")


def test_a_full_store_still_serves_what_it_has(start, folder, cluster):
    engine = start(make_model(folder))
    tokens = engine.saved()
    with cluster.observer.lease(cluster.observer.list(), 600):
        free = wait_for(lambda: cluster.used() and (256 << 20) - cluster.used(), "the node reports")
        cluster.observer.put("filler", bytes(free - (64 << 10)), pin="hard")
        assert [engine.ask(engine.saved()) for _ in range(3)] == [0] * 3 and engine.count("failed_saves")
        assert engine.ask(tokens) == CACHED
    cluster.observer.remove("filler")
    until_it_hits(engine)


@pytest.mark.parametrize("model", [{}, {"kind": "mistral", "sliding_window": 100}], ids=["full", "window"])
def test_a_load_that_fails_in_the_middle_is_computed(start, folder, cluster, model):
    engine = start(make_model(folder, **model), environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    head = engine.saved(prompt(200))
    first_keys = cluster.observer.list()
    tokens, masters = engine.saved(head + prompt(LENGTH - 200)), cluster.masters
    [last_key] = set(cluster.observer.list()) - set(first_keys)

    def evict_between_lookup_and_load(llm):
        import shardwell
        from shardwell._engines.hooks import wrap
        from shardwell.vllm._worker import Worker

        def start_loads(start, orders):
            if orders.loads:
                shardwell.connect(masters).remove(last_key)
            start(orders)

        wrap(Worker.current, "start_loads", start_loads)

    engine.call(evict_between_lookup_and_load)
    engine.ask(tokens)
    assert engine.count("failed_loads") == 1
    engine.forget()
    assert last_key in cluster.observer.list()
