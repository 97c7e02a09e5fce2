"""Whole vLLM engines with ShardwellConnector, each in its own processes, on small random models."""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from typing import NamedTuple

import cloudpickle
import torch
import transformers

from cluster import wait_for

HAS_GPU = torch.cuda.device_count() > 0
CHUNK, LENGTH, NEW, VOCABULARY = 64, 300, 6, 512
# The whole chunks of a prompt.
CACHED = LENGTH // CHUNK * CHUNK
# How far rounding moves a log-probability. Wrong KV moves it by whole units.
TOLERANCES = {"float32": 0.005, "float16": 0.1, "bfloat16": 0.4}
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # With smaller weights, an answer would hardly depend on the KV.
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}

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


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int
    transfer: dict | None


def make_model(folder, kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(folder)
    return model


def prompt(length=LENGTH):
    return random.choices(range(3, VOCABULARY), k=length)


def assert_right(model, tokens, answer, tolerance):
    """Compares with transformers, which has no cache."""
    with torch.no_grad():
        logits = model(torch.tensor([tokens + answer.tokens[:-1]]), use_cache=False).logits[
            0, len(tokens) - 1 :
        ]
    logprobs = logits.log_softmax(-1)
    expected = logprobs[range(len(answer.tokens)), answer.tokens]
    assert (logprobs.max(-1).values - expected).max() < tolerance, (
        f"other tokens after {answer.cached} cached"
    )
    assert (expected - torch.tensor(answer.logprobs)).abs().max() < tolerance, (
        f"wrong after {answer.cached} cached"
    )


def _serve(pipe, arguments, environment):
    os.setsid()
    os.environ.update(environment)
    if "PYTHONPATH" in environment:
        sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    from vllm import LLM

    try:
        llm = LLM(**arguments)
    except Exception:
        return pipe.send((False, traceback.format_exc()))
    pipe.send((True, None))
    while True:
        try:
            pipe.send((True, cloudpickle.loads(pipe.recv())(llm)))
        except EOFError:
            return
        except Exception:
            pipe.send((False, traceback.format_exc()))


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


class Engine:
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
        self.model, (self._pipe, theirs) = model, _processes.Pipe()
        environment = {"SHARDWELL_MASTERS": masters, "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} | (
            environment or {}
        )
        self._process = _processes.Process(target=_serve, args=(theirs, usual | arguments, environment))
        self._process.start()
        self._is_starting, self._tolerance = True, TOLERANCES[(usual | arguments)["dtype"]]
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def call(self, function):
        """Calls a function with the engine's `LLM`, in its process."""
        if self._is_starting:
            self._is_starting = False
            self._receive()
        self._pipe.send(cloudpickle.dumps(function))
        return self._receive()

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

    def _receive(self):
        succeeded, result = self._pipe.recv()
        if not succeeded:
            raise RuntimeError(result)
        return result
