"""A trainer on one host, and two tensor-parallel readers and a node on each of several others."""

import json
import subprocess
import sys
import tempfile

from cluster import PROGRAM, wait_for

MASTER = "master:7000"
# Each line on its input is a call. Every process works out the weights of a step for itself.
PROCESS = """
import json, sys, numpy, shardwell
size, rank = int(sys.argv[1]), int(sys.argv[2])
store = shardwell.connect(sys.argv[3], listen="0.0.0.0:0", advertise=sys.argv[4])
weight = numpy.arange(size // 2, dtype="uint32").astype("uint16").reshape(-1, 2048)
mine, step = numpy.zeros((len(weight), 1024), "uint16"), 0

def train(until):
    global step
    for step in range(step + 1, until + 1):
        weight.ravel()[numpy.random.default_rng(step).integers(weight.size, size=weight.size // 50)] += 1

def publish(step, **options):
    train(step)
    store.publish("m", step, {"w": weight}, prefer="source", keep=1, **options)

def pull(step, **options):
    train(step)
    store.pull("m", {"w": shardwell.Shard(mine, shardwell.tp(rank, 2, 1))}, step, **options)
    assert (mine == weight[:, 1024 * rank :][:, :1024]).all()

for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


class Fleet:
    def __init__(self, network, size, hosts, memory=None, master_flags=(), sockets=None):
        """With a folder for `sockets`, each reader has its own network, and finds its node there."""
        self.network, self.hosts, self.step = network, [f"h{number}" for number in range(hosts)], 0
        self.folder, self.sockets = tempfile.TemporaryDirectory(), sockets
        network.add("master", "source", *self.hosts)
        self.master = self.serve("master", "master", "--data-dir", self.folder.name, *master_flags)
        self.serve("source", "node", "--masters", MASTER, "--name", "source", "--memory", 3 * size)
        self.nodes = [
            self.serve(host, "node", "--masters", MASTER, "--memory", memory or 3 * size)
            for host in self.hosts
        ]
        self.trainer = self.start("source", size, 0)
        wait_for(lambda: len(self.ask("store.status()['nodes']")) == hosts + 1, "all nodes have joined")
        self.pods = [f"{host}-{rank}" for host in self.hosts for rank in range(2)] if sockets else []
        network.add(*self.pods)
        places = self.pods or [host for host in self.hosts for _ in range(2)]
        self.readers = [self.start(place, size, number % 2) for number, place in enumerate(places)]
        self.ask("0", self.readers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.folder.cleanup()

    def serve(self, host, *flags):
        flags = [*flags, "--listen", "0.0.0.0:7000", "--advertise", host, "--log", "error"]
        return self.network.start(host, *self.mount(host), PROGRAM, *map(str, flags))

    def mount(self, host):
        if not self.sockets:
            return []
        (directory := self.sockets / host.split("-")[0]).mkdir(exist_ok=True)
        return ["env", f"SHARDWELL_SOCKET_DIR={directory}"]

    def start(self, host, size, rank):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.network.start(
            host,
            *self.mount(host),
            sys.executable,
            "-c",
            PROCESS,
            str(size),
            str(rank),
            MASTER,
            host,
            **pipes,
        )

    def ask(self, call, processes=None):
        for process in processes or [self.trainer]:
            print(call, file=process.stdin, flush=True)
        answers = [json.loads(process.stdout.readline()) for process in processes or [self.trainer]]
        return answers[0]

    def publish(self, **options):
        self.step += 1
        self.ask(f"publish({self.step}, **{options})")

    def pull(self, readers=None, **options):
        """Returns the bytes that the source's host sent, and those that each other host received."""

        def counts():
            return [
                self.network.traffic("source")["tx"],
                *(self.network.traffic(h)["rx"] for h in self.hosts),
            ]

        before = counts()
        self.ask(f"pull({self.step}, **{options})", readers or self.readers)
        sent, *received = (after - earlier for after, earlier in zip(counts(), before, strict=True))
        return sent, received

    def remove_versions(self):
        self.ask("store.remove_versions('m')")
        wait_for(
            lambda: not any(n["used"] for n in self.ask("store.status()['nodes']")), "all copies are gone"
        )
