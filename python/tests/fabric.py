"""Hosts with RDMA devices and a GPU that do not exist: processes that run on the libraries in `standin/`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import PROGRAM, run, wait_for

MIB = 1 << 20
# A probe reads this much, and every value in these tests is longer.
PROBE = 4096

CLIENT = """
import ctypes, dataclasses, json, os, sys, shardwell

def round_trips(count=1, size=100_000, **options):
    before = dataclasses.asdict(store.traffic())
    for _ in range(count):
        store.upsert("key", value := os.urandom(size), **options)
        assert store.get("key") == value
    after = dataclasses.asdict(store.traffic())
    grew = lambda name: after[name] > before[name]
    return [path for path in ("rdma", "shm", "tcp") if grew(f"{path}_read") or grew(f"{path}_written")]

for line in sys.stdin:
    result = None
    try:
        exec(line)
    except shardwell.ShardwellError as error:
        result = f"{type(error).__name__}: {error}"
    print(json.dumps(result), flush=True)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    # A process may read it at any moment.
    path.with_suffix(".new").write_text(f"{text}\n")
    path.with_suffix(".new").rename(path)


class Client:
    """A Python process with a `store`."""

    def __init__(self, process, log):
        self.process, self.log = process, log

    def __call__(self, expression):
        """Returns the expression's value, or the text of its error."""
        print(f"result = {expression}", file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or pytest.fail(self.log.read_text()))

    def wait_for_rdma(self):
        wait_for(lambda: self("round_trips()") == ["rdma"], "RDMA carries the bytes")

    def wait_for_fallback(self):
        wait_for(lambda: self("round_trips() and store.traffic().rdma_fallbacks"), "RDMA is given up")


class Host:
    def __init__(self, fabric, name, variables):
        self.cluster, self.name, self.root = fabric.cluster, name, fabric.folder / name
        self.devices, self.log = self.root / "sys/class/infiniband", self.root / "log"
        self.devices.mkdir(parents=True)
        write(self.root / "proc/sys/kernel/random/boot_id", name)
        inherited = {key: text for key, text in os.environ.items() if not key.startswith(("MC_", "NCCL_"))}
        self.environment = inherited | {
            "LD_PRELOAD": str(fabric.libraries / "host.so"),
            "LD_LIBRARY_PATH": str(fabric.libraries),
            "STANDIN_FABRIC": str(fabric.folder),
            "STANDIN_HOST": str(self.root),
            **variables,
        }

    def add_nic(self, name, network=1, *, layer="Ethernet", subnet=0, pci=None, files=None, **traits):
        """NICs reach each other if they have the same `network`, unless that is 0."""
        device, ethernet = self.devices / name, layer == "Ethernet"
        number = len(list(self.root.parent.glob("*/sys/class/infiniband/*"))) + 1
        contents = {"state": "4: ACTIVE", "link_layer": layer, "gids/0": f"fe80::1:{number}"}
        contents |= {"pkeys/0": "0xffff", "pkeys/1": "0x8001", "pkeys/2": "0x0000"}
        for index in (1, 3) * ethernet:
            contents[f"gids/{index}"] = f"::ffff:10.{index}.{subnet}.{number}"
            contents[f"gid_attrs/types/{index}"] = "RoCE v2"
        for path, text in contents.items():
            write(device / "ports/1" / path, text)
        (device / "device").symlink_to(self.add_pci(pci or f"pci0000:80/0000:{number:02x}:00.0"))
        for path, text in (files or {}).items():
            write(device / path, text)
        self.change(name, network=network, ethernet=ethernet, **traits)
        return self

    def add_pci(self, path):
        folder, link = self.root / "sys/devices" / path, self.root / "sys/bus/pci/devices" / Path(path).name
        write(folder / "numa_node", 0)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)
        return folder

    def change(self, nic, **traits):
        for name, value in traits.items():
            write(self.devices / nic / "standin" / name, int(value))

    def start_node(self, *flags):
        command = [PROGRAM, "node", "--masters", self.cluster.masters, "--name", self.name]
        with self.log.open("a") as log:
            flags = flags or ["--memory", "32MiB"]
            self.cluster.spawn(self.name, [*command, *flags], env=self.environment, stderr=log)
        return wait_for(lambda: [n for n in self.cluster.nodes() if n["name"] == self.name], "it joins")[0]

    def start_python(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.log.open("a") as log:
            command = [sys.executable, "-c", CLIENT]
            return Client(
                self.cluster.spawn("client", command, env=self.environment, stderr=log, **pipes), self.log
            )

    def connect(self, **options):
        client = self.start_python()
        assert (
            client(f"(store := shardwell.connect({self.cluster.masters!r}, **{options!r})) and None") is None
        )
        return client

    def run(self, *arguments):
        return run(*arguments, "--masters", self.cluster.masters, env=self.environment)

    def doctor(self, *flags):
        """The findings about RDMA, as states and details. That of the only node is under "node"."""
        findings = json.loads(self.run("doctor", "--json", *flags).stdout)
        return {
            "node" if "to node" in finding["check"] else finding["check"]: (
                finding["state"],
                finding["detail"],
            )
            for finding in findings
            if "RDMA" in finding["check"]
        }


class Fabric:
    def __init__(self, cluster, libraries):
        self.cluster, self.libraries, self.folder = cluster, libraries, cluster.folder
        (self.folder / "events").touch()

    def host(self, name, **variables):
        return Host(self, name, variables)

    def events(self, call, **wanted):
        lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [
            event for event in map(json.loads, lines) if (wanted | {"call": call}).items() <= event.items()
        ]

    def payload(self, **wanted):
        """The reads that carried, or lost, a part of a value."""
        return [read for read in self.events("read", **wanted) if read["bytes"] > PROBE]

    def rails(self, host):
        """The pairs of NICs over which `host` has read values."""
        return {(read["device"], read["peer"]) for read in self.payload(host=host, lost=0)}


def build_libraries(folder):
    if "without RDMA" in run("--version").stdout:
        pytest.skip("needs a build with RDMA")
    for source, library in ("host", "host.so"), ("verbs", "libibverbs.so.1"), ("cuda", "libcuda.so.1"):
        source = Path(__file__).parent / "standin" / f"{source}.c"
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *flags, "-o", folder / library, source, "-ldl"], check=True)
    return folder
