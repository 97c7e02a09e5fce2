"""Three masters and a node that know each other by name, with slow name lookups or slow syncs."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from cluster import PROGRAM, free_addresses, run, wait_for

# It puts without pause. For each line that it reads, it prints one once a put that began later has succeeded.
_WRITER = """
import itertools, select, sys, shardwell
store = shardwell.connect(sys.argv[1], transport="tcp", timeout=90)
for number in itertools.count():
    is_asked = select.select([sys.stdin], [], [], 0)[0] and input()
    store.upsert("key", b"%d" % number)
    if is_asked:
        print("written", flush=True)
"""


class SlowCluster(contextlib.ExitStack):
    def __init__(self, folder, lookup_ms=0, sync_ms=0):
        super().__init__()
        self.folder, self.processes = Path(folder), {}
        library, source = self.folder / "slow.so", Path(__file__).with_name("slow.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        self._quick = os.environ | {"LD_PRELOAD": str(library)}
        self.environment = self._quick | {"SLOW_LOOKUP_MS": str(lookup_ms), "SLOW_SYNC_MS": str(sync_ms)}
        ports = [address.split(":")[1] for address in free_addresses(3)]
        self.addresses = [f"master{number}.test:{port}" for number, port in enumerate(ports)]
        self.masters = ",".join(self.addresses)

    def start(self):
        for address in self.addresses:
            self.start_master(address)
        node = ["node", "--masters", self.masters, "--memory", "16MiB", "--advertise", "node.test"]
        self._spawn("node", [PROGRAM, *node])
        wait_for(lambda: self.status().get("nodes"), "the node joins")
        command = [sys.executable, "-c", _WRITER, self.masters]
        self._spawn("writer", command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.wait_for_a_write()

    def start_master(self, address):
        place = ["--listen", address, "--data-dir", self.folder / address.replace(":", "-")]
        self._spawn(address, [PROGRAM, "master", *place, "--peers", self.masters, "--http", "off"])

    def status(self):
        return json.loads(run("status", "--json", "--masters", self.masters, env=self._quick).stdout or "{}")

    def leader(self):
        return wait_for(lambda: self.status().get("leader"), "a master leads")

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def wait_for_a_write(self):
        writer = self.processes["writer"]
        print("ask", file=writer.stdin, flush=True)
        assert writer.stdout.readline() == "written\n", "the writer has failed"

    def _spawn(self, name, command, **options):
        process = self.enter_context(subprocess.Popen(command, env=self.environment, **options))
        self.callback(process.kill)
        self.processes[name] = process
