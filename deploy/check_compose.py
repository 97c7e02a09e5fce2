"""Starts compose.yaml on a closed network, and reads replicated keys while it is cut and restarted.

It needs Docker and the image that SHARDWELL_IMAGE names, by default `shardwell`.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

PROJECT = f"shardwell-check-{os.getpid()}"
NETWORK = f"{PROJECT}_default"
MASTERS, NODES = ["m1", "m2", "m3"], ["n1", "n2", "n3"]
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]

# For each line of input it prints counts and the cluster's state. It ends with its input, or in 15 min.
LOAD = """
import json, random, signal, sys, threading, shardwell
signal.alarm(900)
store, keys = shardwell.connect(), [f"key/{i}" for i in range(200)]
counts, failures = {"reads": 0, "writes": 0}, []
value = lambda key: key.encode() * 10_000
store.batch_put(keys, map(value, keys), replicas=2, pin="hard")

def read(key):
    assert store.get(key) == value(key), "wrong bytes"

def repeat(kind, call):
    while True:
        try:
            call(random.choice(keys))
            counts[kind] += 1
        except Exception as error:
            failures.append(f"{kind}: {error!r}")

write = lambda key: store.upsert(key, value(key), replicas=2, pin="hard")
for work in ("reads", read), ("writes", write):
    threading.Thread(target=repeat, args=work, daemon=True).start()
for _ in sys.stdin:
    copies = min(len(stat.parts[0].replicas) if stat else 0 for stat in store.batch_stat(keys))
    print(json.dumps(store.status() | counts | {"copies": copies, "failures": failures[:9]}), flush=True)
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_for(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.3)


def check(compose, stack):
    def inspect(service, field):
        return run("docker", "inspect", "--format", field, run(*compose, "ps", "-q", service))

    def address(service):
        return inspect(service, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}")

    def await_health(service):
        wait_for(lambda: inspect(service, "{{.State.Health.Status}}") == "healthy", f"{service} is ready")

    def ask():
        print(file=load.stdin, flush=True)
        state = json.loads(load.stdout.readline())
        assert not state["failures"], state["failures"]
        return state

    def settle(step, nodes=3):
        before = ask()

        def settled():
            state = ask()
            busy = all(state[kind] > before[kind] + 20 for kind in ("reads", "writes"))
            return (
                busy and state["copies"] == 2 and [n["state"] for n in state["nodes"]] == ["serving"] * nodes
            )

        wait_for(settled, f"the cluster settles after: {step}")
        print("{step}: {reads} reads and {writes} writes so far, none failed".format(step=step, **ask()))

    run(*compose, "up", "--detach", "--no-build")
    for service in MASTERS + NODES:
        await_health(service)
    command = [*compose, "run", "--rm", "-T", "--entrypoint", "python3", "client", "-c", LOAD]
    load = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    settle("started")

    leader = ask()["leader"].split(":")[0]
    cut = {service: (run(*compose, "ps", "-q", service), address(service)) for service in (leader, "n1")}
    for container, _ in cut.values():
        run("docker", "network", "disconnect", NETWORK, container)
    settle(f"{leader}, the leader, and n1 cut off", nodes=2)
    # The lowest free address is given first, so they swap theirs.
    for service, (container, _) in reversed(cut.items()):
        run("docker", "network", "connect", "--alias", service, NETWORK, container)
    assert address(leader) != cut[leader][1]
    await_health(leader)
    settle("both back, at other addresses")

    for service in MASTERS + NODES:
        run(*compose, "up", "--detach", "--no-build", "--no-deps", "--force-recreate", service)
        await_health(service)
        settle(f"{service} restarted")


def main():
    os.environ.update(SHARDWELL_TOKEN=secrets.token_hex(32), SHARDWELL_MEMORY="128MiB")
    with contextlib.ExitStack() as stack:
        override = Path(stack.enter_context(tempfile.TemporaryDirectory()), "closed.yaml")
        override.write_text("services: {}\nnetworks: {default: {internal: true}}\n")
        compose = [*COMPOSE, "-p", PROJECT, "-f", Path(__file__).with_name("compose.yaml"), "-f", override]
        stack.callback(run, *compose, "down", "--volumes", "--remove-orphans", "--timeout", "1")
        check(compose, stack)
    print("No read or write failed.")


if __name__ == "__main__":
    main()
