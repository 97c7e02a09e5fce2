"""A model's weights go in from 4 writers and come out, in another layout, at 2 readers.

It starts 3 masters and 2 nodes, and kills the leading master between writing and reading.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

import shardwell
from local_cluster import cluster
from shardwell import Axis, Shard, dp, tp

WRITERS, READERS = 4, 2
ROW_PARALLEL = ("o_proj.weight", "down_proj.weight", "c_proj.weight", "out_proj.weight")


class Timing(NamedTuple):
    size: int
    start: float
    end: float


def reader_axis(name: str, ndim: int, rank: int) -> Axis:
    """Tensor parallelism as inference engines use it: matrices are split, and the rest is copied."""
    return tp(rank, READERS, None if ndim < 2 else 1 if name.endswith(ROW_PARALLEL) else 0)


def part(tensor: np.ndarray, axis: Axis) -> np.ndarray:
    if axis.dim is None:
        return tensor
    step = -(-tensor.shape[axis.dim] // axis.size)
    return tensor[(slice(None),) * axis.dim + (slice(axis.rank * step, (axis.rank + 1) * step),)]


def tensors(files: list[Path]) -> Iterator[tuple[str, np.ndarray]]:
    for file in files:
        with safe_open(file, "numpy") as opened:
            yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118 - not a dict


def write(masters: str, files: list[Path], rank: int, together: Barrier) -> Timing:
    """Each writer holds a quarter of every tensor's rows, as under FSDP."""
    shards = {}
    for name, tensor in tensors(files):
        axis = dp(rank, WRITERS, dim=0 if tensor.ndim else None)
        shards[name] = Shard(part(tensor, axis).copy(), axis, full_shape=tensor.shape)
    with shardwell.connect(masters) as store:
        together.wait()
        start = time.monotonic()
        store.batch_put_tensor(shards.keys(), shards.values(), pin="hard")
        timing = Timing(store.traffic().shm_written, start, time.monotonic())
        together.wait()
    return timing


def read(masters: str, files: list[Path], rank: int, together: Barrier) -> Timing:
    axes, parameters = {}, {}
    for name, tensor in tensors(files):
        axes[name] = reader_axis(name, tensor.ndim, rank)
        parameters[name] = np.ones(part(tensor, axes[name]).shape, tensor.dtype)
    with shardwell.connect(masters) as store:
        together.wait()
        start = time.monotonic()
        store.batch_get_tensor(axes.keys(), list(axes.values()), outs=parameters.values())
        timing = Timing(store.traffic().shm_read, start, time.monotonic())
        together.wait()
    for name, tensor in tensors(files):
        if parameters[name].tobytes() != part(tensor, axes[name]).tobytes():
            raise AssertionError(f"reader {rank} got wrong bytes for {name}")
    return timing


def run_ranks(work: Callable[..., Timing], count: int, masters: str, files: list[Path]) -> str:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        together = manager.Barrier(count, timeout=600)
        ranks = [pool.submit(work, masters, files, rank, together) for rank in range(count)]
        for rank in ranks:
            # One rank's failure must not leave the others waiting for it.
            rank.add_done_callback(lambda done: done.exception() and together.abort())
        timings = [rank.result() for rank in ranks]
    size, seconds = sum(t.size for t in timings), max(t.end for t in timings) - min(t.start for t in timings)
    return f"{size / 1e6:.1f} MB in {seconds * 1000:.0f} ms, {size / seconds / 1e9:.2f} GB/s"


def model_files(model: str) -> list[Path]:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import logging, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        print(f"Fetching {model}.")
        disable_progress_bars()
        logging.set_verbosity_error()
        folder = Path(snapshot_download(model, allow_patterns="model*.safetensors"))
    return sorted(folder.glob("*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's name on Hugging Face, or a folder of safetensors files")
    model = parser.parse_args().model
    try:
        files = model_files(model)
        sizes = [tensor.nbytes for _, tensor in tensors(files)]
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"cannot load {model}: {error}")
    if not sizes:
        sys.exit(f"{model} has no tensors in safetensors files")
    print(f"{model}: {len(sizes)} tensors, {sum(sizes) / 1e6:.1f} MB")

    with cluster(memory=sum(sizes) + (16 << 20)) as masters, shardwell.connect(list(masters)) as store:
        peers = ",".join(masters)
        print(f"Started {len(masters)} masters and 2 nodes on this host.")
        written = run_ranks(write, WRITERS, peers, files)
        print(f"{WRITERS} writers each put a quarter of every tensor's rows: {written}")

        leader, killed = store.status()["leader"], time.monotonic()
        masters[leader].kill()
        masters[leader].wait()
        store.status()
        print(f"Killed the leading master. Another took over after {time.monotonic() - killed:.2f} s.")

        print(f"{READERS} readers each got a tensor-parallel half: {run_ranks(read, READERS, peers, files)}")
        print("Every byte matches the file.")


if __name__ == "__main__":
    main()
