"""Makes the working tree's package importable by this Python, with its program and entry points."""

import os
import shutil
import site
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = Path(site.getsitepackages()[0])
    (packages / "shardwell.pth").write_text(f"{ROOT / 'python'}\n")

    for installed in packages.glob("shardwell-*.dist-info"):
        shutil.rmtree(installed)
    metadata = packages / "shardwell-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: shardwell\nVersion: 0\n")
    groups = [
        "\n".join([f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())])
        for group, entries in project["entry-points"].items()
    ]
    (metadata / "entry_points.txt").write_text("\n".join([*groups, ""]))

    program = Path(sys.executable).with_name("shardwell")
    program.write_text(f"#!{sys.executable}\nfrom shardwell.__main__ import main\nmain()\n")
    program.chmod(0o755)

    # `make install` replaces this link through pip, which refuses without a list of the files.
    record = metadata / "RECORD"
    files = [packages / "shardwell.pth", program, *metadata.iterdir(), record]
    record.write_text("".join(f"{os.path.relpath(file, packages)},,\n" for file in files))


if __name__ == "__main__":
    main()
