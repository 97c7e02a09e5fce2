"""Whole vLLM engines with ShardwellConnector, each in its own processes, on small random models."""

import multiprocessing
import os
import sys
import time

from cluster import wait_for
from engine_process import EngineProcess
from small_models import (
    CACHED,
    CHUNK,
    HAS_GPU,
    LENGTH,
    NEW,
    TOLERANCES,
    Answer,
    assert_right,
    make_model,
    prompt,
)

__all__ = ["CACHED", "CHUNK", "HAS_GPU", "LENGTH", "Engine", "generate", "make_model", "prompt"]

# Engines are forked from one process that has imported vLLM, which saves most of their start.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        __name__,
        "shardwell.vllm._connector",
        "vllm.entrypoints.llm",
        "vllm.model_executor.models.transformers",
        "vllm.v1.engine.core",
        "vllm.v1.worker.gpu_worker",
        "vllm.v1.worker.gpu.model_runner" if HAS_GPU else "vllm_torch_cpu.worker",
    ]
)
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
os.environ.update(
    VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"
)


def _start(arguments):
    from vllm import LLM

    return LLM(**arguments)


def generate(llm, prompts, count, transfers=None, **options):
    """`transfers` has each prompt's `kv_transfer_params`."""
    from vllm import SamplingParams

    usual = {"temperature": 0, "max_tokens": count, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    sampling = [
        SamplingParams(**usual, extra_args=transfer and {"kv_transfer_params": transfer})
        for transfer in transfers or [None] * len(prompts)
    ]
    answers = []
    for result in llm.generate(prompts, sampling, use_tqdm=False, **options):
        output = result.outputs[0]
        assert output.finish_reason == "length", f"the request ended with {output.finish_reason}"
        logprobs = [
            choices[token].logprob for token, choices in zip(output.token_ids, output.logprobs, strict=True)
        ]
        answers.append(
            Answer(list(output.token_ids), logprobs, result.num_cached_tokens, result.kv_transfer_params)
        )
    return answers


class Engine(EngineProcess):
    """`model` is the same model in transformers. With it, every answer is checked."""

    def __init__(
        self, folder, model=None, *, masters="", settings=None, environment=None, role="kv_both", **arguments
    ):
        transfer = {"kv_connector": "ShardwellConnector", "kv_role": role}
        usual = {
            "model": str(folder),
            "dtype": "float16" if HAS_GPU else "float32",
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "max_model_len": 1024,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 1024,
            "block_size": 16,
            "kv_cache_memory_bytes": 32 << 20,
            "gpu_memory_utilization": 0.05,
            "disable_log_stats": False,
            "kv_transfer_config": transfer
            | {"kv_connector_extra_config": {"chunk": CHUNK} | (settings or {})},
        }
        environment = {"SHARDWELL_MASTERS": masters, "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} | (
            environment or {}
        )
        super().__init__(_processes, lambda: _start(usual | arguments), environment)
        self.model, self._tolerance = model, TOLERANCES[(usual | arguments)["dtype"]]

    def ask_all(self, prompts, count=NEW, salt=None, **options):
        inputs = [{"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {}) for tokens in prompts]
        answers = self.call(lambda llm: generate(llm, inputs, count, **options))
        for tokens, answer in zip(prompts, answers, strict=True) if self.model else ():
            assert_right(self.model, tokens, answer, self._tolerance)
        return answers

    def ask(self, tokens, **options):
        """Returns how many tokens were cached."""
        return self.ask_all([tokens], **options)[0].cached

    def saved(self, tokens=None, **options):
        """A prompt that the engine has answered and saved, and that its own prefix cache has forgotten."""
        tokens = tokens or prompt()
        self.ask(tokens, **options)
        self.forget()
        return tokens

    def forget(self):
        """Empties vLLM's own prefix cache, which first waits for the saves."""
        wait_for(lambda: self.call(lambda llm: llm.reset_prefix_cache()), "the engine's blocks are free")

    def count(self, name):
        """One of the connector's counters in vLLM's metrics."""
        self.ask(prompt(3))  # workers report in steps
        metrics = self.call(lambda llm: llm.get_metrics())
        return sum(metric.value for metric in metrics if metric.name == f"vllm:shardwell_{name}")

    def seconds_for(self, tokens):
        began = time.monotonic()
        self.ask(tokens)
        return time.monotonic() - began
