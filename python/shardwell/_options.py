"""How a write is stored."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

Mode = Literal["create", "defer", "replace", "update"]
"""`defer` also gives way to a staged write, and `update` replaces but keeps a firmer pin."""


class PutOptions(TypedDict, total=False):
    """The keyword arguments of every put and upsert."""

    replicas: int
    """Copies to keep, each on a node of its own. The default is 1."""
    prefer: str | Sequence[str] | None
    """The name of a node to try first, or several in order."""
    tier: Literal["dram", "gpu"]
    """The kind of memory to use, if a node lends it. The default is DRAM."""
    pin: Literal["soft", "hard"] | None
    """A soft pin is evicted last, and a hard pin never."""
    pin_ttl: float | None
    """Seconds for which a soft pin outlasts the key's last use. The default is the master's."""
    group: str | None
    """The keys of a group share their leases and pins, and are evicted together."""


class Options(NamedTuple):
    """What the native client takes."""

    mode: Mode = "create"
    replicas: int = 1
    fewest_replicas: int | None = None
    preferred: Sequence[str] = ()
    pin: str | None = None
    pin_ttl: float | None = None
    groups: Sequence[str] = ()
    """One for all items, or one for each."""
    tier: str = "dram"


def to_options(
    replace: bool,
    /,
    replicas: int = 1,
    prefer: str | Sequence[str] | None = None,
    pin: str | None = None,
    pin_ttl: float | None = None,
    group: str | None = None,
    tier: str = "dram",
) -> Options:
    preferred = [prefer] if isinstance(prefer, str) else prefer or ()
    mode: Mode = "replace" if replace else "create"
    return Options(mode, replicas, None, preferred, pin, pin_ttl, [group] if group else (), tier)
