"""Parts are recognised by what they compute, and one that computes anything more is not."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridMLP
from transformers.models.lfm2.modeling_lfm2 import Lfm2Config, Lfm2MLP
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rollout_grpc.ops import parts
from tests.support.models import tiny_model


def found(recognise, model):
    return [part for module in model.modules() if (part := recognise(module))]


@pytest.mark.parametrize(
    ("family", "norms", "activations", "rotaries", "projections"),
    [
        ("qwen3", {(0.0, True)}, {"silu"}, 2, [3, 2, 3, 2]),
        ("gemma2", {(1.0, False)}, {"gelu_tanh"}, 2, [3, 2, 3, 2]),
        ("olmo2", {(0.0, False)}, {"silu"}, 2, [3, 2, 3, 2]),
        # Its norm subtracts the mean, and its rotary embedding pairs neighbours.
        ("cohere", set(), {"silu"}, 0, [3, 2, 3, 2]),
        ("gpt2", set(), set(), 0, []),
    ],
)
def test_the_parts_of_a_family(family, norms, activations, rotaries, projections):
    model = tiny_model(family)
    assert {norm[1:] for norm in found(parts.rms_norm_of, model)} == norms
    assert {mlp.activation for mlp in found(parts.gated_mlp_of, model)} == activations
    assert len(found(parts.rotary_of, model)) == rotaries
    assert list(map(len, parts.projections_of_one_input(model))) == projections


def test_a_part_that_differs_only_on_large_values_is_not_recognised(model):
    class ClampedMlp(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1e6))

    class ClampedNorm(LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x.clamp(max=1e3))

    mlp = LlamaMLP(model.config)
    assert parts.gated_mlp_of(mlp) == (mlp.gate_proj, mlp.up_proj, mlp.down_proj, "silu")
    assert parts.gated_mlp_of(ClampedMlp(model.config)) is None
    mlp.act_fn = nn.GELU()
    assert parts.gated_mlp_of(mlp) is None
    assert parts.rms_norm_of(LlamaRMSNorm(8).to(torch.float16)) == (1e-6, 0.0, True)
    assert parts.rms_norm_of(ClampedNorm(8)) is None


def test_a_gate_may_be_a_function_or_either_factor_but_not_the_other_half():
    class SwappedHalves(GraniteMoeHybridMLP):
        def forward(self, x):
            up, gate = self.input_linear(x).chunk(2, dim=-1)
            return self.output_linear(self.activation(gate) * up)

    mlp = Lfm2MLP(Lfm2Config(hidden_size=8, intermediate_size=8))
    assert parts.gated_mlp_of(mlp) == (mlp.w1, mlp.w3, mlp.w2, "silu")
    config = SimpleNamespace(hidden_size=8, shared_intermediate_size=8, hidden_act="silu")
    mlp = GraniteMoeHybridMLP(config)
    assert parts.joined_mlp_of(mlp) == (*[mlp.input_linear] * 2, mlp.output_linear, "silu")
    assert parts.joined_mlp_of(SwappedHalves(config)) is None
