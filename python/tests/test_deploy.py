"""The files in deploy/ say what the program understands. `make test-compose` runs the Compose cluster."""

import re
import runpy
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from cluster import free_addresses, run
from kubernetes_api import api_server

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/shardwell"
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def assert_understood(arguments, environment=None):
    """The token file is read once all settings have been parsed, and before anything listens."""
    result = run(*arguments, "--token-file", "/absent", env=environment)
    assert result.returncode == 1 and "cannot use the token file" in result.stderr, result.stderr


def render(*values, flags=()):
    command = ["helm", "template", "kv", CHART, *flags, *(f"--set={value}" for value in values)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {item["kind"]: item for item in yaml.safe_load_all(output) if item}


def refusal(*values, flags=()):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        render(*values, flags=flags)
    return failure.value.stderr


def variables_of(workload):
    [container] = workload["spec"]["template"]["spec"]["containers"]
    return {item["name"]: item.get("value") or item["valueFrom"] for item in container["env"]}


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
    assert "1, 3 or 5" in refusal("master.replicas=2")


@needs_helm
def test_an_upgrade_may_add_masters_and_refuses_to_drop_members(tmp_path):
    with api_server(tmp_path) as (flags, objects):

        def replicas(count):
            return render(f"master.replicas={count}", flags=flags)["StatefulSet"]["spec"]["replicas"]

        assert replicas(1) == 1
        objects["StatefulSet", "kv-shardwell-master"] = {"spec": {"replicas": 3}}
        assert (replicas(3), replicas(5)) == (3, 5)
        assert "members remove" in refusal("master.replicas=1", flags=flags)
        objects["StatefulSet", "kv-shardwell-master"] = {"spec": {"replicas": 1}}
        objects["PersistentVolumeClaim", "data-kv-shardwell-master-1"] = {}
        assert "members remove" in refusal("master.replicas=1", flags=flags)
        del objects["PersistentVolumeClaim", "data-kv-shardwell-master-1"]
        assert replicas(1) == 1


@needs_helm
def test_a_nodes_pod_outlasts_its_grace_and_has_its_host_as_its_domain():
    def pod(*values):
        return render(*values)["DaemonSet"]["spec"]["template"]["spec"]

    assert pod()["terminationGracePeriodSeconds"] == 60
    for grace, seconds in {"0": 0, "1500ms": 2, "5m": 300, "1.5min": 90, "1H 2 minutes3s": 3723}.items():
        assert_understood(["node", "--masters", "a:1", "--memory", "1MiB", "--grace", grace])
        assert pod(f"node.settings.grace={grace}")["terminationGracePeriodSeconds"] == seconds + 35
    assert "with a unit" in refusal("node.settings.grace=90")
    assert variables_of(render()["DaemonSet"])["SHARDWELL_DOMAIN"]["fieldRef"]["fieldPath"] == "spec.nodeName"


@needs_helm
def test_the_chart_listens_on_every_address_family():
    for kind in "StatefulSet", "DaemonSet":
        variables = variables_of(render()[kind])
        assert all(variables[name].startswith("[::]:") for name in ("SHARDWELL_LISTEN", "SHARDWELL_HTTP"))


def test_the_ipv6_wildcard_also_serves_ipv4(token, make_cluster):
    cluster, (data, http) = make_cluster(), free_addresses(2)
    listen = ["--listen", data.replace("127.0.0.1", "[::]"), "--http", http.replace("127.0.0.1", "[::]")]
    cluster.start_node("any", "1MiB", *listen, "--advertise", "127.0.0.1")
    store = cluster.connect(transport="tcp")
    assert store.put("key", b"value") and store.get("key") == b"value"
    with urllib.request.urlopen(f"http://{http}/livez") as response:
        assert response.status == 200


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
