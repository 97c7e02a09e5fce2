"""Time to first token for a long prompt, with and without a prefix that another process has cached."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwell
from cluster import Cluster
from shardwell.transformers import PrefixCache

ROUNDS, NEW_TOKENS = 3, 32


def start(options: argparse.Namespace) -> tuple[Any, PrefixCache, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    text = "\n".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    prompt = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[
        :, : options.tokens
    ]
    return (
        model,
        PrefixCache(shardwell.connect(options.masters), model, options.model),
        prompt.to(options.device),
    )


def fill(options: argparse.Namespace) -> None:
    _, cache, prompt = start(options)
    cache.generate(prompt, max_new_tokens=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4128)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        cluster.start_node("node", "2GiB")
        options.masters = cluster.masters
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(fill, options).result()
        model, cache, prompt = start(options)
        print(f"{cache.restore(prompt).get_seq_length()} of {prompt.shape[1]} tokens are cached.")
        outputs, greedy = [], {"do_sample": False, "attention_mask": torch.ones_like(prompt)}
        for what, generate in (("Without the cache", model.generate), ("With it", cache.generate)):
            outputs.append(generate(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **greedy))
            times = []
            for _ in range(ROUNDS):
                began = time.perf_counter()
                generate(prompt, max_new_tokens=1, **greedy).tolist()
                times.append(time.perf_counter() - began)
            print(f"{what}: {statistics.median(times):.3f} s to the first token")
    if not torch.equal(*outputs):
        raise AssertionError("the tokens differ")
    print(f"The next {NEW_TOKENS} tokens are the same both ways.")


if __name__ == "__main__":
    main()
