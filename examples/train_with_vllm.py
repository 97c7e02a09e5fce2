"""Two FSDP ranks train a model at an RL learning rate, and a whole vLLM follows each step through the store.

The trainer also saves each step to disk, for a fresh vLLM that has nothing to do with Shardwell. The two
engines' weights and tokens are compared.
"""

import argparse
import hashlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardwell
from local_cluster import cluster

RANKS = 2
TOKENS = list(
    b"Weights go from the ranks that train them to the ranks that serve them, one step at a time. " * 4
)
SMALL_ENGINE = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
}


def train(options: argparse.Namespace, rank: int) -> list[int]:
    """Returns the bytes that each step stored."""
    dist.init_process_group("gloo", init_method=f"file://{options.folder}/group", rank=rank, world_size=RANKS)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer, stored = torch.optim.AdamW(model.parameters(), lr=1e-6), [0]
    batch = torch.tensor([TOKENS[:96]]).chunk(RANKS, 1)[rank]
    with shardwell.connect() as store:
        for step in range(options.steps + 1):
            weights = dict(model.named_parameters())
            published = store.start_publish(
                "policy", step, weights, dtype=torch.bfloat16, delta=True, keep=options.steps + 1
            )
            whole = {name: weight.detach().full_tensor().bfloat16() for name, weight in weights.items()}
            if rank == 0:
                model.config.save_pretrained(f"{options.folder}/{step}")
                save_file(whole, f"{options.folder}/{step}/model.safetensors")
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            published.result()
            stored.append(store.traffic().shm_written - sum(stored))
    dist.destroy_process_group()
    return stored[1:]


def digest(model: Any) -> str:
    parts = (weight.detach().cpu().contiguous().view(torch.uint8).numpy() for weight in model.parameters())
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def answer(llm: Any) -> tuple[list[int], int]:
    """The tokens, and how much of the prompt was cached."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    [result] = llm.generate({"prompt_token_ids": TOKENS}, sampling, use_tqdm=False)
    return list(result.outputs[0].token_ids), result.num_cached_tokens


def follow(options: argparse.Namespace) -> list[Any]:
    from vllm import LLM

    llm = LLM(
        options.model,
        load_format="shardwell",
        model_loader_extra_config={"model": "policy", "step": 0, "wait": 600},
        weight_transfer_config={"backend": "shardwell"},
        kv_transfer_config={"kv_connector": "ShardwellConnector", "kv_role": "kv_both"},
        **SMALL_ENGINE,
    )
    answer(llm)
    steps = []
    for step in range(1, options.steps + 1):
        llm.start_weight_update()
        llm.update_weights({"update_info": {"model": "policy", "step": step}})
        llm.finish_weight_update()
        first = answer(llm)
        # Without vLLM's own cache, a hit comes from the store.
        while not llm.reset_prefix_cache():
            pass
        steps.append((llm.apply_model(digest), *first, answer(llm)[1]))
    return steps


def start_afresh(folder: str) -> tuple[Any, list[int]]:
    from vllm import LLM

    llm = LLM(folder, **SMALL_ENGINE)
    return llm.apply_model(digest), answer(llm)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with torch.device("meta"):
        size = (
            2 * AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model)).num_parameters()
        )
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with (
        tempfile.TemporaryDirectory() as options.folder,
        cluster(memory=size * (options.steps + 1) * 3 // 5 + (128 << 20)) as masters,
        ProcessPoolExecutor(RANKS + 1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        os.environ["SHARDWELL_MASTERS"] = ",".join(masters)
        engine, ranks = (
            pool.submit(follow, options),
            [pool.submit(train, options, rank) for rank in range(RANKS)],
        )
        stored = [sum(step) for step in zip(*(rank.result() for rank in ranks), strict=True)]
        for step, (weights, tokens, cached, cached_again) in enumerate(engine.result(), 1):
            fresh = pool.submit(start_afresh, f"{options.folder}/{step}").result()
            print(
                f"Step {step}: stored {stored[step] / size:.1%} of the model; {cached} tokens cached "
                f"from the step before, and {cached_again} from this one",
                flush=True,
            )
            if (weights, tokens) != fresh or cached or not cached_again:
                raise SystemExit(f"The engine gave {weights} and {tokens}, and a fresh one {fresh}.")
    print("At every step the engine's weights and tokens equal those of a fresh one.")


if __name__ == "__main__":
    main()
