"""The connector's counts in vLLM's log and at its `/metrics`."""

from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

_HELP = {
    "hit_tokens": "Prompt tokens that Shardwell had and the engine lacked.",
    "missed_tokens": "Prompt tokens that neither had.",
    "lookups": "Lookups of prompts.",
    "loads": "Loads, of all workers.",
    "saves": "Saves, of all workers.",
    "failed_lookups": "Lookups that failed, or were skipped after a failure.",
    "failed_loads": "Loads that failed, or were skipped after a failure.",
    "failed_saves": "Saves that failed, or were skipped after a failure.",
    "loaded_bytes": "Bytes of KV loaded.",
    "saved_bytes": "Bytes of KV saved.",
    "handovers": "Prompts taken from a prefill engine, by all workers.",
    "failed_handovers": "Hand-overs that failed, so that the prompt was computed.",
    "handed_bytes": "Bytes of KV taken from prefill engines.",
    "lookup_seconds": "Time that lookups took.",
    "load_seconds": "Time that loads took.",
    "save_seconds": "Time that saves took, from the end of their step.",
}


class Stats(KVConnectorStats):  # type: ignore[misc]
    data: dict[str, Any]

    @classmethod
    def of(cls, counts: dict[str, int]) -> Self:
        data = {
            name.replace("_microseconds", "_seconds"): count / 1e6
            if name.endswith("_microseconds")
            else count
            for name, count in counts.items()
        }
        return cls({name: value for name, value in data.items() if name in _HELP})

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Any) -> Self:
        return type(self)(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return {name: round(self.data[name], 4) for name in _HELP if name in self.data}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self, config: Any, metric_types: Any, labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(config, metric_types, labels, engines)
        self._counters = {}
        for name, text in _HELP.items():
            counter = self._counter_cls(name=f"vllm:shardwell_{name}", documentation=text, labelnames=labels)
            self._counters[name] = {engine: counter.labels(*values) for engine, values in engines.items()}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[name][engine_idx].inc(value)
