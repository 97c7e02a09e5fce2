"""Prefill and decode in two whole engines."""

import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch

import shardwell
from cluster import free_addresses, wait_for
from test_connector_engines import MODELS, RECURRENT
from vllm_engine import CACHED, HAS_GPU, LENGTH, make_model, prompt

PREFILL = {"do_remote_decode": True}


def start_both(start, model, prefill=None, decode=None, settings=None, **both):
    (address,) = free_addresses(1)
    settings = settings or {}
    first = start(
        model, role="kv_producer", settings={"listen": address} | settings, **both | (prefill or {})
    )
    first.address = address
    second = start(model, role="kv_consumer", settings=settings, **both | (decode or {}))
    # A decode engine does not wait for one that is not listening yet.
    first.call(lambda _: None)
    return first, second


def in_turn(prefill, decode, prompts):
    """As a router that waits for the prefill engine's answer."""
    answers = prefill.ask_all(prompts, count=1, transfers=[PREFILL] * len(prompts))
    return decode.ask_all(prompts, transfers=[answer.transfer for answer in answers])


def at_once(prefill, decode, prompts, **remote):
    """As a router that asks both together. Returns a future for each engine."""
    names = [{"transfer_id": secrets.token_hex(8)} for _ in prompts]
    remote = {"do_remote_prefill": True} | (remote or {"remote_address": prefill.address})
    threads = ThreadPoolExecutor(2)
    return (
        threads.submit(prefill.ask_all, prompts, count=1, transfers=[PREFILL | name for name in names]),
        threads.submit(decode.ask_all, prompts, transfers=[remote | name for name in names]),
    )


def results(futures):
    return [future.result() for future in futures][-1]


def holds_blocks(engine):
    engine.ask(prompt(3))  # the gauge is set in steps
    metrics = engine.call(lambda llm: llm.get_metrics())
    return any(metric.value for metric in metrics if metric.name == "vllm:kv_cache_usage_perc")


def wait_until_free(engine):
    wait_for(lambda: not holds_blocks(engine), "no block is held", 20)


def test_two_engines_give_the_tokens_of_one_even_if_prefill_dies_half_way(start, folder):
    model = make_model(folder)
    in_process = {"environment": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}}
    prefill, decode = start_both(start, model, in_process | {"max_num_batched_tokens": 112})
    prompts = [prompt(length) for length in (LENGTH, 2, 16, 17, 33, 700)]
    alone = decode.ask_all(prompts)
    decode.forget()
    answers = in_turn(prefill, decode, prompts)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in alone]
    assert (decode.count("handovers"), decode.count("failed_handovers"), decode.count("loads")) == (6, 0, 0)
    for engine in (prefill, decode):
        engine.forget()
    answers = results(at_once(prefill, decode, prompts))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in alone]
    assert (decode.count("handovers"), decode.count("failed_handovers")) == (12, 0)
    assert prefill.count("hit_tokens") >= CACHED, "the prefill engine computed what the store had"

    # The prefill engine stops inside its third layer, until the decode engine has the KV of the first two.
    tokens, marker = prompt(100), folder / "stopped"
    expected = decode.ask_all([tokens], salt="other")[0].tokens

    def stop_in_third_layer(model):
        model.model.layers[2].register_forward_pre_hook(lambda *_: marker.touch() or time.sleep(600))

    prefill.call(lambda llm: llm.apply_model(stop_in_third_layer))
    before = decode.count("handed_bytes")
    computing, decoding = at_once(prefill, decode, [tokens])
    wait_for(marker.exists, "two layers are computed")
    assert not wait([decoding], timeout=2).done
    prefill.kill()
    assert decoding.result()[0].tokens == expected and computing.exception()
    page = 16 * 2 * 2 * 64 * (2 if HAS_GPU else 4)
    assert (decode.count("failed_handovers"), decode.count("handed_bytes") - before) == (1, 2 * 7 * page)


