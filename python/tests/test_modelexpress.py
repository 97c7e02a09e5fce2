import ctypes
import random
import subprocess
import sys

import pytest
import torch

import shardwell
from chains import follow, random_boxes, random_chain
from engines import Engine, checkpoint, copy_loader
from shardwell.compat import modelexpress as mx
from tensors import random_bits, same_bits, scrambled


def copy_into(target, chain=(), source="w", parameter="p"):
    place = target.storage_offset(), tuple(target.shape), target.stride(), target.dtype
    return mx.RecordedCopy(source, chain, parameter, *place)


def published(tensor, boxes, session="s"):
    """The shards keep their memory alive as their digest."""
    parts = [tensor[box].clone(memory_format=torch.contiguous_format) for box in boxes]
    shards = [
        mx.Shard([s.start for s in box], part.shape, f"{session}{i}", part.data_ptr(), part.itemsize, part)
        for i, (box, part) in enumerate(zip(boxes, parts, strict=True))
    ]
    return mx.SourceInfo(tuple(tensor.shape), tensor.dtype, tensor.itemsize, shards)


def fill(target, segments):
    for segment in segments:
        start = target.untyped_storage().data_ptr()
        ctypes.memmove(start + segment.dst_byte, segment.src_addr, segment.nbytes)


def is_box(view, whole):
    """Whether a view of `arange` walks distinct dimensions of it, one step at a time."""
    if view.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr() or view.ndim > whole.ndim:
        return False
    if view.numel() <= 1:
        return True
    extents = [len(places.unique()) for places in torch.unravel_index(view.flatten(), whole.shape)]
    walked = sorted((s, n) for s, n in zip(whole.stride(), extents, strict=True) if n > 1)
    return walked == sorted((s, n) for s, n in zip(view.stride(), view.shape, strict=True) if n > 1)


def test_any_chain_gives_torchs_elements_or_is_no_box():
    refused = 0
    for seed in range(2500):
        rng = random.Random(seed)
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 4))]
        whole = torch.arange(torch.Size(shape).numel()).reshape(shape)
        chain, source = random_chain(rng, shape, reshaping=True), published(whole, random_boxes(rng, shape))
        expected = follow(whole, chain)
        target = scrambled(rng, expected.shape, whole.dtype)
        try:
            segments = mx.plan_pull(copy_into(target, chain), shape, whole.dtype, 8, source.shards)
        except mx.UnsupportedReshard:
            assert not is_box(expected, whole), (seed, chain)
            refused += 1
            continue
        fill(target, segments)
        assert torch.equal(target, expected), (seed, chain)
        assert sum(segment.nbytes for segment in segments) == expected.nbytes
    assert 50 < refused < 1000


@pytest.mark.parametrize(
    "chain",
    [
        [("t", (), ()), ("contiguous", (), ())],
        [("__getitem__", (slice(None, None, 2),), ())],
        [("__getitem__", ([0, 1, 2, 3],), ())],
        [("flip", (0,), ())],
        [("split", (4,), ())],
    ],
)
def test_what_is_no_box_is_refused(chain):
    with pytest.raises(mx.UnsupportedReshard):
        mx.plan_pull(copy_into(torch.empty(4, 4), chain), (4, 4), torch.float32, 4, [])


def test_boxes_and_runs():
    narrowed = [("narrow", (-1, -3, 2), ()), ("contiguous", (), ()), ("__getitem__", (slice(-2, 99),), ())]
    assert mx.op_chain_to_box(narrowed, (8, 4)) == [(6, 8), (1, 3)]
    with pytest.raises(mx.UnsupportedReshard):
        mx.op_chain_to_box([("__getitem__", (1,), ())], (8, 4))
    assert mx.intersect([(0, 4)], [(4, 8)]) is None
    assert list(mx.paired_runs([(1, 3), (2, 4)], (0, 0), (4, 1), (1, 2), (2, 1))) == [(6, 0, 2), (10, 2, 2)]
    assert list(mx.paired_runs([(1, 3), (0, 4)], (0, 0), (4, 1), (1, 0), (4, 1))) == [(4, 0, 8)]
    with pytest.raises(ValueError, match="dimensions"):
        mx.plan_pull(copy_into(torch.empty(4)), (4,), torch.float32, 4, [mx.Shard((0, 0), (4,), "s", 0, 4)])
    with pytest.raises(ValueError, match="runs"):
        mx.paired_runs([(0, 1 << 40)], (0,), (2,), (0,), (1,))


