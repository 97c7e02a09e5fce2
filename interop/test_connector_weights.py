"""Whole vLLM engines that start from, and follow, published versions."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from shardwell import BlockFP8
from tensors import quantize
from vllm_engine import CACHED, HAS_GPU, make_model, prompt

FOLLOWS = {"weight_transfer_config": {"backend": "shardwell"}}


def update(engine, step, model=None, **info):
    def run(llm):
        llm.start_weight_update()
        llm.update_weights({"update_info": {"model": "policy", "step": step} | info})
        llm.finish_weight_update()

    engine.call(run)
    engine.model = model or engine.model


def checkpoint(folder, kind="llama", seed=0, **changes):
    """A model, and its tensors under the names that its files have."""
    return make_model(folder, kind, seed, **changes), load_file(folder / "model.safetensors")


def test_weights_and_kv_switch_together_on_engines_of_any_size(start, folder, cluster):
    model, weights = checkpoint(folder)
    (folder / "model.safetensors").unlink()
    cluster.observer.publish("policy", 0, weights, delta=True, keep=3)
    cold = FOLLOWS | {"load_format": "shardwell", "model_loader_extra_config": {"model": "policy"}}
    one, other = start(model, **cold), start(model, **cold, tensor_parallel_size=1 if HAS_GPU else 2)
    tokens = one.saved()
    assert other.ask(tokens) == CACHED

    newer, weights = checkpoint(folder.with_name("newer"), seed=1)
    cluster.observer.publish("policy", 1, weights, delta=True, keep=3)
    update(other, 1, newer)
    assert other.ask(tokens) == 0 and one.ask(tokens) == CACHED
    other.forget()
    update(one, 1, newer)
    assert one.ask(tokens) == CACHED and one.count("loads") == 2

    # Even equal weights are another step.
    cluster.observer.publish("policy", 2, weights, delta=True, keep=3)
    update(one, 2)
    assert one.ask(tokens) == 0


def test_a_request_that_runs_across_an_update_goes_on_without_the_old_steps_kv(start, folder, cluster):
    engine = start(make_model(folder), **FOLLOWS, environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    newer, weights = checkpoint(folder.with_name("newer"), seed=1)
    cluster.observer.publish("policy", 1, weights)
    tokens = prompt()

    def begin(llm):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, detokenize=False)
        llm.llm_engine.add_request("r", {"prompt_token_ids": tokens}, sampling)
        while not llm.llm_engine.step():
            pass

    def finish(llm):
        while not (done := [output for output in llm.llm_engine.step() if output.finished]):
            pass
        return list(done[0].outputs[0].token_ids)

    engine.call(begin)
    update(engine, 1, newer)
    answer = engine.call(finish)
    assert engine.ask_all([tokens + answer[:6]])[0].tokens == answer[6:]


def test_a_step_that_does_not_exist_leaves_the_model_as_it_was(start, folder, cluster):
    model, weights = checkpoint(folder)
    engine = start(model, **FOLLOWS)
    with pytest.raises(RuntimeError, match="has no step 5"):
        update(engine, 5, wait=0)
    engine.ask(prompt())
    cluster.observer.publish("policy", 5, dict(list(weights.items())[1:]))
    with pytest.raises(RuntimeError, match="did not load 1 parameters"):
        update(engine, 5)
    cluster.observer.publish("policy", 6, weights)
    update(engine, 6)
    engine.ask(prompt())


OTHERS = {
    "layerwise": ("llama", {}, {"environment": {"VLLM_RELOAD_MODE": "layerwise"}}),
    "experts": ("mixtral", {"num_local_experts": 4}, {"settings": {"weights_version": "any"}}),
    "regrouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, {}),
    "tied": ("llama", {"tie_word_embeddings": True}, {}),
}


@pytest.mark.parametrize("case", OTHERS)
def test_loaders_that_no_plan_covers_get_whole_tensors(start, folder, cluster, case):
    kind, changes, options = OTHERS[case]
    engine = start(make_model(folder, kind, **changes), **FOLLOWS, **options)
    for step in (1, 2):
        newer, weights = checkpoint(folder.with_name(f"step{step}"), kind, step, **changes)
        cluster.observer.publish("policy", step, weights)
        update(engine, step, newer)
        engine.ask(prompt())


@pytest.mark.skipif(not HAS_GPU, reason="vLLM has no FP8 kernels for this CPU")
def test_a_quantised_engine_gives_what_a_fresh_one_does(start, folder, cluster):
    make_model(folder)
    _, weights = checkpoint(newer := folder.with_name("newer"), seed=1)
    engine, fresh = start(**FOLLOWS, quantization="fp8"), start(folder=newer, masters="", quantization="fp8")
    cluster.observer.publish("policy", 1, {name: weight.cuda() for name, weight in weights.items()})
    update(engine, 1)
    tokens = prompt()
    assert engine.ask_all([tokens]) == fresh.ask_all([tokens])


@pytest.mark.skipif(not HAS_GPU, reason="vLLM has no FP8 kernels for this CPU")
def test_blocks_of_fp8_from_the_trainer_give_what_such_a_checkpoint_does(start, folder, cluster):
    model, _ = checkpoint(folder)
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    model.config.quantization_config = blocks
    model.config.save_pretrained(folder)
    for step in range(2):
        _, weights = checkpoint(folder.with_name("other"), seed=step)
        cluster.observer.publish(
            "policy", step, {n: BlockFP8(w.cuda()) if "_proj" in n else w for n, w in weights.items()}
        )
    for name in [name for name in weights if "_proj" in name]:
        weights[name], weights[f"{name}_scale_inv"] = quantize(weights[name])
    save_file(weights, folder / "model.safetensors")
    cold = {"load_format": "shardwell", "model_loader_extra_config": {"model": "policy", "step": 0}}
    engine, fresh, tokens = start(**FOLLOWS, **cold), start(masters=""), prompt()
    assert engine.ask_all([tokens]) != (expected := fresh.ask_all([tokens]))
    update(engine, 1)
    assert engine.ask_all([tokens]) == expected


def test_the_example_trains_and_follows(folder):
    make_model(folder)
    script = Path(__file__).parents[1] / "examples/train_with_vllm.py"
    result = subprocess.run([sys.executable, script, folder, "--steps", "2"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
