"""Real masters and nodes on loopback, as child processes."""

import collections
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import shardwell

# The RDMA lab names the native program, since Python is slow to start there.
_INSTALLED = shutil.which("shardwell", path=Path(sys.executable).parent)
PROGRAM = os.environ.get("SHARDWELL_TEST_PROGRAM") or _INSTALLED or "shardwell"


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value. While the cluster is unreachable it counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(shardwell.UnavailableError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.02)


_claims = collections.deque()


def free_addresses(count):
    return [f"127.0.0.1:{_free_port()}" for _ in range(count)]


def _free_port():
    """It is below those that connections get, and an abstract socket keeps other tests off it."""
    claim = socket.socket(socket.AF_UNIX)
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            claim.bind(f"\0shardwell-test-port-{port}")
            break
    _claims.append(claim)
    if len(_claims) > 64:
        _claims.popleft().close()
    return port


def run(*arguments, **options):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, **{"text": True} | options)


def freeze(process):
    """The signal alone takes effect only after a moment, in which a server may still answer."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


def holders(store, key):
    return sorted(name for replica in store.stat(key).parts[0].replicas for name in replica)


class Cluster:
    def __init__(self, folder, masters=1, master_flags=(), launcher=(), inherit=None):
        """`inherit` is a data directory for the first master to take over."""
        self.folder, self.master_flags = Path(folder), master_flags
        self.program = [*launcher, PROGRAM]
        addresses = free_addresses(2 * masters)
        self.addresses, self.http = (
            addresses[:masters],
            dict(zip(addresses, addresses[masters:], strict=False)),
        )
        self.masters = ",".join(self.addresses)
        self.processes = {}
        self._cleanup = contextlib.ExitStack()
        if inherit:
            inherit.rename(self.data_dir(self.addresses[0]))
        for address in self.addresses:
            self.start_master(address)
        self.observer = self.connect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def spawn(self, name, command, **options):
        process = self.processes[name] = self._cleanup.enter_context(subprocess.Popen(command, **options))
        self._cleanup.callback(process.kill)
        return process

    def data_dir(self, address):
        return self.folder / address.replace(":", "-")

    def start_master(self, address, *flags):
        command = [*self.program, "master", "--listen", address, "--data-dir", self.data_dir(address)]
        if not any(str(flag).startswith("--metrics_port") for flag in flags):
            command += ["--http", self.http.get(address, "off")]
        return self.spawn(address, [*command, *(flags or ["--peers", self.masters]), *self.master_flags])

    def start_node(self, name, memory="64MiB", *flags, **options):
        # A node that takes up its memory file keeps its id.
        known = {(node["id"], node["address"]) for node in self.observer.status()["nodes"]}
        self.spawn(
            name,
            [*self.program, "node", "--masters", self.masters, "--memory", memory, "--name", name, *flags],
            **options,
        )
        return wait_for(
            lambda: [n for n in self.nodes() if n["name"] == name and (n["id"], n["address"]) not in known],
            f"{name} joins",
        )[0]

    def python(self, name, script, *arguments):
        """Runs a script that has `store`, a client of this cluster."""
        prelude = f"import sys, shardwell\nstore = shardwell.connect({self.masters!r})\n"
        command = [sys.executable, "-u", "-c", prelude + script, *arguments]
        return self.spawn(name, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def connect(self, masters=None, **options):
        return self._cleanup.enter_context(shardwell.connect(masters or self.masters, **options))

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def leader(self):
        return self.observer.status()["leader"]

    def nodes(self):
        return self.observer.status()["nodes"]

    def used(self):
        return sum(node["used"] for node in self.nodes())
