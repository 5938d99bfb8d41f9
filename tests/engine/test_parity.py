"""Whatever shares a batch, and with whichever operators, the logprobs are the model's own."""

import random

import pytest
import torch

from rollout_grpc.core.weights import DType
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model

WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "llama-biased-untied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    ),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-yarn": (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3-window": ("qwen3", WINDOW),
    "gpt2": ("gpt2", {}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def ragged_calls(engine, seed=0):
    """Prompts of many lengths, some with common prefixes, that arrive over several steps."""
    rng = random.Random(seed)
    stem = [rng.randrange(256) for _ in range(70)]
    calls = []
    for index in range(10):
        prompt = stem[: rng.randrange(70)] + [rng.randrange(256) for _ in range(1 + index % 4)]
        calls.append(engine.start(prompt, max_tokens=rng.randint(1, 24), seed=index))
        if index % 3 == 2:
            engine.step()
    engine.finish()
    return calls


@pytest.mark.parametrize("portable", [False, True], ids=["tuned", "portable"])
@pytest.mark.parametrize("name", MODELS)
def test_a_ragged_batch_matches_the_plain_forward_pass(name, portable, tmp_path):
    family, changes = MODELS[name]
    model = tiny_model(family, **changes)
    engine = SteppedEngine(save_checkpoint(model, tmp_path), portable=portable, max_step_tokens=37)
    assert not [line for line in engine.lines if "do not reproduce" in line]
    fusable = not portable and family != "gpt2" and "hidden_act" not in changes
    description = engine.parts.description
    assert ("fused layers" in description) == (fusable and " on cpu," in description)
    for call in ragged_calls(engine):
        right = oracle_logprobs(model, call.prompt, call.token_ids)
        assert call.logprobs == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize("portable", [False, True], ids=["tuned", "portable"])
@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT16])
def test_sixteen_bits_err_no_more_than_the_model_itself(dtype, portable, tmp_path):
    rounded = tiny_model("qwen3").to(getattr(torch, dtype))
    folder = save_checkpoint(rounded, tmp_path)
    exact = type(rounded).from_pretrained(folder, dtype=torch.float32)
    own = type(rounded).from_pretrained(folder, dtype=rounded.dtype)
    calls = ragged_calls(SteppedEngine(folder, dtype=dtype, portable=portable))

    def table(model):
        return torch.tensor(
            [p for c in calls for p in oracle_logprobs(model, c.prompt, c.token_ids)]
        )

    served = torch.tensor([logprob for call in calls for logprob in call.logprobs])
    assert (served - table(exact)).norm() < 1.5 * (table(own) - table(exact)).norm()


@pytest.mark.parametrize(
    ("name", "portable"), [("llama", False), ("qwen3", False), ("gpt2", False), ("llama", True)]
)
def test_deterministic_samples_are_the_same_bits_alone_and_in_a_batch(name, portable, tmp_path):
    family, changes = MODELS[name]
    folder = save_checkpoint(tiny_model(family, **changes), tmp_path)
    options = {"deterministic": True, "portable": portable, "device": "cpu"}
    for seed, call in enumerate(ragged_calls(SteppedEngine(folder, max_step_tokens=37, **options))):
        alone = SteppedEngine(folder, **options).generate(
            call.prompt, max_tokens=len(call.token_ids), seed=seed
        )
        assert (alone.token_ids, alone.logprobs) == (call.token_ids, call.logprobs)
