"""On a GPU, what a vLLM with two ranks saved loads into an SGLang with one. It needs both installed."""

import contextlib
import importlib.util

import pytest
import torch
import transformers

from small_models import CACHED, CHUNK, HAS_GPU, SHAPE, assert_shares_with_transformers, make_model

if not HAS_GPU or not importlib.util.find_spec("vllm"):
    pytest.skip("needs a CUDA GPU, and vLLM beside SGLang", allow_module_level=True)

import sglang_engine

HEAD_SIZE = 128
TWO_RANKS = {
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "mp",
    "disable_custom_all_reduce": True,
    "numa_bind": False,
    "worker_cls": "one_gpu_worker.OneGpuWorker",
    "environment": {
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    },
}


def keep_saved_pages(llm):
    def install(_):
        from shardwell._engines.hooks import wrap
        from shardwell.vllm._worker import Worker

        def copy_pages(start_saves, orders):
            for save in orders.saves:
                Worker.saved = [
                    layer[save.tables[0]].cpu() for _, layer in sorted(Worker.current._by_name.items())
                ]
            start_saves(orders)

        wrap(Worker.current, "start_saves", copy_pages)

    llm.collective_rpc(install)


def saved_pages(llm):
    """For each rank: layers, blocks, heads, slots, and the bits of K and then V."""

    def take(_):
        from shardwell.vllm._worker import Worker

        return torch.stack(Worker.saved).view(torch.int16).tolist()

    return llm.collective_rpc(take)


def test_the_pages_of_two_vllm_ranks_arrive_bit_for_bit_in_sglangs_pool(cluster, start, folder):
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    from sglang_pools import make_linker, read_by_layer, slots_of, transfers
    from shardwell.transformers import identity

    vllm = start(make_model(folder, head_dim=HEAD_SIZE), **TWO_RANKS)
    vllm.call(keep_saved_pages)
    tokens = vllm.saved()
    saved = torch.cat([torch.tensor(rank, dtype=torch.int16) for rank in vllm.call(saved_pages)], dim=2)
    expected = saved.transpose(2, 3).flatten(1, 2)
    assert expected.shape == (SHAPE["num_hidden_layers"], CACHED, 2, 2 * HEAD_SIZE) and expected.any(-1).all()

    name = identity(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float16"))
    pool = MHATokenToKVPool(1024, CHUNK, torch.float16, 2, HEAD_SIZE, len(expected), "cuda", False)
    forward = torch.cuda.Stream()
    linker = make_linker(pool, {"masters": cluster.masters, "weights_version": name}, forward_stream=forward)
    keys = get_storage_hash_str(tokens[:CACHED], page_size=CHUNK)
    assert linker.lookup("request", transfers(keys)) == [1, 2, 3, 4]
    # An earlier step still writes to the pages, and the load has to follow it.
    with torch.cuda.stream(forward):
        torch.cuda._sleep(200_000_000)
        for tensor in pool.k_buffer + pool.v_buffer:
            tensor.fill_(1)
    loaded = read_by_layer(linker, pool, keys, slots := slots_of([9, 2, 14, 5], CHUNK, "cuda"))
    torch.cuda.synchronize()
    for layers in (loaded, [(k[slots], v[slots]) for k, v in zip(pool.k_buffer, pool.v_buffer, strict=True)]):
        assert torch.equal(
            torch.stack([torch.cat(pair, -1) for pair in layers]).view(torch.int16).cpu(), expected
        )
    assert_shares_with_transformers(vllm, cluster, folder)


def test_whole_engines_answer_from_each_others_kv(cluster, start, folder):
    model = make_model(folder, head_dim=HEAD_SIZE)
    vllm = start(model, **TWO_RANKS)
    with contextlib.ExitStack() as stack:
        for sglang in [
            stack.enter_context(
                sglang_engine.Engine(mode, folder, model, masters=cluster.masters, mem_fraction_static=0.3)
            )
            for mode in sglang_engine.MODES
        ]:
            assert sglang.ask(vllm.saved()) == vllm.ask(sglang.saved()) == CACHED
