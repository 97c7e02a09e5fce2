"""Import this before SGLang, and a whole engine with a dense model runs on any CPU, HiCache included."""

import functools
import os

import torch
from sgl_kernel import transfer_kv_direct

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

from sglang.srt.distributed import parallel_state
from sglang.srt.mem_cache.pool_host import common, mha

mha.transfer_kv_direct = transfer_kv_direct
common._cuda_host_register = mha._cuda_host_unregister = lambda *_, **__: None

# A torch with CUDA brings NCCL, which SGLang would start for ranks on the CPU too.
_make_group = parallel_state.init_model_parallel_group
parallel_state.init_model_parallel_group = lambda *given, **named: _make_group(
    *given, **named | {"use_pynccl": False, "use_custom_allreduce": False}
)


def without_pinned_memory():
    """SGLang's adapters ask for pinned memory, which takes a GPU's driver."""
    for name in ("empty", "tensor", "zeros"):
        setattr(torch, name, functools.partial(_unpinned, getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor


def _unpinned(make, *given, pin_memory=False, **named):
    return make(*given, **named)
