import threading

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rollout_client import InvalidRequestError, WeightMismatchError
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.weights import holds, snapshot, weights_server

NORM = "model.norm.weight"


def test_every_kind_of_source_arrives_and_verifies(served, tmp_path):
    def folder(model, **options):
        model.save_pretrained(tmp_path / "è x", **options)
        return tmp_path / "è x"

    def wrapped(model):
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        return torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": model})})

    kinds = [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: model.named_parameters(),
        lambda model: {name: t.numpy() for name, t in model.state_dict().items()},
        lambda model: folder(model, max_shard_size="50KB"),
        lambda model: str(folder(model)),
        lambda model: folder(model) / "model.safetensors",
        wrapped,
        lambda model: wrapped(model).named_parameters(),
    ]
    for version, kind in enumerate(kinds, 1):
        assert served.client.push_weights(kind(tiny_model(seed=version))).policy_version == version
        assert holds(served.model, snapshot(tiny_model(seed=version)))
        assert served.client.verify_weights(kind(tiny_model(seed=version))) == version


def test_a_tied_tensor_travels_once(served):
    model = tiny_model(seed=1)
    size = sum(parameter.nbytes for parameter in model.parameters())
    for source in (model, model.state_dict()):
        assert served.client.push_weights(source).bytes_received == size


@pytest.mark.parametrize("shared_memory", [None, False])
def test_a_tensor_need_only_last_until_the_next_is_pulled_on_this_thread(served, shared_memory):
    new, buffer, threads = snapshot(tiny_model(seed=1)), torch.empty(20_000), set()

    def pairs():
        for name, tensor in new.items():
            threads.add(threading.current_thread())
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
            buffer.fill_(torch.nan)

    served.client.push_weights(pairs(), shared_memory=shared_memory)
    assert holds(served.model, new)
    assert threads == {threading.current_thread()}


def test_buffers_views_and_other_dtypes_arrive_right():
    def with_buffers(seed):
        model = tiny_model(seed=seed)
        model.register_buffer("bias", torch.randn(5))
        model.register_buffer("steps", torch.tensor(seed, dtype=torch.int32))
        model.register_buffer("mask", torch.arange(4) == seed)
        model.register_buffer("nothing", torch.empty(0, 3))
        return model

    new = snapshot(with_buffers(1))
    up, down = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
    new[up] = torch.randn(48, 80).T
    new[down] = torch.randn(50, 160)[2:, ::2].bfloat16()
    new[NORM] = torch.randn(96, dtype=torch.float64)[::2]
    with weights_server(with_buffers(0)) as served:
        for delta in (False, True, True):
            served.client.push_weights(new, delta=delta)
            assert holds(served.model, new)
            served.client.verify_weights(new)
        with pytest.raises(InvalidRequestError, match="'steps' holds a value"):
            served.client.push_weights({"steps": torch.tensor(2**40)}, partial=True)


def test_gpt2s_hub_checkpoint_has_no_prefix_and_old_masks(tmp_path):
    new = tiny_model("gpt2", seed=1)
    tensors = new.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}
    save_file(tensors, tmp_path / "model.safetensors")
    with weights_server(tiny_model("gpt2")) as served:
        served.client.push_weights(tmp_path)
        assert holds(served.model, snapshot(new))
        served.client.verify_weights(tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_a_peft_model_is_sent_merged_and_keeps_its_base_weights(family, options):
    trainer = peft.get_peft_model(tiny_model(family), peft.LoraConfig(r=4, **options)).eval()
    tokens = ([1, 2, 3], [4, 5, 6, 7])
    with weights_server(tiny_model(family)) as served:
        base = oracle_logprobs(served.model, *tokens)
        for _ in range(3):
            for parameter in trainer.parameters():
                if parameter.requires_grad:
                    parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
            before = snapshot(trainer)
            served.client.push_weights(trainer)
            served.client.verify_weights(trainer)
            assert holds(trainer, before)
            scores = oracle_logprobs(served.model, *tokens)
            assert scores == pytest.approx(oracle_logprobs(trainer, *tokens), abs=1e-4)
            assert scores != pytest.approx(base, abs=1e-2)
        with pytest.raises(InvalidRequestError, match="pass the PEFT model itself"):
            served.client.push_weights(trainer.state_dict())
        with trainer.disable_adapter():
            served.client.push_weights(trainer)
        assert oracle_logprobs(served.model, *tokens) == base


def test_a_source_that_is_not_weights_is_named(served, tmp_path):
    for name in ("empty", "adapter", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    (tmp_path / "broken/model.safetensors").write_text("version https://git-lfs")
    for source, reason in [
        (None, "not NoneType"),
        (torch.ones(2), "not Tensor"),
        (tiny_model().parameters(), r"named_parameters\(\)"),
        ({NORM: [1.0]}, "is list, not a tensor"),
        ({NORM: torch.empty(48, device="meta")}, "meta"),
        ({}, "no tensors"),
        ({f"other.{i}": torch.ones(1) for i in range(5000)}, "5,000 of the names.*nearest"),
        (tmp_path / "missing", "no folder"),
        (tmp_path / "empty", "no .safetensors"),
        (tmp_path / "adapter", "PEFT adapter"),
        (tmp_path / "broken", "cannot be read"),
    ]:
        for call in (served.client.push_weights, served.client.verify_weights):
            with pytest.raises(InvalidRequestError, match=reason):
                call(source)
    assert served.commits.version == 0


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        ('{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}', "missing: '2.safet"),
        ('{"weight_map": {"a": "1.safetensors", "b": null}}', "no weight_map"),
        ('{"weight_map": {}}', "no weight_map"),
        ("[]", "no weight_map"),
        ('{"weight_map": {},}', "cannot be read.*line 1"),
    ],
)
def test_a_bad_index_of_shards_is_refused_before_any_is_read(served, tmp_path, index, reason):
    (tmp_path / "1.safetensors").touch()
    (tmp_path / "model.safetensors.index.json").write_text(index, "utf-8-sig")
    with pytest.raises(InvalidRequestError, match=reason):
        served.client.push_weights(tmp_path)


def test_verifying_names_what_differs_in_the_served_dtype():
    trainer = tiny_model()
    with weights_server(tiny_model().bfloat16()) as served:
        assert served.client.verify_weights(trainer) == 0
        state = snapshot(trainer)
        state[NORM][7] += 0.1
        up, down = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.down_proj.weight"
        state[up] = state[up].view(48, 80)
        del state[down]
        with pytest.raises(WeightMismatchError, match=f"2 of 20 .*{NORM}.* 1 of 20") as error:
            served.client.verify_weights(state)
        assert error.value.tensors == (up, NORM, down)
        del state[NORM], state[up]
        served.client.verify_weights(state, partial=True)