def test_the_planner_needs_no_torch():
    script = "import sys, shardwell.compat.modelexpress; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def manifest(weights):
    return [(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()]


def test_a_captured_engine_is_filled_as_its_loader_would():
    weights, engine, expected = checkpoint(), Engine(1, 2), Engine(1, 2)
    expected.load_weights(weights.items())
    with torch.device("meta"):
        twin = Engine(1, 2)
    loaders = [parameter.weight_loader for parameter in twin.parameters()]
    capture = mx.capture_geometry(twin, manifest(weights))
    assert loaders == [parameter.weight_loader for parameter in twin.parameters()]
    assert (capture.unsupported, capture.unattributed) == ([], 0)

    rng = random.Random(0)
    sources = {name: published(tensor, random_boxes(rng, tensor.shape)) for name, tensor in weights.items()}
    plan, transport = mx.plan_transfer(capture, sources), mx.InMemoryReferenceTransport()
    report = mx.execute_transfer(plan, lambda name: engine.get_parameter(name).data_ptr(), transport)
    assert all(map(same_bits, engine.parameters(), expected.parameters()))
    size = sum(parameter.nbytes for parameter in engine.parameters())
    assert report == {"segments": transport.reads_issued, "bytes": size, "fallback": []}
    assert (transport.bytes_moved, plan.exact_bytes, plan.extra_wire_bytes()) == (size, size, 0)


def test_capture_names_offenders_and_counts_stray_copies():
    class Model(torch.nn.Module):
        def load_weights(self, weights):
            for name, weight in weights:
                if name == "stray":
                    self.p.data.copy_(weight)
                else:
                    self.p.weight_loader(self.p, weight * 2 if name == "scaled" else weight)

    model = Model()
    model.p = torch.nn.Parameter(torch.zeros(3))
    names = [(name, torch.float32, (3,)) for name in ("fine", "scaled", "stray")]
    capture = mx.capture_geometry(model, names, copy_loader)
    assert [(copy.src_name, copy.param_name) for copy in capture.copies] == [("fine", "p")]
    assert (capture.unsupported, capture.unattributed) == (["scaled"], 1)
    assert "mul" in capture.unsupported_reasons["scaled"] and not hasattr(model.p, "weight_loader")

    renamed = mx.convert_source_weights(lambda weights: {"new": weights["fine"][:3]}, names)
    assert isinstance(renamed["new"], mx.LazyWeight)
    assert mx.capture_weights(model, renamed, copy_loader).copies[0].src_name == "fine"
    with pytest.raises(mx.UnsupportedReshard, match="made-up"):
        mx.convert_source_weights(lambda _: {"made-up": torch.ones(3)}, names)
    with pytest.raises(ValueError, match="build_lazy_weights"):
        mx.capture_weights(model, {"fine": torch.ones(3)})


def test_a_plan_sorts_its_sources(monkeypatch):
    whole, half = random_bits((8, 6)), torch.empty(8, 3)
    rows, columns = [(slice(n, n + 4), slice(0, 6)) for n in (0, 4)], [(slice(0, 8), slice(0, 3))]
    sources = {
        "rows": published(whole, rows),
        "columns": published(whole, [(slice(0, 8), slice(0, 4)), (slice(0, 8), slice(4, 6))]),
        "gap": published(whole, rows[:1]),
        "cast": published(whole, columns),
        "copied": published(whole, columns * 2, "holder"),
    }
    left, fused = (("narrow", (1, 0, 3), ()),), torch.empty(2, 8, 3, dtype=torch.bfloat16)
    copies = [copy_into(fused[1] if n == "cast" else half, left, n) for n in [*sources, "unpublished"]]
    capture = mx.CaptureResult(copies, unsupported=["odd"])
    monkeypatch.setenv("MX_RESHARD_MAX_SEGMENTS_PER_COPY", "4")
    plan = mx.plan_transfer(capture, sources)

    assert (plan.fallback, plan.unbounded_sources) == (["odd", "gap", "unpublished"], ["columns"])
    [full], [convert] = plan.full_pulls, plan.converts
    staging = torch.empty(8, 6)
    fill(staging, full.segments)
    assert (full.src_name, len(full.segments)) == ("rows", 2) and same_bits(staging, whole)
    fill(half, convert.segments)
    assert convert.dest_offset == 24 and same_bits(half, whole[:, :3])
    assert sum(session.startswith("holder") for session in plan.sessions()) == 1
    assert (plan.exact_bytes, plan.bytes_planned(), plan.extra_wire_bytes()) == (384, 480, 96)
    assert (plan.exact_descriptor_count, plan.descriptor_count(), plan.descriptor_savings()) == (18, 12, 6)
    assert not mx.plan_transfer(capture, sources, max_segments_per_copy=8).full_pulls
    with pytest.raises(ValueError, match="at least 1"):
        mx.plan_transfer(capture, sources, max_segments_per_copy=0)


class Receiver(mx.ReshardReceiver):
    def __init__(self, engine, masters):
        place = {"local_rank": 0, "global_rank": 0, "listen_port": 0, "device": torch.device("cpu")}
        super().__init__(model_name="m", mx_server=masters, agent_name="r", num_trainer_sources=1, **place)
        self.engine = engine

    def _capture(self, manifest):
        layouts = {
            name: (parameter.shape, parameter.dtype) for name, parameter in self.engine.named_parameters()
        }
        return mx.capture_geometry(self.engine, manifest), layouts

    def _install(self, recv_buffers):
        self.engine.load_state_dict(recv_buffers, strict=False)


def publish_halves(store, step, weights):
    def halves(tensor):
        offsets = [[start] + [0] * (tensor.ndim - 1) for start in (0, len(tensor) // 2)]
        parts = zip(tensor.chunk(2), offsets, strict=True)
        return [
            mx.PublishedShard("trainer", 0, part.data_ptr(), offset, part.shape) for part, offset in parts
        ]

    tensors = [mx.PublishedTensor(n, t.dtype, t.itemsize, t.shape, halves(t)) for n, t in weights.items()]
    mx.publish_tensors(store, "m", step, tensors)


def test_a_receiver_refits_from_its_trainers_memory_and_never_from_another_step(make_cluster):
    cluster, weights, expected = make_cluster(), checkpoint(torch.bfloat16), Engine(1, 2)
    receiver = Receiver(Engine(1, 2), cluster.masters)
    for step in range(2):
        for tensor in weights.values():
            tensor.add_(1)
        publish_halves(cluster.observer, step, weights)
        metrics = receiver.update_weights(step)
        expected.load_weights(weights.items())
        assert all(map(torch.equal, receiver.engine.parameters(), expected.parameters()))
        needed = sum(2 * parameter.numel() for parameter in expected.parameters())
        assert (metrics["step"], metrics["bytes_received"], metrics["converts"]) == (
            step,
            needed,
            len(weights),
        )
    weights["o"].zero_()
    with pytest.raises(shardwell.StaleError):
        receiver.update_weights(1)
    with pytest.raises(shardwell.NotFoundError):
        receiver.update_weights(2, timeout=0.01)
    assert all(map(torch.equal, receiver.engine.parameters(), expected.parameters()))


def test_a_receiver_refuses_before_any_byte_moves(make_cluster, monkeypatch):
    cluster, weights = make_cluster(), checkpoint()
    del weights["o"]
    publish_halves(cluster.observer, 0, weights)
    receiver = Receiver(Engine(0, 1), cluster.masters)
    monkeypatch.setenv("MX_RESHARD_REQUIRE_FULL_COVERAGE", " True ")
    with pytest.raises(mx.IncompleteRefit, match=r"misses \['o'\]"):
        receiver.update_weights(0)
    monkeypatch.setenv("MX_RESHARD_COVERAGE_FLOOR", "0.5")
    receiver.engine.norm.weight_loader = lambda parameter, weight, _: parameter.data.copy_(weight * 2)
    with pytest.raises(mx.UnsupportedReshard, match="'norm'"):
        receiver.update_weights(0)
    assert receiver._bytes_read() == 0
