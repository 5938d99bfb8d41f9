"""`python -m rollout_grpc.serve`, as people run it."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
import torch
import transformers

from rollout_client import RolloutClient, UnavailableError
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.options import DEFAULT_MODEL, EngineOptions
from rollout_grpc.serve import engine_options, parse_arguments, process_options
from tests.support.certificates import make_certificates
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_tokenizer
from tests.support.servers import running_server, server_command, starting_server


def options(*arguments):
    return engine_options(parse_arguments(arguments))


def test_the_defaults_are_loopback_and_the_engines_own():
    arguments = parse_arguments([])
    assert (arguments.host, arguments.port) == ("127.0.0.1", 50051)
    assert options() == options("--dtype", "auto", "--device", "auto") == EngineOptions()


def test_every_engine_option_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--help"])
    words = capsys.readouterr().out.split()
    assert all(f"--{field.name.replace('_', '-')}" in words for field in fields(EngineOptions))


@pytest.mark.parametrize("name", ["bf16", "BFloat16", "torch.bfloat16"])
def test_a_dtype_has_many_spellings(name):
    assert options("--dtype", name).dtype is DType.BFLOAT16


def test_underscores_do_for_dashes_in_flags_but_values_are_kept():
    assert options("--max_model_len", "9", "--kv_cache_tokens=64", "--model=a_b") == EngineOptions(
        max_model_len=9, kv_cache_tokens=64, model="a_b"
    )


@pytest.mark.parametrize("flag", ["--dtype=int8", "--port=70000", "--threads=0", "--max-model=9"])
def test_a_wrong_flag_gets_one_line(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments([flag])
    (line,) = capsys.readouterr().err.splitlines()
    assert all(part in line for part in flag.split("="))


def test_listening_beyond_loopback_takes_a_token_or_a_flag(monkeypatch):
    def checked(*flags):
        return process_options(parse_arguments(["--host", "0.0.0.0", *flags]))

    with pytest.raises(StartupError, match=r"ROLLOUT_WRITE_TOKEN.*--allow-unauthenticated"):
        checked()
    assert not checked("--allow-unauthenticated").access.guarded
    monkeypatch.setenv("ROLLOUT_TOKEN", "secret")
    assert checked().access.guarded


def test_certificates_that_cannot_work_are_refused_by_flag(tmp_path):
    files = make_certificates(tmp_path)
    pair = ["--tls-cert", files.server, "--tls-key", files.server_key]
    for flags, named in (
        (["--tls-client-ca", files.ca], "both --tls-cert and --tls-key"),
        ([*pair, "--tls-key", files.client_key], "client.key.*mismatch"),
        ([*pair, "--tls-cert", "absent"], "absent.*No such file"),
        ([*pair, "--tls-client-ca", files.client_key], "--tls-client-ca"),
        ([*pair, "--tls-client-ca", ""], "--tls-client-ca"),
    ):
        with pytest.raises(StartupError, match=named):
            process_options(parse_arguments(flags))


def refusal(model, *flags):
    result = subprocess.run(server_command(model, *flags), capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line, result.stdout


def test_a_taken_port_fails_before_the_model_loads(scripted, model_folder):
    line, progress = refusal(model_folder, "--port", scripted.endpoint.port)
    assert f"{scripted.address}: Address already in use" in line
    assert not progress


def test_a_misspelt_model_id_gets_one_line(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "SmolLM2-135M-Instrct" in refusal("HuggingFaceTB/SmolLM2-135M-Instrct")[0]


def test_a_folder_with_no_weights_gets_one_line(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert re.search("weights|safetensors", refusal(tmp_path)[0].replace(str(tmp_path), ""))


def test_an_encoder_gets_one_line(tmp_path):
    config = transformers.BertConfig(
        vocab_size=300, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    line, _ = refusal(save_checkpoint(transformers.BertForMaskedLM(config), tmp_path))
    assert "bert" in line.lower()


def test_a_trainers_sharded_checkpoint_loads_from_any_path_and_sigterm_stops_it(model, tmp_path):
    folder = tmp_path / "mes modèles" / "checkpoint-500"
    save_checkpoint(model, folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    torch.save({}, folder / "optimizer.pt")
    torch.save({}, folder / "training_args.bin")
    typed = "~/mes modèles/checkpoint-500/"
    with (
        running_server(
            typed, "--max_model_len", "64", "--grace-seconds", 0.1, env={"HOME": str(tmp_path)}
        ) as server,
        RolloutClient(server.address, timeout=60, retries=0) as client,
    ):
        (sample,) = client.generate([5, 6], ignore_eos=True)
        assert len(sample.token_ids) == 62
        right = oracle_logprobs(model, [5, 6], sample.token_ids)
        assert sample.logprobs == pytest.approx(right, abs=2e-4)

        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.generate, [5], min_policy_version=9)
            client.info()
            server.process.send_signal(signal.SIGTERM)
            assert isinstance(waiting.exception(), UnavailableError)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output


@pytest.mark.parametrize("stop", ["stdin", "interrupt"])
def test_it_stops_while_still_loading(model_folder, stop, tmp_path):
    # An import that never ends, since the tiny model could be loaded before the test acts.
    (tmp_path / "torch.py").write_text("import threading; threading.Event().wait()")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with starting_server(model_folder, python=sys.executable, env=env) as server:
        server.wait_for("^Importing")
        if stop == "stdin":
            server.process.stdin.close()
        else:
            server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert not re.search("Listening|Traceback", server.output)


def test_the_default_model_answers_with_its_own_logprobs_and_ends_with_stdin():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with running_server(None) as server, RolloutClient(server.address, timeout=120) as client:
        assert client.info().model == DEFAULT_MODEL
        (sample,) = client.generate(chat, max_tokens=12, temperature=0)
        server.process.stdin.close()
        assert server.process.wait(30) == 0
    assert "Paris" in sample.text

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert sample.prompt_tokens == len(prompt)
    right = oracle_logprobs(model, prompt, sample.token_ids)
    assert sample.logprobs == pytest.approx(right, abs=1e-3)
