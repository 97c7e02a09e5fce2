"""Hosts with addresses of their own, in network namespaces."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess


def are_available():
    return (
        shutil.which("ip")
        and not subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode
    )


class Network:
    """One namespace for each host, joined by a bridge in another. Nothing leads out of it."""

    def __init__(self, stack, hosts_file):
        self.stack, self.hosts_file, self.addresses = stack, hosts_file, {}
        self.numbers = itertools.count(1)
        self.create("switch")
        self.ip("switch", "link add name hub up type bridge")

    def create(self, name):
        subprocess.run(["ip", "netns", "add", self.namespace(name)], check=True)
        self.stack.callback(subprocess.run, ["ip", "netns", "delete", self.namespace(name)])

    def add(self, *hosts):
        for host in hosts:
            self.create(host)
            self.ip(
                "switch",
                f"link add to-{host} up master hub type veth peer name eth0 netns {self.namespace(host)}",
            )
            self.renumber(host)
            self.ip(host, "link set eth0 up")
            self.ip(host, "link set lo up")

    def renumber(self, host):
        self.addresses[host] = f"10.99.0.{next(self.numbers)}"
        self.ip(host, "address flush dev eth0")
        self.ip(host, f"address add {self.addresses[host]}/24 dev eth0")
        self.hosts_file.write_text("".join(f"{address} {name}\n" for name, address in self.addresses.items()))

    def namespace(self, host):
        return f"shardwell-{os.getpid()}-{host}"

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.namespace(host), *command.split()], check=True)

    def traffic(self, host):
        """The bytes that have crossed a host's link, under `rx` and `tx`."""
        command = ["ip", "-n", self.namespace(host), "-json", "-statistics", "link", "show", "eth0"]
        return {
            way: counts["bytes"]
            for way, counts in json.loads(subprocess.check_output(command))[0]["stats64"].items()
        }

    def start(self, host, *command, **options):
        named = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self.hosts_file, *command]
        # Hosts share no memory, even where this machine has the default directory for sockets.
        apart = ["env", "SHARDWELL_SOCKET_DIR=off", "ip", "netns", "exec", self.namespace(host)]
        process = subprocess.Popen([*apart, *named], **options)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    @contextlib.contextmanager
    def cut_off(self, *hosts):
        """Their links stay up, so nothing tells them or their peers. They come back with new addresses."""
        for host in hosts:
            self.ip("switch", f"link set to-{host} nomaster")
        yield
        for host in hosts:
            self.renumber(host)
            self.ip("switch", f"link set to-{host} master hub")
