"""The package as users get it, away from the checkout. Its dependencies are those at hand."""

import json
import shutil
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model
from tests.support.programs import ROOT, run
from tests.support.servers import running_server

SESSION = """
import json, sys, rollout_client, rollout_grpc
address, folder = sys.argv[1:]
with rollout_client.RolloutClient(address, timeout=60) as client:
    samples = [client.generate([5, 6, 7], max_tokens=4)[0]]
    client.push_weights(folder)
    samples.append(client.generate([5, 6, 7], max_tokens=4)[0])
print(json.dumps({
    "files": [rollout_client.__file__, rollout_grpc.__file__],
    "samples": [(sample.token_ids, sample.logprobs) for sample in samples],
}))
"""

LIGHT_SESSION = """
import sys
address, folder, *lacking = sys.argv[1:]
sys.modules.update(dict.fromkeys(lacking))
import rollout_client, rollout_client.training
from rollout_client.cli.main import main
with rollout_client.RolloutClient(address, timeout=60) as client:
    rollout_client.to_batch(client.generate_many(["a", "b"], max_tokens=2))
    client.save_weights("saved")
    client.verify_weights("saved")
sys.exit(main(["verify", folder, "--address", address]))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    listing = run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit = "git -c user.name=test -c user.email= -c commit.gpgsign=false commit -m Test"
    run(f"git init && git add . && {commit}", cwd=folder)
    return folder


def package_files(folder):
    return {
        path.relative_to(folder.parent)
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


def test_the_light_client_has_the_same_files_and_needs_only_what_it_declares(
    repository, server, model_folder, tmp_path
):
    flags = [
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        tmp_path,
    ]
    requirement = f"git+{repository.as_uri()}#subdirectory=clients"
    run([sys.executable, "-m", "pip", "install", *flags, requirement])
    for package in (repository / "rollout_grpc", repository / "clients/rollout_client"):
        assert package_files(tmp_path / package.name) == package_files(package)

    (light,) = metadata.distributions(path=[str(tmp_path)])
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert light.version == whole["version"]
    assert set(light.requires) < set(whole["dependencies"])
    # Its fixture needs a server, and with both installed there would be two of it.
    assert not light.entry_points.select(group="pytest11")

    lacking = {Requirement(line).name for line in set(whole["dependencies"]) - set(light.requires)}
    assert {"torch", "transformers"} < lacking
    modules = ["grpc_health", "grpc_reflection", *(name.replace("-", "_") for name in lacking)]
    outside = {"env": {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path}
    run([sys.executable, "-c", LIGHT_SESSION, server.address, model_folder, *modules], **outside)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_samples_and_takes_weights(
    source, repository, model, model_folder, tmp_path
):
    if source == "wheel":
        # Without --wheel, the wheel is built from the source archive, which tests that too.
        run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository])
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    site = tmp_path / "site"
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run([sys.executable, "-m", "pip", "install", *flags, requirement])

    for package in (repository / "rollout_grpc", repository / "clients/rollout_client"):
        assert package_files(site / package.name) == package_files(package)
        assert (site / package.name / "py.typed").exists()
    assert {path.suffix for path in (site / "rollout_grpc/ops/cpu").iterdir()} >= {".c", ".h"}

    other = tiny_model(seed=1)
    outside = {"env": {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    with running_server(model_folder, **outside) as server:
        arguments = [server.address, save_checkpoint(other, tmp_path / "other")]
        report = json.loads(run([sys.executable, "-c", SESSION, *arguments], **outside))
    assert all(file.startswith(str(site)) for file in report["files"])
    for weights, (token_ids, logprobs) in zip((model, other), report["samples"], strict=True):
        assert logprobs == pytest.approx(oracle_logprobs(weights, [5, 6, 7], token_ids), abs=2e-4)
