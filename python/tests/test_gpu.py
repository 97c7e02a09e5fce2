import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwell
from chains import check_random_loader
from shardwell.compat import memcache
from shardwell.compat.mooncake.store import MooncakeDistributedStore
from tensors import DTYPES, check_random_resharding, random_bits, same_bits
from test_memcache import join as join_memcache
from test_tensors import OnlyDLPack

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MiB = 1 << 20


def test_every_dtype_and_odd_shape_round_trips(store):
    tensors = [random_bits(shape, dtype, "cuda") for dtype in DTYPES for shape in [(), (3, 0), (5, 7)]]
    keys, outs = [str(i) for i in range(len(tensors))], [torch.empty_like(t) for t in tensors]
    store.batch_put_tensor(keys, tensors)
    store.batch_get_tensor(keys, outs=outs)
    assert all(map(same_bits, outs, tensors))


def test_any_layout_reads_exactly_its_bytes_from_any_other(store):
    for seed in range(60):
        check_random_resharding(store, random.Random(seed), str(seed), "cuda", 9 if seed % 6 else 2000)


@pytest.mark.large
@pytest.mark.parametrize("columns", [1 << 28, 4096], ids=["dma", "kernel"])
def test_copies_of_more_than_one_slice(store, columns):
    rows = max(3, (600 * MiB) // columns)
    source = random_bits((rows, columns + 16), torch.uint8, "cuda")[:, 16:]
    target = torch.zeros(rows, columns + 32, dtype=torch.uint8, device="cuda")
    store.put_tensor("big", source)
    store.get_tensor("big", out=target[:, 16:-16])
    assert torch.equal(target[:, 16:-16], source) and not target[:, :16].any() and not target[:, -16:].any()


def test_copies_wait_for_the_callers_stream(store):
    tensor = torch.zeros(MiB, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for key, wrap in [("torch", lambda t: t), ("dlpack", OnlyDLPack)]:
            torch.cuda._sleep(200_000_000)
            tensor.add_(1)
            store.put_tensor(key, wrap(tensor))
        torch.cuda._sleep(200_000_000)
        tensor.fill_(9)
        store.get_tensor("torch", out=tensor)
    torch.cuda.synchronize()
    assert (tensor == 1).all() and (store.get_tensor("dlpack") == 2).all()


def test_a_stuck_stream_ends_the_call_at_its_deadline():
    with shardwell.open("16MiB", timeout=0.5) as store:
        tensor, busy = torch.zeros(8, device="cuda"), torch.cuda.Stream()
        store.put_tensor("key", tensor + 1)
        with torch.cuda.stream(busy), pytest.raises(shardwell.UnavailableError, match="deadline"):
            torch.cuda._sleep(6_000_000_000)
            store.get_tensor("key", out=tensor)
        torch.cuda.synchronize()
        assert not tensor.any()


def test_threads_copy_at_once(store):
    def work(worker):
        for turn in range(10):
            tensor = random_bits((64, 4096), device="cuda").T
            store.upsert_tensor(str(worker), tensor)
            assert same_bits(store.get_tensor(str(worker), out=torch.empty_like(tensor)), tensor), turn

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("registered", [True, False])
def test_bare_addresses_may_mix_host_and_gpu_memory(shared_cluster, monkeypatch, transport, registered):
    monkeypatch.setenv("SHARDWELL_TRANSPORT", transport)
    store = MooncakeDistributedStore()
    assert store.setup("127.0.0.1", "", 0, MiB, "tcp", "", shared_cluster.masters) == 0
    source, target, host = (
        torch.zeros(MiB, dtype=torch.uint8, device="cuda"),
        random_bits((MiB,), torch.uint8, "cuda"),
        random_bits((99,), torch.uint8),
    )
    assert not registered or store.register_buffer(source.data_ptr(), MiB) == 0
    values = torch.randint_like(source, 256)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        source.copy_(values)
    pieces = [source.data_ptr() + 3, host.data_ptr(), source.data_ptr() + 70_000]
    assert store.batch_put_from_multi_buffers(["kv"], [pieces], [[50_001, 99, 4096]]) == [0]
    assert store.batch_get_into(["kv"], [target.data_ptr() + 1], [MiB - 1]) == [54_196]
    assert torch.equal(target[1:54_197], torch.cat([values[3:50_004], host.cuda(), values[70_000:74_096]]))

    weight = random_bits((6, 8), torch.bfloat16, "cuda")
    assert store.put_tensor("w", weight) == 0
    alias = store.get_tensor_into("w", target.data_ptr(), MiB)
    assert alias.data_ptr() == target.data_ptr() + 304 and same_bits(alias, weight)
    assert store.put_tensor_with_tp_from("w", target.data_ptr(), 304 + 96, tp_size=2, split_dim=1) == 0
    assert same_bits(store.get_tensor_with_tp("w", 1, 2), weight[:, 4:])
    assert (store.remove_all(True), store.close()) == (4, 0)


def test_memory_that_cannot_be_pinned_is_staged_with_one_warning():
    # CUDA refuses to register a range twice, so registering a page of the segment first forces the fallback.
    script = """
import torch, shardwell
store = shardwell.open("64MiB")
segment = next(line for line in open("/proc/self/maps") if "memfd:shardwell" in line and " 00000000 " in line)
start = int(segment.split("-")[0], 16)
tensor = torch.randn(2048, 1500, device="cuda").T
assert torch.cuda.cudart().cudaHostRegister(start, 4096, 0) == 0
store.put_tensor("key", tensor)
assert torch.equal(store.get_tensor("key", slice(7, None), out=torch.empty_like(tensor)[7:]), tensor[7:])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("GPU copies will be staged") == 1


def test_layers_are_staged_and_leased_from_strided_pages(store):
    pages, out = (
        random_bits((8, 3, 16, 64), torch.bfloat16, "cuda"),
        torch.zeros(3, 32, 16, dtype=torch.bfloat16, device="cuda"),
    )
    layers = pages[..., ::2].transpose(2, 3)
    with store.stage(dict.fromkeys("abc", 8 * 1024)) as write:
        for layer in layers:
            write.write_layer(layer)
    with store.lease(list("abc")) as lease:
        assert all(lease.read_layer(out) == [True] * 3 and same_bits(out, layer) for layer in layers)


def test_both_adapters_copy_ranges_of_gpu_memory(mooncake, shared_cluster):
    source = random_bits((4096,), torch.uint8, "cuda")
    target, swapped = torch.zeros_like(source), source.roll(2048)
    at, to = source.data_ptr(), target.data_ptr()
    assert mooncake.batch_put_session_start(["m"], [4096]) == [0]
    assert mooncake.batch_put_from_multi_buffer_ranges(
        ["m"], [[at, at + 2048]], [[2048] * 2], [[2048, 0]]
    ) == [4096]
    assert mooncake.batch_put_session_end(["m"]) == mooncake.batch_get_session_start(["m"]) == [0]
    assert mooncake.batch_get_into_multi_buffer_ranges(["m"], [[to]], [[4096]], [[0]]) == [4096]
    assert torch.equal(target, swapped) and mooncake.put_tensor("t", source) == 0
    assert mooncake.get_tensor_into_cuda("t", target) == 0 and torch.equal(target, source)

    with join_memcache(shared_cluster.masters) as store:
        [address] = store.batch_alloc(["g"], [4096])
        assert store.batch_copy_layers([address], [[at + 2048, at]], [[2048] * 2], memcache.L2G) == 0
        assert store.batch_write_finish(["g"], [0]) == store.batch_add_lease(["g"]) == [0]
        assert store.batch_copy([address], [to], [4096], memcache.G2L) == 0 and torch.equal(target, swapped)
        assert store.get_into_layers("g", [to + 2048, to], [2048] * 2, memcache.G2L) == 0
        assert torch.equal(target, source)


def test_any_loader_gets_torchs_bits_from_any_sharding(store):
    for seed in range(40):
        check_random_loader(store, random.Random(seed), seed, "cuda", 7 if seed % 8 else 700)
