"""GRPO in plain torch, with no trainer. Start `python -m rollout_grpc.serve` first."""

import argparse
from itertools import cycle
from typing import Any

import torch
from sums import task
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_client import RolloutClient, Sample

PROMPTS, GROUP = 4, 8


def logprobs(model: Any, prompt: list[int], group: tuple[Sample, ...]) -> list[torch.Tensor]:
    """The model's logprob of each sampled token. Padding on the right changes none of them."""
    rows = [torch.tensor([*prompt, *sample.token_ids]) for sample in group]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    sampled = tokens[:, len(prompt) :]
    logits = model(tokens[:, :-1], logits_to_keep=sampled.shape[1]).logits
    table = logits.log_softmax(-1).gather(2, sampled[..., None])[..., 0]
    return [row[: len(sample.token_ids)] for row, sample in zip(table, group, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    rows = cycle(task.split()[0])

    with RolloutClient(options.server) as client:
        client.wait_until_ready()
        client.push_weights(model, policy_version=1)
        for step in range(1, options.steps + 1):
            mean_reward = 0.0
            for seed in range(step * PROMPTS, (step + 1) * PROMPTS):
                row = next(rows)
                prompt = tokenizer.apply_chat_template(
                    row["prompt"], add_generation_prompt=True, return_dict=False
                )
                group = client.generate(
                    prompt, n=GROUP, max_tokens=task.MAX_TOKENS, seed=seed, min_policy_version=step
                )
                rewards = torch.tensor([task.Reply.of(row, sample).reward for sample in group])
                mean_reward += rewards.mean().item() / PROMPTS
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

                loss = torch.zeros(())
                ours = logprobs(model, prompt, group)
                for sample, new, advantage in zip(group, ours, advantages, strict=True):
                    ratio = (new - torch.tensor(sample.logprobs)).exp()
                    loss -= torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
                (loss / (PROMPTS * GROUP)).backward()

            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            client.push_weights(model, policy_version=step + 1)
            print(f"step {step}   reward {mean_reward:.2f}   last ratio {ratio.mean():.4f}")


if __name__ == "__main__":
    main()
