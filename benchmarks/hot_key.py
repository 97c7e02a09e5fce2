"""What one node sends while 8 readers on 4 hosts read a key of 8 MiB. It needs root."""

import tempfile

from hot_readers import HOSTS, HotReaders

from .harness import MiB, table
from .hosts import namespaces

SIZE, READS, PAUSE = 8 * MiB, 100, 0.05


def measure(where: str, lenders: list[str]) -> list[object]:
    with namespaces([]) as hosts, tempfile.TemporaryDirectory() as folder:
        fleet = HotReaders(hosts.network, folder, SIZE, 256 * MiB, lenders)
        before = hosts.network.traffic("first")["tx"]
        readers = len(fleet.ask_all(f"read({READS}, {PAUSE})"))
        sent = hosts.network.traffic("first")["tx"] - before
        return [where, 100 * sent / (readers * READS * SIZE), len(fleet.ask("holders()"))]


if __name__ == "__main__":
    places = {"The readers' hosts": HOSTS, "Other hosts": [f"far{number}" for number in range(4)]}
    heads = ["Four more nodes are on", "The first node sends, % of what is read", "Replicas at the end"]
    table(heads, (measure(*place) for place in places.items()))
