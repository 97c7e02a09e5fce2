"""Two FSDP ranks train a Llama and publish each step. A separate engine refits, and its logits are compared.

The trainer holds half the rows of each of Llama's matrices. The engine holds whole ones, with query, key and
value fused, and gate and up too.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, Phi3Config, Phi3ForCausalLM

import shardwell
from local_cluster import cluster

RANKS = 2
TEXT = b"Weights go from the ranks that train them to the ranks that serve them, one whole step at a time."
TOKENS = torch.tensor([list(TEXT)])


def train(options: argparse.Namespace, rank: int) -> list[torch.Tensor]:
    """Returns the logits after each step."""
    dist.init_process_group("gloo", init_method=f"file://{options.folder}/group", rank=rank, world_size=RANKS)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    optimizer, batch, logits = torch.optim.SGD(model.parameters(), lr=5e-4), TOKENS.chunk(RANKS, 1)[rank], []
    with shardwell.connect(options.masters) as store:
        for step in range(options.steps):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            # Every step is kept, since this engine must not skip any.
            store.publish("policy", step, dict(model.named_parameters()), keep=options.steps)
            with torch.no_grad():
                logits.append(model(TOKENS).logits)
    dist.destroy_process_group()
    return logits


class Engine(Phi3ForCausalLM):
    """Phi-3 is Llama with fused projections."""

    def load_weights(self, weights: Iterable[tuple[str, Any]]) -> None:
        config = self.config
        shared = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
        qkv, gate_up = [config.hidden_size, shared, shared], [config.intermediate_size] * 2
        fused = {f"{part}_proj": ("qkv_proj", qkv, i) for i, part in enumerate("qkv")}
        fused |= {f"{part}_proj": ("gate_up_proj", gate_up, i) for i, part in enumerate(["gate", "up"])}
        for name, weight in weights:
            if (part := name.split(".")[-2]) in fused:
                whole, sizes, index = fused[part]
                self.get_parameter(name.replace(part, whole)).data.split(sizes)[index].copy_(weight)
            else:
                self.get_parameter(name).data.copy_(weight)


def serve(options: argparse.Namespace) -> list[torch.Tensor]:
    """Starts from random weights. Returns the logits after each refit."""
    llama = AutoConfig.from_pretrained(options.model).to_dict()
    engine = Engine(Phi3Config(**llama | {"model_type": "phi3", "dtype": "float32"})).eval()
    plan, logits = None, []
    with shardwell.connect(options.masters) as store, torch.no_grad():
        for step in range(options.steps):
            with store.version("policy", step, wait=600) as version:
                plan = plan or shardwell.capture(engine, version.tensors)
                version.pull(plan)
            logits.append(engine(TOKENS).logits)
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with torch.device("meta"):
        size = (
            4 * AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model)).num_parameters()
        )
    with (
        tempfile.TemporaryDirectory() as options.folder,
        ProcessPoolExecutor(
            RANKS + 1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
        ) as pool,
        cluster(memory=size * options.steps * 3 // 5 + (16 << 20)) as masters,
    ):
        options.masters = list(masters)
        engine, ranks = (
            pool.submit(serve, options),
            [pool.submit(train, options, rank) for rank in range(RANKS)],
        )
        trained, served = ranks[0].result(), engine.result()
    for step, (expected, got) in enumerate(zip(trained, served, strict=True)):
        loss = torch.nn.functional.cross_entropy(got[0, :-1], TOKENS[0, 1:])
        print(
            f"Step {step}: loss {loss:.4f}, largest difference in logits {(got - expected).abs().max():.1e}"
        )
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    print("The engine's logits match the trainer's at every step.")


if __name__ == "__main__":
    main()
