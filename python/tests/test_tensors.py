import random

import numpy as np
import pytest
import torch

from shardwell import ConflictError, IncompleteError, InvalidArgumentError, Shard, dp, ep, pp, tp
from tensors import DTYPES, NEWER_DTYPES, check_random_resharding, random_bits, same_bits


def test_every_dtype_and_odd_shape_round_trips(store):
    tensors = [random_bits(shape, dtype) for dtype in DTYPES for shape in [(), (0,), (3, 0, 2), (5, 7)]]
    keys = [str(i) for i in range(len(tensors))]
    store.batch_put_tensor(keys, tensors)
    assert all(map(same_bits, store.batch_get_tensor(keys), tensors))


def test_any_layout_reads_exactly_its_bytes_from_any_other(store):
    for seed in range(60):
        check_random_resharding(store, random.Random(seed), str(seed), "cpu", 9 if seed % 10 else 1500)


def test_torch_views_are_stored_by_value(store):
    base = torch.randn(6, 4, dtype=torch.complex64)
    views = [
        base.T,
        base[::2, 1],
        base.real.T,
        base.conj(),
        base[0].expand(3, 4),
        torch.nn.Parameter(base.imag),
    ]
    for i, view in enumerate(views):
        store.put_tensor(str(i), view)
        got = store.get_tensor(str(i))
        assert torch.equal(got, view) and got.is_contiguous() and not got.requires_grad


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_numpy_buffers_and_dlpack_go_both_ways(store):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    matrix = np.arange(12, dtype="f4").reshape(3, 4)
    for value in (
        matrix,
        matrix[::-1, ::2],
        np.float64(3),
        matrix.astype(ml_dtypes.bfloat16),
        memoryview(matrix),
    ):
        store.upsert_tensor("key", value)
        got = store.get_tensor("key")
        assert type(got) is np.ndarray and got.flags.writeable
        np.testing.assert_array_equal(got, np.asarray(value), strict=True)
    assert torch.equal(store.get_tensor("key", framework="torch"), torch.from_numpy(matrix))

    for value, out in [
        (matrix.T, np.zeros((4, 3), "f4")),
        (torch.randn(3, 4).bfloat16().T, torch.zeros(4, 3).bfloat16()),
    ]:
        store.upsert_tensor("key", OnlyDLPack(value))
        store.get_tensor("key", out=OnlyDLPack(out))
        assert (out == value).all()


@pytest.mark.parametrize("dtype", NEWER_DTYPES, ids=str)
def test_microscaling_and_fnuz_types_keep_their_bits_and_their_type(store, dtype):
    full = random_bits((6, 8), dtype)
    store.batch_put_tensor(
        ["w", "w"], [Shard(part, tp(rank, 2, 1)) for rank, part in enumerate(full.chunk(2, 1))]
    )
    assert same_bits(store.get_tensor("w"), full) and same_bits(store.get_tensor("w", tp(1, 3, 0)), full[2:4])
    store.put_tensor("capsule", OnlyDLPack(full.T))
    assert same_bits(store.get_tensor("capsule"), full.T)
    store.publish("model", 0, {"w": full})
    store.pull("model", {"w": (out := random_bits((6, 8), dtype))})
    assert same_bits(out, full)
    with pytest.raises(InvalidArgumentError, match=str(dtype).removeprefix("torch.")):
        store.get_tensor("w", out=torch.zeros(6, 8, dtype=torch.uint8))


def test_numpy_gets_the_newer_8_bit_floats_and_never_mistakes_packed_ones(store):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for dtype in NEWER_DTYPES[:3]:
        store.upsert_tensor("key", powers := torch.tensor([0.5, 1, 4]).to(dtype))
        assert store.get_tensor("key", framework="numpy").astype("f4").tolist() == powers.float().tolist()
    store.upsert_tensor("key", random_bits([4], torch.float4_e2m1fn_x2))
    with pytest.raises(InvalidArgumentError, match="no packed type like float4_e2m1fn_x2"):
        store.get_tensor("key", framework="numpy")
    with pytest.raises(InvalidArgumentError, match='"float4_e2m1fn" is not supported'):
        store.upsert_tensor("key", np.zeros(4, ml_dtypes.float4_e2m1fn))


