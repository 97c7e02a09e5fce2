"""SGLang's own weight updater calls the custom loader, on SGLang's own models. No engine runs."""

import dataclasses
import importlib

import pytest
import torch
import transformers
from safetensors.torch import load_file
from sglang.srt import runtime_context
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.server_args import ServerArgs

import shardwell.sglang

SHAPE = {"vocab_size": 250, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    runtime_context.publish(
        ServerArgs(model_path="dummy", device="cpu"), role="test", ranks=runtime_context.SpawnRanks(0)
    )
    init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('group')}/file", 0, "gloo")
    initialize_model_parallel()


@pytest.mark.parametrize(("kind", "name"), [("llama", "LlamaForCausalLM"), ("gpt2", "GPT2LMHeadModel")])
def test_each_step_leaves_what_sglangs_own_loader_would(cluster, folder, monkeypatch, kind, name):
    # The rotary embedding has no weights, and needs kernels that are not installed.
    monkeypatch.setattr("sglang.srt.models.llama.get_rope", lambda *_, **__: None)
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, **SHAPE)
    build = getattr(importlib.import_module(f"sglang.srt.models.{kind}"), name)
    model, expected = build(config), build(config)
    given = {
        "device": "cpu",
        "custom_weight_loaders": [shardwell.sglang.LOAD_FORMAT],
        "get_model": lambda: model,
    }
    required = [field.name for field in dataclasses.fields(WeightUpdater)][:9]
    updater = WeightUpdater(**dict.fromkeys(required) | given)
    for step in range(2):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        weights = load_file(folder / "model.safetensors")
        cluster.observer.publish("policy", step, weights, delta=True)
        request = shardwell.sglang.request("policy", step, masters=cluster.masters)
        assert updater.update_weights_from_tensor(request, shardwell.sglang.LOAD_FORMAT) == (True, "Success")
        expected.load_weights(weights.items())
        assert all(map(torch.equal, model.parameters(), expected.parameters()))
    with pytest.raises(shardwell.InvalidArgumentError, match="no weights"):
        updater.update_weights_from_tensor(list(weights.items()), shardwell.sglang.LOAD_FORMAT)
