"""`mooncake.engine.TransferEngine`, called as vLLM and SGLang call it."""

import importlib.metadata
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cluster import free_addresses, freeze, run, wait_for
from peer import Peer
from shardwell.compat.mooncake.engine import TransferEngine

PAGE, PAGES = 4096, 600
TARGET = """
import numpy as np
from shardwell.compat.mooncake.engine import TransferEngine
engine, memory = TransferEngine(), np.zeros((600, 4096), "uint8")
assert engine.initialize(name, server, "rdma", "") == 0
half = memory.nbytes // 2
assert engine.batch_register_memory([memory.ctypes.data, memory.ctypes.data + half], [half, half]) == 0
engine.get_rpc_port(), memory.ctypes.data
"""


def start(host="127.0.0.1"):
    engine = TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
    return engine


@pytest.fixture(params=["auto", "tcp"])
def target(request, monkeypatch):
    """A peer with its session and the address of its memory."""
    monkeypatch.setenv("SHARDWELL_TRANSPORT", request.param)
    with Peer() as peer:
        port, address = peer(TARGET, name="127.0.0.1", server="P2PHANDSHAKE")
        yield peer, f"127.0.0.1:{port}", address


def test_pages_are_written_from_ten_threads_and_read_back(target):
    (peer, session, base), engine = target, start()
    source = np.random.default_rng(0).integers(0, 256, (PAGES, PAGE), "uint8")
    order = np.random.default_rng(1).permutation(PAGES).astype("uint64")
    local, sizes = (
        source.ctypes.data + PAGE * np.arange(PAGES, dtype="uint64"),
        np.full(PAGES, PAGE, "uint64"),
    )
    assert engine.register_memory(source.ctypes.data, source.nbytes) == 0

    def write(thread):
        columns = [column[thread::10].copy() for column in (local, base + PAGE * order, sizes)]
        if thread % 2:
            return engine.batch_transfer_sync_write_arrays(session, *columns)
        return engine.batch_transfer_sync_write(session, *(column.tolist() for column in columns))

    assert set(ThreadPoolExecutor(10).map(write, range(10))) == {0}
    assert (peer("memory")[order] == source).all()
    # One range crosses from one of the peer's regions into the next, and its local side is not registered.
    copy = np.zeros_like(source)
    assert engine.transfer_sync_read(session, copy.ctypes.data, base, copy.nbytes) == 0
    assert (copy[order] == source).all()


def test_managed_buffers_and_batches_in_the_background(target):
    (peer, session, base), engine = target, start()
    buffer = engine.allocate_managed_buffer(100)
    assert engine.write_bytes_to_buffer(buffer, b"hello world", 11) == 0
    assert engine.get_first_buffer_address(session) == base
    batches = [engine.batch_transfer_async_write(session, [buffer], [base + at], [5]) for at in (0, 5)]
    assert all(batches) and engine.get_batch_transfer_status(batches) == 0
    assert engine.get_batch_transfer_status(batches) == -1
    batch = engine.transfer_submit_write(session, buffer + 5, base + 10, 6)
    assert wait_for(lambda: engine.transfer_check_status(batch), "it has ended") == 1
    batch = engine.batch_transfer_async_read(session, [buffer], [base], [16])
    assert engine.get_batch_transfer_status([batch]) == 0
    assert (
        engine.read_bytes_from_buffer(buffer, 16) == b"hellohello world" == peer("memory[0, :16].tobytes()")
    )
    assert [engine.free_managed_buffer(buffer, 100) for _ in range(2)] == [0, -1]


def test_only_what_a_peer_has_registered_now_is_reached(target, caplog):
    (peer, session, base), engine = target, start()
    buffer, end = engine.allocate_managed_buffer(2), base + PAGES * PAGE
    engine.write_bytes_to_buffer(buffer, b"ab", 2)
    assert engine.transfer_sync_write(session, buffer, base, 1) == 0
    assert engine.transfer_sync_write(session, buffer, end - 1, 2) == -1
    assert f"has not registered {end:#x}" in caplog.text
    assert peer("engine.unregister_memory(memory.ctypes.data)") == 0
    assert engine.transfer_sync_write(session, buffer, base + 1, 1) == -1
    assert peer("engine.register_memory(memory.ctypes.data, 10)") == 0
    assert engine.transfer_sync_write(session, buffer + 1, base + 2, 1) == 0
    assert peer("memory[0, :3].tobytes(), np.count_nonzero(memory)") == (b"a\0b", 2)
    assert engine.send_probe(session) == 0
    peer.kill()
    assert engine.send_probe(session) == engine.transfer_sync_write(session, buffer, base, 1) == -1


