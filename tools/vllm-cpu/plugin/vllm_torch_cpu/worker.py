"""vLLM's CPU worker, with Python in place of the compiled helpers of its model runner."""

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from . import recurrent


def replaces(function):
    assert hasattr(_cpu_ops, function.__name__), f"this vLLM has no {function.__name__}"
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """Each row of the batch as (its request's index, first token, end)."""
    edges = starts.tolist()
    return zip(requests.tolist(), edges, edges[1:], strict=False)


@replaces
def gather_block_table_cpu(table, out, requests, counts, padded_rows):
    for row, request in enumerate(requests.tolist()):
        out[row, : counts[request]] = table[request, : counts[request]]


@replaces
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for request, start, end in spans(requests, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = table[request, at // size].long() * size + at % size


@replaces
def prepare_prefill_inputs_cpu(inputs, upcoming, requests, starts, tokens, prompt_lengths, computed):
    for request, start, end in spans(requests, starts):
        done, prompt = int(computed[request]), int(prompt_lengths[request])
        if done < prompt:
            after = done + end - start
            inputs[start:end] = tokens[request, done:after]
            upcoming[..., request] = tokens[request, after] if after < prompt else 0


@replaces
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        done = int(computed[request])
        lengths[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@replaces
def combine_sampled_and_draft_tokens_cpu(inputs, requests, last, starts, lengths, prompt_lengths, *drafts):
    assert drafts[2] == len(requests), "vllm-torch-cpu has no speculative decoding"
    for row, (request, _, end) in enumerate(spans(requests, starts)):
        if lengths[row] > prompt_lengths[request]:
            inputs[end - 1] = int(last[request])
    return starts[1 : len(requests) + 1].long() - 1


@replaces
def post_update_cpu(requests, computed, last, histogram, sampled, accepted, rejected, starts, tokens, totals):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : accepted[row]].tolist():
            last[request] = tokens[request, totals[request]] = token
            totals[request] += 1
            if histogram is not None:
                histogram[request, token] += 1
        computed[request] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@replaces
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divide, drafting, fp64):
    chosen = logits.argmax(dim=-1)
    for row, request in enumerate(requests.tolist()):
        if heat := float(temperatures[request]):
            dice = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            odds = (logits[row].float() / (heat if divide else 1)).softmax(dim=-1)
            chosen[row] = int(torch.multinomial(odds, 1, generator=dice))
    return chosen


def fused_moe(out, rows, gate_and_up, down, bias, down_bias, shares, chosen, skip_shares, activation, isa):
    assert activation == "silu" and bias is None and not skip_shares, "vllm-torch-cpu has only plain experts"
    out.zero_()
    for expert in range(len(down)):
        row, choice = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (rows[row] @ gate_and_up[expert].T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        out.index_add_(0, row, result * shares[row, choice, None].to(out.dtype))


recurrent.install()
torch.ops._C.cpu_fused_moe = fused_moe
torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding
torch.accelerator.current_device_index = lambda: 0  # MooncakeConnector asks even without a GPU
layer_utils.check_cpu_sgl_kernel = lambda *shape: False  # AMX hosts would pick a compiled GEMM


class Worker(CPUWorker):
    """Naming this class makes each worker process import the replacements above."""
