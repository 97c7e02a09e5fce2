"""Engines' KV tensors in every format, built with torch from one plain tensor."""

import torch

from shardwell import KVCache
from tensors import random_bits, same_bits

# Each makes an engine's tensors from one of shape [layers, 2, blocks, slots, heads, elements].
FORMATS = {
    "NB_NL_TWO_BS_NH_HS": lambda kv: kv.permute(2, 0, 1, 3, 4, 5),
    "NB_NL_TWO_NH_BS_HS": lambda kv: kv.permute(2, 0, 1, 4, 3, 5),
    "NL_X_TWO_NB_BS_NH_HS": list,
    "NL_X_NB_TWO_BS_NH_HS": lambda kv: list(kv.transpose(1, 2)),
    "NL_X_TWO_NB_NH_BS_HS": lambda kv: list(kv.transpose(3, 4)),
    "NL_X_NB_TWO_NH_BS_HS": lambda kv: list(kv.permute(0, 2, 1, 4, 3, 5)),
    "TWO_X_NL_X_NBBS_NH_HS": lambda kv: [list(half) for half in kv.flatten(2, 3).unbind(1)],
    "TWO_X_NL_X_NB_BS_NH_HS": lambda kv: [list(half) for half in kv.unbind(1)],
    "NL_X_NB_NH_BS_TWO_HS": lambda kv: list(kv.permute(0, 2, 4, 3, 1, 5)),
    "NL_X_NB_BS_NH_TWO_HS": lambda kv: list(kv.permute(0, 2, 3, 4, 1, 5)),
    "NL_X_NB_NH_BS_CS": lambda kv: list(kv.permute(0, 2, 4, 3, 1, 5).flatten(4)),
    "NL_X_NB_BS_NH_CS": lambda kv: list(kv.permute(0, 2, 3, 4, 1, 5).flatten(4)),
    "NL_X_TWO_NB_NH_ONE_BS_HS": lambda kv: list(kv.transpose(3, 4).unsqueeze(4)),
    "NL_X_TWO_X_NB_BS_NH_HS": lambda kv: [tuple(layer) for layer in kv],
}
# The same from a tensor that has one part and one head.
MLA_FORMATS = {
    "NL_X_NB_BS_HS": lambda kv: list(kv[:, 0, :, :, 0]),
    "NL_X_NBBS_ONE_HS": lambda kv: list(kv[:, 0].flatten(1, 2)),
    "NL_X_NP_X_NB_BS_ONE_HS": lambda kv: [tuple(layer) for layer in kv],
}


def allocated(tensors):
    """The same values, each tensor in row-major memory of its own."""
    if isinstance(tensors, torch.Tensor):
        return tensors.clone(memory_format=torch.contiguous_format)
    return [allocated(item) for item in tensors]


def all_same(a, b):
    if isinstance(a, torch.Tensor):
        return same_bits(a, b)
    return all(all_same(*pair) for pair in zip(a, b, strict=True))


def scatter(pool, kv, blocks):
    """Puts [layers, parts, tokens, heads, elements] into blocks of a pool."""
    for block, page in zip(blocks, kv.split(pool.shape[3], dim=2), strict=False):
        if block >= 0:
            pool[:, :, block] = page
    return pool


def through_fp8(kv):
    """What comes back of values that are stored in FP8 with a scale for each row, by torch's arithmetic."""
    wide = kv.cpu().float()
    scales = wide.abs().amax(-1, keepdim=True) / torch.tensor([448.0])
    scales[scales == 0] = 1
    return ((wide / scales).to(torch.float8_e4m3fn).float() * scales).to(kv)


def random_rows(shape, dtype, device="cpu"):
    """Rows of very different sizes, some of them zero."""
    sizes = 10.0 ** torch.randint(-6, 4, (*shape[:-1], 1)) * (torch.rand(*shape[:-1], 1) > 0.05)
    return (torch.randn(shape) * sizes).to(device, dtype)


def check_random_handover(store, rng, model, device, width=6, fp8=False):
    """Ranks of one engine save a prompt, and ranks of another load it. They share only the model."""
    mla = rng.random() < 0.2
    formats, heads, layers = MLA_FORMATS if mla else FORMATS, 1 if mla else 6, rng.randint(1, 4)
    dtypes = [torch.bfloat16, torch.float32, torch.float16 if fp8 else torch.uint8]
    dtype, chunks = rng.choice(dtypes), rng.randint(1, 4)
    tokens = [rng.randrange(1 << 32) for _ in range(8 * chunks + rng.randrange(8))]
    kv = (random_rows if fp8 else random_bits)(
        (layers, 1 if mla else 2, 8 * chunks, heads, width), dtype, device
    )

    def ranks():
        name, slots, count = rng.choice(sorted(formats)), rng.choice([1, 2, 8]), rng.choice([1, 2, 3, 6])
        blocks = list(range(48 // slots))
        if rng.random() < 0.8:
            rng.shuffle(blocks)
        for rank in range(count):
            mine = kv if mla else kv.chunk(count, 3)[rank]
            pool = random_bits((*mine.shape[:2], len(blocks), slots, *mine.shape[3:]), dtype, device)
            options = {"format": name, "chunk": 8, "block_size": slots, "rank": rank, "ranks": count}
            options["fp8"] = fp8
            yield formats[name], pool, mine, blocks, options

    for arrange, pool, mine, blocks, options in ranks():
        cache = KVCache(store, model, allocated(arrange(scatter(pool, mine, blocks))), **options)
        stored = 8 * chunks if mla and options["rank"] else 0
        assert (cache.lookup(tokens), cache.save(tokens, blocks)) == (stored, 8 * chunks - stored)
    for arrange, pool, mine, blocks, options in ranks():
        blocks = [-1 if rng.random() < 0.1 else block for block in blocks]
        tensors = allocated(arrange(pool))
        cache = KVCache(store, model, tensors, **options)
        if rng.random() < 0.5:
            assert cache.load(tokens, blocks) == 8 * chunks
        else:
            assert cache.start_load(tokens, blocks, layers_at_once=rng.randint(1, 3)).wait() == 8 * chunks
        expected = through_fp8(mine) if fp8 else mine
        assert all_same(tensors, arrange(scatter(pool, expected, blocks))), (model, options)
