"""Enough of Kubernetes' API server for a chart's `lookup`."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_KINDS = {
    "v1": ["Secret", "Service", "PersistentVolumeClaim"],
    "apps/v1": ["StatefulSet", "DaemonSet"],
    "policy/v1": ["PodDisruptionBudget"],
}
_UPGRADE = ["--dry-run=server", "--is-upgrade", "--disable-openapi-validation"]


def _routes(objects):
    groups = [{"groupVersion": name, "version": "v1"} for name in _KINDS if "/" in name]
    routes = {
        "/version": {"major": "1", "minor": "30", "gitVersion": "v1.30.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": [{"name": g["groupVersion"].split("/")[0], "versions": [g]} for g in groups]},
    }
    for version, kinds in _KINDS.items():
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        resources = [{"name": f"{kind.lower()}s", "kind": kind, "namespaced": True} for kind in kinds]
        routes[root] = {"groupVersion": version, "resources": resources}
        for (kind, name), body in objects.items():
            if kind in kinds:
                head = {"apiVersion": version, "kind": kind, "metadata": {"name": name}}
                routes[f"{root}/namespaces/default/{kind.lower()}s/{name}"] = head | body
    return routes


@contextlib.contextmanager
def api_server(folder):
    """Yields the flags that make `helm template` ask it, and its objects by kind and name."""
    objects = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            found = _routes(objects).get(self.path.partition("?")[0])
            self.send_response(200 if found else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(found or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        config = {
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": "default"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever).start()
        try:
            yield (
                [*_UPGRADE, f"--kubeconfig={folder / 'kubeconfig'}", "--namespace=default"],
                objects,
            )
        finally:
            server.shutdown()
