"""Everything about an update follows from its version, so senders and checkers need not talk."""

import functools
import random

import torch

from rollout_client import LoraWeights
from tests.support.models import tiny_model
from tests.support.ranks import in_shards

PATHS = ("tcp", "shared_memory", "delta", "adapter")
PATHS_OF_TWO = ("shards", "deltas of shards")
"""On these, a sender is two ranks."""
ADAPTER = "policy"
VERSIONS_PER_SENDER = 1000
_SCALE = 2.0


def path_of(version):
    paths = PATHS + PATHS_OF_TWO
    return paths[version // VERSIONS_PER_SENDER % len(paths)]


def first_version(sender):
    return sender * VERSIONS_PER_SENDER + 1


def mode_of(version):
    return random.Random(version).choice(["keep", "recompute", "drain", "abort"])


@functools.cache
def initial_model():
    return tiny_model().requires_grad_(False)


@functools.cache
def _initial_weights():
    """Not those of `initial_model`, which the oracle swaps while another thread may read."""
    return dict(tiny_model().requires_grad_(False).named_parameters())


@functools.lru_cache(32)
def weights_of(version):
    """A twentieth of each tensor differs from the initial one: enough to show, few for a delta."""
    generator = torch.Generator().manual_seed(version)
    share = 0.05 if version else 0
    return {
        name: tensor + 0.5 * (torch.rand(tensor.shape, generator=generator) < share)
        for name, tensor in _initial_weights().items()
    }


@functools.lru_cache(32)
def adapter_of(version):
    generator = torch.Generator().manual_seed(version)
    factors, scales = {}, {}
    for name, module in initial_model().model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            scales[name] = _SCALE
            for factor, shape in ("A", (8, module.in_features)), ("B", (module.out_features, 8)):
                values = 0.1 * torch.randn(shape, generator=generator)
                factors[f"{name}.lora_{factor}.weight"] = values
    return LoraWeights(factors.items(), scales)


def push(client, version):
    path = path_of(version)
    options = {"policy_version": version, "in_flight": mode_of(version)}
    if path == "adapter":
        return client.push_weights(adapter_of(version), adapter=ADAPTER, **options)
    if path in PATHS_OF_TWO:
        options |= {"shared_memory": path == "shards", "delta": path != "shards"}
        shards = in_shards(weights_of(version))
        return client.push_weights(shards, group=torch.distributed.group.WORLD, **options)
    options |= {"shared_memory": path == "shared_memory", "delta": path == "delta"}
    return client.push_weights(weights_of(version), **options)


def verify(client):
    """Raises unless the weights and the adapter are wholly those of their versions."""
    info = client.info()
    versions = {"": info.policy_version} | {a.name: a.policy_version for a in info.adapters}
    for name, version in versions.items():
        source = adapter_of(version) if name else weights_of(version)
        assert client.verify_weights(source, adapter=name) == version
    return versions


@torch.no_grad()
def oracle(tokens, version, adapter_version=None):
    """By a plain forward pass, the logprob of each token but the first."""
    weights = dict(weights_of(version))
    if adapter_version is not None:
        lora = adapter_of(adapter_version)
        factors = dict(lora.tensors)
        for module, scale in lora.scales.items():
            change = factors[f"{module}.lora_B.weight"] @ factors[f"{module}.lora_A.weight"]
            weights[f"{module}.weight"] = weights[f"{module}.weight"] + scale * change
    ids = torch.tensor([tokens])
    logits = torch.func.functional_call(initial_model(), weights, ids, {"use_cache": False}).logits
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
