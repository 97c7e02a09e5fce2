"""torch.distributed.checkpoint on the store."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardwell
from shardwell.dcp import StoreReader, StoreWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WEIGHT = torch.arange(35.0).view(5, 7)


def test_tensors_and_other_values_come_back(store, device):
    saved = {"model": {"w": WEIGHT.to(device), "n": torch.tensor(3)}, "groups": [{"lr": 0.1, "name": "ü"}]}
    dcp.save(saved, storage_writer=StoreWriter(store, "m", 4))
    dcp.async_save(
        {"w": WEIGHT}, checkpoint_id="5", storage_writer=StoreWriter(store, "m", delta=True)
    ).result()

    blank = {"w": torch.zeros(5, 7, dtype=torch.float64, device=device), "n": torch.tensor(0)}
    loaded = {"model": blank, "groups": [{"lr": 0, "name": ""}]}
    dcp.load(loaded, checkpoint_id="4", storage_reader=StoreReader(store, "m"))
    assert torch.equal(blank["w"].cpu(), WEIGHT.double()) and blank["n"] == 3
    assert loaded["groups"] == saved["groups"]

    _load_state_dict(
        rebuilt := {}, StoreReader(store, "m", 4), planner=_EmptyStateDictLoadPlanner(), no_dist=True
    )
    assert rebuilt["groups"] == saved["groups"] and torch.equal(rebuilt["model"]["w"], WEIGHT)
    assert [name for name, _ in store.version("m").weights()] == ["w"]


def test_it_reads_what_publish_wrote_and_names_what_is_wrong(store):
    store.publish("m", 0, {"a.w": WEIGHT})
    dcp.load(state := {"a": {"w": torch.zeros(5, 7)}}, storage_reader=StoreReader(store, "m"))
    assert torch.equal(state["a"]["w"], WEIGHT)
    with pytest.raises(dcp.CheckpointException, match="has no step 9"):
        dcp.load(state, storage_reader=StoreReader(store, "m", 9))
    with pytest.raises(dcp.CheckpointException, match="needs a step"):
        dcp.save(state, storage_writer=StoreWriter(store, "m"))
    with pytest.raises(shardwell.InvalidArgumentError, match="is its step"):
        dcp.save(state, checkpoint_id="/tmp/folder", storage_writer=StoreWriter(store, "m"))


def save_and_load(masters, group, rank):
    dist.init_process_group("gloo", init_method=f"file://{group}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def state(weight, placement, epoch):
        same = distribute_tensor(weight.clone(), mesh, [Replicate()])
        return {"w": distribute_tensor(weight.clone(), mesh, [placement]), "same": same, "epoch": epoch}

    class Overtaken(StoreReader):
        """A step comes out after rank 0 has looked, and before rank 1 does."""

        def read_metadata(self, *args, **kwargs):
            early = super().read_metadata() if rank == 0 else None
            dcp.save(state(WEIGHT * 2, Shard(0), 8), storage_writer=StoreWriter(store, "m", 1))
            return early or super().read_metadata()

    with shardwell.connect(masters) as store:
        dcp.save(state(WEIGHT, Shard(0), 7), storage_writer=StoreWriter(store, "m", 0))
        for factor, reader in [(1, StoreReader), (2, Overtaken)]:
            dcp.load(loaded := state(WEIGHT * 0, Shard(1), 0), storage_reader=reader(store, "m"))
            assert loaded["epoch"] == 6 + factor
            assert all(torch.equal(loaded[name].full_tensor(), WEIGHT * factor) for name in ("w", "same"))
        store.publish("pairs", 0, iter([("w", loaded["w"]), ("same", loaded["same"])]))
        assert torch.equal(store.version("pairs").get("w"), WEIGHT * 2)
    dist.destroy_process_group()


def test_ranks_reshard_and_all_load_one_step(make_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    masters = make_cluster(nodes=["a"]).masters
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(save_and_load, [masters] * 2, [tmp_path / "group"] * 2, range(2))) == [None] * 2
