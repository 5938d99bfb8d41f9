import dataclasses

import pytest
import torch
import trl
from transformers import HfArgumentParser

from rollout_client.trl import AsyncGRPOConfig
from tests.trl.parts import config


def test_every_default_of_trl_is_kept():
    ours = {field.name: field.default for field in dataclasses.fields(AsyncGRPOConfig)}
    theirs = {field.name: field.default for field in dataclasses.fields(trl.AsyncGRPOConfig)}
    assert list(ours.items())[: len(theirs)] == list(theirs.items())
    assert (ours["transport"], ours["rollout_server"]) == ("grpc", None)


def test_a_cpu_gets_float32_unless_bfloat16_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert config(tmp_path).use_cpu
    assert not config(tmp_path).bf16
    assert config(tmp_path, bf16=True).bf16


def test_the_options_come_from_a_command_line(tmp_path):
    flags = ["--output_dir", str(tmp_path), "--rollout_server_flags", "--max-model-len 64"]
    (parsed,) = HfArgumentParser(AsyncGRPOConfig).parse_args_into_dataclasses(flags)
    assert parsed.rollout_server_flags == "--max-model-len 64"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"transport": "nccl"}, "'nccl', but must be 'grpc' or 'http'"),
        ({"vllm_server_base_url": "http://127.0.0.1:1"}, "address as rollout_server"),
        ({"transport": "http", "rollout_server": "127.0.0.1:1"}, "Leave out one of the two"),
        ({"transport": "http", "max_logprob_gap": 1.0}, "needs transport='grpc'"),
        ({"rollout_server": "127.0.0.1:1", "rollout_server_flags": "--threads 2"}, "starts no"),
        ({"max_logprob_gap": float("nan")}, "must be above 0"),
        ({"temperature": 0.0}, "temperature is 0"),
        ({"top_k": 5, "top_p": 1.5}, "top_p"),
    ],
)
def test_an_option_that_would_not_be_honoured_is_refused(tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        config(tmp_path, **options)
