"""Direct transfers between two processes, on every path. It needs no torch, so it runs in the RDMA lab."""

import contextlib
import gc
import os
import random
import signal
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
from cluster import freeze, wait_for
from peer import Peer
from shardwell import InvalidArgumentError, OutcomeUnknownError, StaleError, UnavailableError
from shardwell.direct import Endpoint, Plan
from test_transports import KIB, MIB, PATHS, SIZES, noise

PRELUDE = """
import random, zlib
import numpy as np
from shardwell.direct import Endpoint, Plan

def expose(size, seed=None):
    global memory, region
    data = bytes(size) if seed is None else random.Random(seed).randbytes(size)
    memory = np.frombuffer(data, "uint8").copy()
    region = endpoint.expose(memory, "write")
    return region.descriptor
"""


class Pair:
    """An endpoint here, and others in processes of their own."""

    def __init__(self, stack, path, devices):
        self.stack, self.path = stack, path
        self.options = {"transport": "auto" if path == "shm" else path, "rdma_devices": devices or "none"}
        self.endpoint = stack.enter_context(Endpoint(timeout=120, **self.options))
        self.peer = self.start_peer()

    def start_peer(self, **options):
        peer = self.stack.enter_context(Peer())
        devices = {"rdma_devices": "rxe0"} if self.path == "rdma" else {}
        peer(PRELUDE + "endpoint = Endpoint(**options)", options=self.options | devices | options)
        return peer

    def plan(self, memory, descriptor):
        return Plan().add(self.endpoint.expose(memory, "none"), descriptor)


# Between two devices, RDMA crosses a wire. Starting a process is slow in the lab, so that is the one case.
@pytest.fixture(params=[path for path in PATHS if path.id != "rxe0"])
def pair(request):
    with contextlib.ExitStack() as stack:
        yield (pair := Pair(stack, *request.param))
        used = {path for path, moved in pair.endpoint.moved()._asdict().items() if moved}
        assert used <= {pair.path}, "bytes took the wrong path"


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


def test_buffers_of_any_size_are_read_and_written(pair):
    for size in SIZES:
        memory = np.zeros(size, "uint8")
        plan = pair.plan(memory, pair.peer("expose(size, 1)", size=size))
        pair.endpoint.read(plan)
        assert (memory == noise(size, 1)).all()
        memory[:] = noise(size, 2)
        pair.endpoint.write(plan)
        assert pair.peer("zlib.crc32(memory)") == zlib.crc32(memory)
    assert getattr(pair.endpoint.moved(), pair.path) == 2 * sum(SIZES)


