import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import shardwell
from cluster import PROGRAM, wait_for
from paged import all_same, allocated, check_random_handover
from shardwell import InvalidArgumentError, KVCache, KVGroup
from tensors import random_bits, same_bits

TOKENS, BLOCKS = list(range(100, 132)), list(range(8))


def layers(count=2, heads=2, dtype=torch.float16):
    """Ten blocks of four slots, in vLLM's default format."""
    return [random_bits((2, 10, 4, heads, 3), dtype) for _ in range(count)]


@pytest.fixture
def local():
    with shardwell.open("16MiB") as store:
        yield store


def test_any_format_and_parallel_size_loads_what_any_other_saved(store):
    for seed in range(120):
        check_random_handover(store, random.Random(seed), f"model {seed}", "cpu")


def test_the_prefix_ends_at_the_first_chunk_that_differs_or_is_missing(local):
    cache = KVCache(local, "m", layers(), chunk=8)
    assert cache.save(TOKENS[:7], []) == 0 and cache.load(TOKENS, BLOCKS) == 0
    assert cache.save(TOKENS[:20], BLOCKS) == 16
    assert cache.start_save(np.array(TOKENS), torch.tensor([0, 1, 2, 3, 4, -1, 6, 7])).result() == 8
    assert cache.lookup(TOKENS) == 16
    assert (cache.save(TOKENS, BLOCKS), cache.lookup([*TOKENS, 1])) == (8, 32)
    assert (cache.lookup([*TOKENS[:9], 0, *TOKENS[10:]]), cache.lookup(TOKENS[8:]), cache.lookup([])) == (
        8,
        0,
        0,
    )


def test_models_and_layouts_never_share_a_key(local):
    KVCache(local, "m", layers(), chunk=8).save(TOKENS, BLOCKS)
    others = [
        KVCache(local, "n", layers(), chunk=8),
        KVCache(local, "m", layers(), chunk=16),
        KVCache(local, "m", layers(3), chunk=8),
        KVCache(local, "m", layers(heads=4), chunk=8),
        KVCache(local, "m", layers(dtype=torch.bfloat16), chunk=8),
    ]
    assert [(other.lookup(TOKENS), other.save(TOKENS, BLOCKS)) for other in others] == [(0, 32)] * 5
    same = KVCache(local, "m", layers(), chunk=8)
    assert (same.lookup(TOKENS), same.lookup(TOKENS, salt="adapter")) == (32, 0)


def test_what_a_dead_engine_left_half_saved_is_replaced(local):
    KVCache(local, "m", layers(heads=1), chunk=8, rank=1, ranks=4).save(TOKENS, BLOCKS)
    halves = [KVCache(local, "m", layers(), chunk=8, rank=rank, ranks=2) for rank in range(2)]
    assert [half.save(TOKENS, BLOCKS) for half in halves] == [32, 32] and halves[0].lookup(TOKENS) == 32


def test_windows_compression_and_mixed_dtypes(local):
    groups = [
        KVGroup([0, 1]),
        KVGroup([2], window=12),
        KVGroup([3], window=4),
        KVGroup([4], tokens_per_block=8),
    ]
    saved, loaded = ([*layers(1), *layers(1, 4, torch.float32), *layers(4)] for _ in range(2))
    expected = allocated(loaded)
    writer, reader = (KVCache(local, "m", tensors, chunk=8, groups=groups) for tensors in (saved, loaded))
    # The engine has already dropped what is outside its windows.
    assert writer.save(TOKENS, [BLOCKS, [-1] * 4 + BLOCKS[4:], [-1] * 7 + [7], BLOCKS[:4]]) == 32
    assert reader.lookup(TOKENS[:24]) == 0
    assert reader.load(TOKENS, [BLOCKS] * 4) == 32
    for layer, filled in enumerate([slice(8), slice(8), slice(4, 8), slice(7, 8), slice(4)]):
        expected[layer][:, filled] = saved[layer][:, filled]
    assert all_same(loaded, expected)


