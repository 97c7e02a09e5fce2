"""What engines' connectors stand on, without an engine."""

import os
import signal

import numpy as np
import pytest

import shardwell
from cluster import freeze, run, wait_for
from shardwell import _native
from shardwell._views import view_of
from shardwell.vllm._settings import Settings

PROMPT, BLOCKS = (b"weights", [b"a", b"b", b"c"]), [[0, 1, 2, 3, 4, 5]]


class Rank:
    def __init__(self, masters, stage="stage", rank=0, ranks=1, **settings):
        self.pages = np.random.rand(12, 4, 2, 8)
        options = ["NL_X_NB_BS_NH_HS"], 8, 1, [], rank, ranks
        self.cache = _native.KvCache(stage, [[view_of(self.pages, writable=True)]], options)
        self.store = Settings(masters, **{"timeout": 30} | settings).connect("model", None)

    def lookup(self, *others, prompt=PROMPT):
        return self.store.lookup([_native.kv_names(rank.cache) for rank in (self, *others)], prompt).poll(60)

    def save(self, tables=BLOCKS, overwrite=False):
        return finished(self.store.save(self.cache, PROMPT, tables, overwrite, None))

    def load(self, tables):
        return finished(self.store.load(self.cache, PROMPT, tables))


def finished(job):
    job.wait()
    return [type(result) if isinstance(result, Exception) else result for result in job.results()]


def test_a_prefix_needs_every_rank_of_every_stage_and_the_same_scope(make_cluster):
    masters = make_cluster(nodes="a").masters
    first, second = Rank(masters, ranks=2), Rank(masters, rank=1, ranks=2)
    later = Rank(masters, "later stage")
    assert first.save() == later.save() == [1024] * 3 and first.save() == [0] * 3
    assert first.lookup() == (0, False)
    assert second.save([[0, 1, 2, 3, -1, -1]]) == [1024, 1024, 0]
    assert [later.lookup(), later.lookup(first)] == [(3, False), (2, False)]
    assert later.lookup(prompt=(b"other weights", PROMPT[1])) == (0, False)

    assert second.load([[-1, -1, 6, 7, 8, 9]]) == [0, 1024, shardwell.IncompleteError]
    assert (second.pages[6:8] == second.pages[2:4]).all()


def test_a_reset_hides_old_chunks_from_one_engine_until_they_are_saved_again(make_cluster):
    cluster = make_cluster(nodes="a")
    engine, other = Rank(cluster.masters), Rank(cluster.masters)
    engine.save()
    engine.store.reset()
    assert (engine.lookup(), other.lookup(), len(cluster.observer.list())) == ((0, True), (3, False), 3)
    assert engine.save([[0, 1, -1, -1, -1, -1]], overwrite=True) == [1024, 0, 0]
    assert (engine.lookup(), other.lookup()) == ((1, True), (3, False))


@pytest.mark.parametrize("server", ["master", "node"])
def test_after_one_timeout_calls_fail_at_once_until_the_store_is_back(make_cluster, server):
    cluster = make_cluster(nodes=["node"])
    engine, process = Rank(cluster.masters, transport="tcp", timeout=2), cluster.processes.get(server)
    process = process or cluster.processes[cluster.masters]
    engine.save()
    freeze(process)
    assert engine.load([[6, 7, 8, 9, 10, 11]]) == [shardwell.UnavailableError] * 3
    # It has not even been queued.
    assert engine.store.load(engine.cache, PROMPT, BLOCKS).is_done()
    wait_for(lambda: engine.lookup() == (0, False), "the chunks count as missing")
    process.send_signal(signal.SIGCONT)
    wait_for(lambda: engine.load([[6, 7, 8, 9, 10, 11]]) == [1024] * 3, "loads work again")
    assert (engine.pages[6:] == engine.pages[:6]).all() and engine.store.take_counts()["failed_loads"] >= 2


def test_an_embedded_store_serves_only_those_with_its_secret():
    embedded = _native.EmbeddedStore(1 << 20, None, None, "its-own-secret-word")
    with pytest.raises(shardwell.AccessDeniedError):
        Settings(embedded.address()).connect("model", None)
    with shardwell.connect(embedded.address(), token="its-own-secret-word") as store:
        assert store.put("key", b"value")
    embedded.close()


def test_settings_as_people_type_them_mean_the_same(monkeypatch):
    monkeypatch.setenv("SHARDWELL_MASTERS", " ")
    clean = Settings(memory=4 << 30, disk="/d", disk_size=1 << 40, chunk=64, timeout=2.5, save_decoded=True)
    typed = {" Memory": "4 GiB", "DISK": "/d ", "disk-size": 1 << 40, "chunk": "64", "timeout": "2.5"}
    assert Settings.parse(typed | {"save_decoded": "Yes", "namespace": None}) == clean
    assert Settings.parse({"masters": ["a:1", " b:2"]}).masters == "a:1,b:2"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"size": 1}, "no setting 'size'"),
        ({"chunk": 1, "Chunk": 2}, "twice"),
        ({"chunk": 0}, "at least 1"),
        ({"chunk": 1.5}, "chunk cannot be 1.5"),
        ({"memory": "lots"}, "memory cannot be 'lots'"),
        ({"save_decoded": "maybe"}, "neither true nor false"),
        ({"disk_size": "1gb"}, "needs a disk"),
        ({"masters": "a:1", "disk": "/d"}, "embedded store"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(shardwell.InvalidArgumentError, match=cause):
        Settings.parse(settings)


def test_the_wait_for_bare_addresses_is_a_variable_and_a_flag_of_run(monkeypatch):
    show = ["--", "printenv", "SHARDWELL_GPU_WAIT"]
    assert (
        run("run", "--gpu-wait", "Stream", *show, env=os.environ | {"SHARDWELL_GPU_WAIT": "device"}).stdout
        == "stream\n"
    )
    assert "neither device nor stream" in run("run", "--gpu-wait", "never", *show).stderr
    monkeypatch.setenv("SHARDWELL_GPU_WAIT", "never")
    with pytest.raises(shardwell.InvalidArgumentError, match="SHARDWELL_GPU_WAIT"):
        shardwell.open("1MiB")
