"""Fails if the files of a Rust crate import each other in a circle, or a lower layer imports a higher one.

A name counts for the file that defines it, so a re-export neither makes a circle nor hides one.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# For each folder, the folders that it must not import.
FORBIDDEN = {
    "actors/src/cluster": ["data", "client", "node", "master"],
    "actors/src/data": ["client", "node", "master"],
    "actors/src/node": ["client", "master"],
    "actors/src/master": ["client", "node", "data"],
}

NOT_CODE = re.compile(r'''//[^\n]*|r(\#+)".*?"\1|'(?:\\.|[^'\\])'|"(?:\\.|[^"\\])*"''', re.DOTALL)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([\w:{},*\s]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each name that a `use` declaration binds, with its path."""
    prefixes, path = [[]], []
    for token in re.findall(r"\w+ as \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif token in "},":
            if path:
                last, _, alias = path[-1].partition(" as ")
                whole = prefixes[-1] + path[:-1] + ([] if last == "self" else [last])
                yield alias or whole[-1], whole
            path = []
            if token == "}":
                prefixes.pop()
        else:
            path.append(token)


class Crate:
    def __init__(self, source: Path):
        self.files, self.code, self.names = {}, {}, {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
            if file.name.endswith("tests.rs") or (file.name == "main.rs" and (source / "lib.rs").exists()):
                continue
            code = UNIT_TESTS.sub("", NOT_CODE.sub("", file.read_text()))
            self.files[module], self.code[module] = file, code
            self.names[module] = [named for _, tree in USE.findall(code) for named in expand(tree)]

    def definer(self, module: Module, path: list[str]) -> Module | None:
        """The module that defines what `path` means in `module`, unless another crate does."""
        head, *rest = path
        imported = dict(self.names[module]).get(head)
        if head in ("crate", "self", "super"):
            inner = {"crate": (), "self": module, "super": module[:-1]}[head]
        elif (*module, head) in self.files:
            inner = (*module, head)
        elif imported and imported != [head] and imported[0] != head:
            return self.definer(module, imported + rest)
        elif re.search(
            rf"\b(struct|enum|trait|type|fn|const|static|macro_rules!) {head}\b", self.code[module]
        ):
            return module
        else:
            return None
        if not rest or rest == ["*"]:
            return inner
        foreign = rest[0] in dict(self.names[inner])
        return self.definer(inner, rest) or (None if foreign else inner)

    def imports(self, module: Module) -> dict[Module, str]:
        """The modules that the code of `module` uses, each with one path that leads there."""
        body = USE.sub("", self.code[module])
        paths = [path.split("::") for path in PATH.findall(body)]
        for is_public, tree in USE.findall(self.code[module]):
            used = (path for name, path in expand(tree) if not is_public or name in re.findall(r"\w+", body))
            paths.extend(used)
        found = ((self.definer(module, path), "::".join(path)) for path in paths)
        return {other: path for other, path in found if other not in (None, module)}


def complaints(source: Path) -> Iterator[str]:
    crate = Crate(source)
    graph = {module: crate.imports(module) for module in crate.files}
    name = {module: file.relative_to(ROOT) for module, file in crate.files.items()}
    for module, imports in graph.items():
        forbidden = FORBIDDEN.get(str(source.relative_to(ROOT).joinpath(*module[:1])), [])
        yield from (f"{name[module]} imports {name[it]}" for it in imports if it[:1] and it[0] in forbidden)
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
            steps = pairwise(circle)
            yield "a circle: " + ", ".join(f"{name[user]} uses {graph[user][used]}" for user, used in steps)
            del graph[circle[0]][circle[1]]


if __name__ == "__main__":
    found = [complaint for source in sorted(ROOT.glob("*/src")) for complaint in complaints(source)]
    sys.exit("\n".join(found) or None)
