"""Random tensors, and comparison bit for bit."""

import torch

from shardwell import Shard, dp, tp

DTYPES = [
    getattr(torch, name)
    for name in [
        "float32",
        "float64",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "bool",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
    ]
]
# Mooncake's format and protocol version 1 lack these.
NEWER_DTYPES = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bits(shape, dtype=torch.float32, device="cpu"):
    count = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(2 if dtype == torch.bool else 256, (count + 8,), dtype=torch.uint8, device=device)
    return raw[:count].view(dtype).view(shape)


def same_bits(a, b):
    integers = _SAME_SIZE[a.dtype.itemsize]
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.view(integers).cpu(), b.view(integers).cpu()
    )


def scrambled(rng, shape, dtype, device="cpu"):
    """Random bits in a view that is permuted and has gaps."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.7 else list(range(len(shape)))
    margins = [rng.choice([0, 0, 1, 3]) for _ in shape]
    base = random_bits([shape[dim] + margins[dim] for dim in order], dtype, device)
    view = base.permute([order.index(dim) for dim in range(len(shape))])
    return view[tuple(slice(margin, None) for margin in margins)]


def chunk(tensor, axis):
    """The axis's part by `torch.chunk`, or an empty one where that gives too few."""
    parts = tensor.chunk(axis.size, axis.dim)
    return parts[axis.rank] if axis.rank < len(parts) else tensor.narrow(axis.dim, 0, 0)


def check_random_resharding(store, rng, key, device, largest=9):
    """Writes a random tensor in one layout and reads it in another, between scrambled views."""
    shape = [rng.randint(1, largest) for _ in range(rng.randint(1, 5 if largest < 10 else 2))]
    full = scrambled(rng, shape, rng.choice(DTYPES), device)
    outer, inner, readers = ((rng.randint(1, 4), rng.randrange(-len(shape), len(shape))) for _ in range(3))
    ranks = [(dp(a, *outer), tp(b, *inner)) for a in range(outer[0]) for b in range(inner[0])]
    shards = [Shard(chunk(chunk(full, a), b), a, b, full_shape=shape) for a, b in ranks]
    store.batch_put_tensor([key] * len(shards), shards)

    for axis in (tp(rank, *readers) for rank in range(readers[0])):
        rows = slice(rng.choice([None, 1, -2]), rng.choice([None, -1, 99]))
        expected = chunk(full, axis)[rows]
        out, before = scrambled(rng, expected.shape, full.dtype, device), store.traffic()
        assert store.get_tensor(key, (axis, rows), out=out) is out
        assert same_bits(out, expected)
        after = store.traffic()
        assert after.shm_read + after.tcp_read - before.shm_read - before.tcp_read == expected.nbytes
    assert same_bits(store.get_tensor(key), full)


def check_conversions(store, device):
    """Every 16-bit value, and enough float32 ones to need several buffers, ties among them."""
    halves = torch.arange(1 << 16, dtype=torch.int32)
    ties = torch.cat([(halves << 16) + 0x8000, (halves << 16) + 0x1000, (halves << 16) + 0x3000])
    state = {
        "float32": torch.cat([ties.view(torch.float32), random_bits([10_000_000])]).view(2, -1).t(),
        "bfloat16": halves.short().view(torch.bfloat16),
        "float16": halves.short().view(torch.float16),
    }
    store.publish("values", 0, state)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        targets = {
            name: torch.zeros_like(tensor, dtype=dtype, device=device) for name, tensor in state.items()
        }
        store.pull("values", targets)
        for name, tensor in state.items():
            got, numbers = targets[name].cpu(), ~tensor.isnan()
            assert same_bits(got[numbers], tensor.to(dtype)[numbers]) and got[~numbers].isnan().all(), name


def same_values(a, b):
    """Like `same_bits`, but any NaN equals any other."""
    a, b = a.detach().cpu(), b.detach().cpu()
    numbers = ~b.float().isnan()
    bits = (
        [tensor.view(_SAME_SIZE[tensor.itemsize])[numbers] for tensor in (a, b)]
        if a.shape == b.shape
        else None
    )
    return a.dtype == b.dtype and bool(bits) and torch.equal(*bits) and a.float()[~numbers].isnan().all()


def nudge(tensor, share):
    """Changes the last bit of about this share of the elements."""
    bits = tensor.view(_SAME_SIZE[tensor.itemsize])
    bits ^= (torch.rand(tensor.shape, device=tensor.device) < share).to(bits.dtype)


def quantize(weight):
    """The reference for block-scaled FP8: the values, and the scales."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 128, 0, -rows % 128))
    largest = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).abs().amax((-1, -3))
    # Given a number, torch may multiply by its inverse.
    scales = largest / torch.full_like(largest, 448)
    scales = torch.where(scales > 0, scales, 1)
    return (weight.float() / _spread(scales, weight)).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def dequantize(values, scales):
    return values.float() * _spread(scales, values)


def _spread(scales, tensor):
    return scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[
        ..., : tensor.shape[-2], : tensor.shape[-1]
    ]
