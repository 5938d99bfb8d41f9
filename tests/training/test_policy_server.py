"""A loop with no trainer, on the layer under the adapters."""

import re
import sys

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout_client import InvalidRequestError, PreconditionError
from rollout_client.training import LocalServer, PolicyServer, Server
from rollout_grpc.core.errors import StartupError
from tests.support.models import oracle_logprobs, tiny_model, tiny_tokenizer
from tests.support.pages import blocks
from tests.support.programs import ROOT, run

TOKENS = list(range(40, 60))


def perturb(model):
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)


def test_the_manuals_loop_trains(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks((ROOT / "docs/training.md").read_text(), "python")
    exec(re.sub(r"HuggingFaceTB/[\w-]+", model_folder, example), {})
    found = re.findall(r"version (\d) gap (\S+)", capsys.readouterr().out)
    assert [(version, float(gap) < 1e-3) for version, gap in found] == [("2", True), ("3", True)]
    assert [path.name for path in (tmp_path / "out/best-of-n").iterdir()] == ["rollout_server.log"]


def test_a_lora_is_served_after_each_sync_and_after_a_restart(tmp_path, own_servers):
    model = get_peft_model(tiny_model(), LoraConfig(r=4, target_modules="all-linear"))

    def step():
        perturb(model)
        return oracle_logprobs(model, TOKENS[:1], TOKENS[1:])

    def served():
        scores = server.policy.score_top_k(TOKENS)
        logprobs = [position.logprob for position in scores.positions]
        return scores.policy_version, pytest.approx(logprobs, abs=1e-3)

    with PolicyServer(model, tiny_tokenizer(), tmp_path) as server:
        synced = step()
        assert server.sync() == 2
        unsynced = step()
        assert served() == (2, synced)
        own_servers[-1].kill()
        own_servers[-1].wait()
        groups = server.policy.generate_many(iter([[5, 6], [7]]), max_tokens=3, seed=0)
        assert served() == (3, unsynced)
        rows = (sample.prompt_token_ids + sample.token_ids for (sample,) in groups)
        scores = server.policy.score_many(rows, start=iter([2, 1]))
        for (sample,), scored in zip(groups, scores, strict=True):
            expected = oracle_logprobs(model, sample.prompt_token_ids, sample.token_ids)
            assert sample.logprobs == pytest.approx(expected, abs=1e-3)
            assert [p.logprob for p in scored.positions] == pytest.approx(expected, abs=1e-3)
        with pytest.raises(InvalidRequestError, match="sets adapter itself"):
            server.policy.generate_many([[5]], per_prompt=[{"adapter": ""}])
    assert own_servers[-1].poll() == 0
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        server.sync()


def test_a_server_that_computes_another_model_is_refused(address, tmp_path):
    model = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    server = PolicyServer(model, tiny_tokenizer(), tmp_path, rollout_server=address)
    with pytest.raises(PreconditionError, match="same model"), server:
        pass


def test_a_server_starts_with_the_interpreter_that_is_named(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$ROLLOUT_TOKEN $@"\nexit 3\n')
    python.chmod(0o755)
    local = LocalServer(["--portable"], tmp_path / "log", 60, {"ROLLOUT_TOKEN": "t"}, python=python)
    said = r"(?s)status 3.*t -m rollout_grpc.serve .*--portable"
    with Server(local, 60) as server, pytest.raises(StartupError, match=said):
        server.wait()
    with pytest.raises(StartupError, match=r"interpreter cannot be run.*nowhere"):
        LocalServer([], tmp_path / "log", 60, python=tmp_path / "nowhere")


def test_starting_a_server_needs_no_torch():
    check = "import sys, rollout_client.training; print({'torch', 'trl'} & set(sys.modules))"
    assert run([sys.executable, "-c", check]).strip() == "set()"


def test_an_episode_follows_the_syncs_until_a_restart_loses_it(tmp_path, own_servers):
    model = get_peft_model(tiny_model(), LoraConfig(r=4, target_modules="all-linear"))
    messages = [{"role": "user", "content": "Hi"}]

    def chat():
        url, key = f"{episode.base_url}/chat/completions", f"Bearer {episode.api_key}"
        body = {"model": "any", "messages": messages}
        reply = httpx.post(url, json=body, headers={"Authorization": key}, timeout=60)
        messages.extend([reply.json()["choices"][0]["message"], messages[0]])

    with PolicyServer(model, tiny_tokenizer(), tmp_path) as server:
        with pytest.raises(InvalidRequestError, match="sets adapter itself"):
            server.policy.open_episode(adapter="")
        episode = server.policy.open_episode(max_tokens=4, ignore_eos=True, seed=0)
        chat()
        perturb(model)
        server.sync()
        chat()
        (row,) = server.policy.close_episode(episode.id).rows
        assert [row.policy_versions[turn.start] for turn in row.turns] == [1, 2]
        start, end = row.turns[1].start, row.turns[1].end
        expected = oracle_logprobs(model, row.token_ids[:start], row.token_ids[start:end])
        assert row.logprobs[start:end] == pytest.approx(expected, abs=1e-3)

        episode = server.policy.open_episode()
        own_servers[-1].kill()
        own_servers[-1].wait()
        with pytest.raises(PreconditionError, match=r"is lost.*restarted"):
            server.policy.close_episode(episode.id)
