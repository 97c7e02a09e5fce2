"""What the scheduler and the workers tell each other."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from ._remote import Prefill


class Prompt(NamedTuple):
    scope: bytes
    """Covers what the hashes do not: the weights, the model's settings and an adapter's contents."""
    hashes: list[bytes]
    """One for each chunk from the first on, which covers those before it."""


class Load(NamedTuple):
    request_id: str
    prompt: Prompt
    tables: list[list[int]]
    """Each group's blocks for the whole prompt, with -1 for those to leave out."""


class Save(NamedTuple):
    number: int
    prompt: Prompt
    tables: list[list[int]]
    overwrite: bool


class Part(NamedTuple):
    """The blocks that a step completes of a prompt that is handed over."""

    number: int
    name: str
    digest: bytes | None
    """Only the first part has it."""
    tables: list[list[int]]
    is_last: bool


class Take(NamedTuple):
    request_id: str
    prefill: Prefill
    digest: bytes
    tables: list[list[int]]
    """Without any, the prefill engine is only told that its blocks are not needed."""


class Description(NamedTuple):
    """A worker's KV cache."""

    names: bytes | None
    """What a lookup of its chunks takes, if it has any layers."""
    size: int
    host: str
    address: str | None
    """Its endpoint, if it takes part in hand-overs."""
    obstacle: str | None
    """Why other kinds of engine cannot use it."""


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)
    takes: list[Take] = field(default_factory=list)
    is_idle: bool = False
    """Whether the engine has nothing to run until a load ends, and waits for that in place of its sleep."""


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    finished_saves: Counter[int]
    """How many workers have finished each."""
    finished_parts: Counter[int]
    were_weights_loaded: bool

    def aggregate(self, other: Any) -> Self:
        were_loaded = self.were_weights_loaded or other.were_weights_loaded
        saves, parts = self.finished_saves + other.finished_saves, self.finished_parts + other.finished_parts
        return type(self)(saves, parts, were_loaded)