@pytest.mark.parametrize("name", ["window", "short_window_and_full", "mla"])
def test_other_kinds_of_attention_are_handed_over(start, folder, name):
    if name == "mla" and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    options = {"dtype": "bfloat16"} if HAS_GPU and "and_full" in name else {}
    model = make_model(folder, **MODELS[name])
    prefill, decode = start_both(start, model, {"max_num_batched_tokens": 112}, **options)
    tokens = prompt()
    results(at_once(prefill, decode, [tokens, prompt(20)]))
    # Both engines have a prefix of this one.
    in_turn(prefill, decode, [tokens + prompt()])
    assert (decode.count("handovers"), decode.count("failed_handovers")) == (3, 0)


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 4, reason="needs four GPUs, or none")
@pytest.mark.parametrize(
    ("first", "second"),
    [((1, 1), (2, 1)), ((4, 1), (1, 1)), ((1, 2), (4, 1)), pytest.param((1, 2), (1, 1), id="from_stages")],
)
def test_engines_of_any_parallel_sizes_hand_over(start, folder, first, second):
    sizes = [{"tensor_parallel_size": tp, "pipeline_parallel_size": pp} for tp, pp in (first, second)]
    prefill, decode = start_both(start, make_model(folder), *sizes, settings={"handover_timeout": 600})
    in_turn(prefill, decode, [prompt()])
    results(at_once(prefill, decode, [prompt(), prompt(40)]))
    assert (decode.count("handovers"), decode.count("failed_handovers")) == (3 * second[0] * second[1], 0)
    wait_until_free(prefill)


def test_decode_computes_what_it_cannot_take_and_prefill_frees_its_blocks(start, folder, tmp_path):
    model = make_model(folder)
    prefill, decode = start_both(start, model, settings={"handover_timeout": 600})
    tokens = prompt(17)
    # The second time the decode engine has all of it, and the third time it is given another prompt's KV.
    for _ in range(2):
        in_turn(prefill, decode, [tokens])
    answer = prefill.ask_all([prompt()], count=1, transfers=[PREFILL])[0].transfer
    assert holds_blocks(prefill)
    decode.ask_all([prompt()], transfers=[answer])
    wait_until_free(prefill)
    assert (decode.count("handovers"), decode.count("failed_handovers")) == (2, 1)

    nobody = {"remote_address": free_addresses(1)[0]}
    for broken in [
        answer,
        answer | nobody,
        answer | {"remote_address": "no port"},
        {"do_remote_prefill": True},
    ]:
        decode.ask_all([prompt()], transfers=[broken])
    assert decode.count("failed_handovers") == 4

    other = start(make_model(tmp_path / "other", seed=1), tmp_path / "other", role="kv_consumer")
    in_turn(prefill, other, [prompt()])
    assert other.count("failed_handovers") == 1

    answer = prefill.ask_all([tokens := prompt()], count=1, transfers=[PREFILL])[0].transfer
    prefill.freeze()
    decode.ask_all([tokens, prompt()], transfers=[answer, None])
    assert decode.count("failed_handovers") == 5


def test_an_offer_that_is_never_taken_ends_by_itself(start, folder):
    prefill = start(make_model(folder), role="kv_producer", settings={"handover_timeout": 1})
    assert prefill.ask_all([prompt()], count=1, transfers=[PREFILL])[0].transfer["remote_address"]
    wait_until_free(prefill)


def test_a_prefill_engine_loads_into_no_block_that_an_earlier_step_may_still_write(start, folder):
    options = {"environment": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, "pipeline_parallel_size": 2 - HAS_GPU}
    prefill = start(make_model(folder), role="kv_producer", **options)
    assert prefill.call(lambda llm: llm.llm_engine.engine_core.engine_core.scheduler.defer_block_free)


def test_recurrent_layers_are_refused(start, folder):
    options = {"environment": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, "enable_prefix_caching": True}
    with pytest.raises(RuntimeError, match="handing recurrent layers"):
        start(make_model(folder, **RECURRENT), role="kv_producer", **options).ask(prompt())


def test_vllms_own_mooncake_connector_gives_the_tokens_of_one_engine(start, folder):
    model, (bootstrap,) = make_model(folder), free_addresses(1)
    # What `shardwell run` does, for engines that are forked from a process that has imported vLLM already.
    shim = Path(shardwell.__file__).with_name("_shim")
    environment = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": bootstrap.split(":")[1]}
    environment["PYTHONPATH"] = os.pathsep.join([str(shim), os.environ["PYTHONPATH"]])

    def engine(role):
        transfer = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
        return start(model, kv_transfer_config=transfer, environment=environment)

    prefill, decode = engine("kv_producer"), engine("kv_consumer")
    prompts = [prompt(length) for length in (LENGTH, 17, 700)]
    prefill.ask(prompt(3))
    alone = decode.ask_all(prompts)
    decode.forget()
    remote = {"remote_engine_id": "kv_producer", "remote_bootstrap_addr": f"http://{bootstrap}"}
    answers = results(at_once(prefill, decode, prompts, **remote))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in alone]
    metrics = decode.call(lambda llm: llm.get_metrics())
    taken = sum(metric.value for metric in metrics if metric.name == "vllm:external_prefix_cache_hits")
    assert taken >= sum(len(tokens) - 1 for tokens in prompts)
