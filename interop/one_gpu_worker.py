"""A vLLM worker whose ranks all use the first GPU. NCCL refuses that, so they talk through gloo."""

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


class OneGpuWorker(Worker):
    def __init__(self, **arguments):
        current_platform.dist_backend = "gloo"
        super().__init__(**arguments | {"local_rank": 0})
