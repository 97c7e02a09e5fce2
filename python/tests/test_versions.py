"""When versions appear, and when they go."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
from cluster import wait_for
from shardwell import ConflictError, InvalidArgumentError, NotFoundError, Shard, dp


def step_of(value, size=8):
    return {"w": np.full(size, value)}


def steps(store, model="m"):
    return [version.step for version in store.versions(model)]


def together(store, states, **options):
    """Each rank's outcome: None, or its error."""
    with ThreadPoolExecutor(len(states)) as pool:
        options = {"ranks": len(states)} | options
        ranks = [pool.submit(store.publish, "m", 0, s, rank=i, **options) for i, s in enumerate(states)]
        return [rank.exception() for rank in ranks]


def test_the_last_few_stay_and_an_open_one_stays_longer(make_cluster):
    cluster = make_cluster(nodes="a")
    store = cluster.connect()
    store.publish("m", 0, step_of(0))
    store.publish("other", 7, step_of(7))
    with store.version("m") as first:
        for step in range(1, 5):
            store.publish("m", step, step_of(step), keep=3)
        assert steps(store) == [2, 3, 4] and store.list() == []
        assert store.versions()[-1] == shardwell.VersionInfo("other", 7, 1, 64)
        assert store.version("m", 3).get("w")[0] == 3
        assert store.remove_versions("m", 4) == 1 and store.version("m").step == 3
        assert (store.remove_versions("m"), store.remove_versions("other"), store.remove_prefix("")) == (
            2,
            1,
            0,
        )
        assert (first.get("w") == 0).all()
    with pytest.raises(InvalidArgumentError, match="released"):
        first.get("w")
    with pytest.raises(NotFoundError, match="no version"):
        store.version("m")
    wait_for(lambda: cluster.used() == 0, "all of it is freed")


def test_a_reader_waits_for_the_next_step(store):
    store.publish("m", 1, step_of(1))
    with pytest.raises(NotFoundError, match="no step after 1"):
        store.version("m", after=1, wait=0.05)
    with ThreadPoolExecutor() as pool:
        targets = step_of(0)
        pulled = pool.submit(store.pull, "m", targets, after=1)
        store.publish("m", 2, step_of(2))
        assert pulled.result() == 2 and (targets["w"] == 2).all()


def test_a_published_step_cannot_change(store):
    store.publish("m", 1, step_of(1))
    with pytest.raises(ConflictError, match="step 1"):
        store.publish("m", 1, step_of(9))
    assert store.version("m").get("w")[0] == 1


def rows(start, count, dtype=np.float32):
    return {"w": Shard(np.ones((count, 2), dtype), full_shape=(4, 2), offset=(start, 0))}


@pytest.mark.parametrize(
    ("states", "options", "cause"),
    [
        ([rows(0, 2), rows(3, 1)], {}, "6 of its 8"),
        ([rows(0, 3), rows(2, 2)], {}, "overlap"),
        ([rows(0, 2), rows(2, 2, np.float16)], {}, "float16"),
        ([rows(0, 2), rows(3, 2)], {}, 'rank 1|"w"'),
        ([{}, {}], {}, "no rank gave"),
        ([rows(0, 2), rows(2, 2)], {"ranks": 3, "wait": 0.5}, "of 3 ranks"),
        ([step_of(0, 3 << 20), {}], {}, "space|room"),
    ],
)
def test_a_step_that_is_not_whole_fails_for_all_and_leaves_nothing(states, options, cause):
    with shardwell.open("16MiB") as store:
        for error in together(store, states, **options):
            with pytest.raises(shardwell.ShardwellError, match=cause):
                raise error
        assert store.versions() == []
        wait_for(lambda: store.status()["nodes"][0]["used"] == 0, "its memory is free")
        assert together(store, [rows(0, 1), rows(1, 3)]) == [None, None]


def test_a_rank_that_fails_at_once_ends_the_step_for_those_still_waiting_for_it():
    # Of so many, some hear of the failure before they have heard that all have begun.
    with shardwell.open("16MiB") as store:
        for _ in range(30):
            *others, culprit = together(store, [{}] * 15 + [rows(3, 2)], wait=20)
            assert isinstance(culprit, InvalidArgumentError)
            assert all("rank 15: " in str(error) for error in others), others


