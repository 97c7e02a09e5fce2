"""What every engine's back end must get through. An engine's test file imports all of it.

That file supplies the fixture `connect`, a function of the masters' addresses and the bytes to lend.
It gives an object with `save(prompt, kv)`, `cached(prompt)`, which counts the leading tokens that are stored,
and `load(prompt, tokens)`, which gives their KV or None. KV is (2, layers, tokens, heads, head size).
"""

import random

import pytest
import torch

from cluster import Cluster, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, HEAD_SIZE, TOKENS = 30, 3, 64, 128
# Room for five prompts.
POOL = 16 << 20


def make_prompt(seed):
    return random.Random(seed).choices(range(1000, 40_000), k=TOKENS)


@pytest.fixture(scope="session")
def kv():
    """What the model computes for `make_prompt(0)`."""
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        cache = AutoModelForCausalLM.from_pretrained(MODEL)(torch.tensor([make_prompt(0)])).past_key_values
    halves = [torch.cat([getattr(layer, half) for layer in cache.layers]) for half in ("keys", "values")]
    return torch.stack(halves).transpose(2, 3).bfloat16().contiguous()


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, masters=3) as cluster:
        yield cluster


def test_one_engine_loads_the_prefix_that_another_saved(cluster, connect, kv):
    writer, reader, prompt = connect(cluster.masters, POOL), connect(cluster.masters, POOL), make_prompt(0)
    assert (reader.cached(prompt), reader.load(prompt, TOKENS)) == (0, None)
    writer.save(prompt, kv)
    fork = prompt[:64] + make_prompt(1)[64:]
    assert [reader.cached(p) for p in (prompt, fork, make_prompt(1))] == [TOKENS, 64, 0]
    assert torch.equal(reader.load(prompt, TOKENS), kv) and torch.equal(reader.load(fork, 64), kv[:, :, :64])
    assert reader.load(fork, TOKENS) is None
    wait_for(lambda: cluster.used() >= kv.nbytes, "the nodes report the bytes")


def test_a_full_pool_keeps_the_newest_prompts(cluster, connect, kv):
    engine = connect(cluster.masters, POOL)
    for seed in range(1, 16):
        engine.save(make_prompt(seed), kv * seed)
        assert torch.equal(engine.load(make_prompt(seed), TOKENS), kv * seed)
    assert engine.cached(make_prompt(1)) == 0


def test_saves_and_loads_ride_through_the_loss_of_the_leader(cluster, connect, kv):
    engine = connect(cluster.masters, POOL)
    engine.save(make_prompt(0), kv)
    cluster.kill(cluster.leader())
    assert engine.cached(make_prompt(0)) == TOKENS and torch.equal(engine.load(make_prompt(0), TOKENS), kv)
    engine.save(make_prompt(1), -kv)
    assert torch.equal(engine.load(make_prompt(1), TOKENS), -kv)
