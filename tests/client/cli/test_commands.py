"""The command line against a real server process."""

import io
import json
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from rollout_client.address import DEFAULT_ADDRESS
from rollout_client.cli.arguments import parse_arguments
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model, tiny_tokenizer
from tests.support.probes import wait_for_load
from tests.support.programs import ROOT, run
from tests.support.servers import running_server


@pytest.fixture(scope="module")
def server(model_folder, trained):
    with running_server(model_folder, "--weights-root", trained[0] / "out") as server:
        yield server


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A trainer's output: the folder, and the models that its checkpoint and adapter hold."""
    folder, model = tmp_path_factory.mktemp("run"), tiny_model(seed=1)
    save_checkpoint(model, folder / "out/checkpoint-500", max_shard_size="50KB")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model(seed=1), config).eval()
    adapted.save_pretrained(folder / "out/math-lora", save_embedding_layers=False)
    return folder, model, adapted


@pytest.fixture
def cli(server, command_line, client, model):
    client.push_weights(model, policy_version=1)
    return command_line(server.address)


def test_the_manuals_commands_work_and_cover_every_command(
    cli, server, trained, monkeypatch, capsys
):
    monkeypatch.chdir(trained[0])
    page = (ROOT / "docs/cli.md").read_text().replace(DEFAULT_ADDRESS, server.address)
    commands = [shlex.split(w) for w in re.findall(r"^python -m rollout_client (.+)", page, re.M)]
    for words in commands:
        result = cli(*words)
        assert result if "--json" in words else result.out + result.err
    with pytest.raises(SystemExit):
        parse_arguments(["--help"])
    offered = set(re.findall(r"^    (\w+) ", capsys.readouterr().out, re.M))
    assert {parse_arguments(words).command for words in commands} == offered


def test_it_runs_as_a_module_without_torch(server):
    code = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_module('rollout_client', run_name='__main__')"
    )
    out = run([sys.executable, "-c", code, "info", "--address", server.address, "--json"])
    assert json.loads(out)["max_model_len"] == 512


def test_generate_gives_what_the_client_gives(cli, client, monkeypatch):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]
    options = {"max_tokens": 9, "seed": 3, "top_k": 50, "temperature": 0.7, "n": 2}
    right = client.generate(chat, **options)
    flags = [f"--{name}={value}" for name, value in options.items()] + ["--system", "Be brief."]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Où?".encode("utf-8-sig"))))
    got = cli("generate", "-", *flags, "--json")["samples"]
    assert [s["token_ids"] for s in got] == [list(s.token_ids) for s in right]

    shown = cli("generate", "Où?", *flags, "-n", 1, "--logprobs")
    rows = [line.split() for line in shown.out.splitlines()[-9:]]
    assert [int(row[0]) for row in rows] == list(right[0].token_ids)
    assert [float(row[1]) for row in rows] == pytest.approx(right[0].logprobs, abs=1e-3)
    assert "9 tokens, length" in shown.err


def test_score_takes_text_or_ids(cli, model):
    ids = tiny_tokenizer().encode("a cab")
    right = pytest.approx(oracle_logprobs(model, ids[:2], ids[2:]), abs=3e-4)
    scores = cli("score", "a cab", "--start", 2, "--json")
    assert (scores["token_ids"], [p["logprob"] for p in scores["positions"]]) == (ids, right)
    rows = cli("score", "--ids", ids, "--start", 2, "-k", 2).out.splitlines()[1:-1]
    assert [float(row.split()[2]) for row in rows] == right


def test_a_checkpoint_and_an_adapter_are_pushed_verified_and_served(cli, trained, monkeypatch):
    folder, model, adapted = trained
    checkpoint, adapter = folder / "out/checkpoint-500", f"{folder}/out/math-lora/"

    def logprobs(*flags):
        scores = cli("score", "--ids", "5 6 7", "--json", *flags)
        return pytest.approx([position["logprob"] for position in scores["positions"]], abs=2e-4)

    error = cli("verify", checkpoint, "--json", status=1)["error"]
    assert (error["type"], len(error["tensors"])) == ("WeightMismatchError", 20)
    assert cli("push", checkpoint, "--policy_version", 7, "--json")["policy_version"] == 7
    assert "version 7" in cli("verify", checkpoint).out
    assert logprobs() == oracle_logprobs(model, [5], [6, 7])

    assert cli("push", adapter, "--json")["adapter"] == "math-lora"
    assert "math-lora" in cli("verify", adapter).out
    assert logprobs("--adapter", "math-lora") == oracle_logprobs(adapted, [5], [6, 7])
    assert [(a["name"], a["rank"]) for a in cli("adapters", "--json")["adapters"]] == [
        ("math-lora", 4)
    ]
    cli("unload", "math-lora")
    assert "No adapter" in cli("adapters").out

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"Sending.*\D([\d.]+)/\1 kB", cli("push", checkpoint).err)


def test_control_reaches_the_engine(cli, client, model_folder):
    cli("pause")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.generate, [5], n=3, request_id="mine")
        wait_for_load(client, 3)
        assert re.search(r"paused(?s:.*)3 waiting", cli("info").out)
        assert cli("abort", "other", "--json") == {"aborted": 0}
        assert cli("abort", "mine", "--json") == {"aborted": 3}
        assert {sample.finish_reason for sample in call.result()} == {"abort"}
    cli("resume")
    cli("sleep", "--level", 2)
    assert "whole update" in cli("wake", status=1).err
    cli("push", model_folder)
    assert re.search(r"State +serving", cli("info").out)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["generate", "--ids", "5,-100"], "-100 at position 1"),
        (["generate", "--ids", "5", "--chat"], "--ids"),
        (["generate", "a", "--adapter", "absent"], "absent"),
        (["score", "a"], "nothing to score"),
        (["push", "no/such/folder"], "no/such/folder"),
        (["pause", "--lease-seconds", "1e9"], "3600"),
        (["abort", ""], "empty"),
        (["info", "--address", "a:b"], "HOST:PORT"),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(cli, words, named):
    result = cli(*words, status=1)
    (line,) = result.err.splitlines()
    assert (line[:6], named in line, result.out) == ("error:", True, "")
