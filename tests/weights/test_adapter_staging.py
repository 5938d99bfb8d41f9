import asyncio
from dataclasses import replace

import pytest
import torch

from rollout_grpc.core.errors import CorruptUpdateError, InvalidRequestError, PreconditionError
from rollout_grpc.core.weights import AdapterSpec, DType, TensorSpec
from rollout_grpc.server.folders import load_folder
from rollout_grpc.updates.manager import WeightUpdates
from rollout_grpc.weights.adapters import AdapterStaging
from rollout_grpc.weights.store import WeightStore
from tests.support.models import tiny_model
from tests.support.weights import Commits, batch_of, lora_model

UP = "model.layers.0.mlp.up_proj"
A, B = f"{UP}.lora_A.weight", f"{UP}.lora_B.weight"
PAIR = {A: torch.ones(4, 48), B: torch.ones(80, 4)}
SPEC = AdapterSpec("a", 2.0)


@pytest.fixture(scope="module")
def store():
    return WeightStore(tiny_model().half())


def stage(store, batch, spec=SPEC):
    staging = AdapterStaging(store, spec, {})
    staging.declare(batch.tensors)
    staging.write(batch.chunks)
    return staging.finish()


def test_factors_take_the_served_names_and_dtype(store):
    wrapped = {f"base_model.model.{name}": tensor for name, tensor in PAIR.items()}
    spec = AdapterSpec("a", 2.0, {UP.removeprefix("model."): 0.5})
    ((module, (a, b, scale)),) = stage(store, batch_of(wrapped, 101), spec).items()
    assert (module, scale, a.dtype, b.dtype) == (UP, 0.5, torch.float16, torch.float16)
    assert a.sum() + b.sum() == 4 * (48 + 80)


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({}, "no tensors"),
        ({A: PAIR[A]}, f"lacks '{B}'"),
        (PAIR | {B: torch.ones(80, 5)}, r"\[80, 5\], but at rank 4 .* \[80, 4\]"),
        (PAIR | {A: torch.ones(48, 4)}, r"\[48, 4\], but at rank 48"),
        (PAIR | {A: torch.tensor(1.0)}, r"has shape \[\]"),
        ({A: torch.ones(0, 48)}, "rank 0"),
        (PAIR | {A: PAIR[A].long()}, "int64"),
        (PAIR | {B: PAIR[B] * 1e6}, f"'{B}' is not finite"),
        (PAIR | {A.removeprefix("model."): PAIR[A]}, "declared twice"),
        (PAIR | {f"{UP}.weight": torch.ones(80, 48)}, "no LoRA factor"),
        ({A.replace("up_", "pu_"): PAIR[A]}, f"nearest: '{UP}.weight'"),
        ({"lm_head.lora_A.weight": PAIR[A]}, "outside the decoder's layers"),
        ({"model.layers.0.input_layernorm.lora_A.weight": PAIR[A]}, "not a linear layer"),
    ],
)
def test_an_unsound_adapter_is_refused_with_its_reason(store, tensors, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        stage(store, batch_of(tensors))


def test_lost_bytes_stray_scales_and_deltas_are_refused(store):
    batch = batch_of(PAIR)
    with pytest.raises(CorruptUpdateError, match="Only 0 of"):
        stage(store, replace(batch, chunks=batch.chunks[:1]))
    with pytest.raises(InvalidRequestError, match=r"lacks .*down_proj"):
        stage(store, batch, AdapterSpec("a", 1.0, {UP.replace("up_", "down_"): 2.0}))
    with pytest.raises(InvalidRequestError, match="cannot be sent as a delta"):
        stage(store, replace(batch, tensors=(replace(batch.tensors[0], base_digest="0"),)))
    for scale in (torch.nan, -torch.inf, 1e39):
        with pytest.raises(InvalidRequestError, match="scale must be finite"):
            AdapterSpec("a", 1.0, {UP: scale})


def test_the_limits_hold_at_the_declaration(store):
    def declare(rank, others):
        AdapterStaging(store, SPEC, others).declare([TensorSpec(A, DType.FLOAT16, (rank, 48))])

    declare(1024, dict.fromkeys(range(255), 1))
    with pytest.raises(
        InvalidRequestError, match="rank 1,099,511,627,776, but may have 1 to 1,024"
    ):
        declare(2**40, {})
    with pytest.raises(PreconditionError, match="256 adapters"):
        declare(1, dict.fromkeys(range(256), 1))
    with pytest.raises(PreconditionError, match="1,073,741,920 bytes, but may take 1,073,741,824"):
        declare(1, {"large": 2**30})


def test_the_server_loads_a_folder_of_its_own(tmp_path):
    trainer = lora_model(tiny_model(), alpha_pattern={"up_proj": 2}).bfloat16()
    trainer.save_pretrained(tmp_path)
    (tmp_path / "empty").mkdir()
    commits = Commits()

    async def run():
        weights = WeightUpdates(WeightStore(tiny_model()), commits)
        with pytest.raises(InvalidRequestError, match=r"no adapter_config\.json"):
            await load_folder(weights, tmp_path, "empty", adapter="a")
        return await load_folder(weights, tmp_path, ".", adapter="a")

    assert asyncio.run(run()).adapter == "a"
    factors = commits.policies["a"].lora.factors
    assert (len(factors), factors[UP].scale) == (14, 0.5)
    assert factors[UP].b.equal(trainer.get_base_model().get_submodule(UP).lora_B.default.weight)
