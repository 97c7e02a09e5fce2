"""Copies beside a GPU's other work: streams, graph capture, and drivers without batched copies."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import shardwell
import shardwell.aio
from cluster import wait_for
from mooncake_helpers import join
from tensors import random_bits, same_bits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MiB = 1 << 20
# In GPU cycles: about 0.1 s, and about 3 s.
MOMENT, LONG = 200_000_000, 6_000_000_000


def test_a_tensor_follows_its_stream_and_no_other(store):
    tensor, other = torch.zeros(512, 512, device="cuda").T, torch.cuda.Stream()
    store.put_tensor("first", tensor.add_(1))
    with torch.cuda.stream(other):
        torch.cuda._sleep(LONG)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(MOMENT)
        store.put_tensor("second", tensor.add_(1))
    assert not other.query() and (store.get_tensor("second") == 2).all()
    other.synchronize()


def test_an_asyncio_call_follows_the_stream_that_was_current_when_it_was_made():
    async def main():
        async with shardwell.aio.open("16MiB") as store:
            tensor = torch.zeros(1024, device="cuda")
            await store.put_tensor("first", tensor.add_(1))
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(MOMENT)
                putting = asyncio.create_task(store.put_tensor("second", tensor.add_(1)))
            await putting
            return await store.get_tensor("second")

    assert (asyncio.run(main()) == 2).all()


def test_bare_addresses_can_be_ordered_like_cuda_memcpy(shared_cluster, monkeypatch):
    monkeypatch.setenv("SHARDWELL_GPU_WAIT", " Stream ")
    store, other = join(shared_cluster.masters), torch.cuda.Stream()
    source = torch.zeros(MiB, dtype=torch.uint8, device="cuda").add_(1)
    assert (
        store.register_buffer(source.data_ptr(), MiB) == store.put_from("first", source.data_ptr(), MiB) == 0
    )
    with torch.cuda.stream(other):
        torch.cuda._sleep(LONG)
    torch.cuda._sleep(MOMENT)
    assert store.put_from("second", source.add_(1).data_ptr(), MiB) == 0
    assert not other.query() and store.get("second") == b"\2" * MiB
    assert (store.remove_all(True), store.close()) == (2, 0)
    other.synchronize()


def test_costly_waits_for_the_whole_device_are_named_once(shared_cluster):
    script = f"""
import torch
from mooncake_helpers import join
store, source = join({shared_cluster.masters!r}), torch.zeros(64, dtype=torch.uint8, device="cuda")
for _ in range(15):
    torch.cuda._sleep({MOMENT})
    assert store.upsert_from("key", source.data_ptr(), 64) == 0
assert store.remove_all(True) == 1
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parent
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("SHARDWELL_GPU_WAIT=stream") == 1


def test_another_thread_can_capture_graphs_throughout(store):
    layers = [random_bits((2, 8, 4, 2, 64), device="cuda") for _ in range(3)]
    cache, x = shardwell.KVCache(store, "m", layers, chunk=16), torch.ones(64, device="cuda")
    (x * 2).sum().item()

    def use_the_store(salt):
        assert cache.start_save(range(16), range(4), salt=salt).result() == 16
        assert cache.load(range(16), range(4, 8), salt=salt) == 16
        finished.append(cache.start_load(range(16), range(4, 8), salt=salt).wait())

    finished = []
    for salt in "abc":
        graph, user = torch.cuda.CUDAGraph(), threading.Thread(target=use_the_store, args=salt)
        with torch.cuda.graph(graph):
            y = x * 2
            user.start()
            user.join()
        graph.replay()
        assert (y == 2).all()
    assert finished == [16] * 3 and all(same_bits(layer[:, :4], layer[:, 4:]) for layer in layers)


def test_a_copy_on_a_capturing_stream_is_refused_and_spoils_nothing(store):
    graph, x = torch.cuda.CUDAGraph(), torch.ones(64, device="cuda")
    (x * 2).sum().item()
    with torch.cuda.graph(graph):
        y = x * 2
        with pytest.raises(shardwell.ShardwellError, match="capturing a CUDA graph"):
            store.put_tensor("key", x)
    graph.replay()
    assert (y == 2).all() and not store.exists("key")


def test_a_node_that_joins_later_is_mapped_before_any_copy_and_unmapped_when_it_dies(make_cluster):
    def mappings():
        return sum("memfd:shardwell" in line for line in Path("/proc/self/maps").read_text().splitlines())

    cluster = make_cluster(master_flags=["--node-ttl", "2s"])
    cache = shardwell.KVCache(cluster.connect(), "m", [torch.ones(2, 4, 4, 2, 8, device="cuda")], chunk=16)
    before = mappings()
    cluster.start_node("late", "256MiB")
    wait_for(lambda: mappings() > before, "it is mapped")
    assert cache.save(range(16), range(4)) == 16
    cluster.kill("late")
    wait_for(lambda: mappings() <= before, "it is unpinned and unmapped")


@pytest.mark.large
@pytest.mark.parametrize("page", [1 << 10, 32 << 10, 64 << 10, 256 << 10])
def test_pages_of_any_size_cross_the_parts_in_which_memory_is_pinned(store, page):
    count = 96 * MiB // page // 8
    pool = random_bits((8, 2 * count, 16, 4, page // 64), torch.uint8, "cuda")
    source, target = torch.randperm(2 * count).view(2, -1).tolist()
    options = {"format": "NL_X_NB_BS_NH_HS", "chunk": 16 * count // 3}
    assert shardwell.KVCache(store, "m", list(pool), **options).save(range(16 * count), source) == 16 * count
    for rank, ranks in [(0, 1), (1, 2), (2, 4)]:
        heads = pool.chunk(ranks, dim=3)[rank]
        part = torch.zeros_like(heads, memory_format=torch.contiguous_format)
        shardwell.KVCache(store, "m", list(part), rank=rank, ranks=ranks, **options).load(
            range(16 * count), target
        )
        assert torch.equal(part[:, target], heads[:, source]) and not part[:, source].any()


def test_a_driver_without_batched_copies_moves_the_same_bytes():
    tests = [
        f"{__file__}::test_pages_of_any_size_cross_the_parts_in_which_memory_is_pinned",
        "-k",
        "embedded",
    ]
    environment = os.environ | {"SHARDWELL_TEST_OLD_DRIVER": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0 and "4 passed" in result.stdout, result.stdout
