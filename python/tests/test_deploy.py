"""The files in deploy/ say what the program understands. `make test-compose` runs the Compose cluster."""

import contextlib
import os
import re
import runpy
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

import kubernetes_api
from cluster import free_addresses, run
from kubernetes_api import RefusedError

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/shardwell"
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")
VARIANTS = [
    [],
    ["node.rdma.resource=rdma/shared", "node.diskPath=/ssd", "master.settings.max-keys=20000000"],
    ["node.rdma.privileged=true", "node.settings.grace=5m"],
    ["node.memoryPath=/dev/hugepages/kv", "node.resources.limits.hugepages-2Mi=9Gi"],
    ["node.socketPath=", "node.hostNetwork=false"],
]


def assert_understood(arguments, environment=None):
    """The token file is read once all settings have been parsed, and before anything listens."""
    result = run(*arguments, "--token-file", "/absent", env=environment)
    assert result.returncode == 1 and "cannot use the token file" in result.stderr, result.stderr


def render(*values):
    command = ["helm", "template", "kv", CHART, *(f"--set={value}" for value in values)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {item["kind"]: item for item in yaml.safe_load_all(output) if item}


def refusal(*values):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        render(*values)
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
        "node.memoryPath=/mnt/kv",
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


@pytest.mark.skipif(not kubernetes_api.is_available(), reason="needs Helm 4, etcd and kube-apiserver")
def test_the_chart_against_an_api_server(tmp_path):
    """One test, since each worker of a parallel run would start a server of its own."""
    with contextlib.ExitStack() as stack:
        server = kubernetes_api.ApiServer(stack, tmp_path)
        check_strict_validation(kubernetes_api.Namespace(server, "strict"))
        check_upgrades_keep_the_token(kubernetes_api.Namespace(server, "upgrades"))
        check_masters_are_added_and_never_dropped(kubernetes_api.Namespace(server, "masters"))
        check_the_manuals_engine_pod(kubernetes_api.Namespace(server, "engines"))


def upgrade(namespace, *values, flags=()):
    return namespace.helm(
        "upgrade", "--install", "--reset-values", "kv", CHART, *flags, *(f"--set={value}" for value in values)
    )


def pod_of(workload):
    """What its controller would make. The server checks a pod more closely than a template."""
    template, claims = workload["spec"]["template"], workload["spec"].get("volumeClaimTemplates", [])
    names = [claim["metadata"]["name"] for claim in claims]
    claimed = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in names]
    spec = template["spec"] | {"volumes": (template["spec"].get("volumes") or []) + claimed}
    return {"kind": "Pod", "metadata": template["metadata"] | {"name": "pod"}, "spec": spec}


def check_strict_validation(namespace):
    for values in VARIANTS:
        for item in render(*values).values():
            namespace.create(item, dry_run=True)
            if "template" in item.get("spec", {}):
                namespace.create(pod_of(item), dry_run=True)
    misspelt = render()["DaemonSet"]
    misspelt["spec"]["template"]["spec"]["hostnetwork"] = True
    with pytest.raises(RefusedError, match="unknown field"):
        namespace.create(misspelt, dry_run=True)


def check_upgrades_keep_the_token(namespace):
    assert "mounted read-only at /run/shardwell" in upgrade(namespace)
    token = namespace.get("Secret", "kv-shardwell")["data"]["token"]
    for generation, values in enumerate([*VARIANTS[1:], []], 2):
        upgrade(namespace, *values)
        assert namespace.get("DaemonSet", "kv-shardwell-node")["metadata"]["generation"] == generation
        assert namespace.get("Secret", "kv-shardwell")["data"]["token"] == token