def test_an_indexer_block_changes_size_with_its_scales(local):
    values, scales = random_bits((8, 128), torch.uint8), random_bits((8, 4), torch.uint8)

    def blocks(slots):
        return torch.cat([values.view(-1, slots * 128), scales.view(-1, slots * 4)], 1).view(-1, slots, 132)

    loaded = torch.zeros(4, 2, 132, dtype=torch.uint8)
    KVCache(local, "m", [blocks(4)], chunk=8).save(range(8), [0, 1])
    assert KVCache(local, "m", [loaded], chunk=8).load(range(8), range(4)) == 8
    assert torch.equal(loaded, blocks(2))


def test_many_loads_whose_layers_each_take_several_threads():
    saved = [random_bits((2, 128, 16, 2, 128), torch.float16) for _ in range(4)]
    tokens, blocks = list(range(2048)), list(range(128))
    with shardwell.open("32MiB") as store:
        KVCache(store, "m", saved).save(tokens, blocks)
        targets = [[torch.zeros_like(layer) for layer in saved] for _ in range(12)]
        caches = [KVCache(store, "m", target) for target in targets]
        for _ in range(10):
            for load in [cache.start_load(tokens, blocks) for cache in caches]:
                load.wait()
    assert all(all(map(same_bits, target, saved)) for target in targets)


def test_padded_numpy_blocks_with_k_and_v_as_layers(local):
    saved, loaded = (np.random.rand(2, 10, 5, 2, 3)[:, :, :4] for _ in range(2))
    KVCache(local, "m", list(saved), chunk=8, format=" nl_x_nb_bs_nh_hs").save(TOKENS, BLOCKS)
    KVCache(local, "m", list(loaded), chunk=8, format="NL_X_NB_BS_NH_HS").load(TOKENS, BLOCKS)
    assert (loaded[:, :8] == saved[:, :8]).all() and (loaded[:, 8:] != saved[:, 8:]).all()


def test_a_load_keeps_its_prefix_and_reports_a_dead_node(make_cluster):
    cluster = make_cluster(nodes="a")
    store, saved, loaded = cluster.connect(transport="tcp", timeout=5), layers(8), layers(8)
    writer, reader = KVCache(store, "m", saved, chunk=8), KVCache(store, "m", loaded, chunk=8)
    writer.save(TOKENS, BLOCKS)
    with reader.start_load(TOKENS, BLOCKS) as load:
        assert store.remove_prefix("kv/") == 4
        for layer in range(8):
            load.wait_layer(layer)
            assert same_bits(loaded[layer][:, :8], saved[layer][:, :8])
    wait_for(lambda: cluster.used() == 0, "the prefix is let go")
    writer.save(TOKENS, BLOCKS)
    cluster.kill("a")
    with pytest.raises(shardwell.UnavailableError):
        reader.start_load(TOKENS, BLOCKS).wait_layer(3)


