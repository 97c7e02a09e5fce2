"""Each runs on host memory, and with a GPU on NCCL windows of one rank."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwell
from shardwell.windows import Buffer, Comm, Stats, stats

KiB, MiB = 1 << 10, 1 << 20
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["host", pytest.param("nccl", marks=needs_gpu)])
def make(request):
    return getattr(Comm, request.param)


@pytest.fixture
def comm(make):
    with make() as comm:
        assert comm.stats() == Stats()
        yield comm


def counts(comm):
    return comm.stats()[1:3]


def test_a_buffer_is_found_by_its_start_and_is_reused(comm):
    first = comm.request(512 * KiB)
    assert (first.handle, first.size) == (0, 512 * KiB) and first.ptr and first.window
    assert comm.search(first.ptr) == first
    assert [comm.search(ptr) for ptr in (first.ptr + 1, 0xDEADBEEF, 0, -1)] == [None] * 4
    comm.release(first)
    assert comm.search(first.ptr) == first == comm.request(512 * KiB)


def test_the_best_fit_is_taken_and_of_equals_the_oldest(comm):
    buffers = [comm.request(size) for size in (MiB, 2 * MiB, 512 * KiB, MiB)]
    for buffer in reversed(buffers):
        comm.release(buffer)
    assert [comm.request(768 * KiB) for _ in range(3)] == [buffers[0], buffers[3], buffers[1]]
    assert comm.request(768 * KiB).handle == 4


def test_released_buffers_stay_until_trimmed(comm):
    buffers = [comm.request(256 * KiB) for _ in range(5)]
    assert counts(comm) == (5, 5)
    for buffer in buffers:
        comm.release(buffer)
    assert counts(comm) == (5, 0)
    comm.request(1)
    comm.trim(512 * KiB)
    assert comm.stats() == Stats(resources=1, buffers=3, in_use=1, bytes=768 * KiB)


def test_a_split_has_a_pool_of_its_own_until_its_last_owner_goes(comm):
    own, split = comm.request(4 * KiB), comm.split(0)
    assert split.stats() == Stats()
    buffers = [split.request(8 * KiB), split.request(16 * KiB)]
    assert (counts(comm), counts(split)) == ((1, 1), (2, 2)) and split.search(own.ptr) is None
    assert len({buffer.ptr for buffer in (own, *buffers)}) == 3
    with pytest.warns(UserWarning, match="not requested"):
        split.release(own)
    for buffer in buffers:
        split.release(buffer)
    gone, other_owner = split.id, split
    del split
    assert stats(gone)[1:3] == (2, 0)
    del other_owner
    assert stats(gone) == Stats() and comm.split(0).id != gone and counts(comm) == (1, 1)


def test_a_scope_releases_its_buffer_however_it_ends(comm):
    with pytest.raises(ZeroDivisionError), comm.scoped(16 * KiB) as buffer:
        assert counts(comm) == (1, 1) and buffer.size == 16 * KiB
        raise ZeroDivisionError
    assert counts(comm) == (1, 0)


def test_a_stale_release_does_not_take_another_users_buffer(comm):
    first = comm.request(KiB)
    comm.release(first)
    assert comm.request(KiB).ptr == first.ptr
    comm.release(first)
    comm.release(None)
    with pytest.warns(UserWarning, match="not requested"):
        comm.release(Buffer(0xDEADBEEF, 0, 1, 1))
    assert counts(comm) == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_a_tensor_holds_its_buffer_while_any_view_lives(comm, dtype):
    for shape in [(7,), (16, 16), (2, 3, 4, 5), (), (0, 3), (3, 4, 5)]:
        tensor, buffer = comm.tensor(shape, dtype)
        assert (tensor.shape, tensor.dtype, tensor.is_cuda) == (shape, dtype, bool(comm.nccl_handle))
        assert buffer.size >= tensor.nbytes and (tensor.data_ptr() == buffer.ptr or not tensor.numel())
    assert tensor.stride() == (20, 5, 1)
    row = tensor.fill_(3)[1]
    del tensor
    assert counts(comm)[1] == 1 and row.sum() == 60
    del row
    assert counts(comm)[1] == 0 and comm.search(buffer.ptr) == buffer
    live = [comm.tensor((8, 8), dtype)[0] for _ in range(3)]
    assert counts(comm)[1] == len({tensor.data_ptr() for tensor in live}) == 3


def test_a_tensor_outlives_its_communicator(comm):
    tensor, _ = comm.tensor((MiB,), torch.int32)
    comm.close()
    assert comm.stats() == Stats() and tensor.fill_(1).sum() == MiB
    with pytest.raises(shardwell.ClosedError):
        comm.request(1)


def test_clean_ups_run_once_in_order_while_the_communicator_works(comm, capfd):
    seen = []

    def note(number):
        seen.append((number, comm.stats().buffers, comm.split(0).stats()))

    comm.on_cleanup(functools.partial(note, 1), "first")
    comm.on_cleanup(lambda: 1 / 0, "broken")
    comm.request(KiB), comm.request(KiB)
    for number in (2, 3):
        comm.on_cleanup(functools.partial(note, number))
    assert (seen, comm.stats().resources) == ([], 5)
    comm.clean_up()
    comm.clean_up()
    assert seen == [(1, 2, Stats()), (2, 0, Stats()), (3, 0, Stats())] and comm.stats() == Stats()
    assert "broken" in capfd.readouterr().err
    comm.on_cleanup(functools.partial(note, 4))
    comm.close()
    assert len(seen) == 4


def test_leftovers_run_at_exit(make):
    script = f"from shardwell.windows import Comm; c = Comm.{make.__name__}(); c.request(9)"
    script += "; c.on_cleanup(lambda: print('ran'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("ran\n")


def test_a_cap_frees_idle_buffers_and_small_requests_leave_large_ones_alone(make):
    with make(max_bytes=3 * MiB, max_oversize=4) as comm:
        comm.release(comm.request(2 * MiB))
        assert comm.request(KiB).size == KiB and counts(comm) == (2, 1)
        assert comm.request(2 * MiB + 1).handle == 2 and counts(comm) == (2, 2)
        with pytest.raises(shardwell.NoSpaceError, match="in use"):
            comm.request(MiB)
        for size in (0, -1, 1 << 63):
            with pytest.raises(shardwell.InvalidArgumentError):
                comm.request(size)


def test_threads_never_share_a_buffer(comm):
    def work(worker):
        for _ in range(50):
            tensor, _ = comm.tensor((256,), torch.int32)
            assert (tensor.fill_(worker) == worker).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert counts(comm)[1] == 0 and counts(comm)[0] <= 8


@needs_gpu
def test_a_captured_graph_keeps_its_buffers():
    with Comm.nccl() as comm:
        before, _ = comm.tensor((KiB,), torch.float32)
        comm.tensor((KiB,), torch.float32)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            during, _ = comm.tensor((KiB,), torch.float32)
            assert comm.request(KiB) is None
            before.fill_(1), during.fill_(2)
            del before
        del during
        comm.trim()
        others = [comm.tensor((KiB,), torch.float32)[0].zero_() for _ in range(3)]
        graph.replay()
        assert not any(other.any() for other in others) and counts(comm) == (5, 5)
        comm.release_captured()
        assert counts(comm) == (5, 3)
