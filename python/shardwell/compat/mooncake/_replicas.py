"""Where replicas are, and the tasks that copy and move them."""

import dataclasses
import enum
import json
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from ... import _native
from ..._batches import Key
from ...errors import ShardwellError
from .._results import attempt, for_keys
from ._codes import INVALID, NO_TASK, UNAVAILABLE, code_of
from ._objects import Keys, Objects

TaskId = tuple[int, int]
_NO_ID = (0, 0)
_MAX_TASKS = 10_000


class ReplicaStatus(enum.IntEnum):
    UNDEFINED = 0
    INITIALIZED = 1
    PROCESSING = 2
    COMPLETE = 3
    REMOVED = 4
    FAILED = 5


class TaskType(enum.IntEnum):
    REPLICA_COPY = 0
    REPLICA_MOVE = 1


class TaskStatus(enum.IntEnum):
    PENDING = 0
    PROCESSING = 1
    FAILED = 2
    SUCCESS = 3


@dataclasses.dataclass(frozen=True)
class Descriptor:
    size: int
    buffer_address: int
    """It identifies the value, and cannot be dereferenced."""
    transport_endpoint: str


@dataclasses.dataclass(frozen=True)
class MemoryDescriptor:
    buffer_descriptor: Descriptor


@dataclasses.dataclass(frozen=True)
class ReplicaDescriptor:
    _memory: MemoryDescriptor
    _on_disk: bool = False
    status: ReplicaStatus = ReplicaStatus.COMPLETE

    def is_memory_replica(self) -> bool:
        return not self._on_disk

    def is_disk_replica(self) -> bool:
        return False

    def is_local_disk_replica(self) -> bool:
        return self._on_disk

    def get_memory_descriptor(self) -> MemoryDescriptor:
        if self._on_disk:
            raise RuntimeError("this replica is on a node's disk, not in memory")
        return self._memory

    def get_disk_descriptor(self) -> NoReturn:
        raise RuntimeError("this replica is not in a shared file system")


@dataclasses.dataclass(frozen=True)
class QueryTaskResponse:
    id: TaskId
    type: TaskType
    status: TaskStatus
    created_at_ms_epoch: int
    last_updated_at_ms_epoch: int
    assigned_client: TaskId = _NO_ID
    message: str = ""


# Shared by the stores of one process, oldest first.
_tasks: dict[TaskId, QueryTaskResponse] = {}
_tasks_lock = threading.Lock()


class Replicas(Objects):
    def _forget(self) -> None:
        super()._forget()
        self._workers = ThreadPoolExecutor(4, "shardwell-task")

    def get_replica_desc(self, key: Key) -> list[ReplicaDescriptor]:
        return self.batch_get_replica_desc([key]).get(key, [])

    def batch_get_replica_desc(self, keys: Keys) -> dict[Key, list[ReplicaDescriptor]]:
        descriptors = {}
        for key, report in zip(keys, for_keys(keys, lambda keys: self._client.stat(keys, True)), strict=True):
            if isinstance(report, tuple) and report[1]:
                _, _, parts, address = report
                descriptors[key] = [
                    ReplicaDescriptor(MemoryDescriptor(Descriptor(size, address, nodes[0])), tier == "disk")
                    for size, _, replicas, _, tiers in parts
                    for nodes, tier in zip(replicas, tiers, strict=True)
                    if nodes
                ]
        return descriptors

    def batch_replica_clear(self, keys: Keys, segment_name: str = "") -> list[Key]:
        results = for_keys(keys, lambda keys: self._client.remove_own(keys, segment_name or None))
        return [key for key, result in zip(keys, results, strict=True) if result is True]

    def create_copy_task(self, key: Key, targets: Sequence[str]) -> tuple[TaskId, int]:
        if isinstance(targets, str):
            raise TypeError("targets is a list of segment names")
        return self._create_task(key, None, list(targets))

    def create_move_task(self, key: Key, source: str, target: str) -> tuple[TaskId, int]:
        return self._create_task(key, source, [target])

    def query_task(self, task_id: TaskId) -> tuple[QueryTaskResponse | None, int]:
        task = _tasks.get((task_id[0], task_id[1]))
        return (task, 0) if task else (None, NO_TASK)

    def _create_task(self, key: Key, source: str | None, targets: list[str]) -> tuple[TaskId, int]:
        if not targets or source in targets:
            return _NO_ID, INVALID
        [stat], [status] = self._stat([key]), attempt(1, lambda: [json.loads(self._client.status())])
        if isinstance(stat, int):
            return _NO_ID, stat
        if isinstance(status, ShardwellError):
            return _NO_ID, code_of(status)
        holders = {nodes[0] for part in stat.parts for nodes in part.replicas if nodes}
        if not set(targets) <= {node["name"] for node in status["nodes"]} or source not in (None, *holders):
            return _NO_ID, INVALID

        kind, now = TaskType.REPLICA_COPY if source is None else TaskType.REPLICA_MOVE, _now_ms()
        task = QueryTaskResponse(divmod(uuid.uuid4().int, 1 << 64), kind, TaskStatus.PENDING, now, now)
        with _tasks_lock:
            if len(_tasks) == _MAX_TASKS:
                ended = next((old for old in _tasks.values() if old.status >= TaskStatus.FAILED), None)
                if ended is None:
                    return _NO_ID, UNAVAILABLE
                del _tasks[ended.id]
            _tasks[task.id] = task
        self._workers.submit(_run_task, self._client, task, key, source, targets)
        return task.id, 0


def _run_task(
    client: _native.Client, task: QueryTaskResponse, key: Key, source: str | None, targets: list[str]
) -> None:
    def report(status: TaskStatus, message: str = "") -> None:
        with _tasks_lock:
            _tasks[task.id] = dataclasses.replace(
                task, status=status, message=message, last_updated_at_ms_epoch=_now_ms()
            )

    report(TaskStatus.PROCESSING)
    try:
        for target in targets:
            client.relocate(key, source, target)
    except ShardwellError as error:
        report(TaskStatus.FAILED, str(error))
    else:
        report(TaskStatus.SUCCESS)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
