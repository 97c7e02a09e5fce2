import asyncio
import contextlib
import itertools
import json
import random
import socket
import subprocess
import sys
import threading

import msgpack
import numpy as np
import pytest
import zmq

import shardwell
from cluster import PROGRAM, free_addresses, run, wait_for
from shardwell import Shard, aio, tp

# It saves its index with its position after every poll, and prints each kind of event that it meets.
SUBSCRIBER = """
import json, os, pathlib
saved = pathlib.Path(sys.argv[1])
index, position = json.loads(saved.read_text()) if saved.exists() else ({}, None)
events = store.events(position)
while True:
    for event in events.poll(1):
        if event.kind == "reset":
            index.clear()
            print("reset")
        elif event.kind == "removed":
            del index[event.key]
        else:
            index[event.key] = [event.version, sorted({place.node for place in event.locations})]
    saved.with_suffix(".new").write_text(json.dumps([index, events.position]))
    os.replace(saved.with_suffix(".new"), saved)
"""


def catalog(store):
    keys = store.list()
    return {
        key: [stat.version, sorted({node for replica in stat.parts[0].replicas for node in replica})]
        for key, stat in zip(keys, store.batch_stat(keys), strict=True)
        if stat
    }


def drain(events):
    return [event for batch in iter(events.poll, []) for event in batch]


def brief(events):
    return [(event.kind, event.key) for event in drain(events)]


@contextlib.contextmanager
def churn(store):
    """Yields a function that waits for more rounds of puts and removals."""
    rounds, stop = [0], threading.Event()

    def work():
        rng = random.Random(0)
        while not stop.is_set():
            keys = [f"key{number}" for number in rng.sample(range(1000), 20)]
            store.batch_upsert(
                keys[:16], [bytes(16384)] * 16, replicas=rng.choice([1, 2]), return_exceptions=True
            )
            store.batch_remove(keys[16:], return_exceptions=True)
            rounds[0] += 1

    def go_on(count=20):
        goal = rounds[0] + count
        wait_for(lambda: rounds[0] >= goal, "the churn goes on")

    worker = threading.Thread(target=work)
    worker.start()
    try:
        yield go_on
    finally:
        stop.set()
        worker.join()


class Router:
    """Reads Mooncake's stream through libzmq, and forgets its index at a gap, as Dynamo does."""

    def __init__(self, socket, address):
        self.socket, self.index, self.sequence, self.gaps, self.events = socket, {}, 0, 0, []
        socket.setsockopt(zmq.HEARTBEAT_IVL, 100)
        socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 60_000)
        socket.subscribe(b"")
        socket.connect(f"tcp://{address}")

    def read(self):
        while self.socket.poll(0):
            topic, sequence, payload = self.socket.recv_multipart()
            time, events, rank = msgpack.unpackb(payload)
            assert (topic, len(sequence), type(time), rank) == (b"", 8, int, 0) and len(events) <= 64
            if int.from_bytes(sequence) != self.sequence + 1:
                self.index, self.gaps = {}, self.gaps + 1
            self.sequence = int.from_bytes(sequence)
            for event in events:
                key = event["tenant_id"], event["object_key"]
                if event["event_type"] == "stored":
                    self.index[key] = event["medium"]
                else:
                    assert self.index.pop(key) == event["medium"]
            self.events += events
        return self.index


@pytest.fixture
def subscribe():
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        context.linger = 0
        yield lambda address: Router(stack.enter_context(context.socket(zmq.SUB)), address)


