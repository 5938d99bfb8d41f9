"""A real server that loads checkpoints and adapters from under its --weights-root."""

import asyncio
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import save_file

from rollout_client import (
    AsyncRolloutClient,
    ConflictError,
    InvalidRequestError,
    PermissionDeniedError,
    PreconditionError,
)
from rollout_client.cli.main import main
from rollout_grpc.core import tensor_files
from rollout_grpc.server import folders
from rollout_grpc.updates import staged
from tests.support.http import http_server
from tests.support.models import tiny_model, tiny_moe
from tests.support.pages import function_on
from tests.support.weights import (
    assert_serves,
    holds,
    lora_model,
    saved_long_ago,
    snapshot,
    weights_server,
)

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def new():
    return tiny_model(seed=1)


@pytest.fixture(scope="module")
def running(model_folder, root):
    with http_server(model_folder, "--weights-root", root) as served:
        yield served


@pytest.fixture
def served(running, model):
    running.grpc.push_weights(model, policy_version=0)
    return running


@pytest.fixture
def step(root, new):
    """A checkpoint in several files."""
    folder = root / "step 1 é"
    shutil.rmtree(folder, ignore_errors=True)
    return saved_long_ago(new, folder, max_shard_size="60KB")


def shard(folder, index=1):
    return sorted(folder.glob("model-*.safetensors"))[index]


def test_a_checkpoint_is_loaded_by_its_relative_or_absolute_path(served, step, new):
    for version, path in ((7, step.name), (3, step)):
        update = served.grpc.load_weights(path, policy_version=version, in_flight="recompute")
        assert update.bytes_received == sum(tensor.nbytes for tensor in new.parameters())
        assert served.grpc.verify_weights(new) == assert_serves(served.grpc, new) == version


def test_the_manuals_example_loads_what_has_just_been_saved(served, root, new):
    new.save_pretrained(root / "step_4")
    function_on("docs/weights.md", "load")(served.grpc, 4)
    assert assert_serves(served.grpc, new) == 4


def test_the_async_client_and_the_command_line_load_too(served, step, new, capsys, monkeypatch):
    async def load():
        async with AsyncRolloutClient(served.server.address) as client:
            return await client.load_weights(step)

    assert asyncio.run(load()).policy_version == served.grpc.verify_weights(new) == 1
    monkeypatch.setenv("ROLLOUT_ADDRESS", served.server.address)
    assert main(["load", step.name, "--policy-version", "5"]) == 0
    assert "as version 5" in capsys.readouterr().out


def test_an_adapter_is_loaded_over_grpc_and_http(served, root, model):
    for seed in (1, 2):
        folder = saved_long_ago(adapted := lora_model(model, seed), root / "lora")
        if seed == 1:
            served.grpc.load_weights(folder, adapter="tuned")
        else:
            served.post("/load_lora_adapter", lora_name="tuned", lora_path=str(folder))
        assert assert_serves(served.grpc, adapted, adapter="tuned") == seed
    with pytest.raises(InvalidRequestError, match="holds a PEFT adapter"):
        served.grpc.load_weights(folder)


def test_prime_rls_calls_replace_the_weights(served, step, new):
    (step / "STABLE").touch()
    served.post("/pause?mode=keep&clear_cache=false")
    assert served.post("/update_weights", weight_dir=str(step))["status"] == "ok"
    served.post("/resume")
    assert assert_serves(served.grpc, new) == 1


def test_slimes_calls_end_the_samples_and_replace_the_weights(served, step, new):
    served.grpc.pause()
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(served.grpc.generate, [1, 2, 3])
        served.wait_for_load(1)
        assert served.http.post("/pause_generation", json={}).status_code == 200
        assert sampling.result()[0].finish_reason.value == "abort"
    assert served.http.get("/flush_cache").status_code == 200
    reply = served.post("/update_weights_from_disk", model_path=str(step), weight_version="12")
    assert reply["success"]
    assert served.grpc.info().paused
    assert served.http.post("/continue_generation", json={}).status_code == 200
    assert assert_serves(served.grpc, new) == 12


@pytest.mark.parametrize(
    ("route", "body", "status", "reason"),
    [
        ("/update_weights", {"update_info": {}}, 400, "not over NCCL"),
        ("/update_weights", {"weight_dir": "none"}, 400, "weight_dir 'none' is no folder"),
        ("/update_weights_from_disk", {"model_path": ".."}, 403, "out of --weights-root"),
        ("/update_weights_from_disk", {"model_path": "a", "weight_version": "b"}, 400, "version"),
        ("/update_weights_from_disk", {"model_path": "a", "weight_version": -1}, 400, "version"),
        ("/update_weights_from_disk", {"model_path": "a", "load_format": "pt"}, 400, "load_format"),
    ],
)
def test_a_bad_post_names_its_cause(served, route, body, status, reason):
    reply = served.http.post(route, json=body)
    assert (reply.status_code, reason in reply.text) == (status, True), reply.text


