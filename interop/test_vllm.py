"""The worker side of vLLM's Mooncake store connector, and its store for encoder outputs, on CPU tensors."""

import hashlib
import itertools
import json

import pytest
import torch
from vllm import config as settings
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.ec_transfer.ec_connector.mooncake_store_embedding import store_client
from vllm.distributed.ec_transfer.ec_connector.mooncake_store_embedding.data import TensorSpec
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import data
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import MooncakeStoreWorker
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

from cluster import wait_for
from scenarios import *  # noqa: F403
from scenarios import HEAD_SIZE, HEADS, LAYERS, MODEL, POOL, TOKENS

BLOCK = 16
# Block 0 is vLLM's placeholder for "none".
SAVED, LOADED = list(range(1, 17, 2)), list(range(16, 0, -2))
NUMBERS = itertools.count()


def make_config():
    transfer = settings.KVTransferConfig(
        kv_connector="MooncakeStoreConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"enable_group_semantics": True, "lookup_rpc_port": next(NUMBERS)},
    )
    config = settings.VllmConfig(
        model_config=settings.ModelConfig(MODEL, skip_tokenizer_init=True),
        device_config=settings.DeviceConfig("cpu"),
        cache_config=settings.CacheConfig(block_size=BLOCK),
        kv_transfer_config=transfer,
    )
    config.cache_config.kv_cache_layout = "LBNHC"
    return config


@pytest.fixture(scope="session", autouse=True)
def one_rank(tmp_path_factory):
    with settings.set_current_vllm_config(make_config()):
        init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('rank')}/store", 0, "gloo")
        initialize_model_parallel(backend="gloo")


class Engine:
    def __init__(self):
        config, spec = (
            make_config(),
            AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS, head_size=HEAD_SIZE, dtype=torch.bfloat16),
        )
        layers = {f"layers.{n}": FullAttentionManager.layer_config(spec) for n in range(LAYERS)}
        groups = [KVCacheGroup.from_layers(layers)]
        cache = get_kv_cache_config_from_groups(config, groups, 17)
        cache.global_kv_cache_groups = tuple(groups)
        self.worker = MooncakeStoreWorker(config, cache)
        self.pages = [torch.zeros(17, BLOCK, HEADS, 2, HEAD_SIZE, dtype=torch.bfloat16) for _ in layers]
        self.worker.register_kv_caches(
            {name: p.flatten(3).transpose(1, 2) for name, p in zip(layers, self.pages, strict=True)}
        )

    def hashes(self, prompt):
        return [
            hashlib.sha256(repr(prompt[: end + BLOCK]).encode()).digest()
            for end in range(0, len(prompt), BLOCK)
        ]

    def save(self, prompt, kv):
        for layer, pages in enumerate(self.pages):
            pages[SAVED] = kv[:, layer].permute(1, 2, 0, 3).unflatten(0, (-1, BLOCK))
        job = next(NUMBERS)
        # `wait_for_save` would do the same, but first records a CUDA event.
        self.worker.kv_send_thread.add_request(
            data.ReqMeta(f"{job}", TOKENS, (SAVED,), self.hashes(prompt), True, store_job_id=job)
        )
        self.worker.kv_send_thread.request_queue.join()

    def cached(self, prompt):
        # vLLM always leaves one token to compute.
        return self.worker.lookup(len(prompt) + 1, self.hashes(prompt)).hit_length

    def load(self, prompt, tokens):
        blocks, step = LOADED[: tokens // BLOCK], data.MooncakeStoreConnectorMetadata(set(), set())
        step.add_request(
            data.ReqMeta(
                "load", tokens, (blocks,), self.hashes(prompt), load_spec=data.LoadSpec(0, tokens, True)
            )
        )
        self.worker.start_load_kv(step)
        wait_for(lambda: self.worker.get_finished(set(), None)[1], "the load ends")
        kv = torch.stack([pages[blocks].flatten(0, 1) for pages in self.pages]).permute(3, 0, 1, 2, 4)
        return None if self.worker.get_block_ids_with_load_errors() else kv


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(masters, memory):
        (tmp_path / "mooncake.json").write_text(
            json.dumps({"master_server_address": masters, "global_segment_size": memory})
        )
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
        monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")

    return configure


@pytest.fixture
def connect(cluster, configure):
    engines = []

    def connect(masters, memory):
        configure(masters, memory)
        engines.append(Engine())
        return engines[-1]

    yield connect
    for engine in engines:
        engine.worker.close()


def test_encoder_outputs_round_trip(cluster, configure):
    configure(cluster.masters, POOL)
    client, tensor = store_client.create_mooncake_embedding_store_client(1 << 20), torch.randn(7, 576).half()
    client.put_tensor("image", tensor)
    spec = TensorSpec(tuple(tensor.shape), str(tensor.dtype), tensor.nbytes)
    loaded = client.load_tensors({"image": spec, "absent": spec}, "cpu")
    assert client.batch_exists(["image", "absent"]) == [True, False] and list(loaded) == ["image"]
    assert torch.equal(loaded["image"], tensor)
    client.close()
