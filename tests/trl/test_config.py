import dataclasses

import pytest
import torch
import trl
from transformers import HfArgumentParser
from trl.experimental import async_distillation

from rollout_client.trl import (
    AsyncDistillationConfig,
    AsyncGRPOConfig,
    DistillationConfig,
    GRPOConfig,
    RLOOConfig,
)
from rollout_grpc.serve import parse_arguments
from tests.support.programs import ROOT
from tests.trl.parts import config

URL, ADDRESS = "http://127.0.0.1:1", "127.0.0.1:1"
PAIRS = [
    (AsyncGRPOConfig, trl.AsyncGRPOConfig),
    (GRPOConfig, trl.GRPOConfig),
    (RLOOConfig, trl.RLOOConfig),
    (DistillationConfig, trl.DistillationConfig),
    (AsyncDistillationConfig, async_distillation.AsyncDistillationConfig),
]


def defaults(kind):
    return {field.name: field.default for field in dataclasses.fields(kind)}


@pytest.mark.parametrize(("kind", "original"), PAIRS)
def test_every_default_of_trl_is_kept(kind, original):
    ours, theirs = defaults(kind), defaults(original)
    assert list(ours.items())[: len(theirs)] == list(theirs.items())
    assert (ours["transport"], ours["rollout_server"]) == ("grpc", None)


@pytest.mark.parametrize(("kind", "original"), PAIRS)
def test_the_manual_has_each_option_of_ours_and_each_for_vllm(kind, original):
    pages = {path.name: path.read_text() for path in ROOT.glob("docs/*.md")}
    manual = pages["trl.md"] + pages["grpo.md"] + pages["distillation.md"]
    assert [name for name in defaults(kind).keys() - defaults(original) if name not in manual] == []
    moving = [name for name in defaults(original) if "vllm" in name]
    assert [name for name in moving if f"`{name}`" not in pages["from-vllm.md"]] == []


def test_a_cpu_gets_float32_unless_bfloat16_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert config(tmp_path).use_cpu
    assert not config(tmp_path).bf16
    assert config(tmp_path, bf16=True).bf16


@pytest.mark.parametrize(
    ("given", "teachers"),
    [("org/model", {"default": "org/model"}), ('{"math": " host:1"}', {"math": "host:1"})],
)
def test_the_options_come_from_a_command_line(tmp_path, given, teachers):
    flags = ["--output_dir", str(tmp_path), "--rollout_server_flags", "--max-model-len 64"]
    parser = HfArgumentParser(AsyncDistillationConfig)
    (parsed,) = parser.parse_args_into_dataclasses([*flags, "--teacher_servers", given])
    assert parsed._server_flags() == ["--max-model-len", "64"]
    assert dataclasses.replace(parsed, beta=0.5)._teachers() == teachers


def test_options_of_a_colocated_vllm_become_the_servers_flags(tmp_path):
    args = GRPOConfig(
        str(tmp_path),
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=64,
        vllm_tensor_parallel_size=2,
        rollout_server_flags="--portable",
    )
    assert args._server_flags() == ["--max-model-len=64", "--tensor-parallel=2", "--portable"]
    args.vllm_gpu_memory_utilization = 0.5  # Only a GPU's config takes it from the start.
    assert parse_arguments(args._server_flags()).gpu_memory_utilization == 0.5


REFUSED = {
    AsyncGRPOConfig: [
        ({"transport": "nccl"}, "'nccl', but must be 'grpc', 'http' or 'vllm'"),
        ({"vllm_server_base_url": URL}, "address as rollout_server"),
        ({"transport": "http", "vllm_server_base_url": URL}, "gRPC address as rollout_server"),
        ({"transport": "vllm", "rollout_server": ADDRESS}, "uses no rollout server"),
        ({"transport": "vllm", "max_logprob_gap": 1.0}, "uses no rollout server"),
        ({"rollout_server": ADDRESS, "rollout_server_flags": "--threads 2"}, "starts no"),
        ({"max_logprob_gap": float("nan")}, "must be above 0"),
        ({"vllm_server_timeout": 0}, "must be above 0"),
        ({"max_dropped_groups": 0}, "at least 1"),
        ({"temperature": 0.0}, "temperature is 0"),
        ({"top_k": 5, "top_p": 1.5}, "top_p"),
    ],
    GRPOConfig: [
        ({"transport": "http"}, "takes 'grpc' or 'vllm'"),
        ({"vllm_server_port": 1}, "address as rollout_server"),
        ({"vllm_gpu_memory_utilization": 0.5, "use_cpu": True}, "--kv-cache-tokens"),
        ({"vllm_gpu_memory_utilization": 0.5, "rollout_server": ADDRESS}, "with --gpu-memory"),
        ({"vllm_structured_outputs_regex": "a", "generation_kwargs": {"regex": "b"}}, "two values"),
        ({"use_transformers_continuous_batching": True}, "server does the sampling"),
        ({"rollout_server": ADDRESS, "vllm_max_model_length": 64}, "with --max-model-len"),
        ({"generation_kwargs": {"num_beams": 2}}, "has 'num_beams'.*It takes .*logit_bias"),
        ({"generation_kwargs": {"n": 2}}, "has 'n'"),
        ({"generation_kwargs": {"structured_outputs": {"grammar": "a"}}}, "'json', 'regex' or"),
        ({"generation_kwargs": {"min_tokens": 9}, "max_completion_length": 8}, "min_tokens is 9"),
        ({"generation_kwargs": {"temperature": 0}}, "temperature is 0"),
        ({"generation_kwargs": {"stop_token_ids": ["</a>"]}}, "stop_token_ids"),
    ],
    RLOOConfig: [
        ({"temperature": 0.0}, "temperature is 0"),
        ({"vllm_server_base_url": URL}, "address as rollout_server"),
    ],
    DistillationConfig: [({"generation_kwargs": {"presence_penalty": 3}}, "presence_penalty")],
    AsyncDistillationConfig: [
        ({}, "no teacher"),
        ({"teacher_servers": ["a", "b"]}, "dict of them"),
        ({"teacher_servers": "a", "teacher_server_urls": {"default": URL}}, "in both"),
        ({"teacher_servers": ADDRESS, "teacher_server_flags": "--portable"}, "starts no teacher"),
        ({"teacher_servers": "a", "transport": "vllm"}, "only teacher_server_urls"),
        ({"teacher_servers": "a", "teacher_temperature": 0}, "teacher_temperature"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "options", "reason"), [(kind, *case) for kind in REFUSED for case in REFUSED[kind]]
)
def test_an_option_that_would_not_be_honoured_is_refused(tmp_path, kind, options, reason):
    with pytest.raises(ValueError, match=reason):
        kind(str(tmp_path), **options)
