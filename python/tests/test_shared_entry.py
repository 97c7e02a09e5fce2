"""The entry that all kinds of engine share: its keys, and the identity of a model."""

import hashlib
import struct

import pytest
import torch

import shardwell
from shardwell import _native
from shardwell._engines.identity import obstacle, shared_identity
from shardwell._fingerprint import Shard, digest_shards
from shardwell._views import view_of
from shardwell.vllm._settings import Settings

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
GREEDY = {"max_new_tokens": 2, "do_sample": False}
ROPE = {"rope_type": "default", "rope_theta": 500.0}


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, num_hidden_layers=2, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def hashes(tokens, chunk, salt=b""):
    return _native.chunk_hashes(_native.pack_tokens(tokens), salt, chunk)


def test_a_chunks_hash_covers_its_tokens_the_chunk_before_and_the_salt():
    first = hashlib.sha256(struct.pack("<2I", 1, 2)).digest()
    assert hashes([1, 2, 3, 2**32 - 1, 5], 2) == [
        first,
        hashlib.sha256(first + struct.pack("<2I", 3, 2**32 - 1)).digest(),
    ]
    assert len({hashes([1, 2], 2, salt)[0] for salt in (b"", b"a", b"b", b"\0")}) == 4
    with pytest.raises(shardwell.InvalidArgumentError, match="0 tokens"):
        hashes([1], 0)


def test_what_two_ranks_of_a_connector_saved_loads_into_transformers(make_cluster):
    from shardwell.transformers import PrefixCache, identity

    cluster, model, ids = make_cluster(nodes="a"), tiny(), torch.randint(3, 99, (1, 17))
    with torch.no_grad():
        layers = model(ids[:, :16]).past_key_values.layers
    prompt = identity(model).encode(), hashes(ids[0].tolist(), 8, b"")
    for rank in range(2):
        pages = [torch.cat([each.keys, each.values], -1)[0, rank].reshape(4, 4, 1, 16) for each in layers]
        views = [[view_of(layer, writable=True)] for layer in pages]
        cache = _native.KvCache(_native.SHARED_MODEL_PREFIX, views, (["NL_X_NB_BS_NH_CS"], 8, 1, [], rank, 2))
        store = Settings(cluster.masters, timeout=30).connect("model", None)
        store.save(cache, prompt, [[0, 1, 2, 3]], False, None).wait()

    restored = PrefixCache(cluster.observer, model, None, chunk=8).restore(ids).layers
    assert all(
        torch.equal(a.keys, b.keys) and torch.equal(a.values, b.values)
        for a, b in zip(restored, layers, strict=True)
    )
    assert PrefixCache(cluster.observer, model, "a name", chunk=8).restore(ids).get_seq_length() == 0
    own = shardwell.KVCache(
        cluster.observer, identity(model), [torch.zeros(2, 8, 2, 2, 8) for _ in layers], chunk=8
    )
    assert [own.lookup(ids[0], salt=salt) for salt in ("", "tenant")] == [16, 0]


def test_an_identity_does_not_depend_on_how_an_engine_stacks_and_splits_the_weights():
    from shardwell.transformers import identity

    model, ranks = tiny("qwen2"), [[], []]
    places = {"q_proj": "qkv_proj/0", "k_proj": "qkv_proj/1", "v_proj": "qkv_proj/2"}
    places |= {"gate_proj": "gate_up_proj/0", "up_proj": "gate_up_proj/1"}
    for name, weight in model.named_parameters(prefix="model"):
        path, layer, tensor = name.rsplit(".", 2)
        for rank, rows in enumerate(weight.chunk(2)):
            stacked = places.get(layer, "").replace("/", f".{tensor}/")
            ranks[rank].append(
                Shard(f"{path}.{stacked}", rows, (rank * len(rows),)) if stacked else Shard(name, weight)
            )
    ranks[0].append(Shard("model.model.layers.0.self_attn.attn._k_scale", torch.ones(())))
    config, digests = (
        model.config.to_dict() | {"_name_or_path": "elsewhere"},
        [digest_shards(rank) for rank in ranks],
    )
    assert shared_identity(config, digests) == identity(model)

    swapped = [
        [d._replace(name=d.name.replace("/1", "/x").replace("/2", "/1").replace("/x", "/2")) for d in rank]
        for rank in digests
    ]
    changes = [
        {"rope_parameters": ROPE},
        {"rms_norm_eps": 0.1},
        {"hidden_act": "gelu"},
        {"a_later_setting": False},
    ]
    others = [shared_identity(config | change, digests) for change in changes]
    others += [
        shared_identity(config, swapped),
        shared_identity(config, digests[:1]),
        shared_identity(config, digests, "v2"),
    ]
    assert len({identity(model), *others}) == 1 + len(others)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gptj"}, "gptj"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {}}, "quantization_config"),
        ({"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_models_on_whose_kv_engines_may_disagree_have_no_shared_identity(change, cause):
    config = transformers.LlamaConfig().to_dict()
    assert obstacle(config) is None and cause in obstacle(config | change)


def test_a_prefix_cache_without_a_name_follows_the_weights():
    from shardwell.transformers import PrefixCache

    model, ids = tiny(), torch.randint(3, 99, (1, 17))
    with shardwell.open("16MiB") as store, torch.no_grad():
        cache = PrefixCache(store, model, None, chunk=8)
        cache.generate(ids, **GREEDY)
        old = cache.restore(ids)
        model.model.layers[0].self_attn.v_proj.weight[0, 0] += 1
        assert (old.get_seq_length(), cache.save(ids, old), cache.restore(ids).get_seq_length()) == (16, 0, 0)

        with pytest.raises(shardwell.InvalidArgumentError, match="position_ids"):
            cache.generate(ids, position_ids=torch.arange(1, 18)[None])
        with pytest.raises(shardwell.InvalidArgumentError, match="autocast"), torch.autocast("cpu"):
            cache.restore(ids)
        with pytest.raises(shardwell.InvalidArgumentError, match="rotary frequencies"):
            PrefixCache(store, model.bfloat16(), None)
