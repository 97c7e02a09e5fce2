"""Talks to servers without Shardwell's own client."""

import contextlib
import socket
import struct
import urllib.error
import urllib.request

import blake3
from prometheus_client.parser import text_string_to_metric_families

MASTER, RAFT, NODE, DATA, RDMA, SEGMENT = range(1, 7)


def hello(service, versions=(1, 1), nonce=b""):
    return b"SHRDWELL" + struct.pack("<HHB?", *versions, service, bool(nonce)) + nonce


def dial(address):
    """An address that starts with a zero byte is a Unix socket's."""
    if not address.startswith("\0"):
        host, port = address.split(":")
        return socket.create_connection((host, int(port)), timeout=30)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.settimeout(30)
    return connection


def receive(connection, most=1 << 20):
    """That many bytes, or all that a server says until it closes the connection."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while len(received) < most and (chunk := connection.recv(most - len(received))):
            received += chunk
    return received


def answer(connection, message):
    with contextlib.suppress(ConnectionError):
        connection.sendall(message)
    return receive(connection)


def answer_to(address, message):
    with dial(address) as connection:
        return answer(connection, message)


def prove(connection, service, token):
    """Makes the handshake, and says whether the server answered with the proof of this token."""
    transcript = hello(service, nonce=b"n" * 32)
    connection.sendall(transcript)
    transcript += receive(connection, len(transcript))

    def proof(side):
        key = blake3.blake3(token.encode(), derive_key_context=f"shardwell handshake 1 {side}").digest()
        return blake3.blake3(transcript, key=key).digest()

    connection.sendall(proof("dialler"))
    return receive(connection, 32) == proof("server")


def fetch(address, path, method="GET", body=None, headers=()):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://{address}{path}", body, dict(headers), method=method)
    try:
        with opener.open(request) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None


def samples(address):
    _, text = fetch(address, "/metrics") or (None, "")
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(address):
    """Values by the metric's name, without its prefix, and its labels' values."""
    labels = lambda sample: (value for name, value in sample.labels.items() if name != "id")  # noqa: E731
    return {(s.name.removeprefix("shardwell_"), *labels(s)): s.value for s in samples(address)}
