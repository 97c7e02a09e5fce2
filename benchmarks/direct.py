"""Direct transfers between two processes, beside Mooncake's TransferEngine if that is installed."""

import argparse
import contextlib
import importlib.util
import random
import secrets
import shlex
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from peer import Peer

from .contenders import TUNING
from .harness import KiB, MiB, check, table

# Both processes run this. The first then calls `measure` with what the second has returned.
PRELUDE = """
import importlib, statistics, time, zlib
import numpy as np

if gpu:
    import torch
    memory = torch.zeros(total, dtype=torch.uint8, device="cuda")
    base = memory.data_ptr()
else:
    memory = np.zeros(total, "uint8")
    base = memory.ctypes.data

def fill(seed):
    if gpu:
        memory.random_(generator=torch.Generator("cuda").manual_seed(seed))
        torch.cuda.synchronize()
    else:
        memory[:] = np.frombuffer(np.random.default_rng(seed).bytes(total), "uint8")

def digest(page, pages):
    rows = memory.reshape(-1, page)[pages]
    return zlib.crc32(rows.cpu().numpy() if gpu else rows)

if module:
    engine = importlib.import_module(module).TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0 == engine.register_memory(base, total)
    place = f"{host}:{engine.get_rpc_port()}", base
else:
    from shardwell.direct import Endpoint, Plan
    endpoint = Endpoint(f"{host}:0")
    region = endpoint.expose(memory, "write")
    place = region.descriptor

def measure(other, verb, page, ours, theirs):
    if module:
        call = getattr(engine, f"batch_transfer_sync_{verb}")
        lists = [base + n * page for n in ours], [other[1] + n * page for n in theirs], [page] * len(ours)
        def run():
            assert call(other[0], *lists) == 0
    elif is_reused:
        plan = Plan().add_pages(region, other, page, ours, theirs)
        def run():
            getattr(endpoint, verb)(plan)
    else:
        arrays = np.array(ours), np.array(theirs)
        def run():
            getattr(endpoint, verb)(Plan().add_pages(region, other, page, *arrays))
    run()
    times, end = [], time.perf_counter() + 1
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return page * len(ours) / statistics.median(times) / 1e9

place
"""
ADAPTER, MOONCAKE = "shardwell.compat.mooncake.engine", "mooncake.engine"


class Contender(NamedTuple):
    name: str
    module: str | None
    """None for Shardwell's own API."""
    transport: str = "auto"
    is_reused: bool = False
    """Whether its plan is made once, and not for each transfer."""


@contextlib.contextmanager
def two_processes(contender: Contender, options: Any) -> Iterator[tuple[Peer, Peer, Any]]:
    environment = {"SHARDWELL_TRANSPORT": contender.transport, "SHARDWELL_GPU_WAIT": "stream"}
    environment["SHARDWELL_TOKEN"] = secrets.token_hex(8)
    values = {
        "gpu": options.gpu,
        "total": options.total,
        "module": contender.module,
        "is_reused": contender.is_reused,
    }
    launchers, peers = [(), shlex.split(options.launcher)], []
    with contextlib.ExitStack() as stack:
        for launcher, host in zip(launchers, options.hosts, strict=True):
            tuning = TUNING | {"MC_TCP_BIND_ADDRESS": host} if contender.module == MOONCAKE else {}
            peers.append(stack.enter_context(Peer(launcher, environment | tuning)))
            peers[-1].start(PRELUDE, host=host, **values)
        yield peers[0], peers[1], [peer.result() for peer in peers][1]


def race(contender: Contender, shapes: list[tuple[int, int]], options: Any) -> list[float]:
    """GB/s of writing and then of reading, for each shape."""
    rates = []
    with two_processes(contender, options) as (near, far, place):
        for page, count in shapes:
            ours, theirs = (
                random.Random(seed).sample(range(options.total // page), count) for seed in (1, 2)
            )
            for verb in ("write", "read"):
                for seed, peer in enumerate((near, far), 2 * len(rates)):
                    peer("fill(seed)", seed=seed)
                source, pages = (near, ours) if verb == "write" else (far, theirs)
                sent = source("digest(page, pages)", page=page, pages=pages)
                rates.append(near("measure(*arguments)", arguments=(place, verb, page, ours, theirs)))
                target, pages = (far, theirs) if verb == "write" else (near, ours)
                check(target("digest(page, pages)", page=page, pages=pages) == sent)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="between two buffers on one GPU")
    parser.add_argument("--hosts", nargs=2, default=["127.0.0.1"] * 2, help="the address of each process")
    parser.add_argument(
        "--launcher", default="", help="starts the second process, as `ip netns exec NAME` does"
    )
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    options.total = (2048 if options.gpu else 128) * MiB
    shapes = [(16 * MiB, 1), (32 * KiB, 2048), (4 * KiB, 4096)]
    if options.gpu:
        shapes = [(16 * MiB, 64), (32 * KiB, 32768), (32 * KiB, 4096), (4 * KiB, 32768)]
    contenders = [Contender("Shardwell", None), Contender("Shardwell, as Mooncake's engine", ADAPTER)]
    if options.gpu:
        contenders.insert(1, Contender("Shardwell, a plan that is reused", None, is_reused=True))
    elif not options.launcher:
        contenders += [Contender(f"{name}, TCP", module, "tcp") for name, module, *_ in contenders]
    if importlib.util.find_spec("mooncake"):
        contenders.append(Contender("Mooncake", MOONCAKE))
    # They take turns, so that a slow minute of the machine's hits all alike.
    runs = [[race(contender, shapes, options) for contender in contenders] for _ in range(options.runs)]
    rows = []
    for contender, results in zip(contenders, zip(*runs, strict=True), strict=True):
        rates = [statistics.median(column) for column in zip(*results, strict=True)]
        rows.append([contender.name, *zip(rates[::2], rates[1::2], strict=True)])
    sizes = [
        f"{count:,} x {page // MiB} MiB" if page >= MiB else f"{count:,} x {page // KiB} KiB"
        for page, count in shapes
    ]
    table(["Write / read, GB/s", *sizes], rows)


if __name__ == "__main__":
    main()
