"""Two readers on each of four hosts, which keep reading one key from a fifth."""

import subprocess
import sys

from cluster import PROGRAM, wait_for

MASTER = "master:7000"
HOSTS = [f"h{number}" for number in range(4)]
# Each line on its input is a call.
PROCESS = """
import sys, time, numpy, shardwell
store = shardwell.connect(sys.argv[1])
value = numpy.random.default_rng(0).bytes(int(sys.argv[2]))

def read(times, pause=0):
    for _ in range(times):
        assert store.get("prompt") == value
        time.sleep(pause)

def holders():
    return sorted(replica[0] for replica in store.stat("prompt").parts[0].replicas)

for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class HotReaders:
    def __init__(self, network, folder, size, memory, lenders=HOSTS, **options):
        """`lenders` are the hosts with a node, besides the first. `options` are those of the key's put."""
        network.add("master", "first", *dict.fromkeys([*HOSTS, *lenders]))
        listen = "--listen", "0.0.0.0:7000", "--http", "off", "--advertise"
        network.start("master", PROGRAM, "master", *listen, "master", "--data-dir", folder)
        self.nodes = {}
        for host in "first", *lenders:
            flags = "--masters", MASTER, "--memory", str(memory), "--name", host
            self.nodes[host] = network.start(host, PROGRAM, "node", *listen, host, *flags)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = sys.executable, "-c", PROCESS, MASTER, str(size)
        self.readers = [network.start(host, *command, **pipes) for host in HOSTS * 2]
        joined = [len(self.nodes)] * len(self.readers)
        wait_for(lambda: self.ask_all("len(store.status()['nodes'])") == joined, "all nodes have joined")
        self.ask(f"store.put('prompt', value, prefer='first', **{options})")

    def ask_all(self, call, readers=None):
        for reader in readers or self.readers:
            print(call, file=reader.stdin, flush=True)
        return [eval(reader.stdout.readline()) for reader in readers or self.readers]

    def ask(self, call):
        """Of a reader on the first of the four hosts."""
        return self.ask_all(call, self.readers[:1])[0]
