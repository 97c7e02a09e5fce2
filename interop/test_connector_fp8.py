"""Whole vLLM engines that store their KV in FP8."""

import pytest

from test_connector_engines import MODELS
from vllm_engine import CACHED, HAS_GPU, make_model, prompt

# FP8 moves a log-probability of these models by up to some tenths, and wrong KV by whole units.
TOLERANCE = 0.6


@pytest.mark.parametrize("name", ["plain", "long_window_and_full"])
def test_it_loads_at_another_parallel_size_and_not_in_a_plain_engine(cluster, start, folder, name):
    model, tokens = make_model(folder, **MODELS[name]), prompt()
    # vLLM refuses Gemma in float16.
    options = {"dtype": "bfloat16"} if HAS_GPU and name != "plain" else {}
    writer, plain = start(model, settings={"fp8": "on"}, **options), start(model, **options)
    reader = start(settings={"fp8": True}, tensor_parallel_size=1 if HAS_GPU else 2, **options)
    writer.saved(tokens)
    (rounded,), (exact,) = reader.ask_all([tokens], count=1), plain.ask_all([tokens], count=1)
    assert (rounded.cached, exact.cached) == (CACHED, 0)
    assert 0 < abs(rounded.logprobs[0] - exact.logprobs[0]) < TOLERANCE
    plain.forget()
    assert 0 < writer.count("saved_bytes") < 0.55 * plain.count("saved_bytes")


@pytest.mark.parametrize(
    ("cause", "name", "options"),
    [
        ("fp8 for recurrent layers", "mamba_and_full", {"enable_prefix_caching": True}),
        ("quantised already", "plain", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_what_has_no_fp8_form_is_refused_by_name(start, folder, cause, name, options):
    model, environment = make_model(folder, **MODELS[name]), {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with pytest.raises(RuntimeError, match=cause):
        start(model, settings={"fp8": True, "chunk": None}, environment=environment, **options).ask(prompt())
