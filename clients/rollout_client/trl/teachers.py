"""A distillation run's teachers, and the check that they speak the student's vocabulary."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from rollout_client.training.retry import Retry
from rollout_client.training.server import Server, Target
from rollout_client.training.servers import Servers
from rollout_client.trl import over_http
from rollout_client.trl.distillation_config import AsyncDistillationConfig, is_address
from rollout_grpc.core.errors import PreconditionError, RolloutError

_SAMPLED_TOKENS = 48
_ADDED_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Teacher:
    """It scores over gRPC if its target has an address, and else through TRL's HTTP requests."""

    target: Target
    version: int = 0


def start_teachers(
    config: AsyncDistillationConfig, servers: Servers, tokenizer: Any
) -> dict[str, Server]:
    """Returns before they have loaded."""
    teachers = config._teachers()
    for name, model in teachers.items():
        if not is_address(model):
            theirs = AutoTokenizer.from_pretrained(
                model, trust_remote_code=config.trust_remote_code
            )
            _compare_vocabularies(f"{name!r} ({model})", tokenizer.get_vocab(), theirs.get_vocab())
    flags = shlex.split(config.teacher_server_flags)
    return {
        name: servers.reach(place)
        if is_address(place)
        else servers.start(place, flags, f"teacher_server_{index}.log")
        for index, (name, place) in enumerate(teachers.items())
    }


def check_teacher(name: str, server: Server, student: Server, tokenizer: Any) -> Teacher:
    info, who = server.wait(), f"{name!r} ({server.address})"
    _check_apart(who, info.instance_id, student)
    if info.vocab_size < len(tokenizer):
        raise _refusal(
            who, f"it has {info.vocab_size:,} tokens, and the student {len(tokenizer):,}"
        )
    for text in _probes(tokenizer, info.max_model_len):
        (sample,) = server.client.generate(text, max_tokens=1, return_prompt_token_ids=True)
        _compare_encodings(who, tokenizer, text, list(sample.prompt_token_ids))
    return Teacher(server.target(), info.policy_version)


def check_http_teacher(name: str, target: Target, student: Server, tokenizer: Any) -> Teacher:
    retry, who = Retry(target.timeout), f"{name!r} ({target.url})"
    while True:
        try:
            card = over_http.request(target, "/v1/models")["data"][0]
            break
        except RolloutError as error:
            time.sleep(retry.pause_after(error))
    instance_id = None
    with suppress(RolloutError):  # vLLM has this route only in its development mode.
        instance_id = over_http.request(target, "/server_info").get("instance_id")
    _check_apart(who, instance_id, student)
    for text in _probes(tokenizer, card.get("max_model_len") or 512):
        payload = {"model": card["id"], "prompt": text, "max_tokens": 1, "return_token_ids": True}
        (choice,) = over_http.request(target, "/v1/completions", payload)["choices"]
        _compare_encodings(who, tokenizer, text, choice["prompt_token_ids"])
    return Teacher(target)


def _check_apart(who: str, instance_id: str | None, student: Server) -> None:
    if instance_id == student.wait().instance_id:
        raise PreconditionError(
            f"The teacher {who} is the student's own server, whose weights every sync replaces. "
            "Give it a server of its own."
        )


def _probes(tokenizer: Any, context: int) -> list[str]:
    """A server does not list its vocabulary, so it is asked to encode tokens from all over ours."""
    size = len(tokenizer)
    # A placeholder for an image or the like cannot be sent by itself.
    placeholders = set(getattr(tokenizer, "model_specific_special_tokens", {}).values())
    added = [i for token, i in tokenizer.get_added_vocab().items() if token not in placeholders]
    spread = range(0, tokenizer.vocab_size, max(1, size // _SAMPLED_TOKENS))
    pieces = [tokenizer.decode([token]) for token in (*spread, *sorted(added)[:_ADDED_TOKENS])]
    # Even at one token a byte, each text fits the context.
    texts = [""]
    for piece in (f"{piece} " for piece in pieces if len(piece.encode()) < context // 2):
        if len((texts[-1] + piece).encode()) > context // 2:
            texts.append("")
        texts[-1] += piece
    return texts


def _compare_encodings(who: str, tokenizer: Any, text: str, theirs: list[int]) -> None:
    ours = tokenizer.encode(text, add_special_tokens=False)
    # Either side may put a token of its own at the start or at the end.
    if not any(theirs[skip : skip + len(ours)] == ours for skip in (0, 1)):
        raise _refusal(who, f"it encodes {text[:40]!r}... differently")


def _compare_vocabularies(who: str, ours: dict[str, int], theirs: dict[str, int]) -> None:
    if differing := [token for token, index in ours.items() if theirs.get(token) != index]:
        token = min(differing, key=ours.__getitem__)
        raise _refusal(
            who,
            f"it lacks or moves {len(differing):,} of the student's {len(ours):,} tokens, "
            f"such as {token!r}",
        )


def _refusal(who: str, difference: str) -> PreconditionError:
    return PreconditionError(
        f"The teacher {who} has another vocabulary than the student: {difference}. Its logprobs "
        "would be those of other tokens. Choose a teacher with the student's tokenizer."
    )
