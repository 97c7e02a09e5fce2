"""What SGLang's plug-ins stand on, without SGLang."""

import sys
from types import SimpleNamespace

import pytest
import torch

import shardwell
from shardwell import _native
from shardwell._engines.hooks import after_import
from shardwell.sglang._client import Client, Settings, whole_pages
from shardwell.sglang._engine import EngineScope
from shardwell.sglang._pools import Pages
from shardwell.sglang._scope import named_scope

PAGE, NAME = 4, _native.SHARED_MODEL_PREFIX + "model"
TOKENS = list(range(8 * PAGE))
KEYS = [digest.hex() for digest in _native.chunk_hashes(_native.pack_tokens(TOKENS), b"", PAGE)]
SLOTS = torch.arange(len(TOKENS))


def make_rank(masters, heads=2, rank=0, ranks=1, copies=1, version=NAME):
    scope = named_scope("model", torch.float32, version, rank, ranks)
    scope.copies = copies
    pages = Pages([[torch.randn(9, PAGE, heads, 8) for _ in range(2)] for _ in range(3)])
    return Client(Settings(masters, timeout=30), scope, pages, copies)


def contents(client):
    return torch.stack([torch.stack(layer) for layer in client.pages.layers])[:, :, :8]


def save(client):
    return whole_pages(client.save(KEYS, SLOTS, NAME.encode()), len(KEYS))


def test_ranks_with_the_same_heads_take_turns_and_one_rank_loads_all_by_layer(make_cluster):
    cluster = make_cluster(nodes="a")
    ranks, whole = (
        [make_rank(cluster.masters, 1, rank, 4, 2) for rank in range(4)],
        make_rank(cluster.masters),
    )
    for rank, twin in (ranks[:2], ranks[2:]):
        for layer, other in zip(rank.pages.layers, twin.pages.layers, strict=True):
            torch._foreach_copy_(other, layer)
    assert [save(rank) for rank in ranks[:3]] == [8] * 3 and whole.lookup(KEYS) < 8
    assert save(ranks[3]) == whole.lookup(KEYS) == 8
    assert make_rank(cluster.masters, version="other weights").lookup(KEYS) == 0

    job = whole.load(KEYS, SLOTS, by_layer=True)
    assert (whole_pages(job, 8), job.layers_loaded()) == (8, 3)
    assert torch.equal(contents(whole), torch.cat([contents(ranks[0]), contents(ranks[2])], dim=4))
    job = whole.load([*KEYS[:7], "00" * 32], SLOTS, by_layer=True)
    assert (whole_pages(job, 8), job.layers_loaded()) == (7, 0)
    with pytest.raises(shardwell.InvalidArgumentError, match="whole pages"):
        whole.load(KEYS, SLOTS + 1)


def test_a_clear_hides_pages_from_one_engine_until_it_saves_them_again(make_cluster):
    cluster = make_cluster(nodes="a")
    engine, other = make_rank(cluster.masters), make_rank(cluster.masters)
    save(engine)
    engine.clear()
    assert (engine.lookup(KEYS), other.lookup(KEYS)) == (0, 8)
    assert save(engine) == engine.lookup(KEYS) == 8


def test_an_engine_saves_only_while_its_own_cache_is_of_its_present_weights():
    def process(request):
        assert (scope.value, scope.saving) == (None, None)
        model.weights, scheduler.weight_updater._session = request.weights, request.session
        scheduler.flush_cache(request.flush)

    def after(kind, weights, session=None, flush=False):
        scheduler.forward_ct += 1
        scheduler._process_input_request(
            type(kind, (), {"weights": weights, "session": session, "flush": flush})()
        )
        return scope.value, scope.saving

    updater = SimpleNamespace(_session=None, offload_tags=set())
    scheduler = SimpleNamespace(
        forward_ct=0,
        weight_updater=updater,
        _process_input_request=process,
        flush_cache=lambda is_idle: is_idle,
    )
    model = SimpleNamespace(obstacle=None, weights=b"old", identify=lambda *_: model.weights)
    scope = EngineScope(scheduler, model, "model", "", 0, 1, None)
    assert after("CheckWeightsReqInput", b"old") == (b"old", b"old")
    assert after("UpdateWeightFromDiskReqInput", b"new", flush=True) == (b"new", b"new")
    assert after("UpdateWeightsFromIPCReqInput", b"newer") == (b"newer", None)
    assert after("FlushCacheReqInput", b"newer") == (b"newer", None)
    assert after("FlushCacheReqInput", b"newer", flush=True) == (b"newer", b"newer")
    # A step ran on half-updated weights, although they end up as they were.
    assert after("BeginWeightUpdateReqInput", b"half", session=object()) == (None, None)
    assert after("EndWeightUpdateReqInput", b"newer") == (b"newer", None)


def test_an_action_waits_for_its_modules_import(tmp_path, monkeypatch):
    (tmp_path / "a_late_module.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for calls in (0, 2):
        after_import("a_late_module", lambda: seen.append(sys.modules["a_late_module"].READY))
        assert len(seen) == calls
        __import__("a_late_module")
    assert seen == [True, True]
