"""The flags that vLLM's users type."""

import contextlib
import json
import re
import shlex
import shutil

import huggingface_hub.constants
import pytest
import torch

from rollout_client.testing import tiny_chat_model
from rollout_grpc.core.errors import StartupError
from rollout_grpc.engine.build import load_codec
from rollout_grpc.model.loading import Checkpoint
from rollout_grpc.serve import engine_options, parse_arguments
from tests.support.programs import ROOT

TEMPLATE = "{% for m in messages %}é\n{{ m.content }}{% endfor %}"


def rendered(*flags):
    codec = load_codec(engine_options(parse_arguments([*map(str, flags)])))
    return codec.render_chat([{"role": "user", "content": "Hi"}])


def refusal(capsys, *flags):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments([*map(str, flags)])
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("chat"))


def test_a_command_written_for_vllm_means_the_same():
    theirs = (
        "org/model --max-num-seqs 7 --max_num_batched_tokens=64 -tp 2 -dp 1 --enable-lora "
        "--enable-prefix-caching --logprobs-mode processed_logprobs --generation-config vllm"
    )
    ours = "--model org/model --max-sequences 7 --max-step-tokens 64 --tensor-parallel 2"
    first, second = (vars(parse_arguments(shlex.split(line))) for line in (theirs, ours))
    assert {name: first[name] for name in second} == second


def test_one_line_says_what_to_use_for_every_flag_that_cannot_work(capsys):
    flags = "--api-key secret --tool-call-parser hermes --logprobs-mode raw_logprobs"
    line = refusal(capsys, *shlex.split(flags))
    assert re.search(
        "--logprobs-mode.*return_raw.*--tool-call-parser.*--api-key.*ROLLOUT_TOKEN", line
    )
    assert "secret" not in line
    assert "'b' is one argument too many" in refusal(capsys, "--model", "a", "b")


def test_no_flag_of_the_page_is_unknown(capsys):
    table = (ROOT / "docs/from-vllm.md").read_text().partition("## The server's flags")[2]
    rows = [row.split("|")[1] for row in table.splitlines() if row.startswith("| `")]
    flags = re.findall(r"`(--?[\w-]+)", " ".join(rows))
    for flag in flags:
        with contextlib.suppress(SystemExit):
            parse_arguments([flag])
        assert "unrecognized" not in capsys.readouterr().err
    assert len(flags) > 20


def test_a_chat_template_is_read_as_people_save_it(folder, tmp_path, capsys):
    files = {
        "plain.jinja": TEMPLATE.encode(),
        "from windows.jinja": TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        "chat_template.json": json.dumps({"chat_template": TEMPLATE}).encode(),
        "wide.jinja": TEMPLATE.encode("utf-16"),
        "empty.jinja": b"",
        "config.json": b"{}",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for given in (TEMPLATE, *(tmp_path / name for name in [*files][:3])):
        assert rendered(folder, "--chat-template", given) == "é\nHi"
    for name in (*[*files][3:], "absent"):
        assert name in refusal(capsys, "--chat-template", tmp_path / name)
    with pytest.raises(StartupError, match="--chat-template fails"):
        rendered(folder, "--chat-template", "{% for %}")


def test_a_revision_chooses_the_snapshot(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached, commit = tmp_path / "models--org--model", "1" * 40
    snapshot = shutil.copytree(folder, cached / "snapshots" / commit)
    (snapshot / "chat_template.jinja").write_text(TEMPLATE)
    (cached / "refs").mkdir()
    (cached / "refs/step-5").write_text(commit)
    assert rendered("org/model", "--revision", "step-5") == "é\nHi"
    assert Checkpoint("org/model", revision="step-5").load_model(torch.float32, "cpu").config
    with pytest.raises(StartupError, match="Cannot find"):
        rendered("org/model")
    with pytest.raises(StartupError, match=r"--revision.*is a folder"):
        rendered(folder, "--revision", "step-5")
