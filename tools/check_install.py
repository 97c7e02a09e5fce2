"""Installs each argument into an empty environment, and runs the README's example and `shardwell up`."""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

EXAMPLE = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL
)[0]
CLIENT = """
import importlib.resources, importlib.util, shardwell
with shardwell.connect() as store:
    assert store.put("key", b"value", replicas=2) and store.get("key") == b"value"
assert not importlib.util.find_spec("torch")
for name in "py.typed", "_native.pyi", "THIRD-PARTY-NOTICES.txt":
    assert (importlib.resources.files("shardwell") / name).is_file(), name
"""


def check(source: str, folder: Path) -> None:
    venv.create(folder, with_pip=True)
    python, program = folder / "bin/python", folder / "bin/shardwell"
    subprocess.run([python, "-m", "pip", "install", "--quiet", source], check=True)
    subprocess.run([python, "-I", "-c", EXAMPLE], check=True)
    with subprocess.Popen(
        [program, "up", "--port", "0", "--memory", "8MiB"], stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            assert up.stdout
            masters = {"SHARDWELL_MASTERS": up.stdout.readline().strip().partition("=")[2]}
            subprocess.run([python, "-I", "-c", CLIENT], env=os.environ | masters, check=True)
            subprocess.run([program, "doctor"], env=os.environ | masters, check=True)
        finally:
            up.terminate()
    assert up.returncode == 0


for argument in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as temporary:
        check(argument, Path(temporary))
    print(f"{argument} works")
