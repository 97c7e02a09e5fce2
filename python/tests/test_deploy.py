"""The files in deploy/ say what the program understands. `make test-compose` runs the Compose cluster."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cluster import run

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/shardwell"
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def assert_understood(arguments, environment=None):
    """The token file is read once all settings have been parsed, and before anything listens."""
    result = run(*arguments, "--token-file", "/absent", env=environment)
    assert result.returncode == 1 and "cannot use the token file" in result.stderr, result.stderr


def render(*values):
    command = ["helm", "template", "kv", CHART, *(f"--set={value}" for value in values)]
    return {item["kind"]: item for item in yaml.safe_load_all(subprocess.check_output(command)) if item}


@needs_helm
def test_the_chart_renders_settings_that_the_program_takes():
    subprocess.run(["helm", "lint", "--strict", CHART], check=True)
    assert render().keys() == {"Secret", "Service", "StatefulSet", "DaemonSet", "PodDisruptionBudget"}
    objects = render(
        "token.existingSecret=own",
        "node.diskPath=/ssd",
        "node.settings.disk-size=1TiB",
        "master.settings.max-keys=20000000",
    )
    assert "Secret" not in objects
    for kind in "StatefulSet", "DaemonSet":
        [container] = objects[kind]["spec"]["template"]["spec"]["containers"]
        variables = {}
        for item in container["env"]:
            text = item.get("value", "kv-shardwell-master-2")
            variables[item["name"]] = re.sub(
                r"\$\((\w+)\)", lambda name, known=variables: known[name[1]], text
            )
        flags = {
            "--" + name[10:].lower().replace("_", "-") for name in variables if name.startswith("SHARDWELL_")
        }
        assert flags - set(re.findall(r"--[\w-]+", run(container["args"][0], "--help").stdout)) <= {
            "--token",
            "--masters",
        }
        assert_understood(container["args"], variables)
        assert kind == "DaemonSet" or variables["SHARDWELL_ADVERTISE"] + ":50051" in variables[
            "SHARDWELL_PEERS"
        ].split(",")
    with pytest.raises(subprocess.CalledProcessError):
        render("master.replicas=2")


@pytest.mark.parametrize("role", ["master", "node"])
def test_the_units_and_their_config_file_are_understood(role):
    folder = ROOT / "deploy/systemd"
    [command] = re.findall(r"ExecStart=\S+ (.*)", (folder / f"shardwell-{role}.service").read_text())
    assert_understood(
        command.replace("/etc/shardwell", str(folder))
        .replace("--token-file ${CREDENTIALS_DIRECTORY}/token", "")
        .split()
    )


def test_the_licence_check_reads_expressions():
    is_allowed = runpy.run_path(ROOT / "tools/licences.py")["is_allowed"]
    assert all(map(is_allowed, ["MIT/GPL-2.0", "(GPL-2.0 OR MIT) AND ISC", "Apache-2.0 WITH LLVM-exception"]))
    assert not any(map(is_allowed, ["", "GPL-3.0", "MIT AND (GPL-2.0 OR SSPL-1.0)", "MIT AND GPL-2.0"]))
