import psutil
import pytest
import safetensors.torch

from rollout_grpc.core.errors import InvalidRequestError, StartupError
from rollout_grpc.core.weights import DType
from rollout_grpc.ops.cpu.build import load_kernels
from rollout_grpc.ops.cpu.modules import KernelLinear
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model


def test_the_cache_costs_memory_only_as_it_is_used(folder):
    before = psutil.Process().memory_info().rss
    engine = SteppedEngine(folder, kv_cache_tokens=8_000_000)
    engine.generate([1, 2, 3], max_tokens=20)
    assert "(2.05 GB)" in engine.parts.description
    assert psutil.Process().memory_info().rss - before < 100e6


def test_without_a_compiler_only_speed_is_lost(folder, old, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    load_kernels.cache_clear()
    engine = SteppedEngine(folder)
    assert "need a C compiler" in engine.parts.description
    call = engine.generate([1, 2, 3], max_tokens=8)
    assert call.logprobs == pytest.approx(oracle_logprobs(old, [1, 2, 3], call.token_ids), abs=1e-4)


def test_a_tuned_operator_that_is_wrong_is_dropped_at_start_up(old, tmp_path, monkeypatch):
    model = tiny_model(hidden_act="relu")
    monkeypatch.setattr("rollout_grpc.ops.parts._activation_of", lambda _: "silu")
    engine = SteppedEngine(save_checkpoint(model, tmp_path))
    assert any("do not reproduce" in line for line in engine.lines)
    call = engine.generate([1, 2], max_tokens=8)
    assert call.logprobs == pytest.approx(oracle_logprobs(model, [1, 2], call.token_ids), abs=1e-4)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(lambda out: out * 1.03, "rounding explains"), (lambda out: out.nowhere, "AttributeError")],
)
def test_in_16_bits_a_small_error_is_found_and_named(spoil, reason, tmp_path, monkeypatch):
    right = KernelLinear.__call__
    monkeypatch.setattr(KernelLinear, "__call__", lambda self, x: spoil(right(self, x)))
    folder = save_checkpoint(tiny_model(initializer_range=0.02), tmp_path)
    engine = SteppedEngine(folder, dtype=DType.BFLOAT16)
    assert [line for line in engine.lines if "do not reproduce" in line and reason in line]
    assert "portable torch operators" in engine.parts.description


def test_a_small_cache_shortens_the_context_and_says_so(folder):
    engine = SteppedEngine(folder, kv_cache_tokens=40)
    assert any("context is 40 tokens" in line for line in engine.lines)
    assert len(engine.generate([1, 2, 3]).token_ids) == 37


def test_a_folder_without_a_tokenizer_serves_token_ids_alone(old, tmp_path):
    old.save_pretrained(tmp_path)
    engine = SteppedEngine(tmp_path)
    assert len(engine.generate([1], max_tokens=3).token_ids) == 3
    with pytest.raises(InvalidRequestError, match="no tokenizer"):
        engine.start("text")


def test_a_checkpoint_that_lacks_a_tensor_is_refused(old, tmp_path):
    save_checkpoint(old, tmp_path)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del tensors["model.norm.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks 1 .* model\.norm\.weight"):
        SteppedEngine(tmp_path)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_model_len": 513}, "512 positions"),
        ({"max_model_len": 100, "kv_cache_tokens": 50}, "cache holds 50"),
        ({"kv_cache_tokens": 10**14}, "no room"),
        ({"device": "abacus"}, "abacus"),
        ({"gpu_memory_utilization": 0.9}, "both set the size"),
        ({"gpu_memory_utilization": 0.9, "kv_cache_tokens": None, "device": "cpu"}, "for a CUDA"),
    ],
)
def test_options_that_cannot_be_met_are_refused(folder, options, named):
    with pytest.raises(StartupError, match=named):
        SteppedEngine(folder, **options)