def test_a_partial_folder_wakes_nothing_and_a_whole_one_wakes_a_deep_sleep(served, root, step, new):
    (folder := root / "norm").mkdir()
    save_file({"model.norm.weight": new.model.norm.weight.double()}, folder / "norm.safetensors")
    os.utime(folder / "norm.safetensors", (0, 0))
    with pytest.raises(InvalidRequestError, match="lacks 19 of the served tensors"):
        served.grpc.load_weights(folder)
    served.grpc.load_weights(folder, partial=True)
    assert served.grpc.verify_weights({"model.norm.weight": new.model.norm.weight}, partial=True)
    served.grpc.sleep(2)
    with pytest.raises(PreconditionError, match="partial"):
        served.grpc.load_weights(folder, partial=True)
    served.grpc.load_weights(step)
    served.grpc.wake()
    assert assert_serves(served.grpc, new) == 2


def cut(path, size):
    os.truncate(path, size if size >= 0 else path.stat().st_size + size)


DAMAGE = {
    "shards that are missing": lambda folder: shard(folder).unlink(),
    r"has \d+ of its \d+ shards": lambda folder: [
        (folder / INDEX).unlink(),
        shard(folder).unlink(),
    ],
    "but its header makes": lambda folder: cut(shard(folder), -1),
    "whole header": lambda folder: cut(shard(folder), 0),
    "index.json' cannot be read": lambda folder: cut(folder / INDEX, 100),
    "no weight_map": lambda folder: (folder / INDEX).write_text("[]"),
    "git lfs pull": lambda folder: shard(folder).write_text("version https://git-lfs.example\n"),
    "no .safetensors file": lambda folder: [path.unlink() for path in folder.glob("model*")],
    "not finite": lambda folder: shard(folder).write_bytes(
        shard(folder).read_bytes()[:-4] + b"\xff" * 4
    ),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_half_written_or_damaged_folder_changes_nothing(served, step, model, reason):
    DAMAGE[reason](step)
    for path in step.iterdir():
        os.utime(path, (0, 0))
    with pytest.raises(InvalidRequestError, match=reason):
        served.grpc.load_weights(step)
    assert served.grpc.verify_weights(model) == 0


def test_an_index_as_windows_saves_it_and_a_macs_hidden_files_do_no_harm(served, step, new):
    text = json.dumps(json.loads((step / INDEX).read_text()), indent=1).replace("\n", "\r\n")
    (step / INDEX).write_text(text, "utf-8-sig")
    (step / f"._{shard(step).name}").write_bytes(b"\0\5\26\7")
    for path in step.iterdir():
        os.utime(path, (0, 0))
    assert served.grpc.load_weights(step).policy_version == served.grpc.verify_weights(new)


def test_no_path_link_or_index_leads_out_of_the_root(served, root, step, new, tmp_path):
    outside = saved_long_ago(new, tmp_path / "outside")
    (root / "link").symlink_to(outside)
    (root / "linked").mkdir()
    (root / "linked/model.safetensors").symlink_to(outside / "model.safetensors")
    (step / INDEX).write_text(json.dumps({"weight_map": {"a": f"{outside}/model.safetensors"}}))
    os.utime(step / INDEX, (0, 0))
    for path in (
        outside,
        tmp_path / "none",
        os.path.relpath(outside, root),
        "link",
        "linked",
        step,
    ):
        with pytest.raises(PermissionDeniedError, match="leads out of --weights-root"):
            served.grpc.load_weights(path)


def test_without_a_root_nothing_is_loaded(client, step):
    with pytest.raises(PreconditionError, match="--weights-root"):
        client.load_weights(step)


@pytest.mark.parametrize("path", ["", "a\0", "\ud800", None, b"a"])
def test_what_is_no_path_is_refused(served, path):
    with pytest.raises(InvalidRequestError, match="path"):
        served.grpc.load_weights(path)


def test_experts_saved_one_by_one_in_another_dtype_are_loaded(tmp_path):
    saved_long_ago(new := tiny_moe(1).bfloat16(), tmp_path / "moe")
    with weights_server(tiny_moe(), tmp_path) as served:
        served.client.load_weights("moe")
        assert holds(served.model, snapshot(new))


@pytest.mark.parametrize("after_batches", [None, 0, 1, 3, -1])
def test_a_folder_that_changes_at_any_moment_is_refused(
    root, step, model, monkeypatch, after_batches
):
    """None is the wait for the writer's next file, and -1 is after the last byte has been read."""

    def write():
        shard(step, 0).write_bytes(shard(step, 0).read_bytes())

    def interrupted(files):
        for index, batch in enumerate(tensor_files.read_batches(files), 1):
            yield batch
            if index == after_batches:
                write()
        if after_batches == -1:
            write()

    def writing_first(function):
        return lambda *arguments: (write(), function(*arguments))[1]

    if after_batches is None:
        wait = writing_first(folders._Folder.seconds_until_quiet)
        monkeypatch.setattr(folders._Folder, "seconds_until_quiet", wait)
    reader = interrupted if after_batches != 0 else writing_first(tensor_files.read_batches)
    monkeypatch.setattr(staged, "read_batches", reader)
    with weights_server(tiny_model(), root) as served:
        with pytest.raises(ConflictError, match="still being written"):
            served.client.load_weights(step)
        assert holds(served.model, snapshot(model))