@pytest.mark.parametrize(
    "arguments",
    [{"model": ""}, {"step": -1}, {"keep": 0}, {"rank": 2, "ranks": 2}, {"rank": 0}, {"wait": -1}],
)
def test_bad_terms_are_refused(arguments):
    with shardwell.open("16MiB") as store, pytest.raises(InvalidArgumentError):
        store.publish(**{"model": "m", "step": 0, "state": step_of(0)} | arguments)


def test_shards_spread_over_nodes_and_copies_are_read_once(make_cluster):
    cluster = make_cluster(nodes="abc")
    store, state = cluster.connect(), {str(i): np.full(1 << 13, i) for i in range(60)}
    size = sum(tensor.nbytes for tensor in state.values())
    assert together(store, [state, state]) == [None, None]
    wait_for(lambda: all(node["used"] > size / 3 for node in cluster.nodes()), "each node has a share")
    targets = {name: np.zeros_like(tensor) for name, tensor in state.items()}
    (reader := cluster.connect()).pull("m", targets)
    assert reader.traffic().shm_read == size and all((targets[name] == state[name]).all() for name in state)


def test_a_version_outlives_a_node_and_a_leader_or_says_what_it_lost(make_cluster):
    cluster = make_cluster(masters=3, nodes="ab")
    store, state = cluster.connect(transport="tcp", timeout=10), {str(i): np.full(9, i) for i in range(40)}
    store.publish("safe", 0, state, replicas=2)
    store.publish("frail", 0, state)
    with store.version("safe") as version:
        cluster.kill("a")
        cluster.kill(cluster.leader())
        assert all((version.get(name) == tensor).all() for name, tensor in state.items())
    with pytest.raises((shardwell.IncompleteError, shardwell.UnavailableError)):
        store.pull("frail", {name: np.zeros(9, int) for name in state})


RANK = """
import numpy as np
rank = int(sys.argv[1])
for line in sys.stdin:
    step = int(line)
    part = lambda dim: shardwell.Shard(np.full((256, 256), step), shardwell.dp(rank, 2, dim))
    print("begun")
    try:
        store.publish("m", step, {str(i): part(i % 2) for i in range(8)}, rank=rank, ranks=2, keep=1, wait=1)
    except (shardwell.AbortedError, shardwell.ConflictError, shardwell.OutcomeUnknownError):
        pass
    print("ended")
"""


def test_no_pull_mixes_steps_while_ranks_are_killed(make_cluster):
    cluster = make_cluster(nodes="ab", memory="128MiB")
    store, rng, last = cluster.connect(), random.Random(0), 60

    def read(transport):
        reader, seen = cluster.connect(transport=transport), set()
        while last not in seen:
            targets = {str(i): Shard(np.empty((256, 256), int), dp(1, 2, i % 2)) for i in range(8)}
            targets["0"] = Shard(np.empty((512, 128), int), dp(0, 2, 1))
            seen.add(step := reader.pull("m", targets, wait=60))
            assert all((shard.tensor == step).all() for shard in targets.values())
        return seen

    ranks = [cluster.python(rank, RANK, rank) for rank in "01"]
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, transport) for transport in ("auto", "tcp")]
        for step in range(last + 1):
            for rank in ranks:
                print(step, file=rank.stdin, flush=True)
            assert [rank.stdout.readline() for rank in ranks] == ["begun\n"] * 2
            victim = rng.randrange(2) if step % 10 == 5 else None
            if victim is not None:
                # A varying number of round trips puts the kill at a varying point of the publish.
                for _ in range(step // 5):
                    store.versions()
                cluster.kill(str(victim))
                ranks[victim] = cluster.python(str(victim), RANK, str(victim))
            assert all(rank.stdout.readline() == "ended\n" for i, rank in enumerate(ranks) if i != victim)
        assert all(len(reader.result()) > 5 for reader in readers)
    wait_for(lambda: cluster.used() == 8 << 20, "only the last version is left")
