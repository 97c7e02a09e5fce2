"""Whole SGLang engines without compiled kernels, each in its own processes, with one of the plug-ins."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from cluster import wait_for
from engine_process import EngineProcess
from small_models import CHUNK, HAS_GPU, NEW, TOLERANCES, Answer, assert_right, prompt

MODES = ["storage", "layer_wise", "prefetch"]

sys.path.append(str(Path(__file__).parents[1] / "tools/sglang-torch"))
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
if HAS_GPU:
    os.environ.update(
        SGLANG_FORCE_FUSED_OP_BACKEND="torch",
        SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
        SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
    )
    # Importing SGLang starts CUDA, which no fork survives.
    _processes = multiprocessing.get_context("spawn")
else:
    # Engines are forked from one process that has imported SGLang, which saves most of their start.
    _processes = multiprocessing.get_context("forkserver")
    _processes.set_forkserver_preload(
        ["sglang_on_cpu", __name__, "sglang.srt.entrypoints.engine", "sglang.srt.models.registry"]
    )


def plug_in(mode, settings):
    """The engine's arguments, as in docs/sglang.md. It waits for its loads, so that hits can be counted."""
    if mode == "storage":
        place = {
            "backend_name": "shardwell",
            "module_path": "shardwell.sglang",
            "class_name": "ShardwellStorage",
        }
        return {
            "enable_hierarchical_cache": True,
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config": json.dumps(
                place | {"prefetch_threshold": CHUNK} | settings
            ),
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_io_backend": "direct",
            "hicache_mem_layout": "layer_first",
            "hicache_ratio": 2.0,
        }
    linker = {
        "linker": "ShardwellLinker",
        "linker_module_path": "shardwell.sglang",
        "linker_extra_config": settings,
    }
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": linker
        | {"load_mode": mode, "prefetch_policy": "wait_complete"},
    }


def _start(arguments, prepare):
    import sglang

    if not HAS_GPU:
        # SGLang would spawn its scheduler, which would import everything again.
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
    if prepare:
        prepare()
    return sglang.Engine(**arguments)


def generate(engine, prompts, count, **options):
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    options = {name: [value] * len(prompts) for name, value in options.items() if value}
    answers = []
    for result in engine.generate(
        input_ids=prompts, sampling_params=sampling, return_logprob=True, **options
    ):
        facts = result["meta_info"]
        assert facts["finish_reason"]["type"] == "length", f"the request ended with {facts['finish_reason']}"
        logprobs = [logprob for logprob, *_ in facts["output_token_logprobs"]]
        answers.append(Answer(result["output_ids"], logprobs, facts["cached_tokens"], facts))
    return answers


class Engine(EngineProcess):
    """`model` is the same model in transformers. With it, every answer is checked."""

    def __init__(self, mode, folder, model=None, *, masters="", settings=None, prepare=None, **arguments):
        usual = {
            "model_path": str(folder),
            "device": "cuda" if HAS_GPU else "cpu",
            "dtype": "float16" if HAS_GPU else "float32",
            "sampling_backend": "pytorch",
            "grammar_backend": "none",
            "attention_backend": "torch_native",
            "skip_tokenizer_init": True,
            "page_size": CHUNK,
            "max_total_tokens": 8192,
            "max_running_requests": 8,
            "log_level": "info",
        }
        arguments = usual | plug_in(mode, {"timeout": 30} | (settings or {})) | arguments
        super().__init__(_processes, lambda: _start(arguments, prepare), {"SHARDWELL_MASTERS": masters})
        self.model, self._tolerance = model, TOLERANCES[arguments["dtype"]]

    def ask_all(self, prompts, count=NEW, salt=None, **options):
        answers = self.call(lambda engine: generate(engine, prompts, count, cache_salt=salt, **options))
        for tokens, answer in zip(prompts, answers, strict=True) if self.model else ():
            assert_right(self.model, tokens, answer, self._tolerance)
        return answers

    def ask(self, tokens, **options):
        """Returns how many tokens were cached."""
        return self.ask_all([tokens], **options)[0].cached

    def saved(self, tokens=None, **options):
        """A prompt that the engine has answered and saved, and that its own cache has forgotten."""
        tokens = tokens or prompt()
        self.ask(tokens, **options)
        self.forget()
        return tokens

    def forget(self):
        """Empties SGLang's own cache, which it refuses until the saves have ended."""
        wait_for(lambda: self.call(lambda engine: engine.flush_cache().success), "the engine is idle")
