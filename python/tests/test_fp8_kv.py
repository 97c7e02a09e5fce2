"""KV that is stored in FP8, on the CPU and on a GPU."""

import random
import subprocess
import sys

import pytest
import torch

import shardwell
from paged import check_random_handover, random_rows, through_fp8
from shardwell import KVCache, KVGroup
from tensors import same_bits


def test_any_format_and_parallel_size_loads_the_rounded_values_that_any_other_saved(store, device):
    for seed in range(60):
        torch.manual_seed(seed)
        width = [1, 7, 64, 128, 576][seed % 5]
        check_random_handover(store, random.Random(seed), f"model {seed}", device, width, fp8=True)


def test_it_has_keys_of_its_own_for_each_dtype_and_takes_a_byte_for_each_element_and_four_for_each_head(
    store,
):
    pages, tokens = random_rows((2, 4, 4, 2, 128), torch.bfloat16), range(16)
    plain, small = (KVCache(store, "model", [pages], chunk=16, fp8=fp8) for fp8 in (False, True))
    half = KVCache(store, "model", [pages.half()], chunk=16, fp8=True)
    assert small.save(tokens, range(4)) == 16
    assert [cache.lookup(tokens) for cache in (plain, small, half)] == [0, 16, 0]
    assert plain.save(tokens, range(4)) == 16
    assert sorted(stat.size for stat in store.batch_stat(store.list())) == [2 * 16 * 2 * 132, pages.nbytes]


@pytest.mark.large
@pytest.mark.parametrize("store", ["shm"], indirect=True)
@pytest.mark.parametrize("arrangement", ["NL_X_TWO_NB_BS_NH_HS", "NL_X_TWO_NB_NH_BS_HS"])
def test_a_prompt_of_several_scratches_and_long_runs_comes_back(store, device, arrangement):
    blocks, tokens = 1664, range(16 * 1664)
    rows = random_rows((2, blocks // 13, 16, 8, 128), torch.bfloat16, device)
    order = torch.randint(blocks // 13, (blocks,))
    kv, expected = rows[:, order], through_fp8(rows)[:, order]
    if arrangement.endswith("NH_BS_HS"):
        kv, expected = (tensor.transpose(2, 3).contiguous() for tensor in (kv, expected))
    cache = KVCache(store, "model", [kv], format=arrangement, chunk=1024, fp8=True)
    assert cache.save(tokens, range(blocks)) == len(tokens)
    kv.zero_()
    assert cache.load(tokens, range(blocks)) == len(tokens) and same_bits(kv, expected)


def test_layers_of_several_kinds_and_elements_that_lie_apart_come_back(store, device):
    layers = [
        random_rows((2, 8, 4, 2, 16), torch.float16, device),
        random_rows((2, 8, 4, 2, 24), torch.float32, device),
        random_rows((2, 8, 4, 2, 16), torch.bfloat16, device).mT.contiguous().mT,
    ]
    expected = [through_fp8(layer[:, :4]) for layer in layers]
    groups = [KVGroup([0, 1]), KVGroup([2], window=8)]
    cache = KVCache(store, "model", layers, chunk=8, groups=groups, fp8=True)
    assert cache.save(range(16), [range(4)] * 2) == 16
    outside_window = layers[2][:, 4:6].clone()
    assert cache.load(range(16), [range(4, 8)] * 2) == 16
    expected[2][:, :2] = outside_window
    assert all(same_bits(layer[:, 4:], rounded) for layer, rounded in zip(layers, expected, strict=True))


def test_the_largest_values_stay_finite_and_a_bad_one_spoils_only_its_own_head(store, device):
    pages = torch.ones(2, 2, 1, 4, 8, dtype=torch.float16, device=device)
    pages[0, 0, 0, :3, 0] = torch.tensor([-65504, torch.nan, torch.inf])
    cache = KVCache(store, "model", [pages], format="NL_X_TWO_NB_BS_NH_HS", chunk=1, fp8=True)
    assert cache.save([1], [0]) == cache.load([1], [1]) == 1
    keys, values = pages[:, 1, 0]
    assert keys[0, 0] == -65504 and not keys[1:3, 0].isfinite().any()
    assert (keys[3] == 1).all() and (values == 1).all()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint8", "float64"])
def test_a_cache_of_another_type_is_refused_by_name(dtype):
    layers = [torch.zeros(2, 4, 4, 2, 8), torch.zeros(2, 4, 4, 2, 8, dtype=getattr(torch, dtype))]
    with shardwell.open("1MiB") as store, pytest.raises(shardwell.InvalidArgumentError) as refusal:
        KVCache(store, "model", layers, chunk=4, fp8=True)
    assert f"layer 1 is {dtype}" in str(refusal.value)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@needs_gpu
def test_conversions_follow_the_callers_stream():
    pages = torch.zeros(2, 4, 4, 2, 64, device="cuda")
    with shardwell.open("16MiB") as store, torch.cuda.stream(torch.cuda.Stream()):
        cache = KVCache(store, "model", [pages], chunk=16, fp8=True)
        for number, load in enumerate([cache.load, lambda *a: cache.start_load(*a).wait()]):
            for value, call in [(448, cache.save), (7, load)]:
                torch.cuda._sleep(200_000_000)
                pages.fill_(value)
                call(range(number, number + 16), range(4))
            assert (pages == 448).all()


ON_A_FULL_GPU = """
import contextlib, shardwell, torch
pages = torch.full((2, 512, 16, 8, 128), 448.0, device="cuda")
pages.zero_().fill_(448).cpu()
with shardwell.open("64MiB") as store:
    cache, held = shardwell.KVCache(store, "model", [pages], fp8=True), []
    for size in (1 << 30, 20 << 20) * {is_full}:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    cache.save(range(8192), range(512))
    pages.zero_()
    assert cache.load(range(8192), range(512)) == 8192 and (pages.cpu() == 448).all()
"""


@needs_gpu
@pytest.mark.parametrize("is_full", [False, True])
def test_the_cpu_converts_only_if_the_gpu_has_no_room(is_full):
    script = ON_A_FULL_GPU.format(is_full=is_full)
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, "the GPU has no room" in ended.stderr) == (0, is_full), ended.stderr
