"""Sends the same seeded random calls to the real Mooncake and to our adapter, and compares the results.

Every call that differs must be explained by an entry of `INTENDED`, and every entry must explain some call.
"""

import collections
import contextlib
import ctypes
import importlib.metadata
import os
import random
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"MC_STORE_MEMCPY": "1", "MC_TCP_BIND_ADDRESS": "127.0.0.1", "GLOG_minloglevel": "3"}

import cuda_stub

# Releases after 0.3.13 come only in a build for CUDA.
if "mooncake-transfer-engine" in importlib.metadata.packages_distributions()["mooncake"]:
    cuda_stub.load_for("mooncake-transfer-engine")

import mooncake.store
import pytest
import torch

import shardwell.compat.mooncake.store
from cluster import Cluster, free_addresses, wait_for

SEEDS, CALLS = int(os.environ.get("SEEDS", 300)), 120
ROOM = 4096
# Later releases have other calls: more for lookups, and none that ends in `with_parallelism`.
IS_0_3_13 = not hasattr(mooncake.store, "ExistOptions")
SOURCE = ctypes.create_string_buffer(random.Random(0).randbytes(ROOM), ROOM)
AT = ctypes.addressof(SOURCE)


class Side:
    """One store with two clients, and a buffer that calls read into."""

    def __init__(self, api, master, cleanup):
        self.api, self.out = api, ctypes.create_string_buffer(ROOM)
        self.to = ctypes.addressof(self.out)
        self.clients = [api.MooncakeDistributedStore() for _ in range(2)]
        for client in self.clients:
            assert client.setup("127.0.0.1", "P2PHANDSHAKE", 64 << 20, 16 << 20, "tcp", "", master) == 0
            assert client.register_buffer(AT, ROOM) == client.register_buffer(self.to, ROOM) == 0
            cleanup.callback(client.close)

    def call(self, client, name, arguments):
        """The result in a comparable form, with what a successful read left in the buffer."""
        ctypes.memset(self.to, 0, ROOM)
        try:
            result = plain(getattr(self.clients[client], name)(*map(self.bind, arguments)))
        except (TypeError, RuntimeError) as error:
            result = type(error).__name__
        return result, self.out.raw.rstrip(b"\0") if "into" in name and not has_failure(result) else b""

    def bind(self, argument):
        if isinstance(argument, list):
            return [self.bind(item) for item in argument]
        return argument(self) if callable(argument) else argument

    def make(self, kind, /, **fields):
        made = getattr(self.api, kind)()
        for name, value in fields.items():
            setattr(made, name, self.bind(value))
        return made


def plain(result):
    if isinstance(result, list):
        return [plain(item) for item in result]
    if isinstance(result, dict):
        return {key: plain(item) for key, item in result.items()}
    if isinstance(result, torch.Tensor):
        return str(result.dtype), tuple(result.shape), result.tolist()
    if hasattr(result, "get_memory_descriptor"):
        return int(result.status), result.get_memory_descriptor().buffer_descriptor.size
    return bytes(memoryview(result)) if hasattr(result, "ptr") else result


def has_failure(result):
    if isinstance(result, list):
        return any(map(has_failure, result))
    return result is None or (isinstance(result, int) and result < 0)


def new(kind, /, **fields):
    def make(side):
        return side.make(kind, **fields)

    make.fields = fields
    return make


def to(offset):
    return lambda side: side.to + offset


def snapshot_of(keys):
    return lambda side: side.clients[0].prepare_get_into_ranges_snapshot(keys)


