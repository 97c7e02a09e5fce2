"""The kinds of engine that the connector serves, and those that it refuses."""

import json
import urllib.request

import pytest
import torch

from cluster import wait_for
from vllm_engine import CACHED, CHUNK, HAS_GPU, LENGTH, make_model, prompt

GEMMA = {"kind": "gemma3_text", "head_dim": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
MLA = {
    "kind": "deepseek_v2",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "first_k_dense_replace": 4,
    "q_lora_rank": None,
    "initializer_range": 0.05,
}
RECURRENT = {
    "kind": "lfm2",
    "layer_types": ["conv", "full_attention"] * 2,
    "block_auto_adjust_ff_dim": False,
    "conv_dim": 256,
    "block_dim": 256,
}
MAMBA = {
    "kind": "granitemoehybrid",
    "layer_types": ["mamba", "attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 256,
    "attention_multiplier": 0.125,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
MOE = {"kind": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "plain": {},
    "window": {"kind": "mistral", "sliding_window": 100},
    "short_window_and_full": GEMMA | {"sliding_window": 24},
    "long_window_and_full": GEMMA | {"sliding_window": 129},
    "mla": MLA,
    "convolution_and_full": RECURRENT,
    "mamba_and_full": MAMBA,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_restored_prompt_gets_the_computed_answer(start, folder, name):
    if name == "mla" and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    is_recurrent = MODELS[name] in (RECURRENT, MAMBA)
    options = {"max_num_batched_tokens": 112, "enable_prefix_caching": True}
    if HAS_GPU and "window_and_full" in name:
        options["dtype"] = "bfloat16"  # vLLM refuses Gemma in float16
    engine = start(
        make_model(folder, **MODELS[name]), settings={"chunk": None if is_recurrent else CHUNK}, **options
    )
    tokens = engine.saved()
    assert engine.ask(tokens) >= CACHED and engine.count("hit_tokens") >= CACHED
    # A longer prompt builds on what was loaded, and then on a part that the engine has itself.
    longer = engine.saved(tokens + prompt())
    engine.ask(longer[:150])
    assert engine.ask(longer) >= 2 * CACHED and not engine.count("failed_loads")


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 4, reason="needs four GPUs, or none")
@pytest.mark.parametrize(
    "changes", [{"kind": "qwen2", "tie_word_embeddings": True}, MOE], ids=["dense", "experts"]
)
def test_kv_saved_at_one_tensor_parallel_size_loads_at_another(start, folder, changes):
    model = make_model(folder, **changes)
    # With four ranks, each of the two KV heads is on two.
    engines = [start(model, tensor_parallel_size=size) for size in ((1, 2) if changes is MOE else (1, 2, 4))]
    for saver in engines:
        tokens = saver.saved()
        assert [engine.ask(tokens) for engine in engines] == [CACHED] * len(engines)
    assert len({engine.count("saved_bytes") for engine in engines}) == 1


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
def test_a_prefix_needs_every_pipeline_stage(start, folder, cluster):
    model = make_model(folder)
    first, second = (start(model, pipeline_parallel_size=2) for _ in range(2))
    assert second.ask(first.saved()) == CACHED
    before = set(cluster.observer.list())
    tokens = first.saved(prompt(CHUNK + 9))
    [one_stage, _] = set(cluster.observer.list()) - before
    cluster.observer.remove(one_stage)
    assert second.ask(tokens) == 0 and not second.count("failed_loads")


def test_preempted_requests_resume_from_the_store(start, folder):
    engine = start(make_model(folder), num_gpu_blocks_override=66, settings={"save_decoded": True})
    engine.ask_all([prompt(200) for _ in range(8)], 150)
    preemptions = engine.call(
        lambda llm: [m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions"]
    )
    assert preemptions[0] and engine.count("hit_tokens")
    engine.forget()


def test_aborts_at_any_step_leave_no_block_held(start, folder):
    engine = start(make_model(folder), environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    stored = [engine.saved() for _ in range(6)]
    fresh = [prompt() for _ in stored]

    def abort_midway(llm):
        from vllm import SamplingParams

        for steps, prompts in enumerate(zip(stored, fresh, strict=True)):
            for name, tokens in zip("ab", prompts, strict=True):
                llm.llm_engine.add_request(
                    f"{name}{steps}", {"prompt_token_ids": tokens}, SamplingParams(detokenize=False)
                )
            for _ in range(steps):
                llm.llm_engine.step()
            llm.llm_engine.abort_request([f"a{steps}", f"b{steps}"])

    engine.call(abort_midway)
    engine.ask_all(fresh)
    engine.forget()
    assert [engine.ask(tokens) for tokens in stored + fresh] == [CACHED] * 12


@pytest.mark.parametrize("executor", ["uni", "mp"])
def test_without_a_cluster_an_engine_has_memory_and_a_disk_of_its_own(start, folder, tmp_path, executor):
    settings = {" Memory ": "4 mib", "disk": str(tmp_path / "disk"), "disk-size": "64MB", "timeout": "10"}
    # The engine sizes its cache as it would for a user.
    sizing = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3} if HAS_GPU else {}
    engine = start(
        make_model(folder), masters="", settings=settings, distributed_executor_backend=executor, **sizing
    )
    stored = [engine.saved() for _ in range(12)]
    assert engine.count("saved_bytes") > 4 << 20
    assert [engine.ask(tokens) for tokens in stored] == [CACHED] * 12


def test_counts_reach_vllms_metrics_and_the_status_page(start, folder, cluster):
    engine = start(make_model(folder), served_model_name="<b>tiny</b>")
    engine.ask(engine.saved())
    size = cluster.observer.stat(cluster.observer.list()[0]).parts[0].size * CACHED // CHUNK
    expected = {"hit_tokens": CACHED, "loads": 1, "saves": 1, "loaded_bytes": size, "saved_bytes": size}
    assert {name: engine.count(name) for name in expected} == expected
    assert engine.count("missed_tokens") >= 2 * LENGTH - CACHED

    def shown():
        with urllib.request.urlopen(f"http://{cluster.http[cluster.masters]}/page/overview") as page:
            return {model["model"]: model["counts"] for model in json.load(page)["engines"]}.get(
                "<b>tiny</b>", {}
            )

    wait_for(lambda: (expected | {"engines": 1}).items() <= shown().items(), "the page has them")
    assert shown()["load_microseconds"] > 0


REFUSED = {
    "SHARDWELL_TOKEN": {"role": "kv_producer", "settings": {"listen": "0.0.0.0:0"}},
    "no setting 'memroy'": {"settings": {"memroy": "1GiB"}},
    "chunk of 40 tokens": {"settings": {"chunk": 40}},
    "memory and disk are for its embedded store": {"settings": {"memory": "1GiB"}},
    "a token": {"environment": {"SHARDWELL_TOKEN": "that-the-cluster-does-not-have"}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_work_is_refused_by_name_at_the_start(start, folder, cause):
    options = REFUSED[cause]
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | options.get("environment", {})
    with pytest.raises(RuntimeError, match=cause):
        start(make_model(folder), **options | {"environment": environment}).ask(prompt())
