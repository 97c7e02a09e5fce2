"""Checks the licences of the crates that go into the wheel. It also writes their notices into the package."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
NOTICES = ROOT / "python/shardwell/THIRD-PARTY-NOTICES.txt"
ALLOWED = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0", "ISC", "MIT", "MIT-0"),
    *("Unicode-3.0", "Unlicense", "Zlib"),
    # It asks that these crates' own source be available, and the notices say where that is.
    *("MPL-2.0", "MPL-2.0+"),
}
# These name a file instead of a licence. Each was read.
UNDECLARED = {("rdma-sys", "0.3.0"): "MIT"}
_NOTICE = re.compile(r"licen[cs]e|copying|copyright|notice|unlicense", re.IGNORECASE)


def is_allowed(expression: str) -> bool:
    """Takes SPDX, and the slashes of older crates. An exception only ever permits more."""

    def flat(text: str) -> bool:
        choices = re.split(r" OR |/", re.sub(r" WITH [^ /]+", "", text))
        return any(all(name.strip() in ALLOWED for name in choice.split(" AND ")) for choice in choices)

    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if flat(inner[1]) else "refused")
    return flat(expression)


def cargo(*arguments: str) -> str:
    command = ["cargo", *arguments, "--manifest-path", ROOT / "python/Cargo.toml", "--all-features"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def shipped_crates() -> list[dict[str, Any]]:
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo("metadata", "--format-version=1", "--filter-platform=host-tuple"))["packages"]
    return [
        crate for crate in packages if crate["source"] and (crate["name"], f"v{crate['version']}") in linked
    ]


def write_notices() -> None:
    """Each distinct text stands once, under the crates that have it."""
    users: dict[str, list[str]] = {}
    for crate in shipped_crates():
        licence = crate["license"] or UNDECLARED.get((crate["name"], crate["version"]), "unknown")
        title = f"{crate['name']} {crate['version']} ({licence})"
        if not is_allowed(licence):
            sys.exit(f"the licence of {title} is not allowed")
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        texts = [
            file.read_text("utf-8", "replace")
            for file in files
            if _NOTICE.match(file.name) and file.is_file()
        ]
        for text in texts or [f"Copyright its authors: {', '.join(crate['authors']) or crate['repository']}"]:
            users.setdefault(text.strip(), []).append(title)
    sections = [f"{'=' * 80}\n" + "\n".join(crates) + f"\n\n{text}\n" for text, crates in users.items()]
    heading = (
        "Shardwell's native module contains these Rust crates, unchanged. Their source is on crates.io.\n"
    )
    NOTICES.write_text("\n".join([heading, *sections]), "utf-8")


if __name__ == "__main__":
    write_notices()
