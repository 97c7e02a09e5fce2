"""Whole SGLang engines with each plug-in. Every answer is compared with that of transformers."""

import contextlib
import json
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file

from cluster import Cluster, freeze, wait_for
from sglang_engine import MODES, Engine
from small_models import (
    CACHED,
    CHUNK,
    HAS_GPU,
    SHAPE,
    SHARED_MODELS,
    assert_shares_with_transformers,
    make_model,
    prompt,
)

each_mode = pytest.mark.parametrize("mode", MODES)
each_plug_in = pytest.mark.parametrize("mode", MODES[:2])


@pytest.fixture
def start(cluster, folder):
    with contextlib.ExitStack() as stack:
        yield lambda mode, model=None, folder=folder, **options: stack.enter_context(
            Engine(mode, folder, model, **{"masters": cluster.masters} | options)
        )


def test_each_plug_in_loads_what_the_others_saved_and_misses_the_rest(start, folder):
    model = make_model(folder)
    engines = [start(mode, model) for mode in MODES]
    for writer, reader in zip(engines, engines[1:] + engines[:1], strict=True):
        first, second, salted = writer.saved(), writer.saved(), writer.saved(salt="one")
        fork = first[: 2 * CHUNK + 5] + prompt(100)
        assert [answer.cached for answer in reader.ask_all([fork, prompt(), second])] == [
            2 * CHUNK,
            0,
            CACHED,
        ]
        # The engine now has the first two pages itself.
        assert reader.ask(first) == CACHED
        assert [reader.ask(salted, salt=salt) for salt in ("two", None, "one")] == [0, 0, CACHED]


@pytest.mark.parametrize(("name", "mode"), list(zip(SHARED_MODELS, MODES * 2, strict=False)))
def test_transformers_and_sglang_load_what_the_other_saved(cluster, start, folder, name, mode):
    assert_shares_with_transformers(start(mode, make_model(folder, **SHARED_MODELS[name])), cluster, folder)


@each_plug_in
def test_two_ranks_share_with_transformers(cluster, start, folder, mode):
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    engine = start(mode, make_model(folder), tp_size=2, prepare=lambda: os.environ.update(cores))
    assert_shares_with_transformers(engine, cluster, folder)


@each_mode
def test_a_full_frozen_or_failed_over_store_fails_no_request(start, folder, tmp_path, mode):
    (place := tmp_path / "small").mkdir()
    with Cluster(place, masters=3) as cluster:
        # A prompt has 1 MiB.
        cluster.start_node("node", "4MiB")
        node = cluster.processes["node"]
        engine = start(
            mode, make_model(folder), masters=cluster.masters, settings={"timeout": 4, "transport": "tcp"}
        )

        def works():
            return engine.ask(engine.saved()) == CACHED

        prompts = [engine.saved() for _ in range(8)]
        assert engine.ask(prompts[0]) == 0
        wait_for(works, "a full store takes new prompts")

        tokens = engine.saved()
        cluster.kill(cluster.leader())
        wait_for(lambda: engine.ask(engine.saved(tokens)) == CACHED, "the new leader has the prompt")

        # The masters still list the pages, so their load begins and fails.
        tokens = engine.saved()
        freeze(node)
        assert [answer.cached for answer in engine.ask_all([tokens, prompt()])] == [0, 0]
        engine.forget()
        node.send_signal(signal.SIGCONT)
        wait_for(works, "the node is used again")


def lose_pages_after_each_lookup():
    from shardwell.sglang._client import Client

    load = Client.load
    Client.load = lambda self, keys, *rest, **named: load(self, [*keys[:-1], "00" * 32], *rest, **named)


@pytest.mark.parametrize("options", [{}, {"disable_overlap_schedule": True}], ids=["overlap", "plain"])
def test_requests_whose_layers_fail_to_load_are_computed(start, folder, options):
    engine = start(
        "layer_wise",
        make_model(folder),
        prepare=lose_pages_after_each_lookup,
        chunked_prefill_size=256,
        **options,
    )
    short, other, long = engine.saved(), engine.saved(), engine.saved() + prompt(400)
    answers = engine.ask_all([prompt(20), short, other, long], count=12)
    assert [answer.transfer["num_retractions"] for answer in answers] == [0, 1, 1, 1]
    # What they left in the engine's own cache is right too.
    assert engine.ask(short) == CACHED
    engine.forget()


