"""Adapters in an engine that is stepped by hand, so that it is known what shares a batch."""

import pytest
import torch

from rollout_client import LoraWeights
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.core.generation import FinishReason
from rollout_grpc.core.weights import AdapterSpec, InFlight
from rollout_grpc.model.lora import Lora, LoraFactors, adapted
from rollout_grpc.weights.adapters import AdapterStaging
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model
from tests.support.weights import batch_of, lora_model

PROMPT = list(range(10, 50))


def load(engine, name, trainer, in_flight=InFlight.KEEP):
    source = LoraWeights.of(trainer)
    staging = AdapterStaging(engine.parts.store, AdapterSpec.of(name, source.scales), {})
    batch = batch_of(dict(source.tensors))
    staging.declare(batch.tensors)
    staging.write(batch.chunks)
    lora = Lora({module: LoraFactors(*parts) for module, parts in staging.finish().items()})
    committed = engine.engine.commit_adapter(name, lora, None, in_flight)
    engine.step()
    return committed


def follows(call, model, start=0):
    expected = oracle_logprobs(model, call.prompt, call.token_ids)[start:]
    return call.logprobs[start:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("family", "narrow"), [("llama", "v_proj"), ("gpt2", "c_attn")])
def test_a_mixed_batch_matches_pefts_forward_pass_for_each_request(family, narrow, tmp_path):
    base = tiny_model(family)
    engine = SteppedEngine(save_checkpoint(base, tmp_path))
    options = {"fan_in_fan_out": family == "gpt2"}
    models = {
        "": base,
        "wide": lora_model(base, 1, r=8, **options),
        "narrow": lora_model(base, 2, r=1, lora_alpha=5, target_modules=[narrow], **options),
        "stable": lora_model(base, 3, use_rslora=True, **options),
    }
    for name in filter(None, models):
        load(engine, name, models[name])
    calls = [
        (name, engine.start(PROMPT[:length], adapter=name, max_tokens=6, seed=length))
        for length in (40, 1, 17)
        for name in models
    ]
    engine.step(2)
    assert len(engine.scheduler.running) == len(calls)
    engine.finish()
    for name, call in calls:
        assert [other for other in models if follows(call, models[other])] == [name]


def test_the_prefix_cache_tells_adapters_and_their_versions_apart(engine, old, new):
    def cached(adapter, model):
        call = engine.generate(PROMPT, adapter=adapter, max_tokens=2)
        assert follows(call, model)
        return call.cached_prompt_tokens > 0

    models = {"": old, "a": lora_model(old, 1), "b": lora_model(old, 2)}
    load(engine, "a", models["a"])
    load(engine, "b", models["b"])
    assert [cached(*item) for item in models.items()] == [False, False, False]
    assert [cached(*item) for item in models.items()] == [True, True, True]
    models["a"] = lora_model(old, 3)
    load(engine, "a", models["a"])
    assert [cached(*item) for item in models.items()] == [True, False, True]

    engine.commit(new)
    models["b"].get_base_model().load_state_dict(
        {k.replace("proj.", "proj.base_layer."): v for k, v in new.state_dict().items()},
        strict=False,
    )
    assert not cached("b", models["b"])


@pytest.mark.parametrize("mode", InFlight)
def test_an_in_flight_mode_concerns_only_that_adapters_samples(engine, old, mode):
    first, second = lora_model(old, 1), lora_model(old, 2)
    load(engine, "a", first)
    ours, other = (engine.start(PROMPT, adapter=name, max_tokens=8) for name in ("a", ""))
    engine.step(3)
    committed = load(engine, "a", second, mode)
    engine.finish()
    assert committed.result(0)[0] == 2
    assert other.policy_versions == [0] * 8
    assert follows(other, old)
    later = {InFlight.DRAIN: [1] * 5, InFlight.ABORT: []}.get(mode, [2] * 5)
    assert ours.policy_versions == [1] * 3 + later
    assert (ours.finish_reason is FinishReason.ABORT) == (mode is InFlight.ABORT)
    if mode is InFlight.RECOMPUTE:
        assert follows(ours, second, start=3)
    else:
        assert follows(ours, first) == (mode is not InFlight.KEEP)


def test_a_module_that_sees_other_rows_than_the_tokens_fails_aloud():
    layer = torch.nn.Linear(2, 2)
    rows = {Lora({"kv": LoraFactors(torch.ones(1, 2), torch.ones(2, 1), 1.0)}): torch.tensor([0])}
    with adapted({"kv": layer}, rows, 3), pytest.raises(PreconditionError, match="'kv'"):
        layer(torch.ones(5, 2))


@pytest.mark.parametrize("adapter", ["", "a"])
def test_deterministic_samples_ignore_adapters_among_their_neighbours(adapter, folder, old):
    trainer = lora_model(old, 1, r=8)

    def run(neighbours):
        engine = SteppedEngine(folder, deterministic=True, device="cpu", max_step_tokens=64)
        load(engine, "a", trainer)
        for index, name in enumerate(neighbours):
            engine.start([*PROMPT[: 35 + index], *range(40)], max_tokens=12, adapter=name)
        return engine.generate(PROMPT, max_tokens=12, seed=0, adapter=adapter)

    alone, in_batch = run([]), run(["a", "", "a"])
    assert (alone.token_ids, alone.logprobs) == (in_batch.token_ids, in_batch.logprobs)
    assert follows(in_batch, trainer if adapter else old)
