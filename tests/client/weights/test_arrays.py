"""Weights that are no tensors of torch's."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from rollout_client import InvalidRequestError, WeightMismatchError
from tests.support.models import tiny_model
from tests.support.programs import run
from tests.support.weights import holds, snapshot, weights_server

NORM = "model.norm.weight"

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from safetensors.numpy import load_file
from rollout_client import RolloutClient

address, folder = sys.argv[1:]
with RolloutClient(address, timeout=60) as client:
    client.push_weights(folder, delta=True)
    client.verify_weights(folder)
    arrays = load_file(f"{folder}/model.safetensors")
    arrays["model.norm.weight"][3] = 7
    update = client.push_weights(arrays, delta=True)
    client.verify_weights(arrays)
print(update.bytes_received)
"""


def test_bfloat16_files_and_arrays_travel_as_deltas_without_torch(tmp_path):
    new = tiny_model(seed=1).bfloat16()
    new.save_pretrained(tmp_path)
    with weights_server(tiny_model().bfloat16()) as served:
        size = int(run([sys.executable, "-c", WITHOUT_TORCH, served.address, tmp_path]))
        expected = snapshot(new)
        expected[NORM][3] = 7
        assert holds(served.model, expected)
    assert 0 < size < 200


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_arrays_of_any_layout_and_dtype_are_rounded_as_torch_rounds(dtype):
    def module(seed):
        generator = torch.Generator().manual_seed(seed)
        module = torch.nn.Module()
        for name in ("plain", "transposed", "swapped", "wide", "narrow"):
            module.register_buffer(name, torch.randn(700, 400, generator=generator))
        module.register_buffer("steps", torch.tensor(seed))
        module.register_buffer("mask", torch.arange(4) == seed)
        module.register_buffer("nothing", torch.empty(0, 3))
        return module

    tensors = snapshot(module(1))
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    arrays["transposed"] = np.asfortranarray(arrays["transposed"])
    arrays["swapped"] = arrays["swapped"].astype(">f4")
    arrays["wide"] = arrays["wide"].astype(np.float64)
    arrays["narrow"] = arrays["narrow"].astype(ml_dtypes.bfloat16)
    tensors["narrow"] = tensors["narrow"].bfloat16()
    with weights_server(module(0).to(dtype)) as served:
        with pytest.raises(WeightMismatchError):
            served.client.verify_weights(arrays)
        for delta in (False, True, True):
            served.client.push_weights(arrays, delta=delta)
            assert holds(served.model, tensors)
            served.client.verify_weights(arrays)


def test_an_array_under_two_tied_names_travels_once(served):
    model = tiny_model(seed=1)
    arrays = {name: tensor.detach().numpy() for name, tensor in model.named_parameters()}
    size = sum(array.nbytes for array in arrays.values())
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    assert served.client.push_weights(arrays).bytes_received == size


def test_arrays_that_are_no_weights_are_named():
    with weights_server(tiny_model().half()) as served:
        for source, reason in [
            (np.ones(48), "not ndarray"),
            ({NORM: np.ones(48, complex)}, "complex128, not real numbers"),
            ({NORM: np.array(["1"] * 48)}, "not real numbers"),
            ({NORM: np.ones(48, int)}, "not cast to each other"),
            ({NORM: np.full(48, 1e6)}, NORM),
        ]:
            with pytest.raises(InvalidRequestError, match=reason):
                served.client.push_weights(source, partial=True)
        assert served.commits.version == 0
