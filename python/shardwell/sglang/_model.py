"""Which engines the plug-ins can serve, and the identity of an engine's model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers import linear
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .._engines import identity
from .._engines.adapters import digest_files, file_stamps
from .._engines.weights import Layers, shards_of
from .._fingerprint import digest_shards
from ._pools import check_device_pool, refuse

_LAYERS = Layers(
    linear.LinearBase,
    linear.ColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
    VocabParallelEmbedding,
    lambda module: linear.get_group_rank_size(module.tp_group)[0],
)
# SGLang adds these to a config. For a model that engines share, they show in the weights or mean nothing.
_ADDED = {
    "context_len",
    "encoder_only",
    "language_model_only",
    "language_only",
    "original_num_attention_heads",
    "original_total_num_kv_heads",
    "swa_head_dim",
    "swa_v_head_dim",
    "v_head_dim",
}


class Model:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        _check_engine(runner)
        self._adapters = [_digest_adapter(adapter) for adapter in context.get_lora().lora_paths or ()]
        self.obstacle = identity.obstacle(runner.model_config.hf_config.to_dict()) or self._obstacle()
        """Why other kinds of engine cannot use its KV."""

    def identify(self, weights_version: str, gather: Callable[[Any], list[Any]]) -> bytes:
        """Reads the weights of all ranks, as they are now."""
        runner, config = self._runner, self._runner.model_config
        ranks = gather(digest_shards(shards_of(runner.model, "model", _LAYERS)))
        if not self.obstacle:
            published = {
                name: value for name, value in config.hf_config.to_dict().items() if name not in _ADDED
            }
            return identity.shared_identity(published, ranks, weights_version).encode()
        # Scales from --quantization-param-path are plain numbers, and each rank has its own.
        scales = [
            repr((module.k_scale, module.v_scale))
            for module in runner.model.modules()
            if isinstance(getattr(module, "k_scale", None), float)
        ]
        settings = [
            f"sglang {sglang.__version__}",
            weights_version,
            type(runner.model).__module__,
            config.dtype,
            config.quantization,
            runner.token_to_kv_pool.dtype,
            gather(scales) if scales else None,
            context.get_mm().mm_process_config,
            self._adapters,
        ]
        return identity.own_identity(config.hf_config.to_dict(), config.context_len, settings, ranks)

    def _obstacle(self) -> str | None:
        runner, config = self._runner, self._runner.model_config
        if not type(runner.model).__module__.startswith("sglang.") or hasattr(config.hf_config, "auto_map"):
            return "its code may not be SGLang's own"
        if config.quantization or runner.token_to_kv_pool.dtype != config.dtype:
            return "it or its KV is quantised"
        if self._adapters:
            return "SGLang's hashes do not show which requests use the adapters of --lora-paths"
        return None


def _check_engine(runner: Any) -> None:
    parallel = context.get_parallel()
    if runner.device not in ("cuda", "cpu") or torch.version.hip:
        refuse("devices other than CUDA and the CPU")
    if parallel.pp_size > 1:
        refuse("pipeline parallelism, whose stages cannot compare their weights after an update")
    if parallel.attn_tp_size != parallel.tp_size or parallel.attn_dcp_size > 1:
        refuse("data-parallel attention or context parallelism")
    if not runner.spec_algorithm.is_none():
        refuse("speculative decoding")
    if any(weight.is_meta for weight in runner.model.parameters()):
        refuse("weights that are offloaded out of its sight")
    check_device_pool(runner.token_to_kv_pool)


def _digest_adapter(adapter: Any) -> tuple[str, str]:
    """These adapters have ids from their names and paths, which other contents could have too."""
    folder = Path(adapter.lora_path).expanduser()
    if not (stamps := file_stamps(folder)):
        refuse(f"the adapter {adapter.lora_name!r} in --lora-paths, which is no local folder")
    return adapter.lora_id, digest_files(folder, stamps).hex()
