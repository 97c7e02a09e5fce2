"""Two vLLM servers on one cluster: the second answers a long prompt from the KV that the first has computed.

Usage: share_kv_in_vllm.py MODEL [flags of `vllm serve` ...]
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from local_cluster import cluster

CONNECTOR = '{"kv_connector": "ShardwellConnector", "kv_role": "kv_both"}'
LEDGER = "".join(f"Crate {number} holds {number * 7 % 50} apples. " for number in range(100))
PROMPT = f"{LEDGER}\nQuestion: What do the crates hold?\nAnswer:"


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log

    def fetch(self, path: str, body: Any = None) -> str:
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as reply:
            return str(reply.read().decode())

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(urllib.error.URLError):
                self.fetch("/health")
                return
            time.sleep(0.5)
        sys.exit(f"vLLM did not start:\n{self.log.read_text()}")

    def count(self, name: str) -> float:
        lines = self.fetch("/metrics").splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"vllm:shardwell_{name}_total")
        )

    def answer(self, name: str) -> str:
        began = time.monotonic()
        reply = json.loads(
            self.fetch("/v1/completions", {"prompt": PROMPT, "max_tokens": 4, "temperature": 0})
        )
        took, usage, text = time.monotonic() - began, reply["usage"], reply["choices"][0]["text"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        print(f"{name} server: {cached} of {usage['prompt_tokens']} tokens cached, {took:.2f} s, {text!r}")
        return str(text)


@contextlib.contextmanager
def server(masters: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        str(Path(sys.executable).with_name("vllm")),
        "serve",
        sys.argv[1],
        "--kv-transfer-config",
        CONNECTOR,
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
    # Both servers fit one GPU.
    command += ["--max-model-len", "2048", "--max-num-seqs", "8", "--gpu-memory-utilization", "0.2"]
    command += ["--kv-cache-memory-bytes", str(512 << 20), *sys.argv[2:]]
    environment = os.environ | {
        "SHARDWELL_MASTERS": masters,
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0) as process,
    ):
        try:
            yield Server(process, port, Path(log.name))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.environ.setdefault("SHARDWELL_LOG", "error")
    print("Starting 3 masters, 2 nodes and 2 vLLM servers.", flush=True)
    with (
        cluster(512 << 20) as masters,
        server(",".join(masters)) as first,
        server(",".join(masters)) as second,
    ):
        first.wait_until_ready()
        second.wait_until_ready()
        computed = first.answer("First")
        while not first.count("saves"):
            time.sleep(0.1)
        restored = second.answer("Second")
        if not (loaded := second.count("loaded_bytes")) or restored != computed:
            sys.exit("The second server did not give the first one's answer from its KV.")
        print(f"The second server loaded {loaded / 2**20:.0f} MiB of KV, and gave the same answer.")


if __name__ == "__main__":
    main()
