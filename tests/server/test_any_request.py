"""Whatever a request holds, a real server gives a sound result or says what is wrong with it."""

import math

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest
from grpc_status import rpc_status
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout_client import InvalidRequestError, join_samples
from rollout_client.calls import GenerateOptions, generate_message
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from rollout_grpc.wire import generation, scoring
from tests.support.models import VOCAB_SIZE
from tests.support.probes import open_channel
from tests.support.properties import seeded


def mostly(usual, odd):
    """Most fields must be sound, or every request would fall at the first check."""
    return st.integers(0, 7).flatmap(lambda roll: odd if roll == 7 else usual)


def some_of(**fields):
    return st.fixed_dictionaries({}, optional=fields)


EDGES = st.sampled_from([0, VOCAB_SIZE, VOCAB_SIZE + 1, 4097, 2**31, 2**32 - 1])
EXTREMES = st.sampled_from([0, -1, 5e-324, 1e-40, 1e39, 1.7e308, math.inf, math.nan])
COUNTS = mostly(st.integers(1, 4), EDGES)
REALS = mostly(st.floats(0.01, 1), EXTREMES | st.floats())
TEXTS = mostly(st.text(min_size=1, max_size=8), st.just(""))
TOKENS = st.lists(mostly(st.integers(0, VOCAB_SIZE - 1), EDGES), max_size=6)
SHARED = {
    "adapter": mostly(st.just(""), TEXTS),
    "images": mostly(st.just([]), st.lists(st.binary(max_size=4), max_size=2)),
    "request_id": TEXTS,
}
MESSAGES = st.lists(
    some_of(role=TEXTS, content=TEXTS, image_count=mostly(st.just(0), COUNTS)), max_size=2
)
PROMPTS = mostly(
    st.fixed_dictionaries({"prompt_token_ids": TOKENS})
    | st.fixed_dictionaries({"prompt": TEXTS})
    | st.fixed_dictionaries({"messages": MESSAGES}),
    some_of(prompt_token_ids=TOKENS, prompt=TEXTS, messages=MESSAGES),
)
SAMPLING = some_of(
    temperature=REALS,
    top_p=REALS,
    min_p=REALS,
    repetition_penalty=REALS,
    top_k=st.integers(-2, 5) | st.just(2**31 - 1),
    seed=st.integers(0, 2**64 - 1),
    stop_token_ids=TOKENS,
    stop=st.lists(TEXTS, max_size=2),
)
OPTIONS = some_of(
    n=COUNTS.filter(lambda n: not 4 < n <= 4096),
    top_logprobs=COUNTS,
    return_sampling_mask=st.booleans(),
    return_prompt_token_ids=st.booleans(),
    return_routed_experts=mostly(st.just(False), st.just(True)),
    stream=st.booleans(),
    **SHARED,
)


@pytest.fixture(scope="module")
def stub(server):
    with open_channel(server.address) as channel:
        yield RolloutServiceStub(channel)


def replies(method, request):
    """None for a clear refusal."""
    try:
        return list(method(request, timeout=60))
    except grpc.RpcError as error:
        failure = error
    if failure.code() is not grpc.StatusCode.FAILED_PRECONDITION or not request.adapter:
        assert failure.code() is grpc.StatusCode.INVALID_ARGUMENT, failure.details()
        assert any(d.Is(BadRequest.DESCRIPTOR) for d in rpc_status.from_call(failure).details)
    return None


@seeded
@given(prompt=PROMPTS, sampling=SAMPLING, options=OPTIONS, length=st.integers(1, 3))
def test_any_generate_request(stub, prompt, sampling, options, length):
    request = pb.GenerateRequest(**prompt, **options, sampling=sampling | {"max_tokens": length})
    if (pieces := replies(stub.Generate, request)) is None:
        return
    samples = join_samples(map(generation.sample_from_message, pieces))
    assert [sample.index for sample in samples] == list(range(options.get("n", 1)))
    assert sum(map(bool, prompt.values())) == 1
    assert not any((request.adapter, request.images, request.return_routed_experts))
    for sample in samples:
        assert 0 < len(sample.token_ids) == len(sample.logprobs) <= length
        assert all(-math.inf < logprob <= 0 for logprob in sample.logprobs)
        assert sample.finish_reason in ("stop", "length")


@seeded
@given(token_ids=TOKENS, options=some_of(start=COUNTS, k=COUNTS, temperature=REALS, **SHARED))
def test_any_scoring_request(stub, token_ids, options):
    request = pb.ScoreTopKRequest(token_ids=token_ids, **options)
    pieces = replies(stub.ScoreTopK, request)
    start, k = options.get("start", 1), options.get("k", 0)
    is_sound = (
        1 <= start < len(token_ids)
        and max(token_ids) < VOCAB_SIZE
        and k <= VOCAB_SIZE
        and 0 < options.get("temperature", 1) < math.inf
        and not (request.adapter or request.images)
    )
    assert (pieces is not None) == is_sound
    positions = [p for piece in pieces or () for p in scoring.scores_from_message(piece).positions]
    assert len(positions) == (len(token_ids) - start if is_sound else 0)
    assert all(p.logprob <= 0 and 1 <= p.rank <= VOCAB_SIZE for p in positions)


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 5)
    | st.sampled_from([2**64, 10**400, "user", "text", "image", "\ud800", b"a"])
    | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "image"]), inner)
    ),
    max_leaves=6,
)


@settings(seeded, max_examples=250)
@given(
    prompt=st.just([1]) | ANYTHING,
    options=st.dictionaries(
        st.sampled_from([*GenerateOptions.__annotations__]), ANYTHING, max_size=2
    ),
)
def test_any_arguments_become_a_request_that_the_server_reads_back_or_are_refused(prompt, options):
    try:
        message = generate_message(prompt, options, stream=False)
    except InvalidRequestError:
        return
    request = generation.generate_request_from_message(message)
    assert generation.generate_request_to_message(request) == message
