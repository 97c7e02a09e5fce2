"""verl's own registry and manager drive the checkpoint engine, in Ray workers."""

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngineManager, CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig


def test_rollout_workers_get_each_step_whole_even_if_verls_number_repeats(cluster, monkeypatch):
    options = {"model": "policy", "masters": cluster.masters, "delta": True}
    config = CheckpointEngineConfig(
        backend="shardwell", custom_backend_module="shardwell.verl", engine_kwargs={"shardwell": options}
    )

    def weights(seed):
        generator = torch.Generator().manual_seed(seed)
        return ((f"w{n}", torch.randn(n + 1, 300, generator=generator).bfloat16()) for n in range(7))

    @ray.remote
    class Side(Worker):
        def __init__(self, is_trainer):
            super().__init__()
            import_external_libs(config.custom_backend_module)
            master = {"is_master": self.rank == 0} if is_trainer else {}
            self.engine = CheckpointEngineRegistry.new(config.backend, bucket_size=2000, **master, **options)

        @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
        def execute_checkpoint_engine(self, method, *args, **kwargs):
            return getattr(self.engine, method)(*args, **kwargs)

        @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
        async def send(self, seed, step):
            await self.engine.send_weights(weights(seed), global_steps=step)

        @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
        async def receive(self, step):
            return {name: tensor async for name, tensor in self.engine.receive_weights(global_steps=step)}

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    try:
        trainers, rollouts = (
            RayWorkerGroup(
                RayResourcePool([2], use_gpu=False, max_colocate_count=1), RayClassWithInitArgs(Side, side)
            )
            for side in (True, False)
        )
        manager = CheckpointEngineManager(config, trainers, [])
        for seed, step in enumerate([None, 0, 0]):
            manager.build_process_group(rollouts)
            results = ray.get(rollouts.receive(step) + trainers.send(seed, step))
            for received in results[:2]:
                assert len(received) == 7 and all(torch.equal(received[n], w) for n, w in weights(seed))
    finally:
        ray.shutdown()
    assert [version.step for version in cluster.observer.versions()] == [1, 2]
