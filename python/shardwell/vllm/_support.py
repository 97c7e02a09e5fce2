"""Which engines the connector can serve, and how it sees their KV cache groups."""

import math
from typing import Any, NamedTuple, NoReturn

from .._views import FLOATS
from ..errors import InvalidArgumentError
from ._settings import Settings

_DEFAULT_CHUNK = 256


class Group(NamedTuple):
    """The layers that share one block table."""

    block_tokens: int
    window: int | None
    """How many of a prefix's last tokens it needs, if not all. It is a number of whole blocks."""
    is_recurrent: bool
    specs: dict[str, Any]


def refuse(what: str) -> NoReturn:
    raise InvalidArgumentError(f"ShardwellConnector does not support {what}")


def check_engine(config: Any, settings: Settings) -> None:
    from vllm.platforms import current_platform

    parallel, model = config.parallel_config, config.model_config
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        refuse(f"{current_platform.device_name} devices")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism")
    if parallel.distributed_executor_backend == "external_launcher":
        refuse(
            "the external_launcher executor, whose schedulers must all get the same answers at the same time"
        )
    if not model.is_prefix_caching_supported:
        refuse("models that vLLM's own prefix cache does not support")
    if model.is_moe and parallel.data_parallel_size > 1 and not settings.weights_version:
        refuse(f"experts that lie in other data-parallel engines, unless {NAME_THE_WEIGHTS}")


NAME_THE_WEIGHTS = "you set weights_version to a name that changes whenever the weights do"


def groups_of(config: Any, kv_cache_config: Any, settings: Settings) -> list[Group]:
    groups = [_group(group) for group in kv_cache_config.kv_cache_groups]
    if not groups:
        refuse("models without a KV cache")
    if config.aux_output_config.enabled and any(group.window for group in groups):
        refuse("auxiliary outputs together with sliding windows or recurrent layers")
    if settings.hands_over(config.kv_transfer_config) and any(group.is_recurrent for group in groups):
        refuse("handing recurrent layers from prefill to decode; use kv_both without listen")
    if settings.fp8:
        _check_fp8(groups)
    return groups


def _check_fp8(groups: list[Group]) -> None:
    if any(group.is_recurrent for group in groups):
        refuse("fp8 for recurrent layers, whose state would carry its rounding errors on")
    for name, spec in (item for group in groups for item in group.specs.items()):
        dtype = str(getattr(spec, "dtype", None)).removeprefix("torch.")
        if dtype not in FLOATS or getattr(spec, "kv_quant_mode", None):
            refuse(f"fp8 for a KV cache that is quantised already, as that of {name} is")


def chunk_tokens(groups: list[Group], settings: Settings) -> int:
    block = math.lcm(*(group.block_tokens for group in groups))
    # vLLM keeps a recurrent state at only some block boundaries, and a chunk can end nowhere else.
    default = (
        block if any(group.is_recurrent for group in groups) else math.ceil(_DEFAULT_CHUNK / block) * block
    )
    if (chunk := settings.chunk or default) % block:
        refuse(f"a chunk of {chunk} tokens, which is no multiple of the engine's blocks of {block}")
    return chunk


def _group(group: Any) -> Group:
    kind, params, block = group.manager_cls.__name__, group.manager_config.params, group.block_size
    if group.host_resident or not group.enable_kv_transfer or not group.prefix_cacheable:
        refuse(f"KV cache groups that vLLM keeps out of transfers or prefix caching ({kind})")
    if kind == "FullAttentionManager":
        window = None
    elif kind == "SlidingWindowManager":
        window = max(1, group.sliding_window_reach)
    elif kind == "ChunkedLocalAttentionManager":
        window = params.attention_chunk_size
    elif kind == "MambaManager":
        if not params.enable_prefix_caching:
            refuse("recurrent layers without --enable-prefix-caching")
        window = block
    else:
        refuse(f"KV cache groups under {kind}")
    whole_blocks = window and math.ceil(window / block) * block
    return Group(block, whole_blocks, kind == "MambaManager", dict(group.kv_cache_specs))
