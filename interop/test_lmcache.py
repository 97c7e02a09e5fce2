"""LMCache's remote back end with its Mooncake connector, configured as for Mooncake."""

import asyncio
import threading

import pytest
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.storage_backend.remote_backend import RemoteBackend
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from lmcache.v1.memory_management import MemoryFormat

from cluster import wait_for
from scenarios import *  # noqa: F403
from scenarios import HEAD_SIZE, HEADS, LAYERS, MODEL

CHUNK = 32


class Engine:
    def __init__(self, masters, memory, loop, chunk_meta):
        settings = {
            "local_hostname": "localhost",
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "rdma",
            "master_server_address": masters,
            "global_segment_size": memory,
            "mooncake_prefer_local_alloc": True,
            "save_chunk_meta": chunk_meta,
            "transfer_timeout": 30,
        }
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK,
            max_local_cpu_size=0.1,
            remote_url=f"mooncakestore://{masters.split(',')[0]}/",
            extra_config=settings,
        )
        metadata = LMCacheMetadata(
            MODEL, 1, 1, 0, 0, torch.bfloat16, (LAYERS, 2, CHUNK, HEADS, HEAD_SIZE), chunk_size=CHUNK
        )
        self.tokens, self.host = (
            ChunkedTokenDatabase(config, metadata),
            LocalCPUBackend(config, metadata, "cpu"),
        )
        self.remote = RemoteBackend(config, metadata, loop, self.host, "cpu")

    def keys(self, prompt):
        return [key for _, _, key in self.tokens.process_tokens(prompt)]

    def save(self, prompt, kv):
        chunks, saved = [], []
        for part in kv.flatten(3).split(CHUNK, dim=2):
            chunks.append(self.host.allocate(part.shape, part.dtype, MemoryFormat.KV_2LTD))
            chunks[-1].tensor.copy_(part)
        self.remote.batched_submit_put_task(self.keys(prompt), chunks, on_complete_callback=saved.append)
        wait_for(lambda: len(saved) == len(chunks), "the chunks are saved")
        for chunk in chunks:
            chunk.ref_count_down()

    def cached(self, prompt):
        return CHUNK * self.remote.batched_contains(self.keys(prompt))

    def load(self, prompt, tokens):
        chunks = self.remote.batched_get_blocking(self.keys(prompt[:tokens]))
        kv = torch.cat([c.tensor for c in chunks], dim=2).unflatten(3, (HEADS, -1)) if all(chunks) else None
        for chunk in filter(None, chunks):
            chunk.ref_count_down()
        return kv


@pytest.fixture(params=[False, True], ids=["zero-copy", "with-metadata"])
def connect(request, cluster):
    loop, engines = asyncio.new_event_loop(), []
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def connect(masters, memory):
        engines.append(Engine(masters, memory, loop, request.param))
        return engines[-1]

    yield connect
    for engine in engines:
        engine.remote.close()
    loop.call_soon_threadsafe(loop.stop)
