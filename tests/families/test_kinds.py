"""One family of each kind. `make families` puts all the others through the same checks."""

import json
import sys

import pytest
import torch
import transformers

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import DType
from tests.families.checks import check_batches, check_sixteen_bits, check_updates, way_of
from tests.families.shrinking import build, what_shrinking_hides
from tests.support.engines import SteppedEngine

PADDED = "native: sequences of any length share a batch"
EQUAL = "native: sequences of equal length share a batch"
UNCACHED = "native: each token reads its whole sequence again"
KINDS = {
    "window": ("mistral", "flat", "only attention"),
    "soft cap": ("gemma2", "flat", "only attention"),
    "sinks": ("gpt_oss", "flat", "only attention"),
    "latent attention": ("deepseek_v3", "flat", "only attention"),
    "experts": ("mixtral", "flat", "only attention"),
    "shapes by layer": ("mimo_v2_flash", "flat", "only attention"),
    "convolutional": ("lfm2", "flat", "recurrent state"),
    "recurrent": ("mamba", f"{PADDED}, and a prompt is read in one pass", "state"),
    "gated delta rule": ("qwen3_5_text", "flat", "recurrent state"),
    "Mamba-2": ("granitemoehybrid", "flat", "recurrent state"),
    "hybrid of another kind": ("jamba", f"{PADDED}, and a prompt is read in one pass", "state"),
    "sparse attention": ("deepseek_v32", EQUAL, "state"),
    "positions by batch": ("phi3+longrope", PADDED, "rotary frequencies change beyond 16"),
    "positions in the mask": ("bloom", PADDED, "takes no positions"),
    "chunks in the mask": ("llama4_text", EQUAL, "mask holds a pattern"),
    "positions from the cache": ("inkling_text", EQUAL, "state"),
    "positions of its own": ("roberta", UNCACHED, "positions from 0"),
    "no attention interface": ("gpt_neo", PADDED, "way of their own"),
}
REMOTE_CODE = """
import transformers

class HalvedConfig(transformers.LlamaConfig):
    model_type = "halved"

class Halved(transformers.LlamaForCausalLM):
    config_class = HalvedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: output / 2)
"""


def saved(name, folder):
    if name.partition("+")[0] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {name}.")
    model = build(name, seed=0)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_family_is_served_exactly_in_the_fastest_way_that_fits(kind, tmp_path):
    name, way, reason = KINDS[kind]
    model = saved(name, tmp_path)
    assert not what_shrinking_hides(model)
    parts = check_batches(model, tmp_path)
    assert way_of(parts) == way
    assert reason in parts.runner_reason


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_portable_attention_has_caps_sinks_and_unequal_sizes_too(name, tmp_path):
    assert check_batches(saved(name, tmp_path), tmp_path, portable=True).runner == "flat"


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_text"])
def test_weights_arrive_under_runtime_and_checkpoint_names(name, tmp_path):
    check_updates(saved(name, tmp_path), tmp_path, build(name, seed=1))


@pytest.mark.parametrize(
    ("name", "free_bytes"),
    [("mamba", 1 << 40), ("mamba", 0), ("qwen3_5_text", 0), ("minimax", 0), ("ergo", 0)],
)
def test_sixteen_bits_change_no_choice(name, free_bytes, tmp_path, monkeypatch):
    """Mamba's lost state looks like rounding, MiniMax has rounded tables, Ergo mixes dtypes."""
    monkeypatch.setattr("rollout_grpc.runners.selection.upcast.free_memory", lambda _: free_bytes)
    saved(name, tmp_path)
    check_sixteen_bits(tmp_path, SteppedEngine(tmp_path).parts)


def test_the_check_in_float32_leaves_the_served_tensors_in_place(tmp_path):
    saved("lfm2", tmp_path)
    engine, zeros = SteppedEngine(tmp_path, dtype=DType.BFLOAT16), build("lfm2", seed=0)
    for tensor in zeros.parameters():
        tensor.data.zero_()
    engine.commit(zeros)
    uniform = -torch.tensor(zeros.config.vocab_size).log().item()
    assert engine.generate([5, 6], max_tokens=2).logprobs == pytest.approx([uniform] * 2)


def test_the_flag_overrides_the_choice_only_where_that_is_exact(tmp_path):
    parts = check_batches(saved("gemma2", tmp_path), tmp_path, runner="native")
    assert (parts.runner, parts.runner_reason) == ("native", "--runner asks for it")
    saved("mamba", tmp_path)
    with pytest.raises(StartupError, match=r"flat runner cannot .* convolutional"):
        SteppedEngine(tmp_path, runner="flat")


def test_a_context_below_the_rotary_threshold_allows_the_flat_runner(tmp_path):
    saved("phi3+longrope", tmp_path)
    assert SteppedEngine(tmp_path, max_model_len=16).parts.runner == "flat"


@pytest.mark.parametrize("name", ["xlnet", "reformer"], ids=["at once", "in long sequences"])
def test_a_model_that_looks_ahead_is_refused(name, tmp_path):
    saved(name, tmp_path)
    with pytest.raises(StartupError, match="not a causal language model"):
        SteppedEngine(tmp_path)


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    modules, folder = tmp_path / "modules", tmp_path / "halved"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.setattr(sys, "path", [*sys.path])
    model = saved("llama", folder)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output / 2)
    classes = {"AutoConfig": "code.HalvedConfig", "AutoModelForCausalLM": "code.Halved"}
    config = model.config.to_dict() | {"model_type": "halved", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "code.py").write_text(REMOTE_CODE)

    with pytest.raises(StartupError, match="pass --trust-remote-code"):
        SteppedEngine(folder)
    assert not modules.exists()
    parts = check_batches(model, folder, trust_remote_code=True)
    assert (way_of(parts), parts.runner_reason) == (PADDED, "its code comes with the checkpoint")
