"""One trainer process hands a step's weights to reader processes on its host, by Shardwell and by its peers.

The stall ends when the trainer may change its tensors, and the total when every reader has them.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardwell
from shardwell.dcp import StoreReader, StoreWriter

from .harness import SPAWN, check, running, table
from .reshard import model

ROUNDS = 5
# torchstore pins another torch, so it runs in an interpreter of its own. One process stands for both sides.
TORCHSTORE = """
import asyncio, json, sys, time, torch, torchstore

async def main(shapes, readers, rounds):
    state = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    targets, times = {name: torch.zeros_like(tensor) for name, tensor in state.items()}, []
    await torchstore.initialize()
    for _ in range(rounds):
        start = time.monotonic()
        await torchstore.put_state_dict(state, "m")
        stall = time.monotonic() - start
        for _ in range(readers):
            got = await torchstore.get_state_dict("m", targets)
        times.append((stall, time.monotonic() - start))
        assert all(torch.equal(got[name], state[name]) for name in state)
    await torchstore.shutdown()
    print(json.dumps(times))

asyncio.run(main(*json.loads(sys.argv[1])))
"""


def ways(
    options: argparse.Namespace, store: shardwell.Store, state: Any
) -> dict[str, tuple[Callable[[int], Any], ...]]:
    """Each is what the trainer does with a step, and what a reader does."""

    def pull(step: int) -> None:
        store.pull("m", state, step, wait=60)

    def broadcast(_: int) -> None:
        for tensor in state.values():
            dist.broadcast(tensor, 0)

    def save(step: int) -> None:
        dcp.save(state, checkpoint_id=f"{options.folder}/checkpoints/{step}", no_dist=True)
        dist.barrier()

    def load(step: int) -> None:
        dist.barrier()
        dcp.load(state, checkpoint_id=f"{options.folder}/checkpoints/{step}", no_dist=True)

    return {
        "`publish`": (lambda step: store.publish("m", step, state, keep=1), pull),
        "`start_publish`": (lambda step: store.start_publish("m", step, state, keep=1), pull),
        "In place": (lambda step: store.publish("m", step, state, keep=1, in_place=True), pull),
        "Deltas": (lambda step: store.publish("m", step, state, keep=1, delta=True), pull),
        "Checkpoint in Shardwell": (
            lambda step: dcp.save(state, storage_writer=StoreWriter(store, "m", step, keep=1), no_dist=True),
            lambda step: dcp.load(state, storage_reader=StoreReader(store, "m", step, wait=60), no_dist=True),
        ),
        "Checkpoint in /dev/shm": (save, load),
        "gloo broadcast": (broadcast, broadcast),
    }


def run_rank(options: argparse.Namespace, rank: int) -> dict[str, list[tuple[float, float]]]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{options.folder}/group", rank=rank, world_size=options.readers + 1
    )
    state = {name: torch.randn(shape).bfloat16() for name, (shape, _) in model(options.layers).items()}
    words, times, step = [tensor.view(-1).view(torch.int16) for tensor in state.values()], {}, 0
    with shardwell.connect(options.masters) as store:
        for way, sides in ways(options, store, state).items():
            for step in range(step + 1, step + 2 + ROUNDS):  # noqa: B020
                if rank == 0:
                    shutil.rmtree(f"{options.folder}/checkpoints", ignore_errors=True)
                    for tensor in words:
                        tensor[torch.randint(len(tensor), [len(tensor) // 50])] ^= 1
                dist.barrier()
                start = time.monotonic()
                sides[min(rank, 1)](step)
                stall = time.monotonic() - start
                dist.barrier()
                times.setdefault(way, []).append((stall, time.monotonic() - start))
            sums = [None] * dist.get_world_size()
            dist.all_gather_object(sums, [int(tensor.sum()) for tensor in words])
            check(sums[rank] == sums[0])
    dist.destroy_process_group()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="of Llama-8B, each 436 MB")
    parser.add_argument("--readers", type=int, default=1)
    parser.add_argument(
        "--torchstore", metavar="PYTHON", help="an interpreter that has torchstore, and finds a libcuda.so.1"
    )
    options = parser.parse_args()
    shapes = {name: shape for name, (shape, _) in model(options.layers).items()}
    size, ranks = sum(2 * torch.Size(shape).numel() for shape in shapes.values()), options.readers + 1
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as options.folder,
        running(size * 5 // 2) as cluster,
        ProcessPoolExecutor(ranks, SPAWN) as pool,
    ):
        options.masters = cluster.masters
        times = next(pool.map(run_rank, [options] * ranks, range(ranks)))
    if options.torchstore:
        command = [options.torchstore, "-c", TORCHSTORE, json.dumps([shapes, options.readers, ROUNDS + 1])]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        times["torchstore"] = json.loads(next(line for line in output.splitlines() if line.startswith("[[")))
    rows = [
        (way, *(1e3 * statistics.median(part) for part in zip(*rounds[1:], strict=True)))
        for way, rounds in times.items()
    ]
    table([f"{size / 1e9:.2f} GB, 2% changed", "Stall, ms", "Total, ms"], rows)


if __name__ == "__main__":
    main()
