"""Conversions and block-scaled FP8, against torch, on the CPU and on a GPU."""

import random

import pytest
import torch

import shardwell
from shardwell import BlockFP8, InvalidArgumentError, Shard, tp
from tensors import check_conversions, dequantize, quantize, random_bits, same_bits, same_values, scrambled

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
FP8 = torch.float8_e4m3fn


@pytest.fixture
def store():
    with shardwell.open("1GiB") as store:
        yield store


def awkward(shape, dtype, device):
    """Its blocks have all sizes of value, and some have zeros only, a NaN, or an infinity."""
    values = torch.randn(shape) * 2 ** torch.randint(-20, 4, shape)
    values[..., :128, :128] = 0
    if shape[-1] > 256:
        values[..., -1, -1], values[..., 0, 128], values[..., 0, -1] = torch.nan, torch.inf, -0.0
    return values.to(device, dtype)


def test_a_pull_converts_as_torch_does(store, device):
    check_conversions(store, device)


@pytest.mark.parametrize("stored", FLOATS)
def test_a_publish_converts_floats_and_nothing_else(store, device, stored):
    rng = random.Random(0)
    state = {str(dtype): scrambled(rng, (300, 70), dtype, device) for dtype in FLOATS}
    state |= {"large": random_bits((5000, 4099), device=device), "count": torch.arange(5, device=device)}
    store.publish("m", 0, state | {"none": torch.empty(0, 3, device=device)}, dtype=stored)
    with store.version("m") as version:
        for name, tensor in state.items():
            assert same_values(version.get(name), tensor if name == "count" else tensor.to(stored)), name
        assert version.get("none").dtype == stored
    store.publish("m", 1, state, dtype={"large": stored})
    assert store.version("m").get("large").dtype == stored
    assert same_bits(store.version("m").get("torch.float32"), state["torch.float32"])
    with pytest.raises(InvalidArgumentError, match=r'"count".*int64 cannot be converted'):
        store.publish("m", 2, state, dtype={"count": stored})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(130, 385), (3, 200, 129), (1, 1), (4500, 4200)], ids=str)
def test_fp8_equals_the_reference_whichever_side_quantises(store, device, dtype, shape):
    weight = awkward(shape, dtype, device)
    values, scales = quantize(weight.cpu())
    store.publish("m", 0, {"wide": weight, "narrow": BlockFP8(weight)})
    with store.version("m") as version:
        assert same_values(version.get("narrow"), values)
        assert same_bits(version.get("narrow_scale_inv"), scales)
        for name in ("wide", "narrow"):
            got = [
                torch.zeros(t.shape, device=device).to(t.dtype).mT.contiguous().mT for t in (values, scales)
            ]
            version.pull({name: BlockFP8(*got)})
            assert same_values(got[0], values) and same_bits(got[1], scales), name
        version.pull({"narrow": BlockFP8(restored := torch.zeros_like(weight))})
        assert same_values(restored, dequantize(values, scales).to(dtype))


def test_fp8_crosses_layouts(store, device):
    weight = awkward((512, 768), torch.bfloat16, device)
    values, scales = quantize(weight.cpu())
    thirds = [Shard(part, tp(r, 3, 0), full_shape=weight.shape) for r, part in enumerate(weight.chunk(3))]
    halves = [BlockFP8(Shard(part, tp(rank, 2, 0))) for rank, part in enumerate(weight.chunk(2))]
    store.publish("m", 0, {"wide": thirds, "narrow": halves})

    mine, my_scales = torch.empty(512, 256, dtype=FP8, device=device), torch.empty(4, 2)
    store.pull("m", {"wide": BlockFP8(Shard(mine, tp(1, 3, 1)), my_scales)})
    assert same_values(mine, values[:, 256:512]) and same_bits(my_scales, scales[:, 2:4])
    part = torch.empty(200, 301, device=device)
    store.pull("m", {"narrow": BlockFP8(Shard(part, offset=(100, 7)))})
    assert same_values(part, dequantize(values, scales)[100:300, 7:308])


def test_what_fp8_cannot_do_exactly_is_refused_by_name(store):
    weight, values = torch.randn(256, 256), torch.empty(256, 256, dtype=FP8)
    for tensor, cause in [
        (Shard(weight[:100], full_shape=(256, 256), offset=(0, 0)), "cuts through blocks"),
        (weight[0], "at least 2 dimensions"),
        (weight.int(), "int32 cannot be quantised"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f'"w".*{cause}'):
            store.publish("m", 0, {"w": BlockFP8(tensor)})
    store.publish("m", 0, {"w": weight, "v": values})
    scales = torch.empty(2, 2)
    for name, target, cause in [
        ("w", BlockFP8(Shard(values[:64], offset=(0, 0)), scales[:1]), "cuts through blocks"),
        ("w", BlockFP8(values, scales[:1]), r"scales are float32 \[2, 2\]"),
        ("w", BlockFP8(weight, scales), "cannot be quantised to float32"),
        ("w", values, "cannot be converted"),
        ("v", weight, "cannot be converted"),
        ("v", BlockFP8(weight), "no scales"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f'"{name}".*{cause}'):
            store.pull("m", {name: target})
    with pytest.raises(InvalidArgumentError, match="share memory"):
        store.pull("m", {"w": [BlockFP8(values, scales), BlockFP8(values.clone(), scales)]})


def test_every_dtype_of_torch_is_carried(store, device):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    # These types belong to tensors that also have a scale, which a state dict gives on its own.
    plain = [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]
    raw = {str(dtype): random_bits((3, 5 * dtype.itemsize), torch.uint8, device) & 1 for dtype in plain}
    for step in range(2):
        store.publish("m", step, {str(dtype): raw[str(dtype)].view(dtype) for dtype in plain}, delta=True)
        got = {name: torch.zeros_like(bytes) for name, bytes in raw.items()}
        store.pull("m", {str(dtype): got[str(dtype)].view(dtype) for dtype in plain})
        assert all(torch.equal(got[name], raw[name]) for name in raw) and len(raw) >= 40
