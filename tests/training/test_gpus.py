"""Where a trainer's own server goes, on a machine that torch and nvidia-smi say has four GPUs."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rollout_client.training import local_server
from rollout_client.training.servers import Servers, ServersConfig
from rollout_grpc.serve import engine_options, parse_arguments


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Gives the GPUs that the policy's server sees, its device, and its share of that."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=n))
    monkeypatch.setattr(local_server, "_spawn", spawn := mock.Mock())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def place(flags="", used=(9000, 3, 3, 3), ranks=1, n_gpu=1, turns=False, teacher=None):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        if used:
            lines = "".join(f"echo GPU-{n}, {mib}\n" for n, mib in enumerate(used))
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
            (tmp_path / "nvidia-smi").chmod(0o755)
        usual = {"folder": tmp_path, "device": torch.device("cuda", 0), "dtype": "bfloat16"}
        config = ServersConfig(timeout=1, take_turns=turns, uses_every_gpu=n_gpu > 1, **usual)
        with Servers(config) as servers:
            if teacher is not None:
                servers.start("teacher", teacher.split(), "log")
            servers.start("policy", flags.split(), "log", samples=True)
        _, arguments, _, env = spawn.call_args.args
        options = engine_options(parse_arguments(arguments))
        return env.get("CUDA_VISIBLE_DEVICES"), options.device, options.gpu_memory_utilization

    return place


BESIDE_THE_TRAINER = None, "cuda:0", None


@pytest.mark.parametrize(
    ("case", "placed"),
    [
        ({}, ("GPU-1", "cuda", 0.9)),
        ({"ranks": 3}, ("GPU-3", "cuda", 0.9)),
        ({"used": (9000, 5000, "[N/A]", 3)}, ("GPU-3", "cuda", 0.9)),
        ({"teacher": "--device cuda:1"}, ("GPU-2", "cuda", 0.9)),
        ({"teacher": ""}, ("GPU-1", "cuda", 0.9)),
        ({"flags": "--kv_cache_tokens 99"}, ("GPU-1", "cuda", None)),
        ({"flags": "--gpu-memory-utilization=0.5"}, ("GPU-1", "cuda", 0.5)),
        ({"flags": "--tensor-parallel 2"}, ("GPU-1,GPU-2", "cuda", 0.9)),
        ({"flags": "--tensor-parallel 2 --replicas 2"}, (None, "cuda", None)),
        ({"flags": "--device cuda:2"}, (None, "cuda:2", None)),
        ({"turns": True}, BESIDE_THE_TRAINER),
        ({"ranks": 4}, BESIDE_THE_TRAINER),
        ({"n_gpu": 4}, BESIDE_THE_TRAINER),
        ({"used": None}, BESIDE_THE_TRAINER),
    ],
)
def test_a_server_that_runs_beside_the_trainer_takes_gpus_that_are_free(place, case, placed):
    assert place(**case) == placed
