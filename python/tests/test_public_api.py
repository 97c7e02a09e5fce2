"""Every name that a release made public must still be there, with the same arguments and defaults.

As a script this adds the running version's names to `golden/api/`. No line is ever taken out of those files.
"""

import importlib
import inspect
import pkgutil
import re
import tempfile
from pathlib import Path

import pytest

import shardwell
from cluster import Cluster, free_addresses, run, wait_for
from wire import fetch

RECORDED = Path(__file__).parents[2] / "golden/api"
SOURCE = Path(shardwell.__file__).parents[2]


def members(name, value):
    yield name
    if inspect.isclass(value):
        yield from (
            f"{name} is a {base.__name__}" for base in value.__mro__[1:-1] if issubclass(base, Exception)
        )
        own = [base for base in value.__mro__ if base.__module__.startswith("shardwell")]
        for member in {member for base in own for member in [*vars(base), *inspect.get_annotations(base)]}:
            if not member.startswith("_") or (
                member.endswith("__") and inspect.isfunction(getattr(value, member, None))
            ):
                attribute = getattr(value, member, None)
                yield from members(f"{name}.{member}", None if inspect.isclass(attribute) else attribute)
    elif inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value):
        required = []
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = (
                "" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else f" at {position}"
            )
            described = re.sub(" at 0x[0-9a-f]+", "", str(parameter.replace(annotation=parameter.empty)))
            if parameter.name != "self":
                yield f"{name} takes {described}{place}"
                required += [described] if described.isidentifier() else []
        yield f"{name} requires ({', '.join(required)})"


def python_names():
    modules = [module.name for module in pkgutil.walk_packages(shardwell.__path__, "shardwell.")]
    # These plug-ins cannot be imported without their hosts, and interop/ calls them as those do.
    modules.remove("shardwell.lmcache")
    modules.remove("shardwell.verl")
    for name in ["shardwell", *(name for name in modules if "._" not in name)]:
        module = importlib.import_module(name)
        for member in getattr(module, "__all__", None) or vars(module):
            value = vars(module).get(member)
            is_imported = inspect.ismodule(value) or not getattr(value, "__module__", name).startswith(
                "shardwell"
            )
            if hasattr(module, "__all__") or not (member.startswith("_") or is_imported):
                yield from members(f"{name}.{member}", value)


def flags(*command):
    text = run(*command, "--help").stdout
    yield from (
        " ".join(["shardwell", *command, flag]) for flag in re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.M)
    )
    yield from (" ".join(["shardwell", *command, flag]) for flag in re.findall(r"^ +(-\w),", text, re.M))
    listed = re.search(r"^Commands:\n(.*?)\n\n", text, re.M | re.S)
    for name in re.findall(r"^  (\w+)", listed[1], re.M) if listed else []:
        yield from flags(*command, name) if name != "help" else []


def variables():
    """Those that stand for no flag."""
    for folder in ("actors/src", "cli/src", "transport/src", "python/src", "python/shardwell"):
        for file in (file for file in (SOURCE / folder).rglob("*") if file.suffix in (".rs", ".py")):
            if not file.name.endswith("tests.rs"):
                yield from re.findall(r'"(SHARDWELL_(?!TEST)[A-Z_]+)"', file.read_text())


def served():
    """The routes that answer, and the metrics with their types and labels."""
    sources = "".join(file.read_text() for file in (SOURCE / "cli/src/http").rglob("*.rs"))
    node, metadata = free_addresses(2)
    master_flags = ["--engine-metadata", metadata]
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, master_flags=master_flags) as cluster:
        cluster.start_node("a", "1MiB", "--http", node, "--disk", Path(folder, "disk"))
        wait_for(lambda: fetch(node, "/readyz")[0] == 200, "the node is ready")
        assert run("quota", "team", "1MiB", "--masters", cluster.masters).returncode == 0
        sites = {"master": cluster.http[cluster.masters], "node": node, "metadata": metadata}
        for site, address in sites.items():
            for route in set(re.findall(r'\.route\(\s*"([^"]+)"', sources)):
                # A route that lacks its arguments may answer 404 too, but it says why.
                if tuple(fetch(address, route)[:2]) != (404, ""):
                    yield f"{site} serves {route}"
            metrics = fetch(address, "/metrics")[1]
            yield from (
                f"{site} has {kind} {name}" for name, kind in re.findall(r"# TYPE (\S+) (\S+)", metrics)
            )
            for name, labels in re.findall(r"^(\w+){(.*)}", metrics, re.M):
                yield from (f"{site} labels {name} by {label}" for label in re.findall(r'(\w+)="', labels))


SURFACES = {"python": python_names, "flags": flags, "variables": variables, "http": served}


@pytest.mark.parametrize("surface", SURFACES)
def test_nothing_that_was_released_is_gone(surface):
    recorded = set((RECORDED / f"{surface}.txt").read_text().splitlines())
    assert recorded and sorted(recorded - set(SURFACES[surface]())) == []


if __name__ == "__main__":
    for surface, names in SURFACES.items():
        file = RECORDED / f"{surface}.txt"
        earlier = file.read_text().splitlines() if file.exists() else []
        file.write_text("".join(f"{line}\n" for line in sorted({*earlier, *names()})))
