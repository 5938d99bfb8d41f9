"""GRPO in plain torch, with no trainer. Start `python -m rollout_grpc.serve` first."""

import argparse
from itertools import cycle, islice

import torch
from sums import task
from transformers import AutoModelForCausalLM

from rollout_client import RolloutClient, to_batch

PROMPTS, GROUP = 4, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--learning-rate", type=float, default=2e-5)
parser.add_argument("--steps", type=int, default=5)
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
dataset = cycle(task.split()[0])

with RolloutClient(options.server) as client:
    client.wait_until_ready()
    client.push_weights(model)
    for step in range(1, options.steps + 1):
        rows = list(islice(dataset, PROMPTS))
        groups = client.generate_many(
            [row["prompt"] for row in rows],
            n=GROUP,
            max_tokens=task.MAX_TOKENS,
            seed=step * PROMPTS,
        )
        rewards = torch.tensor(
            [[task.Reply.of(row, s).reward for s in groups[i]] for i, row in enumerate(rows)]
        )
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)

        batch, advantages = to_batch(groups), advantages.view(-1, 1)
        tokens, mask = torch.tensor(batch.token_ids), torch.tensor(batch.loss_mask[:, 1:])
        # Padding on the right changes no logit before it.
        table = model(tokens[:, :-1]).logits.log_softmax(-1)
        logprobs = table.gather(2, tokens[:, 1:, None])[..., 0]
        ratio = (logprobs - torch.tensor(batch.logprobs[:, 1:])).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        (-(gain * mask).sum(1) / mask.sum(1)).mean().backward()

        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        client.push_weights(model)
        print(f"step {step}   reward {rewards.mean():.2f}   ratio {ratio[mask].mean():.4f}")
