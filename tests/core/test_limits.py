import tracemalloc

import pytest

from rollout_grpc.core import limits
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage, GenerateRequest, SamplingParams
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.generation import generate_request_from_message
from rollout_grpc.wire.scoring import score_request_from_message
from tests.support.programs import ROOT


def text(**fields):
    return GenerateRequest(prompt="a", **fields)


def scoring(**fields):
    return ScoreRequest(token_ids=(1, 2), **fields)


CASES = [
    ("n", limits.MAX_SAMPLES, lambda k: text(n=k)),
    ("n", limits.MAX_GROUP_TOKENS, lambda k: limits.check_group(1, k)),
    ("top_logprobs", limits.MAX_TOP_LOGPROBS, lambda k: text(top_logprobs=k)),
    ("k", limits.MAX_TOP_LOGPROBS, lambda k: scoring(k=k)),
    ("prompt_token_ids", limits.MAX_TOKENS, lambda k: GenerateRequest(prompt_token_ids=(1,) * k)),
    ("token_ids", limits.MAX_TOKENS, lambda k: ScoreRequest(token_ids=(1,) * k)),
    ("prompt", limits.MAX_TEXT_CHARACTERS, lambda k: GenerateRequest(prompt="a" * k)),
    (
        "messages",
        limits.MAX_MESSAGES,
        lambda k: GenerateRequest(messages=(ChatMessage("", ""),) * k),
    ),
    (
        "messages",
        limits.MAX_TEXT_CHARACTERS,
        lambda k: GenerateRequest(messages=(ChatMessage("a", ""), ChatMessage("", "a" * (k - 1)))),
    ),
    ("stop", limits.MAX_STOP_STRINGS, lambda k: SamplingParams(stop=("a",) * k)),
    ("stop", limits.MAX_STOP_CHARACTERS, lambda k: SamplingParams(stop=("a", "a" * k))),
    ("stop_token_ids", limits.MAX_STOP_TOKENS, lambda k: SamplingParams(stop_token_ids=(1,) * k)),
]
for make in (text, scoring):
    CASES += [
        ("images", limits.MAX_IMAGES, lambda k, make=make: make(images=(b"a",) * k)),
        ("images", limits.MAX_IMAGE_BYTES, lambda k, make=make: make(images=(b"a", bytes(k - 1)))),
        ("adapter", limits.MAX_NAME_CHARACTERS, lambda k, make=make: make(adapter="a" * k)),
        ("request_id", limits.MAX_NAME_CHARACTERS, lambda k, make=make: make(request_id="a" * k)),
    ]


@pytest.mark.parametrize(("field", "limit", "make"), CASES)
def test_a_limit_is_met_and_one_more_is_refused_with_the_numbers(field, limit, make):
    make(limit)
    with pytest.raises(InvalidRequestError, match=f"{field} .*{limit + 1:,}.*{limit:,}") as caught:
        make(limit + 1)
    assert caught.value.field == field


def test_a_group_of_long_prompts_is_refused():
    with pytest.raises(InvalidRequestError, match="several calls"):
        GenerateRequest(prompt_token_ids=(1,) * 10_000, n=limits.MAX_SAMPLES)


def test_a_message_past_a_limit_is_refused_before_it_is_copied():
    many = [1] * (limits.MAX_TOKENS + 1)
    for convert, message in (
        (generate_request_from_message, pb.GenerateRequest(prompt_token_ids=many)),
        (generate_request_from_message, pb.GenerateRequest(sampling={"stop_token_ids": many})),
        (score_request_from_message, pb.ScoreTopKRequest(token_ids=many)),
    ):
        tracemalloc.start()
        try:
            with pytest.raises(InvalidRequestError, match="limit"):
                convert(message)
            assert tracemalloc.get_traced_memory()[1] < 1e6
        finally:
            tracemalloc.stop()


def test_the_manual_states_every_limit():
    section = (ROOT / "docs/api.md").read_text().partition("\n## Limits")[2]
    for name, limit in vars(limits).items():
        if name.startswith("MAX_"):
            assert (f"{limit >> 20} MiB" if name.endswith("BYTES") else f"{limit:,}") in section
