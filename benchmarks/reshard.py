"""Llama-8B-shaped weights go from 4 tensor-parallel ranks to fewer, each rank a process of its own.

On the CPU the same tensors also go through torch.distributed.checkpoint in /dev/shm, and through memcpy.
"""

import argparse
import multiprocessing
import shutil
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardwell
from cluster import Cluster

WRITERS, ROUNDS = 4, 5
# Each is a shape, and the dimension that is split.
LAYER = {
    "q": ((4096, 4096), 0),
    "k": ((1024, 4096), 0),
    "v": ((1024, 4096), 0),
    "o": ((4096, 4096), 1),
    "gate": ((14336, 4096), 0),
    "up": ((14336, 4096), 0),
    "down": ((4096, 14336), 1),
    "norm1": ((4096,), None),
    "norm2": ((4096,), None),
}
ENDS = {"embed": ((128256, 4096), 0), "head": ((128256, 4096), 0), "norm": ((4096,), None)}


def model(layers: int) -> dict[str, Any]:
    tensors = {f"{layer}.{name}": spec for layer in range(layers) for name, spec in LAYER.items()}
    return tensors | (ENDS if layers == 32 else {})


class Rank:
    def __init__(self, options: argparse.Namespace, group: str, rank: int, ranks: int) -> None:
        dist.init_process_group("gloo", init_method=f"file://{group}", rank=rank, world_size=ranks)
        self.options, self.rank, self.ranks = options, rank, ranks
        self.store, self.specs = shardwell.connect(options.masters), model(options.layers)
        self.local = {name: self.part(name) for name in self.specs}
        self.seconds: dict[str, list[float]] = {}
        mesh = init_device_mesh("cpu", (ranks,))
        self.state = {
            name: DTensor.from_local(self.local[name], mesh, [Replicate() if dim is None else Shard(dim)])
            if options.device == "cpu"
            else shardwell.Shard(self.local[name], shardwell.tp(rank, ranks, dim))
            for name, (_, dim) in self.specs.items()
        }

    def part(self, name: str) -> torch.Tensor:
        """Its bits follow from the name and from each element's place in the whole."""
        shape, dim = self.specs[name]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        lines = [torch.randint(1 << 14, (n,), generator=generator, dtype=torch.int16) for n in shape]
        if dim is not None:
            lines[dim] = lines[dim].chunk(self.ranks)[self.rank]
        lines = [line.to(self.options.device) for line in lines]
        return (lines[0][:, None] + lines[1] if len(lines) == 2 else lines[0]).view(torch.bfloat16)

    def time(self, what: str, work: Callable[..., object], *arguments: Any, **named: Any) -> None:
        """From when all ranks are ready until all are done."""
        if self.options.device != "cpu":
            torch.cuda.synchronize()
        dist.barrier()
        start = time.monotonic()
        work(*arguments, **named)
        dist.barrier()
        self.seconds.setdefault(what, []).append(time.monotonic() - start)

    def time_and_check(self, what: str, work: Callable[..., object], *arguments: Any, **named: Any) -> None:
        for tensor in self.local.values():
            tensor.zero_()
        self.time(what, work, *arguments, **named)
        for name, tensor in self.local.items():
            if not torch.equal(tensor.view(torch.int16), self.part(name).view(torch.int16)):
                raise AssertionError(f"{what} gave wrong bytes for {name}")

    def write(self) -> None:
        place, folder = {"rank": self.rank, "ranks": self.ranks}, self.options.checkpoint
        for step in range(ROUNDS):
            self.time("publish", self.store.publish, "llama", step, self.state, keep=1, **place)
            if self.options.device == "cpu":
                if self.rank == 0:
                    shutil.rmtree(folder, ignore_errors=True)
                self.time("checkpoint save", dcp.save, self.state, checkpoint_id=folder)

    def read(self) -> None:
        on_cpu = self.options.device == "cpu"
        pairs = [
            (t.view(torch.int16).numpy(), t.view(torch.int16).clone().numpy())
            for t in self.local.values()
            if on_cpu
        ]
        for _ in range(ROUNDS):
            self.time_and_check("pull", self.store.pull, "llama", self.state)
            if on_cpu:
                self.time_and_check(
                    "checkpoint load", dcp.load, self.state, checkpoint_id=self.options.checkpoint
                )
                self.time("memcpy", lambda: [np.copyto(*pair) for pair in pairs])


def run_rank(role: str, options: argparse.Namespace, rank: int, ranks: int) -> tuple[Any, int, int]:
    torch.set_num_threads(1)
    me = Rank(options, f"{options.folder}/{role}", rank, ranks)
    getattr(me, role)()
    dist.destroy_process_group()
    traffic = me.store.traffic()
    return (
        me.seconds,
        (traffic.shm_read + traffic.tcp_read) // ROUNDS,
        sum(t.nbytes for t in me.local.values()),
    )


def run_ranks(role: str, options: argparse.Namespace, ranks: int) -> list[tuple[Any, int, int]]:
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(run_rank, [role] * ranks, [options] * ranks, range(ranks), [ranks] * ranks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=5, help="32 is the whole model, with its embeddings")
    parser.add_argument("--readers", type=int, default=2, choices=[1, 2, 4, 8])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    size = sum(2 * torch.Size(shape).numel() for shape, _ in model(options.layers).values())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, Cluster(folder) as cluster:
        # Room for the last step and the next.
        cluster.start_node("node", str(size * 2 + (256 << 20)))
        options.masters, options.folder, options.checkpoint = cluster.masters, folder, f"{folder}/checkpoint"
        writers, readers = run_ranks("write", options, WRITERS), run_ranks("read", options, options.readers)

    moved, needed = (sum(reader[column] for reader in readers) for column in (1, 2))
    print(f"{size / 1e9:.2f} GB. The readers needed {needed} bytes and moved {moved}.")
    median = {}
    for what, seconds in (writers[0][0] | readers[0][0]).items():
        median[what] = statistics.median(seconds)
        print(
            f"{what:16} {median[what]:6.3f} s {size / median[what] / 1e9:6.1f} GB/s (first {seconds[0]:.2f})"
        )
    if options.device == "cpu":
        reading = median["checkpoint load"] / median["pull"]
        both = (median["checkpoint save"] + median["checkpoint load"]) / (median["publish"] + median["pull"])
        print(f"A pull runs at {median['memcpy'] / median['pull']:.0%} of memcpy by as many processes.")
        print(f"Against the checkpoint: {reading:.1f}x to read, {both:.1f}x both ways.")


if __name__ == "__main__":
    main()
