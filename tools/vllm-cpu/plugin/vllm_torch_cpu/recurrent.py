"""The compiled kernels of short convolutions and of Mamba-2, one token at a time in plain torch."""

import inspect
import itertools

import torch
from torch.nn.functional import silu, softplus
from vllm import _cpu_ops
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2


def convolve_token(x, states, weight, bias, activation, slots, starts, padding):
    assert x.dim() == 2, "vllm-torch-cpu has no speculative decoding"
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None].to(states.dtype)], dim=-1)
    states[slots] = window[..., 1:]
    out = (window * weight).sum(dim=-1) + (0 if bias is None else bias)
    return (silu(out) if activation else out).to(x.dtype)


def advance(state, x, dt, decay, into, out_of):
    """Moves one sequence's state past a token, in place, and returns what the token reads from it."""
    into, out_of = (each.repeat_interleave(len(x) // len(each), dim=0)[:, None] for each in (into, out_of))
    state.copy_(state * (dt[..., None] * decay).exp() + (dt * x)[..., None] * into)
    return (state * out_of).sum(dim=-1)


def update_states(
    states, x, dt, decay, into, out_of, skip, gate, dt_bias, is_raw, slots, targets, null, out, *_
):
    assert gate is None and is_raw, "vllm-torch-cpu has only Mamba-2's plain form"
    dt, targets = softplus(dt + dt_bias), slots if targets is None else targets
    for row, (slot, target) in enumerate(
        zip(slots.flatten().tolist(), targets.flatten().tolist(), strict=True)
    ):
        states[target] = states[slot]
        out[row] = advance(states[target], x[row], dt[row], decay, into[row], out_of[row]) + skip * x[row]


def scan(out, states, x, dt, decay, into, out_of, skip, gate, starts, chunk_states=None, chunk_starts=None):
    assert gate is None, "vllm-torch-cpu has only Mamba-2's plain form"
    chunks = {} if chunk_states is None else {end: n for n, end in enumerate(chunk_starts[1:].tolist())}
    for state, (start, end) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for at in range(start, end):
            read = advance(state, x[at], dt[at, :, None], decay[:, None, None], into[at], out_of[at])
            out[at] = read + skip[:, None] * x[at]
            if at + 1 in chunks:
                chunk_states[chunks[at + 1]] = state


def export_states(exporter, checkpoint, *, raw_qkv, conv_state, cu_seqlens, **recurrent):
    """Keeps the states at block boundaries that lie within a step."""
    for row, (offset, slot) in enumerate(zip(checkpoint.offsets, checkpoint.state_indices, strict=True)):
        if offset:
            end = int(cu_seqlens[row]) + offset
            conv_state[slot] = raw_qkv[end - conv_state.shape[-1] : end].T
            state = recurrent["recurrent_checkpoint"][recurrent["recurrent_rows"][row]]
            recurrent["recurrent_state"][slot] = state


def install():
    torch.ops._C.causal_conv1d_update_cpu_vec = convolve_token
    torch.ops._C.selective_state_update_cpu = update_states
    torch.ops._C.mamba_chunk_scan_fwd_cpu = scan
    MambaPrefillCheckpointExporter.export = export_states
    # The CPU scan of vLLM 0.35 gives no states from within a step.
    if "chunk_states" not in inspect.signature(_cpu_ops.mamba_chunk_scan_fwd_cpu).parameters:
        MambaMixer2.get_cache_checkpoint_alignment = lambda mixer: None