def byte_calls(rng):
    """Every call for bytes, with fresh arguments. Sizes come from a few, so that they often match."""
    keys = rng.sample("abcdef", rng.randint(1, 3))
    key, force, size = keys[0], rng.random() < 0.5, lambda: rng.choice([8, 8, 16, 16, 40, 0])
    value, sizes = rng.randbytes(size()), [size() for _ in keys]
    sources, targets = [AT + rng.randrange(999) for _ in keys], [to(100 * n) for n in range(len(keys))]
    cuts, offsets = [[4, rng.choice([4, 12])] for _ in keys], [[rng.choice([0, 0, 12]), 4] for _ in keys]
    from_pieces, to_pieces = (
        [[at, at + 50] for at in sources],
        [[to(100 * n), to(100 * n + 50)] for n in range(len(keys))],
    )
    config = new("ReplicateConfig", replica_num=rng.choice([1, 1, 1, 2, 3, 0]), with_hard_pin=force)
    ranges = [to(0)], [keys], [[[100 * n, 100 * n + 50] for n in range(len(keys))]], [offsets], [cuts]
    newer = [
        ("probe_key", key),
        ("batch_probe_key", keys, "LastHitOnly" if force else "none", len(value) // 8 % 3),
        ("is_exist", key, new("ExistOptions", prefetch_to_memory=force)),
        ("batch_is_exist", keys, new("ExistOptions", prefetch_to_memory=force)),
        ("get_into_ranges_from_snapshot", snapshot_of(keys), *ranges),
    ]
    return [
        *([] if IS_0_3_13 else newer),
        *((f"{verb}", key, value, config) for verb in ("put", "upsert")),
        *((f"{verb}_parts", key, value, value[:3]) for verb in ("put", "upsert")),
        *((f"{verb}_batch", keys, [rng.randbytes(n) for n in sizes]) for verb in ("put", "upsert")),
        *((f"{verb}_from", key, sources[0], sizes[0]) for verb in ("put", "upsert")),
        *((f"batch_{verb}_from", keys, sources, sizes) for verb in ("put", "upsert")),
        ("batch_put_from_multi_buffers", keys, from_pieces, cuts),
        ("put_from_with_metadata", key, sources[0], AT, sizes[0], 8),
        *((name, key) for name in ("get", "get_buffer", "get_size", "is_exist", "get_replica_desc")),
        *(
            (name, keys)
            for name in ("get_batch", "batch_get_buffer", "batch_is_exist", "batch_get_replica_desc")
        ),
        ("get_into", key, to(1), sizes[0]),
        ("batch_get_into", keys, targets, sizes),
        ("batch_get_into", keys, targets[1:], sizes),
        ("batch_get_into_multi_buffers", keys, to_pieces, cuts),
        ("get_into_ranges", *ranges),
        ("remove", key, force),
        ("batch_remove", keys, force),
        ("remove_by_regex", rng.choice(["^[ab]$", "c", "("]), force),
        ("remove_all", force),
        ("batch_get_session_start", keys),
        ("batch_get_into_multi_buffer_ranges", keys, to_pieces, cuts, offsets),
        ("batch_get_session_end", keys),
    ]


def session_calls(rng):
    keys = rng.sample("abcd", rng.randint(1, 2))
    halves = [[AT + rng.randrange(999), AT] for _ in keys], [[8, 8]] * len(keys)
    return [
        ("batch_put_session_start", keys, [rng.choice([16, 16, 16, 0]) for _ in keys]),
        ("batch_put_from_multi_buffer_ranges", keys, *halves, [[8, 0]] * len(keys)),
        ("batch_put_from_multi_buffer_ranges", keys, *halves, [[9, 0]] * len(keys)),
        ("batch_put_session_end", keys),
        ("batch_put_session_revoke", keys),
        ("put", keys[0], b"plain"),
        ("batch_is_exist", keys),
        ("get_size", keys[0]),
        ("get_replica_desc", keys[0]),
        ("batch_get_session_start", keys),
        ("batch_remove", keys, True),
    ]


def tensor_calls(rng):
    """Each key is written in one layout, with one tensor shape. Reads ask for any."""
    key = rng.choice(["plain", "plain", "tp", "scoped", "writer"])
    tensor = torch.tensor([[rng.randrange(99) for _ in range(8)] for _ in range(4)]).bfloat16()
    odd = rng.choice([tensor.t(), tensor[:0], tensor[0, 0].long(), tensor.bool(), tensor.cfloat(), None])
    rank, size, dim = rng.randrange(2), rng.choice([2, 2, 2, 4, 3]), rng.choice([1, 1, 1, 0])

    def layout(size, dim):
        axes = [new("ParallelAxis", kind="tp", rank=rank, size=size, split_dim=dim)]
        axes += [new("ParallelAxis", kind="pp", rank=0, size=2, stage_id=7)] * (key == "scoped")
        return new("TensorParallelism", axes=rng.sample(axes, len(axes)))

    verb, mode = rng.choice(["put", "upsert"]), rng.choice(["as_stored", "shard", "full"])
    wanted = new("ReadTarget", mode=mode, parallelism=rng.choice([layout(size, dim)] * 3 + [None]))
    partition = SimpleNamespace(rank=rank, size=2, split_dim=1)
    writes = {
        "plain": [(f"{verb}_tensor", key, tensor), (f"batch_{verb}_tensor", ["odd"], [odd])],
        "tp": [
            ("put_tensor_with_tp", key, tensor, 0, 2, 1),
            (f"{verb}_tensor_with_parallelism", key, tensor[:, :4], layout(2, 1)),
        ],
        "scoped": [(f"{verb}_tensor_with_parallelism", key, tensor, layout(2, 1))],
        "writer": [(f"{verb}_tensor_with_parallelism", key, tensor, None, new("ReplicateConfig"), partition)],
    }
    return [
        *writes[key],
        ("batch_get_tensor", [key, "odd"]),
        ("get", rng.choice(["plain", f"tp_tp_{rank}"])),
        ("get_tensor_into", key, to(8), rng.choice([367, 368, 999])),
        ("get_tensor_with_tp", key, rank, rng.choice([1, size])),
        ("get_tensor_with_parallelism", key, wanted),
        ("get_tensor_with_parallelism_into", key, to(0), 999, wanted),
    ]


def differ_only(call, theirs, ours):
    """Whether each item of a batch is the same, or is a pair that the two tests accept."""
    pairs = (
        zip(call.theirs, call.ours, strict=True)
        if isinstance(call.theirs, list)
        else [(call.theirs, call.ours)]
    )
    return all(a == b or (theirs(a) and ours(b)) for a, b in pairs)


def asks_for_another_layout(call):
    """Whether a read with a target wants something other than what `tensor_calls` wrote under its key."""
    if not call.name.startswith("get_tensor_with_parallelism"):
        return False
    key, wanted = call.arguments[0], show(call.arguments[-1])
    axes = wanted["parallelism"]["axes"] if wanted["parallelism"] else []
    split = next(((axis["size"], axis["split_dim"]) for axis in axes if axis["kind"] == "tp"), None)
    if key == "plain" or (key, wanted["mode"]) == ("writer", "full"):
        return split is not None
    return wanted["mode"] != "as_stored" and split != (2, 1)


def sizes_only(result):
    """Replica descriptors, without their number."""
    return {key: set(found) for key, found in result.items()} if isinstance(result, dict) else set(result)


INTENDED = {
    "any layout can be read from any other": lambda c: asks_for_another_layout(c) and c.theirs is None,
    "a shard never has the wrong shape": lambda c: (
        (asks_for_another_layout(c) or (c.name == "get_tensor_with_tp" and c.arguments[2] not in (1, 2)))
        and c.theirs is not None
        and (c.ours is None or c.ours[1] != c.theirs[1])
    ),
    "an upsert makes as many replicas as its config says": lambda c: (
        c.name.endswith("get_replica_desc") and c.upserted and sizes_only(c.theirs) == sizes_only(c.ours)
    ),
    "a get session keeps the value that it started on": lambda c: (
        c.name == "batch_get_into_multi_buffer_ranges" and c.upserted and c.theirs == c.ours
    ),
    "the header of a read lists the axes in the reader's order": lambda c: (
        c.name == "get_tensor_with_parallelism_into"
        and c.theirs == c.ours
        and len({buffer[:176] + buffer[304:] for buffer in c.buffers}) == 1
        and len(
            {
                frozenset(buffer[at : at + 4] + buffer[at + 8 : at + 32] for at in (176, 208))
                for buffer in c.buffers
            }
        )
        == 1
    ),
    "a put without data is refused": lambda c: (
        c.name in ("put_from", "put_parts", "put_from_with_metadata", "upsert_from", "upsert_parts")
        and (c.theirs, c.ours) == (0, -600)
    ),
    "pieces may have room to spare": lambda c: (
        c.name == "batch_get_into_multi_buffers" and differ_only(c, lambda a: a == -800, lambda b: b > 0)
    ),
    "a 0-dim tensor keeps its shape": lambda c: (
        c.name == "batch_get_tensor"
        and differ_only(c, lambda a: a and a[1] == (1,), lambda b: b and b[1] == ())
    ),
}
# After this difference the two hold other keys.
LEASES = "an upsert keeps or ends a lease as in 0.3.13"
if not IS_0_3_13:
    INTENDED[LEASES] = lambda c: "remove" in c.name and not c.arguments[-1] and c.follows_upsert


@pytest.fixture
def sides(tmp_path):
    address, http = free_addresses(2)
    program = Path(mooncake.__file__).with_name("mooncake_master")
    program.chmod(0o755)
    flags = ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", f"--metrics_port={http.split(':')[1]}"]
    # No lease ends during a run, so timing cannot make a difference.
    flags += [f"--rpc_port={address.split(':')[1]}", "--default_kv_lease_ttl=3600000"]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0

    with Cluster(tmp_path, master_flags=flags[-1:]) as cluster, contextlib.ExitStack() as cleanup:
        cluster.spawn("mooncake", [program, *flags], stdout=subprocess.DEVNULL)
        wait_for(listening, "Mooncake's master listens")
        theirs, ours = (
            Side(mooncake.store, address, cleanup),
            Side(shardwell.compat.mooncake.store, cluster.masters, cleanup),
        )
        wait_for(
            lambda: ours.clients[0].health_check() == 0, "our first client knows the second one's memory"
        )
        yield theirs, ours


def test_only_intended_differences(sides):
    explained, unexplained, calls = collections.Counter(), [], 0
    for seed in range(SEEDS):
        rng, menu = random.Random(seed), [byte_calls, tensor_calls, session_calls][seed % 3]
        for side in sides:
            for client in side.clients:
                client.batch_put_session_revoke(list("abcd"))
                client.batch_get_session_end(list("abcdef"))
            side.clients[0].remove_all(True)
        upserted = set()
        for step in range(CALLS):
            client = int(rng.random() < 0.3)
            name, *arguments = rng.choice(
                [call for call in menu(rng) if hasattr(sides[0].clients[0], call[0])]
            )
            (theirs, their_bytes), (ours, our_bytes) = (side.call(client, name, arguments) for side in sides)
            calls += 1
            upserted |= keys_of(arguments) if "upsert" in name else set()
            if (theirs, their_bytes) != (ours, our_bytes):
                call = SimpleNamespace(name=name, arguments=arguments, theirs=theirs, ours=ours)
                call.upserted, call.buffers = upserted & keys_of(arguments), (their_bytes, our_bytes)
                call.follows_upsert = call.upserted if name in ("remove", "batch_remove") else upserted
                if not (reasons := [reason for reason, covers in INTENDED.items() if covers(call)]):
                    unexplained.append(
                        f"seed {seed}, call {step}: {name}{show(arguments)}: "
                        f"{theirs!r:.150} against {ours!r:.150}"
                    )
                    break
                explained.update(reasons[:1])
                if reasons[0] == LEASES:
                    break
    print(f"{calls} calls", *(f"{count:5} x {reason}" for reason, count in explained.most_common()), sep="\n")
    assert not unexplained, "\n".join(unexplained)
    assert set(explained) == set(INTENDED)


def keys_of(arguments):
    return {
        key
        for key in (arguments[0] if isinstance(arguments[0], list) else arguments[:1])
        if isinstance(key, str)
    }


def show(argument):
    if isinstance(argument, list):
        return [show(item) for item in argument]
    if hasattr(argument, "fields"):
        return {name: show(value) for name, value in argument.fields.items()}
    return (
        tuple(argument.shape)
        if isinstance(argument, torch.Tensor)
        else "out"
        if callable(argument)
        else argument
    )
