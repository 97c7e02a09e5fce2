"""Upgrades a cluster of the last release to this tree, one process at a time, under that release's clients.

Its argument is a Python that has the release installed. No call may fail, and all that the release stored
must open.
"""

import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import ml_dtypes
import numpy

import shardwell

NEW = sys.executable
LOAD = Path(__file__).with_name("upgrade_load.py")
NODES = ["a", "b", "c"]
COLD_KEYS = [f"cold/{number}" for number in range(600)]
SCALES = numpy.array([0.5, 1, 2], ml_dtypes.float8_e8m0fnu)


def wait_for(condition, what):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, shardwell.UnavailableError):
            if condition():
                return
        time.sleep(0.1)
    sys.exit(f"timed out waiting until {what}")


def fetch(address, route):
    with urllib.request.urlopen(f"http://{address}{route}", timeout=10) as response:
        return response.read().decode()


def cold_value(key):
    return random.Random(key).randbytes(256 << 10)


class Cluster:
    def __init__(self, stack):
        self.stack, self.folder, self.processes = (
            stack,
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            {},
        )
        with contextlib.ExitStack() as ports:
            sockets = [ports.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(10)]
            free = [f"127.0.0.1:{bound.getsockname()[1]}" for bound in sockets]
        self.addresses, self.spare = free[:3], free[3]
        self.http, self.masters = (
            dict(zip(self.addresses + NODES, free[4:], strict=True)),
            ",".join(self.addresses),
        )

    def spawn(self, *command, **options):
        process = self.stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
        self.stack.callback(process.kill)
        return process

    def start(self, name, python):
        folder = self.folder / name.replace(":", "-")
        if name in NODES:
            role = ["node", "--masters", self.masters, "--name", name, "--memory", "32MiB", "--disk", folder]
        else:
            role = ["master", "--listen", name, "--peers", self.masters, "--data-dir", folder]
        self.processes[name] = self.spawn(
            python, "-m", "shardwell", *role, "--http", self.http[name], "--log", "error"
        )

    def wait_until_ready(self, name):
        wait_for(lambda: fetch(self.http[name], "/readyz"), f"{name} is ready")

    def replace(self, name, python):
        """The documented step: stop a process, start it from another release, and wait until it is ready."""
        self.processes[name].terminate()
        assert self.processes[name].wait() == 0
        self.start(name, python)
        self.wait_until_ready(name)
        # The clients should work for a while in each mixture of releases.
        time.sleep(2)
        print(f"{name} runs {'this tree' if python == NEW else 'the release'}", flush=True)

    def has_version(self, master, version):
        return f"shardwell_cluster_version {version}\n" in fetch(self.http[master], "/metrics")

    def start_load(self, python, name, transport):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        load = self.spawn(python, LOAD, self.masters, name, transport, **pipes)
        assert load.stdout.readline() == "connected\n"
        return name, load


def finish_load(name, load):
    report = json.loads(load.communicate()[0])
    print(
        f"{name}: {report['calls']} calls, {len(report['failures'])} failed, worst {report['slowest']:.2f} s"
    )
    assert report["calls"] and not report["failures"], report["failures"][:5]


def check_old_master_is_refused(cluster, old):
    joining = [
        "master",
        "--listen",
        cluster.spare,
        "--join",
        cluster.masters,
        "--data-dir",
        cluster.folder / "late",
    ]
    late = cluster.spawn(old, "-m", "shardwell", *joining, "--http", "off", stderr=subprocess.PIPE)
    refusal = next(line for line in late.stderr if "to admit this one" in line)
    assert f"the cluster is at version 2, and the newest of the master at {cluster.spare} is 1" in refusal, (
        refusal
    )
    late.kill()


def check_new_dtype_waits_for_the_version(store):
    try:
        store.put_tensor("scales", SCALES)
    except shardwell.ShardwellError as error:
        assert "version 2" in str(error), error
    else:
        sys.exit("a master of the release was sent a dtype that it lacks")


def check_new_dtype_passes_the_release_by(cluster, store, old):
    """Its nodes copy such a tensor, and its clients are told why they cannot read it."""
    store.put_tensor("scales", SCALES, prefer="a")
    store.move("scales", "a", "b")
    assert store.get_tensor("scales").tobytes() == SCALES.tobytes()
    read = f"import shardwell; shardwell.connect({cluster.masters!r}).get_tensor('scales')"
    refusal = subprocess.run([old, "-c", read], capture_output=True, text=True).stderr
    assert "InvalidArgumentError" in refusal and "float8_e8m0fnu" in refusal, refusal


def main():
    old = sys.argv[1]
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack)
        for name in cluster.addresses + NODES:
            cluster.start(name, old)
        for name in cluster.addresses + NODES:
            cluster.wait_until_ready(name)
        store = stack.enter_context(shardwell.connect(cluster.masters))
        for key in COLD_KEYS:
            store.put(key, cold_value(key))
        on_disk = [key for key in COLD_KEYS if (stat := store.stat(key)) and "disk" in stat.parts[0].tiers]
        assert on_disk
        loads = [cluster.start_load(old, f"old-{transport}", transport) for transport in ("auto", "tcp")]
        loads.append(cluster.start_load(NEW, "new", "auto"))

        first, second, third = sorted(
            cluster.addresses, key=lambda master: master != store.status()["leader"]
        )
        # Until the last master is upgraded, any can go back.
        for master, python in [(first, NEW), (second, NEW), (first, old), (first, NEW)]:
            check_new_dtype_waits_for_the_version(store)
            cluster.replace(master, python)
        assert cluster.has_version(first, 1) and cluster.has_version(second, 1)
        cluster.replace(third, NEW)
        wait_for(
            lambda: all(cluster.has_version(master, 2) for master in cluster.addresses), "the version rises"
        )
        check_new_dtype_passes_the_release_by(cluster, store, old)
        for node in NODES:
            cluster.replace(node, NEW)

        loads.append(cluster.start_load(old, "old-started-afterwards", "auto"))
        check_old_master_is_refused(cluster, old)
        # Now each master opens a log that both releases have written to.
        for master in cluster.addresses:
            cluster.replace(master, NEW)
        for name, load in loads:
            finish_load(name, load)
        assert all(store.get(key) == cold_value(key) for key in on_disk)
        print(f"All {len(on_disk)} objects that the release had put on disks read back.")


if __name__ == "__main__":
    main()
