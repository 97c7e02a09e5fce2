"""SGLang's own pools, with plug-ins that its own factories make. No engine runs."""

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.linker_factory import create_unified_cache_linker
from sglang.srt.server_args import ServerArgs

from cluster import wait_for


def make_linker(pool, settings, components=(ComponentType.FULL,), forward_stream=None):
    allocator = PagedTokenToKVPoolAllocator(pool.size, pool.page_size, pool.dtype, pool.device, pool, False)
    return create_unified_cache_linker(
        ServerArgs(model_path="dummy", device=pool.device),
        CacheInitParams(False, None, allocator, pool.page_size),
        backend="dynamic",
        config={
            "linker": "ShardwellLinker",
            "linker_module_path": "shardwell.sglang",
            "linker_extra_config": settings,
        },
        components=set(components),
        forward_stream=forward_stream,
    )


def slots_of(pages, size, device="cpu"):
    return (torch.tensor(pages)[:, None] * size + torch.arange(size)).flatten().to(device)


def transfers(keys, slots=None):
    return [PoolTransfer(PoolName.KV, device_indices=slots, keys=keys)]


def offload(linker, keys, slots):
    assert linker.offload(transfers(keys, slots))
    wait_for(linker.num_completed_offloads, "the save ends")
    return linker.pop_completed_offload()


def read_by_layer(linker, pool, keys, slots):
    """Reads each layer as a forward pass would, while later ones load. None if the load fails."""
    pool.register_layer_transfer_counter(linker.layer_done_counter)
    assert linker.load("request", transfers(keys, slots))
    linker.layer_done_counter.set_consumer(index := linker.start_layer_wise_loading())
    layers = [[pool.get_key_buffer(n)[slots], pool.get_value_buffer(n)[slots]] for n in range(pool.layer_num)]
    return layers if linker.finish_layer_wise_loading(index) else None