def test_a_transfer_ends_when_its_own_range_is_unregistered(target):
    (peer, session, base), engine, memory = target, start(), np.ones(PAGE, "uint8")
    assert engine.transfer_sync_read(session, engine.allocate_managed_buffer(1), base, 1) == 0
    assert engine.register_memory(memory.ctypes.data, PAGE) == 0
    freeze(peer.process)
    batch = engine.batch_transfer_async_read(session, [memory.ctypes.data], [base], [PAGE])
    assert engine.unregister_memory(memory.ctypes.data) == 0
    peer.process.send_signal(signal.SIGCONT)
    assert engine.get_batch_transfer_status([batch]) == -1 and memory.all()


def test_failures_have_mooncakes_codes(monkeypatch):
    engine, memory = start(), np.zeros(100, "uint8")
    address, session = memory.ctypes.data, f"127.0.0.1:{engine.get_rpc_port()}"
    assert engine.register_memory(address + 10, 10) == 0
    assert engine.batch_register_memory([address + 15, address + 30], [10, 10]) == -7
    assert engine.batch_unregister_memory([address + 10, address + 30]) == 0
    assert engine.register_memory(address, 0) == engine.register_memory(0, 1) == -1
    assert engine.unregister_memory(address) == engine.batch_register_memory([address], []) == -1
    assert engine.batch_transfer_sync_write(session, [address], [address], [1, 2]) == -1
    assert engine.batch_transfer_async_write("nowhere", [address], [address], [1]) == 0
    assert engine.batch_transfer_sync_write(session, [], [], []) == 0
    assert TransferEngine().send_probe(session) == -1
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "nvlink", "") == -1
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "soon")
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1


def test_with_a_metadata_server_an_engine_is_found_by_its_name():
    name, server = free_addresses(2)
    with Peer() as peer:
        _, address = peer(TARGET, name=name, server=f"http://{server}/metadata")
        engine, byte = start(), np.ones(1, "uint8")
        assert engine.get_first_buffer_address(name) == address
        assert engine.transfer_sync_write(name, byte.ctypes.data, address, 1) == 0
        # Its successor may have its memory at the same address.
        peer("engine = TransferEngine()")
        assert peer(
            "engine.initialize(name, server, 'tcp', ''), engine.register_memory(memory.ctypes.data, 9)"
        ) == (0, 0)
        assert engine.transfer_sync_write(name, byte.ctypes.data, address + 1, 1) == 0
        assert peer("memory[0, :3].tolist()") == [1, 1, 0]


def test_without_a_token_engines_stay_on_loopback_and_still_find_each_other():
    name = socket.gethostname()
    try:
        socket.create_server((name, 0)).close()
    except OSError:
        pytest.skip("this host's name is not one of its addresses")
    first, second = start(name), start(name)
    assert first.send_probe(f"{name}:{second.get_rpc_port()}") == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", second.get_rpc_port()))


@pytest.mark.parametrize(
    ("is_installed", "flags", "is_ours"),
    [(False, [], True), (True, [], False), (True, ["--replace-engine"], True)],
)
def test_an_installed_mooncake_keeps_its_engine_unless_ours_is_asked_for(
    tmp_path, monkeypatch, is_installed, flags, is_ours
):
    if not is_installed and "mooncake" in importlib.metadata.packages_distributions():
        pytest.skip("the real Mooncake is installed")
    if is_installed:
        (tmp_path / "mooncake").mkdir()
        (tmp_path / "mooncake/__init__.py").touch()
        (tmp_path / "mooncake/engine.py").write_text("class TransferEngine: pass")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = "from mooncake.engine import TransferEngine as T; print('shardwell' in T.__module__)"
    assert run("run", *flags, "--", sys.executable, "-c", script).stdout.strip() == str(is_ours)
