"""How a prefix that was stored in FP8 changes what SmolLM2-135M predicts for the tokens after it.

Its one argument is a text file. The default is the Python language reference (Python Software Foundation), as
`pydoc_data.topics` has it.
"""

import math
import platform
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwell
from shardwell.transformers import PrefixCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, PREFIX, SCORED = 32, 1024, 128


@torch.no_grad()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = Path(sys.argv[1]).read_text(errors="replace") if sys.argv[1:] else "\n".join(topics.values())
    tokens, length = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids), PREFIX + SCORED + 1
    if (spacing := len(tokens) // PASSAGES) < length:
        sys.exit(f"the text has {len(tokens)} tokens, and needs {PASSAGES * length}")
    losses: dict[str, list[float]] = {"plain": [], "FP8": [], "no prefix": []}
    sizes, divergences, agreements = {}, [], []
    with shardwell.open("256MiB") as store:
        caches = {form: PrefixCache(store, model, MODEL, fp8=form == "FP8") for form in ("plain", "FP8")}
        for passage in tokens.unfold(0, length, spacing)[:PASSAGES, None]:
            prefix, scored = passage[:, :PREFIX], passage[:, PREFIX:-1]
            computed = model.model(prefix, use_cache=True).past_key_values
            logits = {"no prefix": model(scored).logits}
            for form, cache in caches.items():
                cache.save(prefix, computed)
                sizes[form] = sum(stat.size for stat in store.batch_stat(store.list()) if stat)
                restored = cache.restore(passage[:, : PREFIX + 1])
                if restored.get_seq_length() != PREFIX:
                    raise AssertionError("the prefix did not come back")
                logits[form] = model(scored, past_key_values=restored).logits
                store.remove_prefix("")
            logprobs = {form: values[0].float().log_softmax(-1) for form, values in logits.items()}
            for form, values in logprobs.items():
                losses[form].append(-values[range(SCORED), passage[0, PREFIX + 1 :]].mean().item())
            plain, rounded = logprobs["plain"], logprobs["FP8"]
            divergences.append((plain.exp() * (plain - rounded)).sum(-1).mean().item())
            agreements.append((plain.argmax(-1) == rounded.argmax(-1)).float().mean().item())

    print(
        f"Python {platform.python_version()}; {PASSAGES} passages, {SCORED} tokens after {PREFIX} cached ones"
    )
    for form, measured in losses.items():
        size = f", {sizes[form] / PREFIX:.0f} bytes a token" if form in sizes else ""
        print(f"{form:10} perplexity {math.exp(statistics.mean(measured)):.3f}{size}")
    changes = [rounded - plain for plain, rounded in zip(losses["plain"], losses["FP8"], strict=True)]
    error = statistics.stdev(changes) / math.sqrt(PASSAGES)
    print(
        f"FP8 changes it by {math.expm1(statistics.mean(changes)):+.2%}, with a standard error of {error:.2%}"
    )
    print(f"KL divergence {statistics.mean(divergences):.4f}")
    print(f"the same likeliest token in {statistics.mean(agreements):.1%}")


if __name__ == "__main__":
    main()
