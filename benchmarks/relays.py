"""Bytes on the links while 16 readers on 8 hosts pull one step. It needs root, for network namespaces."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from namespaces import Network
from relaying import Fleet

from .harness import MiB, table

SIZE = 256 * MiB


def main() -> None:
    os.environ["SHARDWELL_TOKEN"] = secrets.token_hex()
    with contextlib.ExitStack() as stack:
        network = Network(stack, Path(stack.enter_context(tempfile.TemporaryDirectory()), "hosts"))
        fleet, rows = stack.enter_context(Fleet(network, SIZE, hosts=8, memory=SIZE * 3 // 2)), []
        for way, options, relay in [
            ("`relay=False`", {}, False),
            ("Stored", {}, True),
            ("In place", {"in_place": True}, True),
            ("The first delta", {"delta": True}, True),
            ("A delta, 2% changed", {"delta": True}, True),
        ]:
            fleet.publish(**options)
            sent, received = fleet.pull(relay=relay)
            rows.append((way, sent / SIZE, max(received) / SIZE))
    table(["In model sizes", "The source sends", "The busiest host receives"], rows)


if __name__ == "__main__":
    main()
