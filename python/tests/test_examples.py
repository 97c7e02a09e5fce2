import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]


def test_the_demo_reshards_a_folder(tmp_path):
    tensors = {
        "a.o_proj.weight": torch.randn(5, 7).bfloat16(),
        "b": torch.randn(2, 3, 4),
        "c": torch.randn(9),
    }
    save_file(tensors | {"step": torch.tensor(3)}, tmp_path / "model.safetensors")
    result = subprocess.run(
        [sys.executable, ROOT / "examples/reshard_model.py", tmp_path], capture_output=True, text=True
    )
    assert result.stdout.endswith("Every byte matches the file.\n"), result.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_python_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], check=True)


def test_every_planted_bug_still_has_its_place():
    bugs = runpy.run_path(ROOT / "sim-tests/plant_bugs.py")["BUGS"]
    assert len(bugs) == 5
    for file, old, _ in (edit for edits in bugs.values() for edit in edits):
        assert (ROOT / file).read_text().count(old) == 1, (file, old)
