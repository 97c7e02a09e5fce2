"""`mooncake.store`. Failures are reported by value, as Mooncake does: a negative code, `None` or `b""`."""

from ..._native import Buffer as BufferHandle
from ._config import ObjectDataType, ReplicateConfig, SoftPinAction
from ._memory import BufferLease, BufferPool, MooncakeHostMemAllocator, bind_to_numa_node
from ._parallel_tensors import ParallelTensors
from ._replicas import (
    Descriptor,
    MemoryDescriptor,
    QueryTaskResponse,
    ReplicaDescriptor,
    Replicas,
    ReplicaStatus,
    TaskStatus,
    TaskType,
)
from ._sessions import Sessions
from ._types import ExistOptions, ParallelAxis, RangedReadSnapshot, ReadTarget, TensorParallelism

__all__ = [
    "BufferHandle",
    "BufferLease",
    "BufferPool",
    "Descriptor",
    "ExistOptions",
    "MemoryDescriptor",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ParallelAxis",
    "QueryTaskResponse",
    "RangedReadSnapshot",
    "ReadTarget",
    "RegisteredBufferPool",
    "ReplicaDescriptor",
    "ReplicaStatus",
    "ReplicateConfig",
    "SoftPinAction",
    "TaskStatus",
    "TaskType",
    "TensorParallelism",
    "bind_to_numa_node",
]

RegisteredBufferPool = BufferPool


class MooncakeDistributedStore(Sessions, Replicas, ParallelTensors):
    """Any number of threads may share it."""
