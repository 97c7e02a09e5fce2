"""Import this before SGLang, and a whole engine with a dense model runs on any CPU, HiCache included."""

import os

from sgl_kernel import transfer_kv_direct

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

from sglang.srt.mem_cache.pool_host import common, mha

mha.transfer_kv_direct = transfer_kv_direct
common._cuda_host_register = mha._cuda_host_unregister = lambda *_, **__: None
