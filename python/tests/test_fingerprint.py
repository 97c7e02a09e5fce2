import random

import pytest
import torch

from shardwell import _fingerprint
from shardwell._fingerprint import Shard, combine, digest_shards
from tensors import random_bits

DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def digest(tensor, name="w"):
    return combine([digest_shards([Shard(name, tensor)])])


@pytest.mark.parametrize("device", DEVICES)
def test_any_sharding_with_any_replicas_gives_the_digest_of_the_whole(device, monkeypatch):
    for seed in range(100):
        dice = random.Random(seed)
        shape = [dice.randint(1, 7) for _ in range(dice.randint(1, 3))]
        whole, dim = random_bits(shape, dice.choice(DTYPES)), dice.randrange(len(shape))
        expected, step, ranks = digest(whole), dice.randint(1, shape[dim]), []
        monkeypatch.setattr(_fingerprint, "_WORDS_AT_ONCE", dice.randint(1, 99))
        for number, part in enumerate(whole.to(device).split(step, dim)):
            # Column-major in memory, at times.
            part = part.transpose(0, -1).contiguous().transpose(0, -1) if dice.random() < 0.5 else part
            ranks += [digest_shards([Shard("w", part, (*[0] * dim, number * step))])] * dice.randint(1, 2)
        assert combine(ranks) == expected, seed


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_and_its_place_count(dtype):
    tensor = random_bits((4, 4), dtype)
    others = [tensor, tensor.T, tensor.view(torch.uint8).flip(0).view(dtype)]
    for byte in range(tensor.nbytes):
        for bit in (1, 128):
            others.append(other := tensor.clone())
            other.view(torch.uint8).view(-1)[byte] ^= bit
    assert len({*map(digest, others), digest(tensor, "v")}) == len(others) + 1


def test_shards_of_unknown_places_count_in_their_order():
    a, b = (digest_shards([Shard("w", torch.randn(3))]) for _ in range(2))
    assert len({combine(ranks) for ranks in ([a, b], [b, a], [a], [b], [a, a, b])}) == 5
