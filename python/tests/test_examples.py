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
    assert len((result.stdout + result.stderr).splitlines()) == 6, result.stderr


def test_an_engine_follows_a_trainer(tmp_path, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sizes = {"hidden_size": 32, "intermediate_size": 45, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=255, num_hidden_layers=2, pad_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    result = subprocess.run(
        [sys.executable, ROOT / "examples/train_and_refit.py", tmp_path], capture_output=True, text=True
    )
    assert result.stdout.endswith("match the trainer's at every step.\n"), result.stderr
    assert len(set(re.findall(r"loss (\S+)", result.stdout))) == 3


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/weights.md", "docs/kv-cache.md"])
def test_the_manuals_python_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], check=True)


def test_every_planted_bug_still_has_its_place():
    bugs = runpy.run_path(ROOT / "sim-tests/plant_bugs.py")["BUGS"]
    assert len(bugs) == 27
    for file, old, _ in (edit for edits in bugs.values() for edit in edits):
        assert (ROOT / file).read_text().count(old) == 1, (file, old)