def check_masters_are_added_and_never_dropped(namespace):
    def replicas(count, *flags):
        upgrade(namespace, f"master.replicas={count}", flags=flags)
        return namespace.get("StatefulSet", "kv-shardwell-master")["spec"]["replicas"]

    assert (replicas(1), replicas(3)) == (1, 3)
    with pytest.raises(RefusedError, match="members remove"):
        replicas(1)
    masters = namespace.get("StatefulSet", "kv-shardwell-master")["spec"]
    assert masters["replicas"] == 3
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "data-kv-shardwell-master-1"}}
    namespace.create(claim | {"spec": masters["volumeClaimTemplates"][0]["spec"]})
    # The manual's steps follow.
    scale = namespace.path("StatefulSet", "kv-shardwell-master/scale")
    namespace.server.call("PATCH", scale, {"spec": {"replicas": 1}})
    with pytest.raises(RefusedError, match="members remove"):
        replicas(1)
    namespace.delete(claim["kind"], claim["metadata"]["name"])
    assert replicas(1) == 1
    with pytest.raises(RefusedError, match="conflict"):
        replicas(5)
    assert replicas(5, "--force-conflicts") == 5


def check_the_manuals_engine_pod(namespace):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    upgrade(namespace)
    engine = namespace.create(yaml.safe_load(text))["spec"]
    node = namespace.get("DaemonSet", "kv-shardwell-node")
    theirs, ours = variables_of({"spec": {"template": {"spec": engine}}}), variables_of(node)
    assert theirs.keys() == {f"SHARDWELL_{name}" for name in ("MASTERS", "TOKEN", "TLS", "DOMAIN")}
    ours["SHARDWELL_MASTERS"] = ours["SHARDWELL_MASTERS"].replace(f".{namespace.name}.svc.cluster.local", "")
    assert theirs.items() <= ours.items()
    assert (
        host_paths(engine)
        == host_paths(node["spec"]["template"]["spec"])
        == {"/run/shardwell": "/run/shardwell"}
    )


def host_paths(pod):
    """By where its container has them."""
    paths = {volume["name"]: volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume}
    mounts = pod["containers"][0]["volumeMounts"]
    return {mount["mountPath"]: paths[mount["name"]] for mount in mounts if mount["name"] in paths}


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
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, as the node's container has at first")
def test_a_node_with_rdma_gets_a_device_and_keeps_only_the_right_to_lock_memory():
    [node] = render("node.rdma.resource=rdma/shared")["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert node["resources"] == {"limits": {"rdma/shared": 1}, "requests": {"cpu": "2", "memory": "9Gi"}}
    granted = "".join(f",+{name.lower()}" for name in node["securityContext"]["capabilities"]["add"])
    container = ["setpriv", "--no-new-privs", f"--bounding-set=-all{granted}"]
    *command, program = node["command"]
    status = subprocess.check_output([*container, *command, "cat", "/proc/self/status"], text=True)
    assert program == "shardwell" and "Uid:" + "\t10051" * 4 in status
    assert f"CapPrm:\t{1 << 14:016x}\nCapEff:\t{1 << 14:016x}" in status


@needs_helm
def test_a_nodes_memory_is_kept_on_its_host_only_if_that_is_asked_for():
    assert "SHARDWELL_MEMORY_DIR" not in variables_of(render()["DaemonSet"])
    nodes = render("node.memoryPath=/mnt/kv")["DaemonSet"]
    pod, directory = nodes["spec"]["template"]["spec"], variables_of(nodes)["SHARDWELL_MEMORY_DIR"]
    assert host_paths(pod)[directory] == "/mnt/kv"
    assert pod["initContainers"][0]["command"] == ["chown", "10051", directory, "/run/shardwell"]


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


def test_the_config_files_optional_setting_is_understood(tmp_path):
    text, count = re.subn(r"# (memory-dir = )", r"\1", (ROOT / "deploy/systemd/shardwell.toml").read_text())
    (tmp_path / "shardwell.toml").write_text(text)
    assert count == 1
    assert_understood(["node", "--config", tmp_path / "shardwell.toml"])


def test_the_licence_check_reads_expressions():
    is_allowed = runpy.run_path(ROOT / "tools/licences.py")["is_allowed"]
    assert all(map(is_allowed, ["MIT/GPL-2.0", "(GPL-2.0 OR MIT) AND ISC", "Apache-2.0 WITH LLVM-exception"]))
    assert not any(map(is_allowed, ["", "GPL-3.0", "MIT AND (GPL-2.0 OR SSPL-1.0)", "MIT AND GPL-2.0"]))
