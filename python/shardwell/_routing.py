"""The answer to a routing query."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class HostPrefix:
    """One host's part of a cached prefix. Both mappings have the keys `gpu`, `dram` and `disk`."""

    host: str
    """The host in its nodes' addresses."""
    domain: str
    nodes: list[str]
    held: int
    """How much of the cached prefix it holds, with or without gaps. The rest would cross the network."""
    tiers: dict[str, int]
    """That, by the fastest tier in which it has each piece."""
    prefix: dict[str, int]
    """The longest prefix that it holds without a gap, in each tier together with the faster ones."""


@dataclass(frozen=True)
class Route:
    """Where the cached prefix of a chain lies. Lengths are in keys, or for a prompt in tokens."""

    cached: int
    """The longest prefix that the cluster has, wherever it lies."""
    hosts: list[HostPrefix]
    """Those that hold any of it, the one with the most first."""


def to_route(report: str) -> Route:
    route = json.loads(report)
    return Route(route["cached"], [HostPrefix(**host) for host in route["hosts"]])
