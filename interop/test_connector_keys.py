"""An engine never gets KV that it would not have computed itself."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from small_models import SHAPE, SHARED_MODELS, VOCABULARY, assert_shares_with_transformers
from vllm_engine import CACHED, HAS_GPU, generate, make_model, prompt

V_PROJ = "model.layers.1.self_attn.v_proj.weight"


def test_other_weights_at_the_same_path_miss_and_the_same_weights_elsewhere_hit(start, folder, tmp_path):
    model = make_model(folder)
    tokens = start(model).saved()
    shutil.copytree(folder, tmp_path / "copy")
    assert start(model, served_model_name="x", folder=tmp_path / "copy").ask(tokens) == CACHED

    # No value changes, only its place.
    weight = model.get_parameter(V_PROJ).data
    weight[[0, 1]] = weight[[1, 0]]
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder)
    assert start(model).ask(tokens) == 0


OTHERS = {
    "dtype": {"dtype": "bfloat16"},
    "rope": {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
    "kv_quantisation": {"kv_cache_dtype": "fp8"},
    "weight_quantisation": {"quantization": "fp8"},
}


@pytest.mark.parametrize("difference", OTHERS)
def test_an_engine_with_other_settings_misses(start, folder, difference):
    if difference == "weight_quantisation" and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    # A GPU's attention kernels take FP8 KV only with bfloat16.
    both = {"dtype": "bfloat16"} if difference == "kv_quantisation" and HAS_GPU else {}
    first, other = start(make_model(folder), **both), start(**both | OTHERS[difference])
    tokens = first.saved()
    assert other.ask(other.saved()) == CACHED and other.ask(tokens) == 0 and first.ask(tokens) == CACHED


def test_other_layouts_and_block_sizes_share_exactly(start, folder):
    model = make_model(folder)
    engines = [
        start(model, environment={"VLLM_KV_CACHE_LAYOUT": layout}, block_size=block)
        for layout, block in (("LBNHC", 16), ("LBHNC", 32))
    ]
    assert engines[0].ask(engines[1].saved()) == engines[1].ask(engines[0].saved()) == CACHED


@pytest.mark.parametrize("name", SHARED_MODELS)
def test_transformers_and_vllm_load_what_the_other_saved(cluster, start, folder, name):
    model = make_model(folder, **SHARED_MODELS[name])
    engine = start(model, tensor_parallel_size=2 if name == "qwen2" and not HAS_GPU else 1)
    assert_shares_with_transformers(engine, cluster, folder)


def test_another_salt_misses(start, folder):
    engine = start(make_model(folder))
    tokens = engine.saved(salt="one")
    assert [engine.ask(tokens, salt=salt) for salt in ("two", None, "one")] == [0, 0, CACHED]


def write_adapter(folder, seed):
    """Returns what it adds to one weight."""
    torch.manual_seed(seed)
    down, up = torch.randn(8, SHAPE["hidden_size"]) / 8, torch.randn(128, 8) / 8
    name = "base_model.model." + V_PROJ.removesuffix(".weight")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_file(
        {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return up @ down


def test_another_adapter_at_the_same_name_and_path_misses(start, folder, tmp_path):
    from vllm.lora.request import LoRARequest

    make_model(folder)
    write_adapter(adapter := tmp_path / "adapter", 1)
    first, second = (start(enable_lora=True, max_lora_rank=8) for _ in range(2))
    lora = LoRARequest("tuned", 1, str(adapter))
    tokens = first.saved(lora_request=lora)
    assert [second.ask(tokens), second.ask(tokens, lora_request=lora)] == [0, CACHED]

    write_adapter(adapter, 2)
    second.forget()
    assert second.ask(tokens, lora_request=LoRARequest("tuned", 2, str(adapter))) == 0
    # Its workers may have either version under the old id.
    assert first.ask(tokens, lora_request=lora) == 0


def test_another_image_misses(start, folder):
    from PIL import Image
    from tokenizers import Tokenizer, models

    vision = {
        "image_size": 32,
        "patch_size": 8,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(num_attention_heads=1, hidden_act="gelu", **vision),
        text_config=transformers.LlamaConfig(**SHAPE),
        image_token_index=1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names of published checkpoints.
    weights = load_file(file := folder / "model.safetensors")
    save_file(
        {
            re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name): value.clone()
            for name, value in weights.items()
        },
        file,
    )
    words = {"<image>" if number == 1 else f"w{number}": number for number in range(VOCABULARY)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "w0")), additional_special_tokens=["<image>"]
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained(folder)
    engine, tokens = start(skip_tokenizer_init=False), [1, *prompt(280)]

    def ask(colour):
        request = {
            "prompt_token_ids": tokens,
            "multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)},
        }
        [answer] = engine.call(lambda llm: generate(llm, [request], 4))
        engine.forget()
        return answer

    red, blue, again = ask("red"), ask("blue"), ask("red")
    assert (red.cached, blue.cached, again.cached) == (0, 0, CACHED) and again.tokens == red.tokens


def negate(model):
    model.get_submodule("model.layers.1.self_attn.o_proj").weight.data.neg_()


@pytest.mark.parametrize("way", ["rpc", "reload", "behind_its_back"])
def test_after_a_weight_update_old_kv_is_unreachable_and_others_keep_it(start, folder, way):
    old = make_model(folder)
    in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if way == "behind_its_back" else {}
    engine, bystander = start(old, environment=in_process), start(old)
    tokens = engine.saved(bystander.saved())

    engine.model = make_model(folder.with_name("new"))
    negate(engine.model)
    if way == "rpc":
        engine.call(lambda llm: llm.apply_model(lambda model: negate(model)))
    elif way == "reload":
        engine.model.save_pretrained(path := str(folder.with_name("new")))
        engine.call(lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": path}))
    else:
        engine.call(lambda llm: negate(llm.llm_engine.model_executor.driver_worker.get_model()))
        engine.forget()
    assert engine.ask(tokens) == 0
    engine.forget()
    assert engine.ask(tokens) == bystander.ask(tokens) == CACHED


def test_a_trainers_direct_call_of_load_weights_is_noticed(start, folder):
    engine = start(model := make_model(folder), environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    tokens, weight = engine.saved(), model.get_parameter(V_PROJ).data.neg_()
    engine.call(
        lambda llm: (
            llm.llm_engine.model_executor.driver_worker.get_model().load_weights([(V_PROJ, weight)]) and 0
        )
    )
    engine.ask(tokens)
    assert engine.count("loaded_bytes") == 0


def test_kv_that_builds_on_blocks_of_the_old_weights_is_not_shared(start, folder):
    engine, head = start(make_model(folder)), prompt(128)
    engine.ask(head)
    # Without a reset, vLLM's own cache now gives a wrong answer. It must stay that engine's own.
    engine.call(lambda llm: llm.apply_model(lambda model: negate(model)))
    negate(new := engine.model)
    engine.model, tokens = None, head + prompt(172)
    assert engine.ask(tokens) > 0
    engine.forget()
    engine.model = new
    assert engine.ask(tokens) == 0


RESETS = {
    "reset": lambda llm: llm.reset_prefix_cache(reset_connector=True),
    "sleep": lambda llm: (llm.sleep(level=1), llm.wake_up()),
}


@pytest.mark.parametrize("way", RESETS)
def test_a_reset_hides_old_kv_from_that_engine_alone(start, folder, cluster, way):
    model = make_model(folder)
    engine, bystander = start(model, enable_sleep_mode=HAS_GPU), start(model)
    own, theirs = engine.saved(), bystander.saved()
    keys = cluster.observer.list()
    engine.call(RESETS[way])
    assert cluster.observer.list() == keys
    assert bystander.ask(own) == CACHED and engine.ask(own) == engine.ask(theirs) == 0
    engine.forget()
    assert engine.ask(own) == engine.ask(bystander.saved()) == bystander.ask(engine.saved()) == CACHED