def test_pages_land_in_their_places_and_nowhere_else(pair):
    for page in (96, 4 * KIB, 32 * KIB):
        count = min(10_000, 5 * MIB // page)
        ours, theirs = (random.Random(seed).sample(range(count), count * 9 // 10) for seed in (1, 2))
        memory, expected = np.zeros((count, page), "uint8"), np.zeros((count, page), "uint8")
        descriptor = pair.peer("expose(size, 1)", size=memory.size)
        plan = Plan().add_pages(pair.endpoint.expose(memory), descriptor, page, ours, np.array(theirs))
        pair.endpoint.read(plan)
        remote = noise(memory.size, 1).reshape(count, page)
        expected[ours] = remote[theirs]
        assert (memory == expected).all() and plan.size == len(ours) * page
        memory += 1
        pair.endpoint.write(plan)
        remote[theirs] += 1
        assert pair.peer("zlib.crc32(memory)") == zlib.crc32(remote)


def test_strided_plans_move_what_numpy_would(pair):
    shape = (6, 40, 50, 64)
    remote = noise(6 * 40 * 50 * 64, 1).reshape(shape)
    descriptor = pair.peer("expose(size, 1)", size=remote.size)
    for seed in range(12):
        rng = random.Random(seed)
        box = tuple(slice(*sorted(rng.sample(range(extent + 1), 2))) for extent in shape)
        wanted, order = remote[box], [*rng.sample(range(3), 3), 3]
        memory = np.zeros([wanted.shape[dim] for dim in order], "uint8")
        view = memory.transpose(np.argsort(order))[:: rng.choice([1, -1])]
        plan = Plan().add(
            pair.endpoint.expose(memory),
            descriptor,
            wanted.shape[3],
            local_offset=view.ctypes.data - memory.ctypes.data,
            remote_offset=wanted.ctypes.data - remote.ctypes.data,
            repeat=[(wanted.shape[d], view.strides[d], wanted.strides[d]) for d in rng.sample(range(3), 3)],
        )
        pair.endpoint.read(plan)
        assert (view == wanted).all(), seed
        memory ^= 0xFF
        wanted ^= 0xFF
        pair.endpoint.write(plan)
        assert pair.peer("zlib.crc32(memory)") == zlib.crc32(remote), seed


def test_threads_and_background_transfers_share_an_endpoint_and_one_plan_reaches_several_peers(pair):
    peers = [pair.peer, pair.start_peer()]
    descriptors = [peer("expose(1 << 18, seed)", seed=seed) for seed, peer in enumerate(peers)]

    def start(_):
        memory, plan = np.zeros((2, 1 << 18), "uint8"), Plan()
        for row, descriptor in zip(memory, descriptors, strict=True):
            plan.add(pair.endpoint.expose(row, "none"), descriptor)
        return memory, pair.endpoint.start_read(plan)

    expected = np.stack([noise(1 << 18, seed) for seed in range(2)])
    for memory, transfer in ThreadPoolExecutor(4).map(start, range(20)):
        wait_for(transfer.done, "the read has ended")
        transfer.wait()
        assert (memory == expected).all()


def test_a_descriptor_never_reaches_what_comes_after_its_region(pair):
    memory = np.ones(MIB, "uint8")
    plan = pair.plan(memory, pair.peer("expose(1 << 20)"))
    pair.endpoint.read(plan)
    memory[:] = 1
    address = pair.peer("region.release(); region = endpoint.expose(memory, 'write'); endpoint.address")
    for run in (pair.endpoint.read, pair.endpoint.write):
        with pytest.raises(StaleError, match="released"):
            run(plan)
    assert not pair.peer("memory.any()") and memory.all()

    pair.peer.kill()
    successor = pair.start_peer(listen=address)
    successor("expose(1 << 20)")
    for run in (pair.endpoint.read, pair.endpoint.write):
        with pytest.raises(StaleError, match="another endpoint now listens"):
            run(plan)
    assert not successor("memory.any()") and memory.all()


def test_a_region_that_is_released_under_a_stream_of_writes_is_never_written_again(pair):
    plan = pair.plan(np.ones(8 * MIB, "uint8"), pair.peer("expose(8 << 20)"))
    pair.peer.start("while not memory[::4096].any(): pass\nregion.release(); memory[:] = 0")
    with pytest.raises(StaleError):
        while True:
            pair.endpoint.write(plan)
    pair.peer.result()
    assert not pair.peer("memory.any()")


def test_a_read_never_succeeds_with_bytes_from_after_the_release(pair):
    for _ in range(3):
        memory = np.zeros(4 * MIB, "uint8")
        plan = pair.plan(memory, pair.peer("expose(4 << 20)"))
        pair.endpoint.read(plan)
        pair.peer.start("region.release(); memory[:] = 1")
        with pytest.raises(StaleError):
            while True:
                pair.endpoint.read(plan)
                assert not memory.any()
        pair.peer.result()


def test_a_frozen_peer_costs_one_deadline_blocks_nobody_and_gets_nothing_late(pair):
    other, memory = pair.start_peer(), np.zeros(32 * KIB, "uint8")
    descriptor = pair.peer("expose(32 << 10)")
    plan, other_plan = pair.plan(memory, descriptor), pair.plan(memory.copy(), other("expose(32 << 10)"))
    pair.endpoint.read(other_plan)
    pair.endpoint.write(plan)
    memory[:] = 1
    freeze(pair.peer.process)
    with pytest.raises(OutcomeUnknownError):
        pair.endpoint.write(plan, timeout=0.5)
    target = memory.copy()
    with pytest.raises(UnavailableError):
        pair.endpoint.read(pair.plan(target, descriptor), timeout=0.5)
    waiting = [pair.endpoint.start_read(pair.plan(memory.copy(), descriptor)) for _ in range(40)]
    pair.endpoint.read(other_plan)
    for transfer in waiting:
        transfer.cancel()
    wait_for(lambda: all(transfer.done() for transfer in waiting), "the reads have ended")

    # The write's request still lies in its socket.
    pair.peer.process.send_signal(signal.SIGCONT)
    check = memory.copy()
    wait_for(lambda: pair.endpoint.read(pair.plan(check, descriptor)) or True, "it answers again")
    assert not check.any() and not pair.peer("memory.any()") and target.all()


def test_a_release_waits_for_no_frozen_peer(pair):
    memory = np.zeros(16 * MIB, "uint8")
    region = pair.endpoint.expose(memory, "write")
    pair.peer("expose(16 << 20); memory[:] = 1; plan = Plan().add(region, theirs)", theirs=region.descriptor)
    pair.peer.start("while True: endpoint.write(plan)")
    wait_for(lambda: memory[::4096].any(), "bytes arrive")
    freeze(pair.peer.process)
    region.release()
    memory[:] = 0
    pair.peer.process.send_signal(signal.SIGCONT)
    with pytest.raises(AssertionError, match="StaleError"):
        pair.peer.result()
    assert not memory.any()


def test_releasing_the_local_region_ends_its_transfer_and_frees_its_buffer(pair):
    memory, descriptor = np.ones(MIB, "uint8"), pair.peer("expose(1 << 20)")
    pair.endpoint.read(pair.plan(memory.copy(), descriptor))
    region, buffer = pair.endpoint.expose(memory), weakref.ref(memory)
    freeze(pair.peer.process)
    transfer = pair.endpoint.start_read(Plan().add(region, descriptor))
    region.release()
    pair.peer.process.send_signal(signal.SIGCONT)
    with pytest.raises(StaleError, match="this endpoint's region"):
        transfer.wait()
    assert memory.all()
    del memory
    assert buffer() is None


def test_a_dead_peer_fails_without_any_wait(pair):
    plan = pair.plan(np.zeros(4 * MIB, "uint8"), pair.peer("expose(4 << 20)"))
    pair.endpoint.write(plan)
    pair.peer.kill()
    with pytest.raises((UnavailableError, OutcomeUnknownError)):
        pair.endpoint.write(plan, timeout=3600)
    with pytest.raises(UnavailableError):
        pair.endpoint.read(plan, timeout=3600)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_only_the_token_opens_an_endpoint(transport):
    with Endpoint(token="right") as owner:
        region = owner.expose(b"secret")
        for token in (None, "wrong", "right"):
            memory, is_let_in = bytearray(6), token == "right"
            with (
                Endpoint(token=token, transport=transport) as other,
                contextlib.nullcontext() if is_let_in else pytest.raises(shardwell.AccessDeniedError),
            ):
                other.read(Plan().add(other.expose(memory), region.descriptor))
            assert memory == (b"secret" if is_let_in else bytes(6))
    with pytest.raises(InvalidArgumentError, match="SHARDWELL_TOKEN"):
        Endpoint("0.0.0.0:0", advertise="127.0.0.1")


def test_tls_carries_a_payload():
    options = {"token": "secret", "tls": True, "transport": "tcp"}
    with Endpoint(**options) as first, Endpoint(**options) as second:
        source, target = noise(3 * MIB), np.zeros(3 * MIB, "uint8")
        region = second.expose(target, "write")
        first.write(Plan().add(first.expose(source), region.descriptor))
        assert (source == target).all()


def test_what_cannot_be_done_is_refused_by_name(endpoint):
    ours, theirs = endpoint.expose(bytearray(100)), endpoint.expose(bytearray(50), "read")
    constant, private = endpoint.expose(bytes(50)), endpoint.expose(bytearray(50), "none")
    good, plan = theirs.descriptor, Plan()
    damaged = good[:-8] + bytes([good[-8] ^ 1]) + good[-7:]
    with Endpoint() as other:
        refusals = {
            "give a size": lambda: plan.add(ours, good),
            "leaves the peer's region": lambda: plan.add(ours, good, 51),
            "leaves the local region": lambda: plan.add(ours, good, 1, repeat=[(2, -1, 1)]),
            "leaves the peer's region of 50": lambda: plan.add_pages(ours, good, 10, [0, 1], [0, 1 << 63]),
            "overlap": lambda: plan.add(ours, good, 4, repeat=[(2, 4, 3)]),
            "an offset cannot be -1": lambda: plan.add(ours, good, 1, local_offset=-1),
            "2 local pages": lambda: plan.add_pages(ours, good, 1, [0, 1], [0]),
            "whole numbers": lambda: plan.add_pages(ours, good, 1, np.array([0.5]), [0]),
            "not a region's descriptor": lambda: plan.add(ours, damaged, 1),
            "not exposed for writing": lambda: endpoint.write(Plan().add(ours, good, 1)),
            "not exposed for reading": lambda: endpoint.read(Plan().add(ours, private.descriptor, 1)),
            "cannot fill": lambda: endpoint.read(Plan().add(constant, good)),
            "another endpoint": lambda: other.read(Plan().add(ours, good, 1)),
            "read-only memory": lambda: endpoint.expose(b"constant", "write"),
            "no gaps": lambda: endpoint.expose(np.zeros((4, 4))[:, :2]),
            "0 bytes": lambda: endpoint.expose(bytearray()),
            "peers is": lambda: endpoint.expose(bytearray(1), "all"),
            "address to advertise": lambda: Endpoint("0.0.0.0:0", insecure=True),
        }
        for cause, call in refusals.items():
            with pytest.raises(InvalidArgumentError, match=cause):
                call()
    assert plan.size == 0
    endpoint.read(plan)


def test_closed_endpoints_leave_no_descriptor():
    def use():
        with Endpoint() as first, Endpoint() as second:
            region = second.expose(noise(4 * MIB))
            plan = Plan().add(first.expose(np.zeros(4 * MIB, "uint8")), region.descriptor)
            first.read(plan)
        with pytest.raises(shardwell.ClosedError):
            first.read(plan)

    def count():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    use()
    before = count()
    for _ in range(5):
        use()
    wait_for(lambda: count() <= before, "all are closed", 10)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_ends_its_parents_endpoint(endpoint):
    memory, region = bytearray(5), endpoint.expose(b"hello")
    plan = Plan().add(endpoint.expose(memory), region.descriptor)
    endpoint.read(plan)
    if (child := os.fork()) == 0:
        with contextlib.suppress(shardwell.ClosedError):
            region.release()
            endpoint.close()
            endpoint.read(plan)
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    memory[:] = bytes(5)
    endpoint.read(plan)
    assert memory == b"hello"
