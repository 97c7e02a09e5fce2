"""Small random models for whole engines, and what transformers says that they answer."""

import random
from typing import NamedTuple

import torch
import transformers

from shardwell.transformers import PrefixCache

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
_SCALED = {"rope_theta": 500.0, "factor": 4.0}
_SHORTER = _SCALED | {"original_max_position_embeddings": 256}
# Between them, these have every kind of model and of rotary embedding that engines share.
SHARED_MODELS = {
    "llama": {
        "rope_parameters": _SHORTER | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "mistral": {
        "kind": "mistral",
        "sliding_window": None,
        "rope_parameters": _SCALED | {"rope_type": "linear"},
    },
    "qwen2": {"kind": "qwen2", "num_hidden_layers": 11, "tie_word_embeddings": True},
    "qwen3": {"kind": "qwen3", "head_dim": 128, "rope_parameters": _SHORTER | {"rope_type": "yarn"}},
}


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


def assert_shares_with_transformers(engine, cluster, folder):
    """Each loads what the other saved, and that is the KV which it would have computed."""
    device, dtype = ("cuda", "float16") if HAS_GPU else ("cpu", "float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    cache, ids = (
        PrefixCache(cluster.observer, model, None, chunk=CHUNK),
        torch.tensor([engine.saved()], device=device),
    )
    restored = cache.restore(ids)
    assert restored.get_seq_length() == CACHED
    with torch.no_grad():
        computed = model(ids[:, :CACHED]).past_key_values
    for got, expected in zip(restored.layers, computed.layers, strict=True):
        torch.testing.assert_close(
            (got.keys, got.values), (expected.keys, expected.values), atol=2 * TOLERANCES[dtype], rtol=0
        )
    tokens = prompt()
    cache.generate(torch.tensor([tokens], device=device), max_new_tokens=1)
    assert engine.ask(tokens) == CACHED
