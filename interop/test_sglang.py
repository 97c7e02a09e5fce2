"""SGLang's HiCache storage back ends for Mooncake and for MemCache, on its own host pool."""

import hashlib

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStore
from sglang.srt.mem_cache.storage.npu_memcache.npu_memcache_store import NpuMemcacheStore

from cluster import free_addresses
from scenarios import *  # noqa: F403
from scenarios import HEAD_SIZE, HEADS, LAYERS, MODEL, TOKENS, make_prompt

PAGE = 16


class Engine:
    def __init__(self, backend, settings, allocator="default"):
        device = MHATokenToKVPool(TOKENS, PAGE, torch.bfloat16, HEADS, HEAD_SIZE, LAYERS, "cpu", False)
        self.pool = MHATokenToKVPoolHost(
            device._mha_buffer_info(),
            3,
            0,
            PAGE,
            "page_first",
            pin_memory=False,
            allocator_type=allocator,
            device_capacity_tokens=TOKENS,
            start_layer=0,
            end_layer=LAYERS,
        )
        config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, MODEL, extra_config=settings)
        self.storage = backend(config, self.pool)
        self.storage.register_mem_pool_host(self.pool)
        self.kv = self.pool.kv_buffer.transpose(1, 2)

    def keys(self, prompt):
        return [
            hashlib.sha256(repr(prompt[: end + PAGE]).encode()).hexdigest()
            for end in range(0, len(prompt), PAGE)
        ]

    def save(self, prompt, kv):
        self.kv[:, :, :TOKENS] = kv
        assert all(self.storage.batch_set_v1(self.keys(prompt), torch.arange(TOKENS)))

    def cached(self, prompt):
        return PAGE * self.storage.batch_exists(self.keys(prompt))

    def load(self, prompt, tokens):
        slots = torch.arange(TOKENS, TOKENS + tokens)
        self.kv.zero_()
        return (
            self.kv[:, :, slots]
            if all(self.storage.batch_get_v1(self.keys(prompt[:tokens]), slots))
            else None
        )


@pytest.fixture(params=["mooncake", "mooncake-groups", "memcache"])
def connect(request, cluster):
    engines = []

    def connect(masters, memory):
        mooncake = {"master_server_address": masters, "global_segment_size": memory}
        if request.param == "memcache":
            engines.append(
                Engine(NpuMemcacheStore, {"meta_service_url": f"tcp://{masters}", "dram_size": str(memory)})
            )
        elif request.param == "mooncake":
            engines.append(Engine(MooncakeStore, mooncake))
        else:
            engines.append(Engine(MooncakeStore, mooncake | {"enable_group_semantics": True}))
        return engines[-1]

    yield connect
    for engine in engines:
        engine.storage.store.close()


def test_a_thin_client_waits_for_the_master_and_uses_a_node(cluster, kv):
    (node, http), master = free_addresses(2), cluster.addresses[0]
    cluster.kill(master)
    cluster.start_master(master, "--peers", cluster.masters, f"--metrics_port={http.split(':')[1]}")
    cluster.start_node("node", "16MiB", "--listen", node)
    settings = {
        "master_server_address": master,
        "master_metrics_port": http.split(":")[1],
        "check_server": True,
    }
    settings |= {"standalone_storage": True, "client_server_address": node}
    engine = Engine(MooncakeStore, settings, allocator="mooncake")
    engine.save(make_prompt(0), kv)
    assert torch.equal(engine.load(make_prompt(0), TOKENS), kv)
    engine.storage.store.close()
