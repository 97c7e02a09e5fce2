"""Direct transfers of GPU memory between two processes."""

import contextlib
import signal

import pytest
import torch

from cluster import freeze, wait_for
from peer import Peer
from shardwell import OutcomeUnknownError, StaleError, UnavailableError
from shardwell.compat.mooncake.engine import TransferEngine
from shardwell.direct import Endpoint, Plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MiB = 1 << 20
# In GPU cycles: about 0.1 s, and about 3 s.
MOMENT, LONG = 200_000_000, 6_000_000_000
PRELUDE = """
import torch
from shardwell.direct import Endpoint, Plan

def noise(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))

def expose(contents, device="cuda"):
    global memory, region
    # It starts in the middle of its allocation.
    memory = torch.empty(len(contents) + 3333, dtype=torch.uint8, device=device)[3333:].copy_(contents)
    torch.cuda.synchronize()
    region = endpoint.expose(memory, "write")
    return region.descriptor

def free():
    global memory, region, plan
    region.release()
    memory = region = plan = None
    torch.cuda.empty_cache()

endpoint = Endpoint(transport=transport)
"""


def noise(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def start_peer(stack, is_expandable=False, transport="auto"):
    settings = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{is_expandable}"}
    peer = stack.enter_context(Peer(environment=settings))
    peer(PRELUDE, transport=transport)
    return peer


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module", params=[False, True], ids=["cudaMalloc", "expandable"])
def peer(request):
    with contextlib.ExitStack() as stack:
        yield start_peer(stack, request.param)


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.mark.parametrize("page", [100, 4096, 32 << 10, 3 * MiB])
def test_pages_move_between_gpu_buffers_whichever_side_asks(peer, endpoint, page):
    count = min(50_000, 150 * MiB // page)
    ours, theirs = (torch.randperm(count)[: count * 9 // 10] for _ in range(2))
    remote, memory = (
        noise(count * page, 1).view(count, page),
        torch.zeros(count, page, dtype=torch.uint8).cuda(),
    )
    region, descriptor = endpoint.expose(memory, "write"), peer("expose(noise(size, 1))", size=count * page)
    plan = Plan().add_pages(region, descriptor, page, ours, theirs)
    endpoint.read(plan)
    assert (
        torch.equal(memory.cpu()[ours], remote[theirs])
        and memory.count_nonzero() == remote[theirs].count_nonzero()
    )
    memory += 1
    endpoint.write(plan)
    remote[theirs] += 1
    assert endpoint.moved() == (2 * plan.size, 0, 0, 0)

    peer("plan = Plan().add(region, other); memory += 1; endpoint.write(plan)", other=region.descriptor)
    assert torch.equal(memory.cpu(), remote + 1) and not peer("endpoint.moved().shm")


def test_a_strided_box_crosses_the_pieces_of_an_allocation(peer, endpoint):
    remote, memory = (
        noise(96 * MiB, 2).view(96, 512, 2048),
        torch.zeros(300, 90, 130, dtype=torch.uint8).cuda(),
    )
    repeat = [(90, 130, MiB), (300, 90 * 130, 2048)]
    plan = Plan().add(
        endpoint.expose(memory), peer("expose(noise(96 << 20, 2))"), 130, remote_offset=7, repeat=repeat
    )
    endpoint.read(plan)
    assert torch.equal(memory.cpu().transpose(0, 1), remote[:90, :300, 7:137])
    memory.bitwise_not_()
    endpoint.write(plan)
    remote[:90, :300, 7:137].bitwise_not_()
    assert (peer("memory.cpu().numpy()") == remote.flatten().numpy()).all()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_what_cannot_be_mapped_goes_through_the_host(stack, transport):
    peer, endpoint = (
        start_peer(stack, transport=transport),
        stack.enter_context(Endpoint(transport=transport)),
    )
    for ours, theirs in [("cuda", "cpu"), ("cpu", "cuda"), *[("cuda", "cuda")] * (transport == "tcp")]:
        memory = torch.zeros(300, 40_000, dtype=torch.uint8, device=ours)
        descriptor = peer("expose(noise(12_000_000, 3), device)", device=theirs)
        plan = Plan().add_pages(endpoint.expose(memory), descriptor, 40_000, range(300), range(299, -1, -1))
        endpoint.read(plan)
        assert torch.equal(memory.cpu().flip(0).flatten(), noise(12_000_000, 3))
        memory += 1
        endpoint.write(plan)
        assert peer("torch.equal(memory.cpu(), noise(12_000_000, 3) + 1)")
    # CUDA does not let a process import its own allocation.
    source, target = noise(MiB, 4).cuda(), torch.zeros(MiB, dtype=torch.uint8).cuda()
    region = endpoint.expose(source)
    endpoint.read(Plan().add(endpoint.expose(target), region.descriptor))
    assert torch.equal(source, target) and not endpoint.moved().gpu


def test_a_transfer_follows_the_current_stream_and_no_other(peer, endpoint):
    memory, other = torch.zeros(MiB, dtype=torch.uint8).cuda(), torch.cuda.Stream()
    plan = Plan().add(endpoint.expose(memory), peer("expose(torch.zeros(1 << 20))"))
    memory += 1
    endpoint.write(plan)
    with torch.cuda.stream(other):
        torch.cuda._sleep(LONG)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(MOMENT)
        memory += 1
        endpoint.write(plan)
    assert not other.query() and peer("bool((memory == 2).all())")
    other.synchronize()


def test_a_released_region_is_neither_read_nor_written(peer, endpoint):
    memory = torch.zeros(256 * MiB, dtype=torch.uint8, device="cuda")
    for run in (endpoint.read, endpoint.write):
        plan = Plan().add(endpoint.expose(memory), peer("expose(torch.zeros(256 << 20, dtype=torch.uint8))"))
        run(plan)
        peer.start("region.release(); memory.fill_(1); torch.cuda.synchronize()")
        with pytest.raises(StaleError):
            while True:
                run(plan)
                assert not memory.any()
        peer.result()
        assert peer("bool(memory.all())")
        memory.zero_()


def test_a_write_that_has_timed_out_does_not_land_later(peer, endpoint):
    memory = torch.zeros(MiB, dtype=torch.uint8, device="cuda")
    plan = Plan().add(endpoint.expose(memory), peer("expose(torch.zeros(1 << 20))"))
    endpoint.write(plan)
    memory += 1
    freeze(peer.process)
    try:
        with pytest.raises((OutcomeUnknownError, UnavailableError)):
            endpoint.write(plan, timeout=0.5)
    finally:
        peer.process.send_signal(signal.SIGCONT)
    endpoint.read(plan)
    assert not memory.any()


@pytest.mark.parametrize("is_expandable", [False, True])
@pytest.mark.parametrize("end", ["release", "death"])
def test_a_peers_memory_is_not_held_after_its_end(stack, endpoint, is_expandable, end):
    """It needs the GPU to itself."""
    size, peer = 4096 * MiB, start_peer(stack, is_expandable)
    memory = torch.zeros(MiB, dtype=torch.uint8, device="cuda")
    region = endpoint.expose(memory)
    descriptor = peer("expose(torch.ones(1, dtype=torch.uint8).cuda().expand(size))", size=size)
    endpoint.read(Plan().add(region, descriptor, MiB, remote_offset=size - MiB))
    assert memory.all() and endpoint.moved().gpu
    free = torch.cuda.mem_get_info()[0]
    peer("free()") if end == "release" else peer.kill()
    wait_for(lambda: torch.cuda.mem_get_info()[0] > free + 0.9 * size, "the memory is free", 20)


def test_mooncakes_engine_takes_gpu_addresses(peer):
    code = """
        from shardwell.compat.mooncake.engine import TransferEngine
        engine, target = TransferEngine(), torch.zeros(8 << 20, dtype=torch.uint8, device="cuda")
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "")
        torch.cuda.synchronize()
        assert engine.register_memory(target.data_ptr(), len(target)) == 0
        f"127.0.0.1:{engine.get_rpc_port()}", target.data_ptr()
    """
    (session, address), engine, source = peer(code), TransferEngine(), noise(8 * MiB, 5).cuda()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(source.data_ptr(), len(source)) == 0
    torch.cuda._sleep(MOMENT)
    source += 1
    assert engine.transfer_sync_write(session, source.data_ptr(), address, len(source)) == 0
    assert peer("torch.equal(target.cpu(), noise(8 << 20, 5) + 1)")
    assert (
        engine.unregister_memory(source.data_ptr())
        == 0
        == peer("engine.unregister_memory(target.data_ptr())")
    )
