"""Paged KV caches on a GPU, and nodes that lend GPU memory."""

import random
import signal

import pytest
import torch

import shardwell
from cluster import holders, wait_for
from paged import check_random_handover
from shardwell import KVCache
from tensors import random_bits, same_bits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_any_format_and_parallel_size_loads_what_any_other_saved(store):
    for seed in range(60):
        check_random_handover(store, random.Random(seed), f"model {seed}", "cuda", 6 if seed % 5 else 1024)


def test_background_calls_follow_earlier_work_and_not_later_work():
    tokens, blocks, layers = (
        range(16),
        range(4),
        [torch.zeros(2, 4, 4, 2, 64, device="cuda") for _ in range(3)],
    )
    with shardwell.open("16MiB") as store:
        cache = KVCache(store, "m", layers, chunk=16)
        cache.start_save(range(1, 17), blocks).result()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for salt, save in [("a", cache.save), ("b", lambda *a, **k: cache.start_save(*a, **k).result())]:
                torch.cuda._sleep(200_000_000)
                torch._foreach_add_(layers, 1)
                save(tokens, blocks, salt=salt)
            torch.cuda._sleep(200_000_000)
            torch._foreach_add_(layers, 7)
            load = cache.start_load(tokens, blocks, salt="b")
            torch.cuda._sleep(6_000_000_000)
            load.wait()
            assert not torch.cuda.current_stream().query()
            assert all((layer == 2).all() for layer in layers)
            torch.cuda._sleep(200_000_000)
            torch._foreach_add_(layers, 7)
            cache.load(tokens, blocks, salt="a")
            assert all((layer == 1).all() for layer in layers)


@pytest.fixture
def lending(make_cluster):
    cluster = make_cluster()
    cluster.start_node("a", "256MiB", "--gpu-memory", "64MiB")
    wait_for(lambda: len(cluster.nodes()) == 2, "its GPU joins")
    return cluster


def test_gpu_memory_is_read_device_to_device_or_else_over_tcp(lending):
    store, tensor = lending.connect(), random_bits((1024, 2048), device="cuda")
    store.put_tensor("near", tensor.T, tier="gpu")
    store.put_tensor("plain", tensor)
    assert (holders(store, "near"), holders(store, "plain")) == (["a/gpu0"], ["a"])
    assert same_bits(store.get_tensor("near", out=torch.empty(2048, 1024, device="cuda")), tensor.T)
    assert store.traffic() == shardwell.Traffic(tensor.nbytes, 2 * tensor.nbytes, 0, 0, 0, 0, 0)
    store.put_tensor("from host", tensor.cpu(), tier="gpu")
    assert same_bits(store.get_tensor("near"), tensor.T)
    assert same_bits(store.get_tensor("from host", out=torch.empty_like(tensor)), tensor)
    assert store.traffic().tcp_read == store.traffic().tcp_written == tensor.nbytes
    with pytest.raises(shardwell.NoSpaceError):
        store.put("twice", b"x", replicas=2)
    store.move("near", "a/gpu0", "a")
    store.move("plain", "a", "a/gpu0")
    assert same_bits(store.get_tensor("near"), tensor.T) and same_bits(store.get_tensor("plain"), tensor)


def test_a_full_gpu_evicts_and_a_leaving_one_hands_over(lending):
    store, tensors = lending.connect(), [random_bits((2 << 20,), device="cuda") for _ in range(20)]
    for key, tensor in enumerate(tensors):
        store.put_tensor(str(key), tensor, tier="gpu")
    wait_for(lambda: len(store.list()) < 8, "the full node has evicted for its headroom")
    kept = store.list()
    assert len(kept) >= 4 and "19" in kept
    lending.start_node("b", "256MiB")
    lending.processes["a"].send_signal(signal.SIGTERM)
    assert lending.processes["a"].wait() == 0
    assert all(same_bits(store.get_tensor(key), tensors[int(key)]) for key in kept)


def test_a_reader_survives_the_death_of_the_gpu_memorys_owner(lending):
    store, tensor = lending.connect(), random_bits((1 << 20,), device="cuda")
    store.put_tensor("key", tensor, tier="gpu")
    lending.kill("a")
    assert same_bits(store.get_tensor("key", out=torch.empty_like(tensor)), tensor)
    wait_for(lambda: not store.exists("key"), "the node expires")
    torch.cuda.synchronize()
