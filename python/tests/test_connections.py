"""Connections are few, are closed when idle, and never take a process's last descriptors."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import shardwell
from cluster import free_addresses, run, wait_for
from wire import MASTER, dial, hello, receive, scrape

FEW_DESCRIPTORS = ["prlimit", "--nofile=400:400"]


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def burst(store):
    with ThreadPoolExecutor(32) as pool:
        calls = [pool.submit(store.version, "none", wait=0.3) for _ in range(32)]
        assert all(isinstance(call.exception(), shardwell.NotFoundError) for call in calls)


def test_many_calls_share_connections_and_an_idle_client_keeps_one(make_cluster):
    cluster = make_cluster(nodes="a")
    master, node = cluster.processes[cluster.masters], cluster.processes["a"]
    before = descriptors(master), descriptors(node)
    store = cluster.connect(transport="tcp")
    store.put("key", b"value")
    burst(store)
    assert descriptors(master) <= before[0] + 10 and descriptors(node) > before[1]
    cluster.observer.close()
    wait_for(
        lambda: descriptors(master) < before[0] and descriptors(node) == before[1], "the rest are closed"
    )
    assert store.get("key") == b"value"


def test_a_master_that_is_full_of_clients_keeps_its_log_and_admits_nodes(make_cluster):
    cluster = make_cluster(nodes="a", launcher=FEW_DESCRIPTORS)
    script = """
clients = []
try:
    while True:
        clients.append(shardwell.connect(sys.argv[1], timeout=3))
except shardwell.UnavailableError as error:
    print(len(clients), error)
sys.stdin.readline()
"""
    observer, writer = cluster.observer, cluster.connect()
    with ThreadPoolExecutor(1) as pool:
        crowd = cluster.python("crowd", script, cluster.masters)
        report = pool.submit(crowd.stdout.readline)
        # These two stay busy, so that they keep their connections.
        wait_for(
            lambda: observer.status() and not writer.exists("key") and report.done(), "the master is full"
        )
    count, cause = report.result().split(" ", 1)
    assert int(count) > 150 and "`ulimit -n`" in cause
    # 40 MB of log need a new file.
    for _ in range(100):
        writer.upsert("k" * 400_000, b"")
        observer.status()
    cluster.start_node("b")
    assert run("quota", "team", "1MiB", "--masters", cluster.masters).returncode == 0
    assert scrape(cluster.http[cluster.masters])["raft_is_leader",] == 1


def test_a_crowded_master_closes_the_connections_that_others_leave_open(make_cluster):
    cluster = make_cluster(launcher=FEW_DESCRIPTORS)
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(450):
            idle.append(stack.enter_context(dial(cluster.masters)))
            idle[-1].sendall(hello(MASTER))
        assert not cluster.connect().exists("key")
        assert receive(idle[0]).startswith(b"SHRDWELL")


def test_a_client_of_many_nodes_leaves_its_process_descriptors(make_cluster):
    cluster = make_cluster()
    for number in range(48):
        cluster.connect(memory="1MiB", name=str(number))
    script = """
import resource
from concurrent.futures import ThreadPoolExecutor
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
remote, names = shardwell.connect(sys.argv[1], transport="tcp"), [str(number) for number in range(48)]
def work(thread):
    for name in names:
        remote.put(f"{thread}/{name}", name.encode(), prefer=name)
    for _ in range(3):
        assert remote.batch_get([f"{thread}/{name}" for name in names]) == [name.encode() for name in names]
        open("/dev/null").close()
list(ThreadPoolExecutor(16).map(work, range(16)))
"""
    assert cluster.python("reader", script, cluster.masters).wait() == 0


def test_a_forked_child_holds_neither_the_disk_nor_the_port(make_cluster, tmp_path):
    cluster, [address] = make_cluster(), free_addresses(1)

    def lend():
        return cluster.connect(memory="8MiB", disk=tmp_path / "disk", listen=address)

    store, context = lend(), multiprocessing.get_context("fork")
    has_started, may_end = context.Event(), context.Event()
    worker = context.Process(target=lambda: (has_started.set(), may_end.wait()), daemon=True)
    worker.start()
    has_started.wait()
    store.close()
    assert lend().put("key", b"value")
    may_end.set()


def test_the_child_of_a_killed_lender_does_not_keep_its_disk_locked(make_cluster, tmp_path):
    cluster = make_cluster()
    script = """
import os
lender = shardwell.connect(sys.argv[1], memory="8MiB", disk=sys.argv[2])
if os.fork() == 0:
    print("forked")
    sys.stdin.read()
    os._exit(0)
os.wait()
"""
    assert (
        cluster.python("lender", script, cluster.masters, tmp_path / "disk").stdout.readline() == "forked\n"
    )
    cluster.kill("lender")
    assert cluster.connect(memory="8MiB", disk=tmp_path / "disk").put("key", b"value")