@each_plug_in
def test_new_weights_get_no_old_kv_and_save_none(cluster, start, folder, tmp_path, mode):
    old, new = make_model(folder), make_model(tmp_path / "new", seed=1)
    engine = start(mode, old)
    tokens = engine.saved()

    def update(path, model):
        assert engine.call(lambda sglang: sglang.update_weights_from_disk(str(path)))[0]
        engine.model = model

    update(tmp_path / "new", new)
    assert (engine.ask(tokens), engine.ask(engine.saved())) == (0, CACHED)
    engine.forget()
    update(folder, old)
    assert engine.ask(tokens) == CACHED

    # Without a flush, SGLang builds on the KV of the old weights.
    weights = [(name, weight.data) for name, weight in new.named_parameters()]
    engine.call(lambda sglang: sglang.begin_weight_update())
    assert engine.call(lambda sglang: sglang.update_weights_from_tensor(weights, flush_cache=False))[0]
    engine.call(lambda sglang: sglang.end_weight_update())
    engine.model, stored = None, set(cluster.observer.list())
    engine.saved(tokens + prompt())
    assert set(cluster.observer.list()) == stored
    engine.model = new
    assert engine.ask(engine.saved()) == CACHED


def test_other_settings_miss(start, folder):
    tokens = start("layer_wise", make_model(folder)).saved()
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}})
    for other in [start("layer_wise", dtype="bfloat16"), start("storage", json_model_override_args=rope)]:
        assert (other.ask(tokens), other.ask(other.saved())) == (0, CACHED)


def test_another_adapter_at_the_same_name_and_path_misses(cluster, start, folder, tmp_path):
    def unpin():
        if not HAS_GPU:
            sys.modules["sglang_on_cpu"].without_pinned_memory()

    def write_adapter():
        name = "base_model.model.model.layers.1.self_attn.v_proj"
        weights = {
            f"{name}.lora_A.weight": torch.randn(8, SHAPE["hidden_size"]),
            f"{name}.lora_B.weight": torch.randn(128, 8),
        }
        save_file(weights, adapter / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
        (adapter / "adapter_config.json").write_text(json.dumps(config))

    model, lora = make_model(folder), {"enable_lora": True, "lora_backend": "torch_native", "prepare": unpin}
    (adapter := tmp_path / "adapter").mkdir()
    write_adapter()
    first = start("layer_wise", lora_paths=[f"tuned={adapter}"], **lora)
    tokens = first.saved(lora_path="tuned")
    assert [first.ask(tokens), first.ask(tokens, lora_path="tuned")] == [0, CACHED]
    write_adapter()
    assert start("layer_wise", lora_paths=[f"tuned={adapter}"], **lora).ask(tokens, lora_path="tuned") == 0

    # An adapter that is loaded later has an id that no other ever has, so the engine shares the rest.
    later = start("layer_wise", model, max_lora_rank=8, lora_target_modules=["v_proj"], **lora)
    assert_shares_with_transformers(later, cluster, folder)
    assert later.call(lambda sglang: sglang.load_lora_adapter("tuned", str(adapter))).success
    tokens, later.model = later.saved(), None
    assert later.ask(tokens, lora_path="tuned") == 0


def test_clearing_hides_pages_from_one_engine_and_removes_none(cluster, start, folder):
    engine = start("storage", make_model(folder))
    tokens, stored = engine.saved(), set(cluster.observer.list())
    engine.call(
        lambda sglang: sglang.loop.run_until_complete(sglang.tokenizer_manager.clear_hicache_storage())
    )
    assert set(cluster.observer.list()) == stored and engine.ask(tokens) == 0
    engine.forget()
    assert engine.ask(tokens) == CACHED


def test_an_engine_without_a_cluster_has_its_own_store(start, folder):
    # No other kind of engine shares this kind of model.
    engine = start("layer_wise", make_model(folder, "olmo2"), masters="")
    assert engine.ask(engine.saved()) == CACHED
