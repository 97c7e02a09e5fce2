"""Fails if the Rust client has lost or changed anything that `golden/api/rust.txt` records of a release.

It reads rustdoc's pages, which also show what the crate re-exports. `--print` lists today's API.
"""

import html
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECTION = re.compile(r'<h2 id="([\w-]+)')
SIGNATURE = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
FIELD = re.compile(r'id="(structfield|variant\.\w+\.field)\.\w+".*?<code>(.*?)</code>', re.DOTALL)
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
AUTO_TRAIT = re.compile(r" (Send|Sync|Unpin|UnwindSafe|RefUnwindSafe) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a href=\"#\" class=\"tooltip\".*?</a>", "", markup)
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup.replace("<div", " <div"))).split())


def facts(page: str) -> Iterator[str]:
    """What a program may rely on about one item."""
    top, *sections = SECTION.split(page)
    for declaration in map(plain, DECLARATION.findall(top)):
        # A new field or variant breaks programs, unless the type was open to it.
        is_open = "non_exhaustive" in declaration or "private fields" in declaration
        yield re.split(r" ?[{(]", declaration)[0] if is_open else declaration
    for name, section in zip(sections[::2], sections[1::2], strict=True):
        signatures = [(level, plain(text)) for level, text in SIGNATURE.findall(section)]
        yield from (plain(field) for _, field in FIELD.findall(section))
        if name in ("implementations", "variants"):
            yield from (text for _, text in signatures if not text.startswith("impl"))
        elif name == "trait-implementations":
            yield from (text for level, text in signatures if level == "3")
        elif name == "synthetic-implementations":
            yield from (text for _, text in signatures if AUTO_TRAIT.search(text))


def api(tree: Path) -> set[str]:
    target = ROOT / "target"
    subprocess.run(["cargo", "clean", "--quiet", "--doc", "--target-dir", target], cwd=tree, check=True)
    build = [
        "cargo",
        "doc",
        "--quiet",
        "--locked",
        "--no-deps",
        "--package",
        "shardwell",
        "--target-dir",
        target,
    ]
    subprocess.run(build, cwd=tree, check=True)
    pages = target / "doc/shardwell"
    return {
        "::".join([*page.relative_to(pages).parent.parts, page.stem.split(".")[1]]) + f": {fact}"
        for page in pages.rglob("*.*.html")
        for fact in facts(page.read_text())
    }


if __name__ == "__main__":
    current = api(Path.cwd())
    if sys.argv[1:] == ["--print"]:
        print(*sorted(current), sep="\n")
    elif lost := sorted(set((ROOT / "golden/api/rust.txt").read_text().splitlines()) - current):
        sys.exit("\n".join(["The Rust client no longer has:", *lost]))
