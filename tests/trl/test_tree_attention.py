import random

import pytest
import torch

from rollout_client.trl import tree_attention
from rollout_client.trl.internals.rows import pack_tree, tree_inputs
from tests.support.models import VOCAB_SIZE, tiny_model

FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
}


def forest(seed):
    """Sequences that branch off each other anywhere, repeat, extend or share nothing."""
    rng = random.Random(seed)
    sequences = []
    for _ in range(9):
        stem = rng.choice([[], *sequences])
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        sequences.append(stem + rng.choices(range(VOCAB_SIZE), k=rng.randint(2, 14)))
    return [*sequences, sequences[0]]


def logits_and_gradients(model, logits):
    model.zero_grad()
    logits.logsumexp(dim=-1).mean().backward()
    return logits.detach(), [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize("block", [7, 512])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_tree_equals_each_sequence_alone(family, block, monkeypatch):
    monkeypatch.setattr(tree_attention, "_BLOCK", block)
    sequences = forest(seed=block + len(family))
    model = tiny_model(family, **FAMILIES[family])
    alone = torch.cat([model(torch.tensor([tokens])).logits[0, :-1] for tokens in sequences])
    expected = logits_and_gradients(model, alone)

    tree_attention.use_tree_attention(model)
    packed, predicting = pack_tree(sequences)
    together = model(**tree_inputs(packed, model.device), use_cache=False).logits[0]

    assert len(together) < sum(map(len, sequences))
    actual = logits_and_gradients(model, together[predicting])
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)
