"""Both plug-ins on every layout of SGLang's pools, and what they refuse."""

from array import array

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.utils import get_storage_hash_str

import shardwell
from sglang_pools import make_linker, offload, read_by_layer, slots_of, transfers

PAGE, SLOTS, LAYERS, HEADS, WIDTH = 16, 256, 3, 4, 8
IDENTITY, TOKENS = "shardwell/kv1/" + "0" * 64, list(range(100, 100 + 3 * PAGE))
KEYS, PAGES = get_storage_hash_str(TOKENS, page_size=PAGE), slots_of([5, 2, 7], PAGE)


@pytest.fixture
def settings(cluster):
    return {"masters": cluster.masters, "weights_version": IDENTITY, "timeout": 30}


def mha(heads=HEADS, page=PAGE, **options):
    return MHATokenToKVPool(SLOTS, page, torch.bfloat16, heads, WIDTH, LAYERS, "cpu", False, **options)


def mla():
    return MLATokenToKVPool(SLOTS, PAGE, torch.bfloat16, 16, WIDTH, LAYERS, "cpu", False)


def make_storage(device, layout, settings, rank=0, ranks=1, stages=1):
    is_mla = isinstance(device, MLATokenToKVPool)
    kind = MLATokenToKVPoolHost if is_mla else MHATokenToKVPoolHost
    [info] = device.get_device_pool_infos()
    options = {"pin_memory": False, "device_capacity_tokens": SLOTS, "start_layer": 0, "end_layer": LAYERS}
    options |= {"target_layer_num": LAYERS} if is_mla else {}
    host = kind(info.buffer_info, 2, 0, PAGE, layout, **options)
    place = {"backend_name": "shardwell", "module_path": "shardwell.sglang", "class_name": "ShardwellStorage"}
    config = HiCacheStorageConfig(
        rank, ranks, 0, stages, 0, 1, is_mla, False, False, "m", extra_config=place | settings
    )
    storage = StorageBackendFactory.create_backend("dynamic", config, host)
    storage.register_mem_pool_host(host)
    return storage, host


def by_slot(host):
    """The host pool's keys and values, as layers, slots, heads and elements. It may be a copy."""
    buffer = host.kv_buffer
    if host.layout == "page_first_direct":
        return buffer.permute(0, 2, 1, 3, 4, 5).flatten(2, 3)
    if host.layout == "page_head":
        return buffer.permute(0, 4, 1, 3, 2, 5).flatten(2, 3)
    return buffer if host.layout == "layer_first" else buffer.transpose(1, 2)


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
def test_what_two_ranks_saved_from_host_pools_loads_into_one_device_pool_and_back(settings, layout):
    ranks, pool = [make_storage(mha(HEADS // 2), layout, settings, rank, 2) for rank in range(2)], mha()
    linker = make_linker(pool, settings)
    for storage, host in ranks:
        assert linker.lookup("request", transfers(KEYS)) == []
        host.kv_buffer.normal_()
        assert storage.batch_set_v1(KEYS, PAGES) == [True] * 3
    saved = torch.cat([by_slot(host)[:, :, PAGES] for _, host in ranks], dim=3)
    assert linker.lookup("request", transfers([*KEYS, "00" * 32])) == [1, 2, 3]
    loaded = read_by_layer(linker, pool, KEYS, slots_of([3, 1, 9], PAGE))
    assert torch.equal(torch.stack([torch.stack(pair) for pair in loaded], dim=1), saved)
    assert read_by_layer(linker, pool, [KEYS[0], "00" * 32], slots_of([3, 1], PAGE)) is None

    storage, host = make_storage(mha(), layout, settings)
    assert storage.batch_get_v1([*KEYS[:2], "00" * 32], PAGES) == [True, True, False]
    assert torch.equal(by_slot(host)[:, :, PAGES[: 2 * PAGE]], saved[:, :, : 2 * PAGE])


@pytest.mark.parametrize("salt", [None, "tenant", "жук"])
def test_a_heads_first_pool_shares_with_kvcache_under_the_same_salt(cluster, settings, salt):
    pool = mha(kv_cache_layout="hnd")
    for tensor in pool.k_buffer + pool.v_buffer:
        tensor.normal_()
    keys = get_storage_hash_str(RadixKey(array("q", TOKENS), cache_salt=salt), page_size=PAGE)
    assert offload(make_linker(pool, settings), keys, PAGES)
    layers = [torch.zeros(2, 3, PAGE, HEADS, WIDTH, dtype=torch.bfloat16) for _ in range(LAYERS)]
    cache = shardwell.KVCache(cluster.observer, IDENTITY, layers, chunk=PAGE)
    assert [cache.load(TOKENS, range(3), salt=each) for each in ("other", salt or "")] == [0, len(TOKENS)]
    for layer, *pair in zip(layers, pool.k_buffer, pool.v_buffer, strict=True):
        assert torch.equal(layer, torch.stack(pair)[:, [5, 2, 7]].transpose(2, 3))


def test_latent_kv_goes_from_the_device_to_any_ranks_host_pool(settings):
    pool = mla()
    for tensor in pool.kv_buffer:
        tensor.normal_()
    assert offload(make_linker(pool, settings), KEYS, PAGES)
    storage, host = make_storage(mla(), "page_first", settings, 1, 2)
    assert storage.batch_exists(KEYS) == 3 and all(storage.batch_get_v1(KEYS, PAGES))
    assert torch.equal(host.kv_buffer[PAGES], torch.stack(pool.kv_buffer, dim=1)[PAGES])


def test_what_cannot_be_done_exactly_is_refused_by_name(settings):
    for cause, make in {
        "page size of 1": lambda: make_linker(mha(page=1), settings),
        "MAMBA": lambda: make_linker(mha(), settings, [ComponentType.FULL, ComponentType.MAMBA]),
        "pipeline": lambda: make_storage(mha(), "page_first", settings, stages=2),
        "weights_version": lambda: make_linker(mha(), settings | {"weights_version": ""}),
        "no setting 'chunk'": lambda: make_storage(mha(), "page_first", settings | {"chunk": 16}),
        "second host pool": lambda: make_storage(mha(), "page_first", settings)[0].register_mem_host_pool_v2(
            None, "swa"
        ),
    }.items():
        with pytest.raises(shardwell.InvalidArgumentError, match=cause):
            make()
