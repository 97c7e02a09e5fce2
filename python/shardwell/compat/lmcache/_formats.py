"""Names the format of an engine's tensors."""

import enum
from collections.abc import Mapping
from typing import Any

from ... import _native

EngineKVFormat: Any = enum.IntEnum(  # type: ignore[misc]
    "EngineKVFormat", [name for name, _, _ in _native.kv_formats()], start=0, module=__name__
)
KV_SIZES = [kv_size for _, kv_size, _ in _native.kv_formats()]
MLA = [is_mla for _, _, is_mla in _native.kv_formats()]
BACKENDS = [
    "vLLM CROSS_LAYER",
    "vLLM non-MLA flash attention",
    "vLLM non-MLA flash infer",
    "vLLM MLA / SGLang MLA (MP)",
    "SGLang MHA",
    "SGLang MLA",
    "vLLM non-MLA flash attention (HND layout)",
    "vLLM non-MLA flash infer (HND layout)",
    "TensorRT-LLM",
    "SGLang MHA (MP)",
    *["vLLM fused K/V (HND layout)", "vLLM fused K/V"] * 2,
    "vLLM sparse indexer",
    "vLLM RBLN",
    "vLLM-Ascend",
    "vLLM-Ascend MLA",
    "SGLang, K and V as layers",
]


class EngineType(enum.Enum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TRTLLM = "trtllm"


def layout_of(tensor: Any) -> tuple[str, list[int], list[int]]:
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), strides


def spell(format: Any, sizes: Mapping[str, int]) -> str:
    """As in `NL x [2, NB, BS, NH, HS]`, with the sizes that are given put in."""
    known = {"TWO": 2, "ONE": 1, **sizes}
    *lists, dims = ([str(known.get(n, n)) for n in level.split("_")] for level in format.name.split("_X_"))
    return " x ".join([*(level for [level] in lists), f"[{', '.join(dims)}]"])


def detect(tensors: list[Any], engine: EngineType, hints: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """The tensors as their formats have them, and those formats."""
    if not tensors:
        raise ValueError("there are no KV tensors")
    if EngineType(engine) is EngineType.SGLANG:
        tensors, format = _sglang(tensors, hints)
        return tensors, [format]
    order = str(hints.get("kv_layout") or ("HND" if engine is EngineType.TRTLLM else "NHD")).strip().upper()
    if order not in ("NHD", "HND"):
        raise ValueError(f"kv_layout is NHD or HND, not {order!r}")
    tensors = [_in_memory_order(tensor) for tensor in tensors]
    return tensors, [EngineKVFormat[_native.detect_kv_format(layout_of(t), order == "HND")] for t in tensors]


def _in_memory_order(tensor: Any) -> Any:
    """Dimensions of one element have no telling stride, and stay in their places."""
    moving = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1]
    places = dict(zip(moving, sorted(moving, key=lambda dim: -tensor.stride(dim)), strict=True))
    return tensor.permute([places.get(dim, dim) for dim in range(tensor.ndim)])


def _sglang(tensors: list[Any], hints: Mapping[str, Any]) -> tuple[list[Any], Any]:
    slots = hints.get("tokens_per_block")

    def paged(tensor: Any) -> Any:
        if tensor.ndim != 3 or not slots:
            return tensor
        if slots < 0 or len(tensor) % slots:
            raise ValueError(
                f"the slots of a layer ({len(tensor)}) must be a multiple of tokens_per_block ({slots})"
            )
        return tensor.unflatten(0, (-1, slots))

    if hints.get("kv_list_layout") == "k_v" and not isinstance(tensors[0], list | tuple):
        tensors = [tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]]
    if isinstance(tensors[0], list | tuple):
        halves = [[paged(tensor) for tensor in half] for half in tensors]
        return halves, EngineKVFormat(9 if halves[0] and halves[0][0].ndim == 4 else 4)
    if tensors[0].ndim == 3 and tensors[0].shape[1] == 1:
        return (
            ([paged(tensor).squeeze(2) for tensor in tensors], EngineKVFormat(3))
            if slots
            else (tensors, EngineKVFormat(5))
        )
    return [paged(tensor) for tensor in tensors], EngineKVFormat(18)
