import pytest

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import InFlight
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logits, oracle_logprobs

TOKENS = [(7 * i * i + i) % 300 for i in range(512)]


@pytest.mark.parametrize(("start", "k", "temperature"), [(1, 0, 1), (500, 5, 0.5), (511, 300, 2)])
def test_scores_match_the_plain_forward_pass(engine, old, start, k, temperature):
    engine.generate(TOKENS[:505], max_tokens=1)
    beside = engine.start(TOKENS[:9], max_tokens=3)
    call = engine.start_scoring(TOKENS, start=start, k=k, temperature=temperature)
    engine.finish()
    table = (oracle_logits(old, TOKENS[:start], TOKENS[start:]) / temperature).log_softmax(-1)
    for position, row, token in zip(call.positions, table, TOKENS[start:], strict=True):
        assert position.logprob == pytest.approx(row[token].item(), abs=2e-4)
        assert (row > row[token] + 1e-4).sum() < position.rank <= (row > row[token] - 1e-4).sum()
        assert position.top.logprobs == pytest.approx(row.topk(k).values.tolist(), abs=2e-4)
        assert position.top.logprobs == pytest.approx(row[[*position.top.token_ids]], abs=2e-4)
    right = oracle_logprobs(old, beside.prompt, beside.token_ids)
    assert beside.logprobs == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize("in_flight", InFlight)
def test_a_long_sequence_is_scored_in_pieces_by_one_version(folder, old, new, in_flight):
    engine = SteppedEngine(folder, max_sequences=8)
    call = engine.start_scoring(TOKENS)
    engine.step()
    commit = engine.commit(new, in_flight)
    engine.finish()
    assert [len(piece.positions) for piece in call.results] == [128, 128, 128, 127]
    assert {piece.policy_version for piece in call.results} == {0}
    right = oracle_logprobs(old, TOKENS[:1], TOKENS[1:])
    assert [position.logprob for position in call.positions] == pytest.approx(right, abs=2e-4)
    assert commit.result(0)[0] == 1


@pytest.mark.parametrize(
    ("token_ids", "fields", "named"),
    [
        ([1], {}, "nothing to score"),
        ([1, 2], {"start": 0}, "start must be at least 1"),
        ([1, 2], {"temperature": 0}, "temperature"),
        ([1, 2], {"k": 301}, "k is 301"),
        ([1, 300], {}, "300 at position 1"),
        ([1] * 513, {}, "513 tokens, but the context holds 512"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(engine, token_ids, fields, named):
    with pytest.raises(InvalidRequestError, match=named):
        engine.start_scoring(token_ids, **fields)
