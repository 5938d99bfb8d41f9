"""One prompt's overflow must not reach another through the prefix cache."""

import pytest
import torch

from rollout_grpc.core.errors import ServerError
from rollout_grpc.core.weights import DType
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model

START, HUGE = [5, 6, 7, 8], 200


@pytest.fixture(scope="module")
def model():
    """Only the token `HUGE` has the feature that the first layer's values blow up."""
    model = tiny_model(tie_word_embeddings=False)
    with torch.no_grad():
        embeddings = model.get_input_embeddings().weight
        embeddings[:, 0] = 0
        embeddings[HUGE, 0] = 10
        model.model.layers[0].self_attn.v_proj.weight[:, 0] = 6e4
    return model


@pytest.mark.parametrize("order", ["after", "together", "between chunks"])
@pytest.mark.parametrize("kind", ["sampling", "scoring"])
def test_only_the_prompt_that_overflows_fails(model, tmp_path, order, kind):
    folder = save_checkpoint(model, tmp_path)
    engine = SteppedEngine(folder, dtype=DType.FLOAT16, max_step_tokens=16)
    length = 40 if order == "between chunks" else 2
    failing = engine.start([*START, HUGE, *[9] * length], max_tokens=2)
    for _ in range({"after": 9, "together": 0, "between chunks": 1}[order]):
        engine.step()
    if kind == "sampling":
        healthy = engine.start([*START, 10], max_tokens=3)
        engine.finish()
        tokens, logprobs = healthy.token_ids, healthy.logprobs
    else:
        tokens = [11, 12]
        healthy = engine.start_scoring([*START, 10, *tokens], start=5)
        engine.finish()
        logprobs = [position.logprob for position in healthy.positions]
    assert [type(result) for result in failing.results] == [ServerError]
    assert logprobs == pytest.approx(oracle_logprobs(model, [*START, 10], tokens), abs=0.05)
    assert engine.scheduler.cache.used == 0
