"""Kubernetes' own API server and etcd, on loopback. No controller or kubelet runs, so no pod does."""

import contextlib
import json
import secrets
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request

from cluster import free_addresses, wait_for


def is_available():
    is_installed = all(map(shutil.which, ["helm", "etcd", "kube-apiserver"]))
    return is_installed and not subprocess.check_output(["helm", "version", "--short"]).startswith(b"v3.")


class ApiServer:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.token, self.processes = stack, folder, secrets.token_hex(), []
        store, peer, address = free_addresses(3)
        self.url, self.certificate = f"https://{address}", folder / "apiserver.crt"
        self.start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=f"http://{store}",
            advertise_client_urls=f"http://{store}",
            listen_peer_urls=f"http://{peer}",
        )
        key, users = folder / "accounts.key", folder / "users.csv"
        subprocess.run(["openssl", "ecparam", "-genkey", "-name", "prime256v1", "-out", key], check=True)
        users.write_text(f"{self.token},test,1,system:masters\n")
        self.start(
            "kube-apiserver",
            etcd_servers=f"http://{store}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=address.split(":")[1],
            cert_dir=folder,
            token_auth_file=users,
            authorization_mode="RBAC",
            allow_privileged="true",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer=self.url,
            service_cluster_ip_range="10.96.0.0/24",
            # The first refuses a loopback address, and the second would keep deleted claims for a controller.
            endpoint_reconciler_type="none",
            disable_admission_plugins="StorageObjectInUseProtection",
        )
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        wait_for(self.is_ready, "the API server is ready", 150)

    def start(self, program, **flags):
        command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        with (self.folder / f"{program}.log").open("w") as log:
            self.processes.append(self.stack.enter_context(subprocess.Popen(command, stderr=log)))
        self.stack.callback(self.processes[-1].kill)

    def is_ready(self):
        assert all(process.poll() is None for process in self.processes), f"see the logs in {self.folder}"
        with contextlib.suppress(OSError, RefusedError):
            return self.call("GET", "/readyz") == "ok"

    def call(self, method, path, body=None, query=""):
        """Unknown and repeated fields are refused."""
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        url, data = f"{self.url}{path}?fieldValidation=Strict&{query}", body and json.dumps(body).encode()
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
        try:
            with opener.open(urllib.request.Request(url, data, headers, method=method)) as answer:
                is_json = answer.headers.get_content_type() == "application/json"
                return json.load(answer) if is_json else answer.read().decode()
        except urllib.error.HTTPError as error:
            raise RefusedError(error.read().decode()) from None


class RefusedError(Exception):
    pass


class Namespace:
    def __init__(self, server, name):
        self.server, self.name = server, name
        server.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self.create({"kind": "ServiceAccount", "metadata": {"name": "default"}})

    def path(self, kind, name=None):
        groups = {"StatefulSet": "apis/apps", "DaemonSet": "apis/apps", "PodDisruptionBudget": "apis/policy"}
        collection = f"/{groups.get(kind, 'api')}/v1/namespaces/{self.name}/{kind.lower()}s"
        return f"{collection}/{name}" if name else collection

    def create(self, item, dry_run=False):
        return self.server.call("POST", self.path(item["kind"]), item, "dryRun=All" if dry_run else "")

    def get(self, kind, name):
        return self.server.call("GET", self.path(kind, name))

    def delete(self, kind, name):
        self.server.call("DELETE", self.path(kind, name))

    def helm(self, *arguments):
        command = ["helm", *arguments, f"--kubeconfig={self.server.kubeconfig}", f"--namespace={self.name}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RefusedError(result.stderr)
        return result.stdout
