"""Trains an agent that knows only `openai`. Start `python -m rollout_grpc.serve` first."""

import argparse
import operator
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, cycle, islice
from statistics import fmean
from typing import Any

import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM

from rollout_client import EpisodeRecord, RolloutClient, to_batch

QUESTIONS, GROUP, HELD_OUT = 3, 8, 48
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
WORDINGS = {"{} plus {}": "+", "{} minus {}": "-", "{} times {}": "*", "{} less {}": "-"}
OPENING = [("system", "Use symbols."), ("user", "2 times 3"), ("assistant", "2 * 3")]
Task = tuple[str, int]


def agent(api: OpenAI, question: str) -> str:
    """Asks the model for a formula, works it out, and asks for the answer."""
    messages: list[Any] = [{"role": role, "content": text} for role, text in OPENING]

    def ask(content: str) -> str:
        messages.append({"role": "user", "content": content})
        reply = api.chat.completions.create(model="any", messages=messages, max_tokens=8)
        messages.append(reply.choices[0].message)
        return reply.choices[0].message.content or ""

    formula = re.search(r"(\d+) *([-+*]) *(\d+)", ask(question))
    result = OPERATORS[formula[2]](int(formula[1]), int(formula[3])) if formula else "error"
    return ask(f"I get {result}. Your answer?")


def play(client: RolloutClient, task: Task, seed: int) -> tuple[float, EpisodeRecord]:
    episode = client.open_episode(temperature=1.0, seed=seed)
    with OpenAI(base_url=episode.base_url, api_key=episode.api_key) as api:
        answer = agent(api, task[0])
    return reward(answer, task[1]), client.close_episode(episode.id)


def learn(model: Any, group: list[tuple[float, EpisodeRecord]]) -> None:
    """Adds the policy gradient of several episodes on one task."""
    rewards = torch.tensor([score for score, _ in group])
    batch = to_batch(record.rows for _, record in group)
    tokens, own = torch.tensor(batch.token_ids), torch.tensor(batch.loss_mask)
    hidden = model.base_model(tokens).last_hidden_state[:, :-1][own[:, 1:]]
    logprobs = model.lm_head(hidden).log_softmax(-1).gather(1, tokens[own][:, None])[:, 0]
    ratios = (logprobs - torch.tensor(batch.logprobs)[own]).exp()
    advantages = (rewards - rewards.mean())[batch.groups][:, None].expand_as(own)[own]
    (-advantages * ratios).sum().backward()


def reward(answer: str, right: int) -> float:
    """1 if the answer has the right number, and no other."""
    return float(re.findall(r"\d+", answer) == [str(right)])


def tasks() -> list[Task]:
    """No two have the same numbers."""
    pairs = [(a, b) for a in range(12, 100) for b in range(11, a)]
    random.Random(0).shuffle(pairs)
    return [
        (wording.format(a, b), OPERATORS[sign](a, b))
        for (a, b), (wording, sign) in zip(pairs, cycle(WORDINGS.items()))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    held_out, training = tasks()[:HELD_OUT], cycle(tasks()[HELD_OUT:])

    with RolloutClient(options.server) as client, ThreadPoolExecutor(HELD_OUT) as pool:

        def run(batch: list[Task], seed: int) -> tuple[float, list[tuple[float, EpisodeRecord]]]:
            played = list(pool.map(partial(play, client), batch, count(seed)))
            return fmean(score for score, _ in played), played

        client.wait_until_ready()
        client.push_weights(model)
        print(f"held-out reward before: {run(held_out, 0)[0]:.2f}", flush=True)
        for step in range(1, options.steps + 1):
            batch = [task for task in islice(training, QUESTIONS) for _ in range(GROUP)]
            mean, played = run(batch, 1000 * step)
            for start in range(0, len(batch), GROUP):
                group = played[start : start + GROUP]
                if len({score for score, _ in group}) > 1:  # Equal rewards teach nothing.
                    learn(model, group)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            client.push_weights(model)
            print(f"step {step}   reward {mean:.2f}", flush=True)
        print(f"held-out reward after: {run(held_out, 0)[0]:.2f}")


if __name__ == "__main__":
    main()
