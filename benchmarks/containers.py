"""Reads from a node in another Docker container, against the same within one network namespace.

The containers mount the package that this process imports. The run fails if large reads across them are
below 90% of the others' rate.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import shardwell

from .harness import check, running, table

MEMORY, LEAST_SHARE = "640MiB", 0.9
PLAIN, BESIDE = "No container", "A container with the node's network and user"
APART = "A container with its own network and user"
# For each line of input it prints one round's figures, in the order of the table's columns.
READER = """
import json, signal, sys, time, numpy, shardwell
signal.alarm(3600)
store = shardwell.connect(sys.argv[1], timeout=120)
while not store.status()["nodes"]:
    time.sleep(0.1)
objects = numpy.arange(1 << 26).reshape(32, -1)
keys, targets = [str(number) for number in range(len(objects))], numpy.empty_like(objects)
store.batch_put(keys, objects)
store.put("small", bytes(4096))
for _ in sys.stdin:
    targets.fill(1)
    start, cpu = time.perf_counter(), time.process_time()
    for _ in range(4):
        store.batch_get_into(keys, targets)
    spent = time.perf_counter() - start, time.process_time() - cpu
    start = time.perf_counter()
    assert all(store.get("small") == bytes(4096) for _ in range(1000))
    small = 1 / (time.perf_counter() - start)
    traffic = store.traffic()
    assert (targets == objects).all() and not (traffic.tcp_read if sys.argv[2] == "shm" else traffic.shm_read)
    print(json.dumps([*(4 * objects.nbytes / each / 1e9 for each in spent), small]), flush=True)
"""


def docker(*arguments: str) -> None:
    subprocess.run(["docker", *arguments], check=True, stdout=subprocess.DEVNULL)


def start_readers(stack: contextlib.ExitStack, image: str) -> dict[str, subprocess.Popen[str]]:
    network, sockets = f"shardwell-bench-{os.getpid()}", stack.enter_context(tempfile.TemporaryDirectory())
    os.chmod(sockets, 0o1777)
    docker("network", "create", "--internal", network)
    stack.callback(docker, "network", "rm", network)

    def container(name: str, user: int, mount: str | None, *arguments: str, beside: str = "") -> str:
        own_network = [f"--network={network}", f"--network-alias={name}"]
        flags = [f"--network=container:{network}-{beside}"] if beside else own_network
        flags += [
            f"--name={network}-{name}",
            f"--user={user}",
            "--cap-drop=ALL",
            "--read-only",
            "--tmpfs=/tmp",
        ]
        flags += ["--env=SHARDWELL_TOKEN", "--env=SHARDWELL_LOG", "--env=PYTHONPATH=/build", "--interactive"]
        flags += [f"--volume={Path(shardwell.__file__).parent}:/build/shardwell:ro"]
        flags += [f"--volume={sockets}:/run/shardwell:{mount}"] if mount else []
        docker("create", *flags, "--entrypoint=nice", image, f"-n{os.nice(0)}", "python3", *arguments)
        stack.callback(docker, "rm", "--force", f"{network}-{name}")
        return f"{network}-{name}"

    def start(command: list[str]) -> subprocess.Popen[str]:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    master = ["master", "--listen=master:7000", "--data-dir=/tmp/master"]
    node = ["node", "--masters=master:7000", "--listen=node:7000", f"--memory={MEMORY}", "--any-user"]
    docker("start", container("master", 10051, None, "-m", "shardwell", *master))
    docker("start", container("node", 10051, "rw", "-m", "shardwell", *node))

    def reader(name: str, user: int, mount: str | None, path: str, beside: str = "") -> subprocess.Popen[str]:
        made = container(name, user, mount, "-c", READER, "master:7000", path, beside=beside)
        return start(["docker", "start", "--interactive", made])

    return {
        PLAIN: start([sys.executable, "-c", READER, stack.enter_context(running(MEMORY)).masters, "shm"]),
        BESIDE: reader("beside", 10051, None, "shm", beside="node"),
        APART: reader("apart", 4242, "ro", "shm"),
        "The same, without the mount": reader("far", 4242, None, "tcp"),
    }


def measure(reader: subprocess.Popen[str]) -> list[float]:
    print(file=reader.stdin, flush=True)
    return json.loads(reader.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="shardwell", help="any with Python 3.11 or later and NumPy")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    os.environ["SHARDWELL_TOKEN"] = secrets.token_hex()
    with contextlib.ExitStack() as stack:
        readers = start_readers(stack, options.image)
        rounds = {name: [] for name in readers}
        # The readers take turns, in alternating order, so that other load falls on all alike.
        for number in range(options.rounds + 1):
            for name in list(readers)[:: 1 if number % 2 else -1]:
                rounds[name].append(measure(readers[name]))
    # The first round warms up.
    figures = {name: list(zip(*measured[1:], strict=True)) for name, measured in rounds.items()}
    heads = ["The client is in", "16 MiB, GB/s", "GB for a second of its CPU", "4 KiB, 1,000 calls/s"]
    table(heads, [(name, *map(statistics.median, columns)) for name, columns in figures.items()])
    # Under other load the kernel schedules containers unlike plain processes, so both comparisons count.
    for baseline in PLAIN, BESIDE:
        pairs = zip(figures[APART], figures[baseline], strict=True)
        shares = [
            statistics.median(ours / theirs for ours, theirs in zip(*pair, strict=True)) for pair in pairs
        ]
        print(f"Against {baseline!r}, median of the rounds:", ", ".join(f"{share:.0%}" for share in shares))
        check(shares[0] >= LEAST_SHARE, f"large reads across containers are below {LEAST_SHARE:.0%}")


if __name__ == "__main__":
    main()
