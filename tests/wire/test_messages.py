import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout_client import join_samples
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import (
    ChatMessage,
    FinishReason,
    GenerateRequest,
    Resumption,
    Sample,
    SamplingParams,
    ToolCall,
    TopLogprobs,
)
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire import generation, scoring
from rollout_grpc.wire.dtypes import dtype_from_message
from tests.support.properties import seeded

CHAT = {
    "messages": (
        ChatMessage("user", "hi", 2),
        ChatMessage("user", "", parts=("a", None, "")),
        ChatMessage("assistant", "", reasoning="So.", tool_calls=(ToolCall("f", "{}", "1"),)),
        ChatMessage("tool", "3", tool_call_id="1", name="f"),
    ),
    "tools": ("{}",),
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "chat_template_kwargs": "{}",
    "continue_final_message": True,
    "add_generation_prompt": False,
    "parse_reply": True,
}


@pytest.mark.parametrize(
    "prompt",
    [{"prompt_token_ids": (0, 5)}, {"prompt": "é"}, CHAT],
)
@pytest.mark.parametrize("form", [{"json_schema": "{}"}, {"regex": "a"}, {"choices": ("a", "")}])
def test_every_field_of_a_request_arrives(prompt, form):
    sampling = SamplingParams(
        max_tokens=3,
        temperature=0.0,
        top_p=0.3,
        top_k=-1,
        min_p=0.1,
        repetition_penalty=1.1,
        seed=0,
        stop_token_ids=(0, 7),
        stop=("x",),
        ignore_eos=True,
        min_tokens=2,
        presence_penalty=-0.5,
        frequency_penalty=0.5,
        logit_bias=((0, -1.5), (4, 100.0)),
        bad_words=("a",),
        allowed_token_ids=(0, 4),
        skip_special_tokens=False,
        include_stop_str_in_output=True,
        **form,
    )
    request = GenerateRequest(
        **prompt,
        sampling=sampling,
        n=2,
        top_logprobs=4,
        return_sampling_mask=True,
        min_policy_version=2**63,
        stream=True,
        adapter="é",
        images=(b"a", b"b"),
        return_prompt_token_ids=True,
        return_routed_experts=True,
        return_raw_logprobs=True,
        return_entropy=True,
        request_id="r",
    )
    message = generation.generate_request_to_message(request)
    if prompt is CHAT:
        assert len(message.ListFields()) == len(pb.GenerateRequest.DESCRIPTOR.fields) - 2
    assert len(message.sampling.ListFields()) == len(pb.SamplingParams.DESCRIPTOR.fields) - 2
    assert generation.generate_request_from_message(message) == request


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        (ChatMessage("user", "hi", 1), 3),
        (SamplingParams(top_k=3, ignore_eos=True), 10),
        (GenerateRequest(prompt="a", resume=(Resumption(1),)), 17),
        (Sample(token_ids=(1,), routed_experts=(((1,),),)), 12),
    ],
)
def test_a_pickle_from_before_the_newer_fields_loads_with_their_defaults(
    value, fields, monkeypatch
):
    state = value.__getstate__()[:fields]
    with monkeypatch.context() as patch:
        patch.setattr(type(value), "__getstate__", lambda _: state)
        stored = pickle.dumps(value)
    assert pickle.loads(stored) == value


def test_newer_fields_come_after_those_that_pickles_hold():
    released = {
        SamplingParams: (10, "ignore_eos"),
        GenerateRequest: (16, "resume"),
        Sample: (12, "routed_experts"),
    }
    for kind, (count, last) in released.items():
        assert list(kind.__dataclass_fields__)[count - 1] == last


def test_every_field_of_a_scoring_request_arrives():
    request = ScoreRequest(
        token_ids=(1, 2, 3),
        start=2,
        k=4,
        temperature=0.5,
        min_policy_version=5,
        adapter="é",
        images=(b"a",),
        request_id="r",
    )
    message = scoring.score_request_to_message(request)
    assert len(message.ListFields()) == len(pb.ScoreTopKRequest.DESCRIPTOR.fields)
    assert scoring.score_request_from_message(message) == request


def test_unset_fields_are_neutral():
    message = pb.GenerateRequest(prompt="a")
    assert generation.generate_request_from_message(message) == GenerateRequest(prompt="a")
    message = pb.ScoreTopKRequest(token_ids=[1, 2])
    assert scoring.score_request_from_message(message) == ScoreRequest(token_ids=(1, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_tokens", 0), ("top_p", 0), ("repetition_penalty", 0), ("temperature", math.nan)],
)
def test_a_zero_or_nan_that_was_set_is_not_taken_for_unset(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        generation.generate_request_from_message(
            pb.GenerateRequest(prompt="a", sampling={name: value})
        )


@pytest.mark.parametrize("number", [0, 99])
def test_an_unknown_dtype_is_refused(number):
    with pytest.raises(InvalidRequestError, match=f"{number}.*D_TYPE_FLOAT32"):
        dtype_from_message(number)


@settings(seeded, max_examples=25)
@given(
    widths=st.lists(st.sampled_from([0, 1, 9_000, 40_000]), max_size=6),
    characters=st.sampled_from([0, 5, 32_768, 70_000]),
    prompt=st.sampled_from([0, 3, 70_000]),
    routed=st.sampled_from([0, 2, 5_000]),
    reason=st.sampled_from([None, *FinishReason]),
)
def test_a_samples_messages_join_to_the_sample(widths, characters, prompt, routed, reason):
    sample = Sample(
        index=3,
        token_ids=tuple(range(len(widths))),
        logprobs=tuple(-i / 4 for i in range(len(widths))),
        policy_versions=tuple(2**40 + i for i in range(len(widths))),
        top_logprobs=tuple(TopLogprobs(tuple(range(k)), (-0.5,) * k) for k in widths),
        sampling_masks=tuple(tuple(range(k)) for k in widths),
        text=("語a🙂" * characters)[:characters],
        finish_reason=reason,
        prompt_tokens=9,
        cached_prompt_tokens=8,
        prompt_token_ids=tuple(range(prompt)),
        routed_experts=tuple(((i, 1), (2, 3), (4, i)) for i in range(routed)),
        raw_logprobs=tuple(-i / 2 for i in range(len(widths))),
        entropies=tuple(i / 2 for i in range(len(widths))),
        content="語" * characters if routed else None,
        reasoning="a" * prompt if routed else "",
        tool_calls=tuple(ToolCall("f", "a" * k, "1") for k in widths if routed),
    )
    messages = list(generation.sample_to_messages(sample))
    assert all(message.ByteSize() < 2**20 for message in messages)
    assert not any(message.finish_reason for message in messages[:-1])
    assert join_samples(map(generation.sample_from_message, messages)) == (sample,)
