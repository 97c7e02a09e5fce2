"""vLLM's CPU platform, without its compiled kernels and without Triton."""

from unittest.mock import patch

from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise NotImplementedError("vllm-torch-cpu has neither MLA nor sparse attention")
        return "vllm_torch_cpu.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]  # each layer's plain-torch form
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_torch_cpu.worker.Worker"
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = 512 << 20  # else it takes most of the host
        executor = vllm_config.parallel_config.distributed_executor_backend
        with patch("vllm.triton_utils.HAS_TRITON", True):  # x86 insists on it, for a runner that is not used
            super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.distributed_executor_backend = (
            executor  # one rank needs no further process
        )

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        # Other models keep a GPU's 16 tokens, where the CPU platform would choose 128.
        if vllm_config.model_config.is_hybrid:
            super().update_block_size_for_backend(vllm_config)
