"""In bfloat16 at real widths, the served logprobs err no more than the model's own forward pass."""

import copy
import random

import pytest
import torch

from rollout_grpc.core.weights import DType
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model

WIDTHS = {"hidden_size": 1024, "intermediate_size": 3072, "initializer_range": 0.04}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
FAMILIES = {
    "qwen3": {},
    "gemma2": {"sliding_window": 300},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_groups_on_long_prompts_match_the_forward_pass(family, device, tmp_path, caplog):
    on_gpu = device != "cpu"
    settings = WIDTHS | HEADS if on_gpu else {}
    rounded = tiny_model(family, max_position_embeddings=8192, **settings, **FAMILIES[family])
    folder = save_checkpoint(rounded.bfloat16(), tmp_path)
    own = type(rounded).from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    exact = copy.deepcopy(own.to(device)).float()
    engine = SteppedEngine(
        folder, overlap=True, device=device, dtype=DType.BFLOAT16, kv_cache_tokens=16_384
    )
    print(*engine.lines, engine.parts.description, sep="\n")

    rng, calls = random.Random(0), []
    for length in (1, 63, 257, 1030, 4100) if on_gpu else (1, 63, 400):
        prompt = rng.choices(range(256), k=length)
        calls += [engine.start(prompt, max_tokens=rng.randint(8, 48), seed=s) for s in range(4)]
        engine.step(3)
    engine.finish()

    def table(model):
        rows = (oracle_logprobs(model, call.prompt, call.token_ids) for call in calls)
        return torch.tensor([logprob for row in rows for logprob in row])

    served, right = torch.tensor([p for call in calls for p in call.logprobs]), table(exact)
    # The median, since a rounding that changes a token's experts moves its logprob by far.
    ours, theirs = ((values - right).abs() for values in (served, table(own)))
    assert ours.median() < 1.5 * theirs.median()
    assert ours.max() < 5 * theirs.max()
    if on_gpu:
        assert "Triton attention" in engine.parts.description
        assert family != "qwen3" or "Leaving out" not in caplog.text
