"""ModelExpress's resharding, in one module. Only capture and the receiver need torch."""

from typing import TYPE_CHECKING, Any

from ._geometry import build_lazy_weights, capture_geometry, capture_weights, convert_source_weights
from ._receiver import PublishedShard, PublishedTensor, ReshardReceiver, publish_tensors
from ._slice_plan import intersect, op_chain_to_box, paired_runs, plan_pull
from ._transfer_plan import (
    ConvertSource,
    FullPullSource,
    InMemoryReferenceTransport,
    ReadDescriptor,
    SourceInfo,
    TransferPlan,
    execute_transfer,
    plan_transfer,
)
from ._types import CaptureResult, IncompleteRefit, PullSegment, RecordedCopy, Shard, UnsupportedReshard

if TYPE_CHECKING:
    from ..._lazy import LazyWeight as LazyWeight

__all__ = [
    "CaptureResult",
    "ConvertSource",
    "FullPullSource",
    "InMemoryReferenceTransport",
    "IncompleteRefit",
    "PublishedShard",
    "PublishedTensor",
    "PullSegment",
    "ReadDescriptor",
    "RecordedCopy",
    "ReshardReceiver",
    "Shard",
    "SourceInfo",
    "TransferPlan",
    "UnsupportedReshard",
    "build_lazy_weights",
    "capture_geometry",
    "capture_weights",
    "convert_source_weights",
    "execute_transfer",
    "intersect",
    "op_chain_to_box",
    "paired_runs",
    "plan_pull",
    "plan_transfer",
    "publish_tensors",
]


def __getattr__(name: str) -> Any:
    if name != "LazyWeight":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..._lazy import LazyWeight

    return LazyWeight