def test_a_reader_gets_what_is_stored_and_then_each_change(store):
    store.put("old", b"12345")
    events = store.events()
    reset, listed = drain(events)
    assert (reset.kind, reset.number, listed.number) == ("reset", None, None)
    assert (listed.kind, listed.key, listed.size, listed.namespace) == ("stored", "old", 5, "default")
    assert [place.tier for place in listed.locations] == ["dram"]

    store.upsert("old", b"")
    store.put_tensor("halves", Shard(np.zeros(2), tp(0, 2, dim=0)))
    store.publish("model", 0, {"weight": np.zeros(2)})
    assert brief(events) == [("stored", "old")]
    start = events.position
    store.put_tensor("halves", Shard(np.zeros(2), tp(1, 2, dim=0)))
    store.batch_remove(["old", "halves", "never there"])
    changes = drain(events)
    assert [(event.kind, event.key, event.size) for event in changes] == [
        ("stored", "halves", 32),
        ("removed", "old", 0),
        ("removed", "halves", 32),
    ]
    assert start < changes[0].number < changes[1].number < changes[2].number <= events.position
    assert changes[2].previous == changes[0].locations and not changes[2].locations

    again = store.events(start)
    assert (next(again), again.position) == (changes[0], changes[0].number)
    assert drain(store.events(again.position)) == again.poll() == changes[1:]
    store.remove_versions("model")


def test_readers_follow_their_own_keys(make_cluster):
    cluster = make_cluster(nodes=["a", "b"], master_flags=["--event-history", "50"])
    store, team = cluster.connect(), cluster.connect(namespace="team")
    store.put("x1", b"1", prefer="a")
    readers = store.events(prefix="x"), team.events(), store.events(list=False, all_namespaces=True)
    assert [brief(events)[1:] for events in readers] == [[("stored", "x1")], [], []]
    team.put("x2", b"2")
    store.put(b"y\xff", b"3")
    store.move("x1", "a", "b")
    (moved,), stored, every = map(drain, readers)
    assert (moved.kind, moved.previous[0].node, moved.locations) == (
        "moved",
        "a",
        (("b", "127.0.0.1", "dram"),),
    )
    assert [event.key for event in stored] == ["x2"]
    assert [(event.namespace, event.key) for event in every] == [
        ("team", "x2"),
        ("default", "y\udcff"),
        ("default", "x1"),
    ]

    store.batch_put(map(str, range(51)), [b""] * 51)
    assert brief(readers[1]) == [("reset", ""), ("stored", "x2")]
    assert brief(team.events(12345)) == [("reset", ""), ("stored", "x2")]
    with pytest.raises(shardwell.InvalidArgumentError, match="after cannot be -1"):
        store.events(-1)


def test_a_cancelled_poll_loses_nothing():
    async def main():
        async with aio.open("4MiB") as store:
            events = store.events()
            assert (await anext(events)).kind == "reset"
            keys, heard = [str(number) for number in range(30)], []
            for key, patience in zip(keys, itertools.cycle([0.001, 0.008, 0.012]), strict=False):
                await store.put(key, b"")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        heard += await events.poll(60)
            assert [event.key for event in heard + await events.poll()] == keys

    asyncio.run(main())


def test_an_index_outlasts_churn_a_killed_leader_a_lost_node_and_its_own_restart(
    make_cluster, tmp_path, subscribe
):
    cluster = make_cluster(3, ["a", "b"], "2MiB", ["--node-ttl", "2s"])
    cluster.start_node("c", "1MiB", "--disk", tmp_path / "disk", "--disk-size", "2MiB")
    store, saved, (address,) = cluster.connect(), tmp_path / "index.json", free_addresses(1)
    cluster.spawn("stream", [PROGRAM, "events", "--masters", cluster.masters, "--zmq", address])
    router, first = subscribe(address), cluster.python("first", SUBSCRIBER, saved)
    wait_for(saved.exists, "the subscriber has begun")
    with churn(store) as go_on:
        go_on()
        wait_for(router.read, "the router has begun")
        cluster.kill(cluster.leader())
        go_on()
        cluster.kill("first")
        go_on()
        second = cluster.python("second", SUBSCRIBER, saved)
        cluster.kill("b")
        wait_for(lambda: len(cluster.nodes()) == 2, "the node expires")
        go_on()

    wait_for(lambda: json.loads(saved.read_text())[0] == catalog(store), "the index is the catalog")
    wait_for(lambda: {key for _, key in router.read()} == set(store.list()), "the router has the keys")
    cluster.kill("second")
    assert (first.stdout.read(), second.stdout.read(), router.gaps) == ("reset\n", "", 0)
    assert 20 < len(router.index) < 400 and {event["medium"] for event in router.events} == {"cpu", "disk"}
    assert [event["event_id"] for event in router.events] == list(range(1, len(router.events) + 1))


