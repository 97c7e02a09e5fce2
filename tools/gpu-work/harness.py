"""Starts and joins a one-master cluster of Shardwell or Mooncake on 127.0.0.1."""

import contextlib
import ctypes
import fcntl
import importlib.util
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time

MiB, GiB = 1 << 20, 1 << 30
MODULES = {"shardwell": "shardwell.compat.mooncake.store", "mooncake": "mooncake.store"}
# Mooncake at its best. With its default queue length, batches of KV blocks fail over TCP.
MOONCAKE_TUNING = {
    "MC_STORE_MEMCPY": "1",
    "MC_STORE_PIN_MEMORY_MAX_BYTES": str(4 * GiB),
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_SLICE_SIZE": str(MiB),
    "GLOG_minloglevel": "2",
}
os.environ.update(MOONCAKE_TUNING | dict(os.environ))
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]


def isolate():
    """Where permitted, moves to a network with only loopback, since Mooncake listens on every interface."""
    new_network, set_flags, up = 0x40000000, 0x8914, 0x49
    if ctypes.CDLL(None).unshare(new_network) == 0:
        with socket.socket() as s:
            fcntl.ioctl(s, set_flags, struct.pack("16sH22x", b"lo", up))


def free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


def listening(port):
    with socket.socket() as s:
        return s.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def mooncake_program(name):
    path = os.path.join(importlib.util.find_spec("mooncake").submodule_search_locations[0], name)
    if not os.access(path, os.X_OK):
        os.chmod(path, 0o755)
    return path


@contextlib.contextmanager
def master(store, lease_ms=10_000):
    """Yields the master's address."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if store == "shardwell":
            command = ["shardwell", "master", "--listen", f"127.0.0.1:{port}", "--data-dir", folder]
            command += ["--lease-ttl", f"{lease_ms}ms"]
        else:
            command = [mooncake_program("mooncake_master"), "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
            command += [
                "--metrics_host=127.0.0.1",
                f"--metrics_port={free_port()}",
                f"--default_kv_lease_ttl={lease_ms}",
            ]
        with running(command, stdout=subprocess.DEVNULL):
            wait_for(lambda: listening(port), "the master did not start")
            yield f"127.0.0.1:{port}"


def connect(store, address, segment):
    api = importlib.import_module(MODULES[store])
    client = api.MooncakeDistributedStore()
    status = client.setup("127.0.0.1", "P2PHANDSHAKE", segment, 512 * MiB, "tcp", "", address)
    assert status == 0, f"setup returned {status}"
    return api, client
