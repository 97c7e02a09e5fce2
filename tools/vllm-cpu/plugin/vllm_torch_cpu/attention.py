"""Paged attention in plain torch. A layer's cache is [blocks, heads, slots, K then V], as on a GPU."""

from dataclasses import dataclass

import torch
from vllm.v1.attention import backend as base


@dataclass
class Batch:
    starts: list[int]
    lengths: list[int]
    block_table: torch.Tensor
    slot_mapping: torch.Tensor


class Builder(base.AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        step = common_attn_metadata
        lengths = step.seq_lens[: step.num_reqs].tolist()
        return Batch(step.query_start_loc.tolist(), lengths, step.block_table_tensor, step.slot_mapping)


class Attention(base.AttentionImpl):
    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi_slopes=None, sliding_window=None,
        kv_cache_dtype="auto", logits_soft_cap=None, attn_type="decoder", kv_sharing_target_layer_name=None,
    ):  # fmt: skip
        if alibi_slopes is not None or logits_soft_cap:
            raise NotImplementedError("vllm-torch-cpu has neither ALiBi nor soft caps")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        rows = (slot_mapping >= 0).nonzero().flatten()
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        new = torch.cat([key[rows], value[rows]], dim=-1)
        if self.kv_cache_dtype == "fp8":  # with scales of 1
            new = new.to(torch.float8_e4m3fn).view(torch.uint8)
        kv_cache[slots // size, :, slots % size] = new

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *scales, **named_scales):
        if attn_metadata is None:  # a dry run
            return output.zero_()
        batch, size = attn_metadata, kv_cache.shape[2]
        for row, length in enumerate(batch.lengths):
            start, end = batch.starts[row : row + 2]
            if start == end:
                continue
            asking = torch.arange(length - (end - start), length)
            seen = torch.arange(max(0, int(asking[0]) - self.window + 1) if self.window else 0, length)
            age = asking[:, None] - seen
            visible = (age >= 0) & (age < (self.window or length))
            past = kv_cache[batch.block_table[row, seen // size].long(), :, seen % size]
            if self.kv_cache_dtype == "fp8":
                past = past.view(torch.float8_e4m3fn).to(query.dtype)
            keys, values = past.transpose(0, 1)[None].chunk(2, dim=-1)
            queries = query[start:end].transpose(0, 1)[None]
            mixed = torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=self.scale, enable_gqa=True
            )
            output[start:end] = mixed[0].transpose(0, 1)
        return output


class Backend(base.AttentionBackend):
    forward_includes_kv_cache_update = False
    has_plain_pages = True  # so Shardwell shares them with other kinds of engine
    supported_dtypes = (torch.float16, torch.bfloat16, torch.float32)
    supported_kv_cache_dtypes = ("auto", "fp8")

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return Builder

    @classmethod
    def supports_sliding_window(cls):
        return True