def test_a_master_serves_mooncakes_stream(make_cluster, subscribe):
    (address,) = free_addresses(1)
    flags = [
        "--enable_kv_events",
        f"--kv_events_bind_endpoint=tcp://{address}",
        "--kv_events_backend_id",
        "east",
    ]
    cluster = make_cluster(nodes=["a"], master_flags=[*flags, "--event-history", "100"])
    store, team = cluster.connect(), cluster.connect(namespace="team")
    store.batch_put(["0x1f", b"\xff"], [b"1", b"2"])
    router = subscribe(address)
    wait_for(router.read, "the stored key is announced")
    team.put("k", b"1")
    team.remove_prefix("")
    wait_for(lambda: router.read() and len(router.events) == 3, "the removal is announced")
    nil = dict.fromkeys(["group_id", "model_name", "block_size", "additional_salt", "lora_name", "dp_rank"])
    stored, _, removed = [event | {"timestamp": 0} for event in router.events]
    common = nil | {"timestamp": 0, "backend_id": "east", "medium": "cpu"}
    assert stored == common | dict.fromkeys(["parent_hash", "parent_block_hash", "token_ids"]) | {
        **{"event_id": 1, "event_type": "stored", "type": "BlockStored", "base_block_idx": 0},
        **{"object_key": "0x1f", "tenant_id": "default", "seq_hashes": [31], "block_hashes": [31]},
    }
    assert removed == common | {
        **{"event_id": 3, "event_type": "removed", "type": "BlockRemoved", "base_block_idx": None},
        **{"object_key": "k", "tenant_id": "team", "seq_hashes": [], "block_hashes": []},
    }

    # One commit overruns the history, so the router sees a gap and is filled again.
    store.batch_put(map(str, range(300)), [b"1"] * 300)
    wait_for(lambda: len(router.read()) == 301, "the router is filled again")
    assert router.gaps == 1


def test_a_subscriber_that_reads_nothing_holds_nobody_up(make_cluster, subscribe):
    (address,) = free_addresses(1)
    cluster = make_cluster(nodes=["a"], master_flags=["--events", address, "--event-history", "100000"])
    store, router = cluster.connect(), subscribe(address)
    host, port = address.split(":")
    with socket.create_connection((host, port)) as stuck, socket.create_connection((host, port)) as stranger:
        greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48)
        stuck.sendall(greeting + b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB" + b"\x00\x01\x01")
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        keys = [f"{number:01000}" for number in range(20_000)]
        store.batch_put(keys, [b""] * len(keys))
        wait_for(lambda: len(router.read()) == len(keys), "the other subscriber has it all")


def test_the_stream_is_not_exposed_by_accident(tmp_path, token):
    for events, complaint in [("tcp://*:0", "needs --insecure"), ("ipc:///tmp/events", "TCP only")]:
        result = run("master", "--listen", "127.0.0.1:0", "--data-dir", tmp_path, "--events", events)
        assert result.returncode == 1 and complaint in result.stderr


def test_the_program_prints_events(make_cluster):
    cluster = make_cluster(nodes=["a"])
    cluster.observer.put("k1", b"abc")
    command = [PROGRAM, "events", "k", "--masters", cluster.masters]
    lines = map(
        json.loads, cluster.spawn("events", command, stdout=subprocess.PIPE, stderr=sys.stderr).stdout
    )
    assert next(lines) == {"kind": "reset", "number": None}
    assert next(lines)["locations"] == [{"node": "a", "host": "127.0.0.1", "tier": "dram"}]
    cluster.observer.batch_put(["other", "k2", "k3"], [b""] * 3)
    after = ["--after", str(next(lines)["number"])]
    resumed = cluster.spawn("resumed", command + after, stdout=subprocess.PIPE).stdout
    assert json.loads(resumed.readline()) == next(lines)
