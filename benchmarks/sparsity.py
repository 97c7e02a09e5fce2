"""How many of a real model's bfloat16 weights change in one step of RL, and what a delta of them stores.

The policy has float32 master weights under AdamW. It is rewarded for digits, against the mean of its group.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwell

from .harness import table

QUESTIONS = [
    "What is 17 plus 26?",
    "How many days has March?",
    "Name a prime above 50.",
    "What is 9 times 8?",
]
GROUP, NEW_TOKENS = 6, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rate", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer, weights = (
        torch.optim.AdamW(policy.parameters(), lr=options.rate),
        dict(policy.named_parameters()),
    )
    # A checkpoint in bfloat16 sits in the middle of each rounding interval. Weights in a long run lie
    # anywhere in theirs, and so cross an edge sooner.
    for weight in weights.values():
        weight.data.view(torch.int32).add_(
            torch.randint_like(weight, -0x7FFF, 0x7FFF, dtype=torch.int32) * (weight != 0)
        )
    count, rows = policy.num_parameters(), []
    with shardwell.open(8 * count) as store:
        store.publish("policy", 0, weights, dtype=torch.bfloat16, delta=True)
        for step in range(1, options.steps + 1):
            before, written = (
                [weight.detach().bfloat16() for weight in weights.values()],
                store.traffic().shm_written,
            )
            prompt = tokenizer([f"{QUESTIONS[step % len(QUESTIONS)]} Answer:"] * GROUP, return_tensors="pt")
            tokens = policy.generate(
                **prompt, do_sample=True, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS
            )
            answers = tokens[:, -NEW_TOKENS:]
            rewards = torch.tensor(
                [float(sum(map(str.isdigit, text))) for text in tokenizer.batch_decode(answers)]
            )
            logprobs = (
                policy(tokens).logits[:, -NEW_TOKENS - 1 : -1].log_softmax(-1).gather(2, answers[..., None])
            )
            (-(rewards - rewards.mean()) * logprobs.mean((1, 2))).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            store.publish("policy", step, weights, dtype=torch.bfloat16, delta=True)
            changed = sum(
                int((old != new.bfloat16()).sum()) for old, new in zip(before, weights.values(), strict=True)
            )
            rows.append((step, 100 * changed / count, 50 * (store.traffic().shm_written - written) / count))
    table(["Step", "% of the elements changed", "% of the bytes stored"], rows)


if __name__ == "__main__":
    main()
