"""verl's sampling parameters as our options, and our results as its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from rollout_client import Sample, Scores
from rollout_grpc.core.errors import InvalidRequestError


def generate_options(
    params: Mapping[str, Any], config: Any, room: int, used: int
) -> dict[str, Any]:
    """For a prompt of `used` tokens, which leaves `room` in the context."""
    options = {
        "repetition_penalty": config.repetition_penalty,
        "ignore_eos": config.ignore_eos,
        "return_routed_experts": config.enable_rollout_routing_replay,
        **params,
    }
    # These only choose what the output holds.
    for name in ("logprobs", "prompt_logprobs", "detokenize"):
        options.pop(name, None)
    if options.get("n") not in (1, None):
        raise InvalidRequestError("verl's output holds one sample. Leave n out, and set rollout.n.")
    budget = config.response_length - max(0, used - config.prompt_length)
    limits = options.pop("max_tokens", None), options.pop("max_new_tokens", None), max(1, budget)
    wanted = next(limit for limit in limits if limit is not None)
    return options | {"max_tokens": min(wanted, max(1, room))}


def seed_for(run_seed: int, version: int, request_id: str) -> int:
    """With `full_determinism`, a request's id is its place in the batch."""
    return xxhash.xxh3_64_intdigest(f"{run_seed} {version} {request_id}".encode())


def output_fields(sample: Sample, version: int, *, logprobs: bool) -> dict[str, Any]:
    """Those of a `TokenOutput`. `version` stands in where no token was sampled."""
    versions, experts = sample.policy_versions or (version,), sample.routed_experts
    return {
        "token_ids": list(sample.token_ids),
        "log_probs": list(sample.logprobs) if logprobs else None,
        "routed_experts": np.array(experts, np.int16) if experts else None,
        "stop_reason": "aborted" if sample.finish_reason == "abort" else "completed",
        "extra_fields": {
            "global_steps": versions[-1],
            "min_global_steps": min(versions),
            "max_global_steps": max(versions),
            "num_cached_tokens": sample.cached_prompt_tokens,
        },
    }


def teacher_fields(prompt: Sequence[int], scores: Scores, k: int) -> dict[str, Any]:
    """Row `i` is about token `i + 1`: that token or the top `k`. The last row is filler."""
    if k:
        ids = [list(position.top.token_ids) for position in scores.positions]
        logprobs = [list(position.top.logprobs) for position in scores.positions]
    else:
        ids = [[token] for token in prompt[1:]]
        logprobs = [[position.logprob] for position in scores.positions]
    width = len(ids[0])
    return {"prompt_ids": [*ids, [0] * width], "prompt_logprobs": [*logprobs, [0.0] * width]}
