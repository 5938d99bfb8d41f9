"""Each family gets the kernels that its structure allows, and keeps its own logprobs."""

import copy
from collections import Counter

import pytest
import torch

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.weights import DType
from rollout_grpc.ops.cpu.build import load_kernels
from tests.engine.test_adapters import PROMPT, follows, load
from tests.support.engines import SteppedEngine
from tests.support.models import save_checkpoint, tiny_model, tiny_moe
from tests.support.weights import lora_model

WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# transformers' default for experts cannot run this width. A checkpoint does not keep the choice.
ODD_WIDTH = {"intermediate_size": 21, "experts_implementation": "eager"}
LONG = {"rope_type": "default", "rope_theta": 1e4, "original_max_position_embeddings": 16}
FAMILIES = {
    "mistral": ("layers", {"sliding_window": 9}),
    "gemma2": ("layers", WINDOWS | {"attn_logit_softcapping": 2.0}),
    "gemma3_text": ("layers", WINDOWS),
    "olmo2": ("layers", {}),
    "phi3": ("layers", {"partial_rotary_factor": 0.5}),
    "glm4": ("layers", {}),
    "smollm3": ("layers", {"no_rope_layers": [1, 0]}),
    "phi": ("attention", {"partial_rotary_factor": 0.5}),
    "granite": ("attention, MLPs, norms", {"residual_multiplier": 0.5}),
    "mixtral": ("attention, experts, norms", EXPERTS | ODD_WIDTH),
    "gpt_oss": ("attention, norms", WINDOWS | EXPERTS),
    # What these two do to their queries has no effect on the first few tokens.
    "olmo": ("MLPs", {"clip_qkv": 4.0}),
    "ministral3": ("MLPs, norms", {"rope_parameters": LONG | {"llama_4_scaling_beta": 0.5}}),
}


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of a float32 kernel, by its name."""
    library, made = load_kernels(torch.float32), {}
    for name in ("blocks", "experts_down", "norm", "adapt", "linear"):
        kernel, made[name] = getattr(library, f"rollout_{name}"), []

        def note(*arguments, kernel=kernel, name=name):
            made[name].append(arguments)
            return kernel(*arguments)

        monkeypatch.setattr(library, f"rollout_{name}", note)
    return made


def started(model, folder, calls=(), **options):
    engine = SteppedEngine(save_checkpoint(model, folder), device="cpu", **options)
    assert not [line for line in engine.lines if "do not reproduce" in line]
    for name in calls:
        calls[name].clear()
    return engine


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_the_parts_that_it_has_with_and_without_adapters(family, calls, tmp_path):
    parts, changes = FAMILIES[family]
    model = tiny_model(family, **changes)
    engine = started(model, tmp_path, calls, threads=2)
    assert f"; fused {parts};" in engine.parts.description
    only = {"target_modules": ["q_proj", "o_proj"]} if "num_local_experts" in changes else {}
    models = {"": model, "a": lora_model(model, 1, r=5, **only)}
    load(engine, "a", models["a"])
    samples = [(name, engine.start(PROMPT, adapter=name, max_tokens=3)) for name in models]
    steps = engine.finish()
    for name, sample in samples:
        assert [other for other in models if follows(sample, models[other])] == [name]
    assert calls["blocks"]
    assert bool(calls["experts_down"]) == ("experts" in parts)
    assert bool(calls["norm"]) == ("norms" in parts)
    if parts == "layers":
        assert Counter(map(len, calls.values())) == {0: 3, steps: 2}, "the layers, and the head"


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16])
def test_adapters_share_a_pass_and_give_the_same_bits_as_alone(dtype, tmp_path):
    model = tiny_model("gemma3_text", hidden_size=78, **WINDOWS)
    engine = started(model, tmp_path, deterministic=True, dtype=dtype, threads=3)
    load(engine, "a", lora_model(model, 1, r=7))
    load(engine, "b", lora_model(model, 2, r=1, target_modules=["v_proj", "down_proj"]))
    requests = [
        {"prompt": PROMPT[seed:], "adapter": name, "max_tokens": 4, "seed": seed}
        for seed, name in enumerate(["a", "", "b", "a", "a", "b", "a", "a"])
    ]
    together = [engine.start(**request) for request in requests]
    assert engine.finish() == 4
    engine.commit(model)
    for request, sample in zip(requests, together, strict=True):
        alone = engine.generate(**request)
        assert (alone.cached_prompt_tokens, alone.logprobs) == (0, sample.logprobs)


def test_the_native_runner_has_the_parts_and_the_adapters_too(calls, tmp_path):
    model = tiny_model("qwen3")
    engine, trainer = started(model, tmp_path, calls, runner="native"), lora_model(model, 1)
    load(engine, "a", trainer)
    assert follows(engine.generate(PROMPT, adapter="a", max_tokens=3), trainer)
    assert all(calls[name] for name in ("blocks", "norm", "adapt"))
    kernels = engine.engine._runner._operators._kernels
    assert len(kernels.room(0))
    engine.engine.sleep(SleepLevel.CACHE)
    engine.step()
    assert not len(kernels.room(0))


@pytest.mark.parametrize("build", [tiny_model, tiny_moe])
def test_copies_in_sixteen_bits_change_no_bit_and_follow_the_weights(build, calls, tmp_path):
    first, second = build(seed=0), build(seed=1)
    for weight in (*first.parameters(), *second.parameters()):
        weight.data = weight.data.bfloat16().float()
    trained = copy.deepcopy(second)
    for weight in trained.parameters():
        weight.data.view(-1)[-1] += 1e-6
    engine = started(first, tmp_path, calls)

    def reads_copies(model):
        """In the first step and in the last, of which there are enough to make them."""
        for made in calls.values():
            made.clear()
        sample = engine.generate([1], max_tokens=8, seed=0)
        assert follows(sample, model)
        assert engine.generate([1], max_tokens=8, seed=0).logprobs == sample.logprobs
        products = [[blocks[0].output for blocks, *_ in calls["blocks"]]]
        products += [[layer for layer, *_ in calls[n]] for n in ("linear", "experts_down")]
        return {(bool(p[0].halves), bool(p[-1].halves)) for p in products if p}

    assert reads_copies(first) == {(False, True)}
    for model in (second, trained, first):
        engine.commit(model)
        assert reads_copies(model) == {(False, model is not trained)}
    engine.engine.sleep(SleepLevel.CACHE)
    engine.engine.wake()
    engine.step(2)
    assert reads_copies(first) == {(False, True)}


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT16])
@pytest.mark.parametrize("runner", ["flat", "native"])
def test_logits_are_float32_from_the_head_on(runner, dtype, tmp_path):
    engine, logits = started(tiny_model(), tmp_path, dtype=dtype, runner=runner), []
    engine.parts.store.model.register_forward_hook(lambda *call: logits.append(call[2].logits))
    engine.generate(PROMPT, max_tokens=1)
    assert logits[-1].dtype == torch.float32
    assert (logits[-1] != logits[-1].to(getattr(torch, dtype))).float().mean() > 0.9
