"""`vllm serve`, as users run it."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_readmes_second_server_answers_from_the_kv_of_the_first():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [
        sys.executable,
        ROOT / "examples/share_kv_in_vllm.py",
        model,
        "--dtype",
        "float32",
        "--enforce-eager",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "First server: 0 of" in result.stdout and "Second server: 1024 of" in result.stdout


def test_three_servers_get_through_hits_other_weights_resets_and_outages():
    result = subprocess.run(
        [sys.executable, ROOT / "tools/engine-check", "--connector", "native"], capture_output=True, text=True
    )
    assert result.returncode == 0 and result.stdout.count("PASS") == 9, result.stdout + result.stderr
