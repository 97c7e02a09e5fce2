"""What a router learns of a whole engine: from its KV events, and by asking the store."""

import msgspec
import zmq

from cluster import free_addresses, wait_for
from vllm_engine import CACHED, CHUNK, make_model, prompt


def test_a_router_hears_of_the_stores_chunks_and_finds_them_from_tokens(start, folder, cluster):
    from vllm.config import KVEventsConfig

    # vLLM binds only an address with a wildcard, and connects to any other.
    endpoint, events = f"tcp://{free_addresses(1)[0]}", []
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe(b"")
        socket.bind(endpoint)
        settings = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=endpoint)
        engine = start(make_model(folder), kv_events_config=settings, served_model_name="served")

        def blocks(kind, medium):
            """Each announced block's hash, and for a store its parent, tokens and extra keys."""
            while socket.poll(0):
                events.extend(msgspec.msgpack.decode(socket.recv_multipart()[2])[1])
            found = []
            for event in (
                event for event in events if (event["type"], event.get("medium")) == (kind, medium)
            ):
                hashes = event["block_hashes"]
                if kind == "BlockRemoved":
                    found += hashes
                    continue
                assert (event["block_size"], event["kv_cache_spec_kind"]) == (16, "full_attention")
                parents, tokens = [event["parent_block_hash"], *hashes], event["token_ids"]
                extra = event.get("extra_keys") or [None] * len(hashes)
                found += [(own, parents[n], tokens[16 * n :][:16], extra[n]) for n, own in enumerate(hashes)]
            return found

        def is_subscribed():
            engine.ask(prompt(CHUNK // 2))
            return blocks("BlockStored", "GPU")

        wait_for(is_subscribed, "the engine's events arrive")
        tokens, count = prompt(), CACHED // 16
        engine.ask(tokens, salt="tenant")
        wait_for(lambda: len(blocks("BlockStored", "CPU")) == count, "the saved chunks are announced")
        stored = blocks("BlockStored", "CPU")
        own = blocks("BlockStored", "GPU")
        assert stored == own[own.index(stored[0]) :][:count] and stored[0][1:] == (
            None,
            tokens[:16],
            ["tenant"],
        )

        router = cluster.connect()
        route = wait_for(
            lambda: router.route_prompt("served", tokens, salt="tenant"), "the engine has reported"
        )
        assert (route.cached, route.hosts[0].nodes, router.route_prompt("served", tokens).cached) == (
            CACHED,
            ["node"],
            0,
        )

        # The engine is idle, and so asks its connector for nothing.
        router.remove_prefix("")
        hashes = sorted(block[0] for block in stored)
        wait_for(lambda: sorted(blocks("BlockRemoved", "CPU")) == hashes, "the removals are announced")
