"""What a step of Llama-8B-shaped weights costs on a GPU: the trainer's stall, conversions and deltas."""

import argparse
import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import shardwell
from shardwell import BlockFP8

from .harness import GiB, check, running, table
from .reshard import model


def timed(work: Callable[[], Any], before: Callable[[], Any] = lambda: None, rounds: int = 3) -> float:
    """The median, after one round to warm up."""
    times = []
    for _ in range(rounds + 1):
        before()
        torch.cuda.current_stream().synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def multiply(until: Callable[[], bool]) -> float:
    """A stand-in for training. Returns its products a second."""
    matrix, start = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda"), time.perf_counter()
    for count in itertools.count(8, 8):
        for _ in range(8):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()
        if until():
            return count / (time.perf_counter() - start)
    raise AssertionError


@contextlib.contextmanager
def busy_gpu() -> Iterator[None]:
    def work() -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            multiply(stop.is_set)

    stop, thread = threading.Event(), threading.Thread(target=work)
    thread.start()
    yield
    stop.set()
    thread.join()


def publishing(store: shardwell.Store, state: dict[str, Any], steps: Iterator[int]) -> None:
    size, pending = sum(tensor.nbytes for tensor in state.values()), []
    pinned = torch.empty(max(t.numel() for t in state.values()), dtype=torch.bfloat16, pin_memory=True)

    def start() -> None:
        pending.append(store.start_publish("m", next(steps), state, keep=1))

    multiply(lambda: True)
    stalls = {
        "Pinned copy": timed(lambda: [pinned[: t.numel()].copy_(t.flatten(), True) for t in state.values()]),
        "`publish`": timed(lambda: store.publish("m", next(steps), state, keep=1)),
        "`start_publish`": timed(start, lambda: pending and pending[-1].result()),
    }
    beside = multiply(pending[-1].done)
    end = time.perf_counter() + 0.4
    alone = multiply(lambda: time.perf_counter() > end)
    stalls["In place"] = timed(lambda: store.publish("m", next(steps), state, keep=1, in_place=True))
    rows = [(way, 1e3 * took, 100 * took / stalls["Pinned copy"]) for way, took in stalls.items()]
    table([f"{size / 1e9:.1f} GB", "Stall, ms", "% of a pinned copy"], rows)
    print(
        f"While a snapshot drains, the trainer's matrix products run at {beside / alone:.0%} of their rate.\n"
    )


def pulling(store: shardwell.Store, state: dict[str, Any], steps: Iterator[int]) -> None:
    def rates(targets: dict[str, Any]) -> tuple[float, float]:
        with store.version("m") as version:
            size = sum(
                state[name].numel() * getattr(torch, version.tensors[name].dtype).itemsize for name in targets
            )
            idle = timed(lambda: version.pull(targets))
            with busy_gpu():
                return size / idle / 1e9, size / timed(lambda: version.pull(targets)) / 1e9

    def like(names: Any, dtype: torch.dtype) -> dict[str, Any]:
        return {name: torch.empty_like(state[name], dtype=dtype) for name in names}

    matrices = [name for name, tensor in state.items() if tensor.dim() == 2]
    store.publish("m", next(steps), state, keep=1)
    rows = {
        "Plain": rates(like(state, torch.bfloat16)),
        "bfloat16 to float16": rates(like(state, torch.float16)),
    }
    scales = {
        name: torch.empty([-(-n // 128) for n in state[name].shape], device="cuda") for name in matrices
    }
    rows["bfloat16 to FP8"] = rates(
        {n: BlockFP8(t, scales[n]) for n, t in like(matrices, torch.float8_e4m3fn).items()}
    )
    # Half the tensors make as many bytes in float32.
    half = list(state)[::2]
    store.publish("m", next(steps), {name: state[name] for name in half}, keep=1, dtype=torch.float32)
    rows["float32 to bfloat16"] = rates(targets := like(half, torch.bfloat16))
    check(all(torch.equal(targets[name], state[name]) for name in half))
    shares = {
        way: tuple(100 * a / b for a, b in zip(both, rows["Plain"], strict=True))
        for way, both in rows.items()
    }
    table(
        ["Pull, idle / busy GPU", "GB/s moved", "% of plain"], [(way, rows[way], shares[way]) for way in rows]
    )


def deltas(store: shardwell.Store, state: dict[str, Any], steps: Iterator[int]) -> None:
    def train() -> None:
        for tensor in state.values():
            tensor.view(torch.int16).bitwise_xor_(torch.rand(tensor.shape, device="cuda") < 0.02)

    def publish() -> None:
        store.publish("m", next(steps), state, keep=1, delta=True)

    targets, size = {n: torch.empty_like(t) for n, t in state.items()}, sum(t.nbytes for t in state.values())
    publishes = timed(publish, train)
    pulls = timed(lambda: store.pull("m", targets), lambda: (train(), publish()))
    before = store.traffic()
    train(), publish(), store.pull("m", targets)
    stored, moved = (
        store.traffic().shm_written - before.shm_written,
        store.traffic().shm_read - before.shm_read,
    )
    check(all(torch.equal(targets[name].view(torch.int16), state[name].view(torch.int16)) for name in state))
    print(
        f"\nWith 2% changed, a delta is published in {publishes:.2f} s and stores {stored / size:.1%}. "
        f"It is pulled in {pulls:.2f} s and moves {moved / size:.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    shapes = model(parser.parse_args().layers)
    state = {
        name: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for name, (shape, _) in shapes.items()
    }
    size, steps = sum(tensor.nbytes for tensor in state.values()), itertools.count()
    with running(size * 9 // 4 + GiB) as cluster:
        for part in (publishing, pulling, deltas):
            part(cluster.observer, state, steps)
            cluster.observer.remove_versions("m")


if __name__ == "__main__":
    main()
