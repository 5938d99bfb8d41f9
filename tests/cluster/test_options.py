import socket

import pytest
import transformers

from rollout_grpc.cluster import node
from rollout_grpc.cluster.options import ScaleOptions
from rollout_grpc.cluster.tensor_parallel.group import Group
from rollout_grpc.cluster.tensor_parallel.joining import load_options
from rollout_grpc.core.errors import StartupError
from rollout_grpc.engine.options import EngineOptions


@pytest.mark.parametrize(
    ("scale", "engine", "named"),
    [
        ({"ray_address": "auto"}, {}, "--ray-address needs --replicas"),
        ({"replicas": 2, "ray_wait_seconds": 5}, {}, "needs --ray-address"),
        ({"gpus_per_replica": 1, "tensor_parallel": 2}, {}, "needs --replicas"),
        ({"replicas": 2}, {"in_place_updates": True}, "--in-place-updates"),
        ({"tensor_parallel": 2}, {"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"replicas": 2, "ray_address": "ray://127.0.0.1:1"}, {}, "HOST:PORT"),
        ({"replicas": 2, "cpus_per_replica": 3, "tensor_parallel": 2}, {"threads": 2}, "4 threads"),
        ({"replicas": 2, "gpus_per_replica": 2}, {}, "0 or 1"),
        ({"replicas": 2, "gpus_per_replica": float("nan")}, {}, "nan"),
        ({"replicas": 2, "gpus_per_replica": 1}, {"device": "cpu"}, "--device is cpu"),
    ],
)
def test_options_that_cannot_work_together_are_refused(scale, engine, named):
    with pytest.raises(StartupError, match=named):
        ScaleOptions(**scale).check(EngineOptions(**engine))


def test_the_native_runner_is_not_sharded():
    with pytest.raises(StartupError, match="flat runner"):
        Group(EngineOptions(runner="native"), 2)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (transformers.GPT2Config(), "no plan for sharding a 'gpt2'"),
        (transformers.LlamaConfig(num_key_value_heads=1), "num_key_value_heads, 1"),
    ],
)
def test_a_model_that_cannot_be_sharded_is_refused(config, named):
    with pytest.raises(StartupError, match=named):
        load_options(2, config)


@pytest.mark.parametrize(
    ("head", "named"),
    [
        ("127.0.0.1", "must be a HOST:PORT"),
        ("127.0.0.1:70000", "must be a HOST:PORT"),
        ("localhost:{port}", "no other machine reaches"),
        ("127.0.0.1:{port}", "RAY_AUTH_TOKEN"),
    ],
)
def test_a_node_needs_a_head_that_others_reach_and_a_token(head, named, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as own:
        flags = ["--head", head.format(port=own.getsockname()[1])]
        with pytest.raises(StartupError, match=named):
            node.run(node.parse_arguments(flags))
