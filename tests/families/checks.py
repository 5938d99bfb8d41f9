"""What is asked of every family."""

import copy
import random
import re

import numpy as np
import torch

from rollout_client import RolloutClient
from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.weights import DType
from rollout_grpc.embedded import EmbeddedServer, EngineOptions
from rollout_grpc.model.conventions import rotary_threshold
from rollout_grpc.model.experts import ExpertRecorder
from tests.families.shrinking import VOCAB_SIZE, WINDOW
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs

TOLERANCE = 1e-4
_OPTIONS = {"dtype": DType.FLOAT32, "kv_cache_tokens": 4096, "threads": 1, "max_step_tokens": 24}


def check_batches(model, folder, **options):
    """Ragged prompts with shared prefixes, which arrive over several steps and outgrow any window.

    Returns the engine's parts.
    """
    engine = SteppedEngine(folder, **_OPTIONS | options)
    rng = random.Random(0)
    stem = _tokens(rng, 3 * WINDOW)
    prompts = [stem + _tokens(rng, 3), stem[:7], stem[:7], _tokens(rng, 7), _tokens(rng, 1)]
    prompts += [stem[: WINDOW + 3] + _tokens(rng, 2), stem[: 2 * WINDOW - 2]]
    calls = []
    for seed, (prompt, count) in enumerate(zip(prompts, [9, 14, 5, 12, 6, 4, 7], strict=True)):
        routed = seed in (0, 2) and not engine.parts.admission.routing_refusal
        calls.append(
            engine.start(prompt, max_tokens=count, seed=seed, return_routed_experts=routed)
        )
        if seed in (3, 4):
            engine.step(2)
    scored = engine.start_scoring(stem, start=5)
    engine.finish()
    for call in [*calls, scored]:
        assert not isinstance(call.results[-1], RolloutError), call.results[-1]
    for call in calls:
        right = _sampled_logprobs(model, call.prompt, call.token_ids)
        _compare(model, "sampled", call.logprobs, right)
        if call.routed_experts and rotary_threshold(model.config) is None:
            _compare_experts(model, call)
    right = oracle_logprobs(model, stem[:5], stem[5:])
    _compare(model, "scored", [position.logprob for position in scored.positions], right)
    return engine.parts


def check_sixteen_bits(folder, parts):
    """Rounding must not hide from the server why a faster way than that of `parts` is wrong."""
    narrow = SteppedEngine(folder, **_OPTIONS | {"dtype": DType.BFLOAT16}).parts
    assert way_of(narrow) == way_of(parts), f"In bfloat16 it gets {way_of(narrow)}."


def way_of(parts):
    """The runner, and how the native one batches."""
    if parts.runner == "flat":
        return "flat"
    return "native: " + parts.description.partition("; speculation")[0].rpartition("; ")[2]


def tuned_parts(parts):
    """Those that the start-up line names, besides the products and attention over the cache."""
    fused = re.search("; fused ([^;]*)", parts.description)
    return [
        *(fused[1].split(", ") if fused else ()),
        *re.findall("C (recurrence)", parts.description),
    ]


def check_updates(old, old_folder, new):
    """Pushes `new` as live parameters, and then `old` as its saved checkpoint."""
    prompt, seen = _tokens(random.Random(1), WINDOW + 4), []
    server = EmbeddedServer(EngineOptions(model=str(old_folder), **_OPTIONS))
    try:
        with RolloutClient(server.address, timeout=60) as client:
            client.generate(prompt, max_tokens=1)
            for how, source, model in (("live", new, new), ("checkpoint", str(old_folder), old)):
                client.push_weights(source)
                (sample,) = client.generate(prompt, max_tokens=4, seed=0, ignore_eos=True)
                right = _sampled_logprobs(model, prompt, sample.token_ids)
                _compare(model, f"after a {how} update", sample.logprobs, right)
                seen.append(right)
    finally:
        server.close()
    assert seen[0] != seen[1], "The two models are the same, so the update shows nothing."


def _sampled_logprobs(model, prompt, completion):
    if rotary_threshold(model.config) is None:
        return oracle_logprobs(model, prompt, completion)
    # Here the logits at a position depend on how long the sequence is.
    logprobs = []
    for at, token in enumerate(completion):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *completion[:at]]]), use_cache=False).logits
        logprobs.append(logits[0, -1].log_softmax(-1)[token].item())
    return logprobs


def _compare_experts(model, call):
    recorder = ExpertRecorder(model)
    with torch.no_grad(), recorder.recording():
        model(torch.tensor([call.prompt + call.token_ids[:-1]]), use_cache=False)
    served, right = (
        np.sort(experts).tolist() for experts in (call.routed_experts, recorder.chosen())
    )
    assert served == right, "The routed experts are not those of the forward pass."


def _compare(model, what, served, right):
    error = max(abs(a - b) for a, b in zip(served, right, strict=True))
    close = error < TOLERANCE or error < min(10 * TOLERANCE, 3 * _own_rounding(model))
    assert close, f"Logprobs {what} are off by {error:.2g}."


@torch.no_grad()
def _own_rounding(model):
    """How far float32 takes the model itself from float64. Sharp attention makes that far."""
    tokens = torch.tensor([_tokens(random.Random(seed), 3 * WINDOW) for seed in range(4)])
    narrow, wide = (
        form(tokens, use_cache=False).logits.log_softmax(-1)
        for form in (model, copy.deepcopy(model).double())
    )
    return (narrow - wide).abs().max().item()


def _tokens(rng, count):
    return [rng.randrange(VOCAB_SIZE) for _ in range(count)]