def test_a_load_can_be_polled_and_has_a_result_for_each_chunk(make_cluster):
    cluster = make_cluster(nodes="ab")
    store, saved, loaded = cluster.connect(transport="tcp", timeout=5), layers(8), layers(8)
    writer, reader = KVCache(store, "m", saved, chunk=8), KVCache(store, "m", loaded, chunk=8)
    writer.save(TOKENS[:16], BLOCKS, prefer="a")
    writer.save(TOKENS, BLOCKS, prefer="b")
    load = KVCache(store, "m", layers(8), chunk=8).start_load(TOKENS, BLOCKS, layers_at_once=3)
    wait_for(load.done, "the load has ended")
    assert load.poll() == 8 and load.results() == [None] * 4

    cluster.kill("b")
    load = reader.start_load(TOKENS, BLOCKS)
    assert [type(result) for result in load.results()] == [type(None)] * 2 + [shardwell.UnavailableError] * 2
    assert load.poll() == 0 and all(same_bits(a[:, :4], b[:, :4]) for a, b in zip(saved, loaded, strict=True))


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        ([], {}, "from 1 to"),
        ([torch.ones(3, 3)], {}, "no format"),
        ([layers()], {}, "format named"),
        (layers(), {"format": "paged"}, "not a KV format"),
        (layers(), {"format": "NL_X_NB_TWO_BS_NH_HS"}, "is not in"),
        (layers(), {"format": "NL_X_TWO_X_NB_BS_NH_HS"}, "cannot have 1"),
        (layers(), {"chunk": 6}, "must be a multiple of"),
        (layers(), {"chunk": 0}, "chunk"),
        (layers(), {"rank": 2, "ranks": 2}, "no rank 2"),
        (layers(), {"ranks": 1 << 62}, "larger than any memory"),
        (layers(), {"groups": [KVGroup([0, 2])]}, "layer 2"),
        (layers(), {"groups": [KVGroup([0], window=0)]}, "must be a multiple of"),
        (layers(), {"groups": [KVGroup([])]}, "no group"),
        ([torch.ones(2, 1, 4, 2, 3).expand(2, 9, 4, 2, 3)], {}, "share memory"),
        ([torch.ones(8, 1, 3)], {"format": "NL_X_NBBS_ONE_HS", "block_size": 0}, "no block"),
    ],
)
def test_a_bad_layout_is_refused(local, tensors, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        KVCache(local, "m", tensors, **options)


@pytest.mark.parametrize(
    ("tokens", "blocks", "cause"),
    [
        (TOKENS, BLOCKS[:7], "needs 8"),
        (TOKENS, [*BLOCKS[:7], 10], "block 10"),
        (TOKENS, [*BLOCKS[:7], -2], "block -2"),
        (TOKENS, [*BLOCKS[:7], 0], "twice"),
        ([-1, *TOKENS], BLOCKS, "tokens"),
        ([TOKENS], BLOCKS, "one row"),
    ],
)
def test_a_bad_load_touches_nothing(local, tokens, blocks, cause):
    KVCache(local, "m", layers(), chunk=8).save(TOKENS, BLOCKS)
    tensors = layers()
    before = allocated(tensors)
    with pytest.raises(InvalidArgumentError, match=cause):
        KVCache(local, "m", tensors, chunk=8).load(tokens, blocks)
    assert all_same(tensors, before)


def test_freed_tensors_are_not_touched(local):
    tensors = allocated(layers())
    cache = KVCache(local, "m", tensors, chunk=8)
    tensors[1].untyped_storage().resize_(0)
    for call in (cache.save, cache.load, cache.start_save, cache.start_load):
        with pytest.raises(InvalidArgumentError, match="freed or moved"):
            call(TOKENS, BLOCKS)


def test_without_gpu_memory_that_tier_is_dram_and_lending_it_fails(make_cluster):
    cluster = make_cluster(nodes="a")
    assert cluster.observer.put("key", b"value", tier="gpu")
    with pytest.raises(InvalidArgumentError, match="tier"):
        cluster.observer.put("key", b"value", tier="tape")
    flags = ["--masters", cluster.masters, "--memory", "1mb", "--gpu-memory", "1mb", "--gpus", "99"]
    node = cluster.spawn("b", [PROGRAM, "node", *flags], stderr=subprocess.PIPE, text=True)
    assert "GPU 99" in node.communicate()[1] and node.returncode == 1
    assert [(node["name"], node["tier"]) for node in cluster.nodes()] == [("a", "dram")]


def test_a_load_that_races_removals_gives_a_right_prefix(store):
    layers = [torch.rand(2, 32, 4, 2, 256) for _ in range(4)]
    cache, tokens, lengths = KVCache(store, "model", layers, chunk=8), range(64), set()

    def churn():
        for round in range(150):
            cache.save(tokens, range(16))
            store.remove(store.list()[round % 8])

    with ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        while not churning.done():
            for layer in layers:
                layer[:, 16:] = 0
            lengths.add(length := cache.load(tokens, range(16, 32)))
            assert all(
                torch.equal(layer[:, : length // 4], layer[:, 16:][:, : length // 4]) for layer in layers
            )
        churning.result()
    assert len(lengths) > 1
