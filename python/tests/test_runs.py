"""One version is one model, from one run: restarts, resumed trainers, ranks that disagree, fail or die."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
from cluster import run, wait_for
from shardwell import AbortedError, ConflictError, IncompleteError, NotFoundError, Shard, dp
from wire import scrape


def part(value, rank, ranks=2):
    return {"w": Shard(np.full(2, value), dp(rank, ranks, dim=0))}


def whole(value):
    return {"w": np.full(2, value)}


def steps(store):
    return [version.step for version in store.versions("m")]


RANK = """
import numpy as np
value, rank, ranks = map(int, sys.argv[1:])
for line in sys.stdin:
    state = {"w": shardwell.Shard(np.full(2, value), shardwell.dp(rank, ranks, dim=0))}
    try:
        store.publish("m", int(line), state, rank=rank, ranks=ranks)
        print("published")
    except shardwell.ShardwellError as error:
        print(type(error).__name__, error)
"""


def start_rank(cluster, value, rank, ranks=2):
    return cluster.python(f"{value}/{rank}", RANK, *map(str, (value, rank, ranks)))


def begin(cluster, rank, step):
    """Returns once the rank has asked to enter a draft. Nothing else writes to the log meanwhile."""

    def logged():
        return scrape(cluster.http[cluster.masters])["raft_applied_index",]

    before = logged()
    print(step, file=rank.stdin, flush=True)
    wait_for(lambda: logged() > before, "the rank has begun")


def start_connected(cluster, *arguments):
    def sessions():
        return scrape(cluster.http[cluster.masters])["sessions",]

    before, rank = sessions(), start_rank(cluster, *arguments)
    wait_for(lambda: sessions() > before, "the rank has connected")
    return rank


def test_ranks_of_named_runs_never_share_a_version():
    with shardwell.open("16MiB") as store, ThreadPoolExecutor() as pool:

        def publish(name, value, rank, wait):
            return pool.submit(
                store.publish, "m", 5, part(value, rank), rank=rank, ranks=2, run=name, wait=wait
            )

        for alone in [publish("first", 1, 0, 0.5), publish("second", 2, 1, 0.5)]:
            assert isinstance(alone.exception(), AbortedError)
        survivor, restarted = publish("first", 1, 0, 2), [publish("second", 2, rank, 60) for rank in (1, 0)]
        assert [rank.exception() for rank in restarted] == [None, None]
        assert isinstance(survivor.exception(), ConflictError | AbortedError)
        assert store.version("m").get("w").tolist() == [2] * 4


def test_a_restart_does_not_join_the_rank_that_survived_a_crash(make_cluster):
    cluster = make_cluster(nodes="a")
    begin(cluster, survivor := start_connected(cluster, 1, 0), 5)
    restarted = [start_connected(cluster, 2, rank) for rank in (1, 0)]
    for rank in restarted:
        begin(cluster, rank, 5)
    assert [rank.stdout.readline() for rank in restarted] == ["published\n"] * 2
    assert survivor.stdout.readline().startswith("ConflictError")
    assert cluster.observer.version("m").get("w").tolist() == [2] * 4


def test_ranks_that_are_started_one_after_another_still_meet(make_cluster):
    cluster = make_cluster(nodes="a")
    begin(cluster, first := start_connected(cluster, 1, 0), 0)
    begin(cluster, second := start_connected(cluster, 1, 1), 0)
    assert [rank.stdout.readline() for rank in (first, second)] == ["published\n"] * 2


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_rank_that_dies_ends_the_step_for_the_others_early_and_late(make_cluster, has_begun):
    cluster = make_cluster(nodes="a")
    early, victim, late = ranks = [start_connected(cluster, 1, rank, 3) for rank in range(3)]
    if not has_begun:
        for rank in ranks:
            begin(cluster, rank, 0)
        assert [rank.stdout.readline() for rank in ranks] == ["published\n"] * 3
    begin(cluster, early, 1)
    if has_begun:
        begin(cluster, victim, 1)
    victim.kill()
    for rank in early, late:
        if rank is late:
            print(1, file=late.stdin, flush=True)
        outcome = rank.stdout.readline()
        assert outcome.startswith("AbortedError") and "rank 1" in outcome and "died" in outcome


@pytest.mark.parametrize("bad", [{"lr": 0.1}, {3: np.ones(1)}, {"x": Shard(np.ones(1), offset=[-1])}, None])
def test_a_rank_with_a_bad_value_fails_at_once_and_tells_those_that_come_later(bad):
    with shardwell.open("16MiB") as store, ThreadPoolExecutor() as pool:
        with pytest.raises((TypeError, shardwell.InvalidArgumentError)):
            store.publish("m", 1, bad, rank=0, ranks=3)
        for rank in 1, 2:
            with pytest.raises(AbortedError, match="rank 0: "):
                store.publish("m", 1, part(1, rank, 3), rank=rank, ranks=3)
        again = [
            pool.submit(store.publish, "m", 1, part(1, rank, 3), rank=rank, ranks=3) for rank in (2, 1, 0)
        ]
        assert [rank.exception() for rank in again] == [None] * 3


def test_ranks_that_disagree_on_their_terms_all_fail():
    with shardwell.open("16MiB") as store, ThreadPoolExecutor() as pool:
        ranks = [pool.submit(store.publish, "m", 1, part(1, r), rank=r, ranks=2, keep=1 + r) for r in (0, 1)]
        assert all("`keep`" in str(rank.exception()) for rank in ranks)


@pytest.mark.parametrize(("size", "ranks"), [(4, 2), (4, 20), (3 << 20, 2)])
def test_ranks_that_give_one_name_with_different_values_are_refused(size, ranks):
    with shardwell.open("256MiB") as store, ThreadPoolExecutor(ranks) as pool:

        def publish(last_element):
            states = [{"same": np.arange(5), "bn.mean": np.arange(size)} for _ in range(ranks)]
            states[-1]["bn.mean"][-1] = last_element
            calls = [pool.submit(store.publish, "m", 1, s, rank=r, ranks=ranks) for r, s in enumerate(states)]
            return [call.exception() for call in calls]

        assert all('"bn.mean"' in str(error) and "different values" in str(error) for error in publish(-1))
        assert store.versions() == []
        assert publish(size - 1) == [None] * ranks


EXPERTS = """
import torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
rank = int(sys.argv[2])
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
numbers = [*range(8 * rank, 8 * rank + 8), *range(16, 24)]
state = {str(n): [DTensor.from_local(torch.full((4,), n), mesh, [Replicate()])] for n in numbers}
store.publish("m", 0, state)
print(store.traffic().shm_written)
print(shardwell._world.run_of_world(rank, 2))
dist.destroy_process_group()
"""


def test_replicated_dtensors_are_written_once_whichever_ranks_name_them(make_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cluster = make_cluster(nodes="a")
    ranks = [cluster.python(rank, EXPERTS, f"file://{tmp_path}/group", rank) for rank in "01"]
    written, runs = zip(*(rank.stdout.read().split() for rank in ranks), strict=True)
    with cluster.observer.version("m") as version:
        assert {name: int(version.get(name)[0]) for name in version.tensors} == {str(n): n for n in range(24)}
    assert sum(map(int, written)) == 24 * 32
    assert runs[0] == runs[1] != "None"


def test_of_targets_that_share_memory_the_last_counts(store):
    shape = (1024, 2048)
    store.publish("m", 0, {name: np.full(shape, value, "float32") for value, name in enumerate("abc")})
    tied = np.full(shape, -1, "float32")
    for names in "ab", "cba", "bc":
        store.pull("m", dict.fromkeys(names, tied))
        assert (tied == "abc".index(names[-1])).all()
    left = Shard(tied[:, :1024], dp(0, 2, dim=1))
    store.pull("m", {"a": tied.view("float16")[:, :2048], "b": tied, "c": left})
    assert (tied[:, :1024] == 2).all() and (tied[:, 1024:] == 1).all()


@pytest.mark.parametrize(("resume", "keep"), [(9, 2), (6, 2), (6, 1), (6, 10)])
def test_followers_go_back_with_a_trainer_that_resumes(make_cluster, resume, keep):
    cluster = make_cluster(nodes="a")
    trainer, follower, out = cluster.connect(), cluster.connect(), whole(0)
    for step in range(1, 11):
        trainer.publish("m", step, whole(1), keep=keep)
    seen = follower.pull("m", out)
    for step in range(resume, 12):
        trainer.publish("m", step, whole(2), keep=keep)
        if step == resume:
            # A new client has seen nothing itself.
            assert cluster.connect().version("m", after=10, wait=0).step == resume
            assert keep < 10 or steps(trainer) == list(range(1, resume + 1))
        seen = follower.pull("m", out, after=seen, wait=0)
        assert seen == step and out["w"][0] == 2
        with pytest.raises(NotFoundError):
            follower.version("m", after=seen, wait=0)


def test_only_a_later_run_may_publish_the_latest_step_again(make_cluster):
    cluster = make_cluster(nodes="a")
    store, out = cluster.connect(), whole(0)
    store.publish("m", 3, whole(1), run="first")
    assert store.pull("m", out) == 3
    with pytest.raises(ConflictError, match="already published"):
        store.publish("m", 3, whole(2), run="first")
    store.publish("m", 3, whole(2), run="second")
    assert store.pull("m", out, after=3, wait=0) == 3 and out["w"][0] == 2
    wait_for(lambda: run("ls", "--masters", cluster.masters).returncode == 0, "a process has come and gone")
    begin(cluster, restarted := start_connected(cluster, 7, 0, 1), 3)
    assert restarted.stdout.readline() == "published\n"
    assert store.pull("m", out, after=3, wait=0) == 3 and out["w"][0] == 7 and steps(store) == [3]


def test_steps_in_any_order_all_stay():
    with shardwell.open("16MiB") as store:
        for step in 7, 3, 5:
            store.publish("m", step, whole(step), keep=3)
        assert steps(store) == [7, 3, 5]


def test_a_version_that_is_lost_with_its_node_is_not_the_latest_and_can_be_published_again(make_cluster):
    cluster = make_cluster(nodes="ab", master_flags=["--node-ttl", "3s"])
    store = cluster.connect()
    store.publish("m", 1, whole(1), prefer="a")
    store.publish("m", 2, whole(2), prefer="b")
    store.publish("only", 1, whole(1), prefer="b")
    with ThreadPoolExecutor() as pool:
        copies = [dict(rank=rank, ranks=2, prefer=node) for rank, node in enumerate("ab")]
        list(pool.map(lambda options: store.publish("twice", 1, whole(9), **options), copies))
    cluster.kill("b")
    wait_for(lambda: [v.model for v in store.versions()] == ["m", "twice"], "the lost ones are not listed")
    assert store.pull("m", whole(0)) == 1 and store.version("twice").get("w")[0] == 9
    for model, step in ("m", 2), ("only", None):
        with pytest.raises(IncompleteError, match="lost"):
            store.version(model, step)
    store.publish("m", 2, whole(3))
    assert steps(store) == [1, 2] and store.version("m").get("w")[0] == 3
    assert scrape(cluster.http[cluster.masters])["versions_lost_total",] == 2