def test_a_returned_tensor_is_not_reused_while_a_view_of_it_lives(store):
    first, second = random_bits((2, 1 << 20))
    store.batch_put_tensor(["first", "second"], [first, second])
    kept = store.get_tensor("first")[10:]
    assert all(same_bits(store.get_tensor("second"), second) for _ in range(3))
    assert same_bits(kept, first[10:])


def test_a_tensor_exists_once_its_shards_cover_it(store):
    full = torch.arange(10.0)
    assert store.put_tensor("w", Shard(full[:7], full_shape=[10], offset=[0]))
    assert (store.exists("w"), store.stat("w").complete, store.batch_get_tensor(["w"])) == (
        False,
        False,
        [None],
    )
    assert torch.equal(store.get_tensor("w", slice(2, 7)), full[2:7])
    with pytest.raises(IncompleteError, match="hold 7 of the 10 elements"):
        store.get_tensor("w")
    assert store.put_tensor("w", Shard(full[7:], full_shape=[10], offset=[7]))
    assert not store.put_tensor("w", Shard(-full[7:], full_shape=[10], offset=[7]))
    assert store.exists("w") and torch.equal(store.get_tensor("w"), full)
    assert [part.tensor.offset for part in store.stat("w").parts] == [(0,), (7,)]
    assert store.remove("w") and store.list() == []


def test_shards_of_different_layouts_are_never_joined(store):
    store.batch_put_tensor(["w"] * 2, [Shard(torch.zeros(4), tp(rank, 2, 0)) for rank in range(2)])
    for other in (Shard(torch.ones(2), tp(0, 4, 0)), Shard(torch.ones(4).half(), tp(0, 2, 0))):
        with pytest.raises(ConflictError):
            store.put_tensor("w", other)
    store.upsert_tensor("w", Shard(torch.ones(4), tp(1, 2, 0)))
    assert store.get_tensor("w").tolist() == [0] * 4 + [1] * 4
    store.upsert_tensor("w", Shard(torch.ones(2), tp(0, 4, 0)))
    assert not store.exists("w")


def test_axes_that_do_not_split_pick_among_tensors(store):
    experts = torch.randn(2, 4, 6)
    ranks = [(d, e, t) for d in range(2) for e in range(2) for t in range(3)]
    shards = [
        Shard(experts[e].chunk(3, 1)[t], dp(d, 2), pp(1, 4), ep(e, 2), tp(t, 3, 1)) for d, e, t in ranks
    ]
    store.batch_put_tensor(["w"] * len(shards), shards)
    assert torch.equal(store.get_tensor("w", (tp(1, 2, 0), ep(1, 2))), experts[1, 2:])
    with pytest.raises(InvalidArgumentError, match="name the ep rank"):
        store.get_tensor("w")
    with pytest.raises(IncompleteError, match="pp 0 of 4"):
        store.get_tensor("w", (ep(1, 2), pp(0, 4)))


def test_mismatches_are_refused_even_where_the_byte_counts_agree(store):
    store.put_tensor("w", torch.zeros(2, 3))
    store.put("bytes", bytes(24))
    freed = torch.zeros(2, 3)
    freed.untyped_storage().resize_(0)
    for call, message in [
        (
            lambda: store.get_tensor("w", out=torch.zeros(3, 2)),
            r"gives float32 \[2, 3\], but the target is float32 \[3, 2\]",
        ),
        (lambda: store.get_tensor("w", out=torch.zeros(2, 3, dtype=torch.int32)), "the target is int32"),
        (lambda: store.get_tensor("w", out=torch.zeros(3).expand(2, 3)), "share memory"),
        (lambda: store.get_tensor("w", out=freed), "no memory"),
        (lambda: store.get_tensor("w", tp(0, 2, 2)), "has 2 dimensions"),
        (lambda: store.get_tensor("w", slice(None, None, 2)), "step"),
        (lambda: store.get_tensor("bytes"), "not a tensor"),
        (lambda: store.put_tensor("x", np.zeros(2, ">f4")), "not supported"),
        (lambda: store.put_tensor("x", torch.zeros(2, device="meta")), "meta"),
        (lambda: store.put_tensor("x", Shard(torch.zeros(2), tp(-1, 2, 0))), "rank cannot be -1"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
