"""What a version's tensors become in a reader's memory."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor import Shard as Split
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwell
from chains import check_random_loader
from engines import Engine, checkpoint
from shardwell import InvalidArgumentError, NotFoundError, Shard, UnsupportedViewError, capture, tp
from tensors import random_bits, same_bits


def test_any_loader_gets_torchs_bits_from_any_sharding(store):
    for seed in range(60):
        check_random_loader(store, random.Random(seed), seed, "cpu")


def test_state_dicts_shards_and_arrays_are_filled_in_place(store):
    trained, fresh = torch.nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5)
    trained(torch.randn(4, 5))
    matrix = np.arange(35.0).reshape(5, 7)
    store.publish("m", 3, trained.state_dict() | {"matrix": matrix, "empty": torch.ones(0, 2)})
    assert store.pull("m", fresh.state_dict()) == 3
    assert all(map(same_bits, fresh.state_dict().values(), trained.state_dict().values()))

    last, corner = np.zeros((5, 1)), np.zeros((2, 2))
    store.pull("m", {"matrix": [Shard(last, tp(3, 4, 1)), Shard(corner, offset=(1, 5))]})
    assert (last == matrix[:, 6:]).all() and (corner == matrix[1:3, 5:]).all()
    with store.version("m") as version:
        assert version.tensors["matrix"] == shardwell.TensorSpec("float64", (5, 7))
        assert (version.get("matrix", tp(1, 2, 0)) == matrix[3:]).all()
        assert version.get("empty").shape == (0, 2)


@pytest.mark.parametrize(
    ("name", "target", "error", "cause"),
    [
        ("missing", torch.zeros(4, 6), NotFoundError, "no tensor"),
        ("w", torch.zeros(6, 4), InvalidArgumentError, "shape"),
        ("w", torch.zeros(4, 6, dtype=torch.int32), InvalidArgumentError, "converted"),
        ("w", torch.zeros(6).expand(4, 6), InvalidArgumentError, "share memory"),
        ("w", Shard(torch.zeros(2, 2), offset=(3, 0)), InvalidArgumentError, "shape"),
        ("w", Shard(torch.zeros(2, 2), offset=(-2, 0)), InvalidArgumentError, "offset"),
        ("w", Shard(torch.zeros(2, 6), tp(0, 2, 0), full_shape=(3, 6)), InvalidArgumentError, "shape"),
        ("w", "text", TypeError, "str"),
    ],
)
def test_one_bad_target_is_named_and_none_is_touched(name, target, error, cause):
    with shardwell.open("16MiB") as store:
        store.publish("m", 0, {"good": torch.ones(3), "w": torch.ones(4, 6)})
        good = torch.zeros(3)
        with pytest.raises(error, match=cause) as raised:
            store.pull("m", {"good": good, name: target})
        assert name in str(raised.value) and not good.any()


def test_a_captured_plan_serves_every_step(store):
    engine, expected, plan = Engine(1, 2).bfloat16(), Engine(1, 2).bfloat16(), None
    with torch.device("meta"):
        twin = Engine(1, 2).bfloat16()
    for step in range(3):
        weights = checkpoint()
        expected.load_weights(weights.items())
        store.publish("m", step, weights)
        with store.version("m", after=step - 1) as version:
            plan = plan or capture(engine, version.tensors, twin=twin)
            version.pull(plan)
        assert all(map(same_bits, engine.parameters(), expected.parameters())) and plan.untouched == []
        # As an engine does that sleeps between steps.
        engine.qkv.data = torch.zeros_like(engine.qkv)

    store.publish("m", 3, weights | {"q": torch.ones(9, 6)})
    with pytest.raises(InvalidArgumentError, match="'q' had shape"):
        store.pull("m", plan)
    engine.float()
    with pytest.raises(InvalidArgumentError, match="not laid out"):
        store.pull("m", plan, 2)


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (lambda p, w: p.copy_(w * 2), "mul"),
        (lambda p, w: p.copy_(w.half()), "half"),
        (lambda p, w: p.copy_(torch.cat([w[:2], w[2:]])), "cat"),
        (lambda p, w: p.copy_(w.t().contiguous()), "contiguous"),
        (lambda p, w: p.view(-1).copy_(w.view(-1)), "regroups"),
        (lambda p, w: p[:2].copy_(w[::2]), "step"),
        (lambda p, w: p.copy_(w[0]), "broadcasts"),
        (lambda p, w: p.clone().copy_(w), "no parameter"),
        (lambda p, w: p.__setitem__([0, 1, 2, 3], w), "setitem"),
    ],
)
def test_a_loader_that_does_more_than_copy_boxes_is_refused(load, cause):
    module, tensors = torch.nn.Linear(4, 4), {"w": shardwell.TensorSpec("float32", (4, 4))}
    with pytest.raises(UnsupportedViewError, match=cause):
        capture(module, tensors, load=lambda weights: load(module.weight, weights[0][1]))
    plan = capture(module, tensors, load=lambda weights: module.weight.copy_(weights[0][1]))
    assert plan.untouched == ["bias"]


@contextlib.contextmanager
def mesh_rank(rank, shape):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=torch.Size(shape).numel())
    try:
        yield init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
    finally:
        dist.destroy_process_group()


def test_a_dtensor_in_any_mesh_pulls_what_torch_would_give_it():
    with shardwell.open("16MiB") as store:
        for seed in range(25):
            rng = random.Random(seed)
            whole = random_bits([rng.randint(1, 9) for _ in range(2)])
            shape = tuple(rng.randint(1, 3) for _ in range(rng.randint(1, 2)))
            placements = [rng.choice([Replicate(), Split(0), Split(1)]) for _ in shape]
            store.publish("m", seed, {"w": whole})
            for rank in range(torch.Size(shape).numel()):
                with mesh_rank(rank, shape) as mesh:
                    expected = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                    target = distribute_tensor(torch.zeros_like(whole), mesh, placements, src_data_rank=None)
                    store.pull("m", {"w": target})
                    assert same_bits(target.to_local(), expected.to_local()), (seed, rank)
        with mesh_rank(0, (2,)) as mesh, pytest.raises(InvalidArgumentError, match="redistribute"):
            store.pull("m", {"w": DTensor.from_local(whole, mesh, [Partial()])})


TRAINER = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=4)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 12), torch.nn.Linear(12, 7), torch.nn.LayerNorm(7))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
store.publish("m", 0, model.state_dict())
dist.destroy_process_group()
"""


def test_four_real_ranks_publish_fsdp_over_tensor_parallelism(make_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cluster = make_cluster(nodes="a")
    ranks = [cluster.python(rank, TRAINER, f"file://{tmp_path}/group", rank) for rank in "0123"]
    assert [rank.wait() for rank in ranks] == [0] * 4
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 12), torch.nn.Linear(12, 7), torch.nn.LayerNorm(7))
    with cluster.observer.version("m") as version:
        assert all(same_bits(version.get(name), tensor) for name, tensor in model.state_dict().items())
