"""What the command line shows of states and texts that a scripted backend makes up."""

import json
import math
import re
from dataclasses import replace

import pytest

from rollout_client import (
    AdapterInfo,
    Counters,
    FinishReason,
    ReplicaInfo,
    Sample,
    ScoredPosition,
    Scores,
    TopLogprobs,
    UnavailableError,
)
from rollout_client.cli.arguments import parse_arguments
from rollout_client.cli.top import Rates, rates_between
from tests.support.scripted import INFO

HOSTILE = "[bold]:smile:\x1b[2J\r"
SHOWN = r"[bold]:smile:\x1b[2J\r"


def with_tokens(generated, **counters):
    replicas = (
        ReplicaInfo(
            index=0,
            ready=True,
            host="node",
            process_id=77,
            counters=Counters(generated_tokens=generated),
        ),
        ReplicaInfo(index=1, ready=False, restarts=2),
    )
    return replace(
        INFO, counters=Counters(generated_tokens=generated, **counters), replicas=replicas
    )


@pytest.fixture
def cli(scripted, command_line):
    return command_line(scripted.address)


def test_text_and_names_cannot_steer_the_terminal(scripted, cli):
    sample = Sample(token_ids=(1,), text=HOSTILE, finish_reason=FinishReason.STOP)
    adapter = AdapterInfo(name=HOSTILE, policy_version=1, rank=2, size_bytes=3)
    scripted.backend.script = [[sample]] * 2
    scripted.backend.infos = [replace(INFO, adapters=(adapter,))]
    assert cli("generate", "a").out == f"{SHOWN}\n"
    assert cli("generate", "a", "--json")["samples"][0]["text"] == HOSTILE
    assert SHOWN in cli("info").out


def test_an_impossible_token_is_still_json(scripted, cli):
    scripted.backend.script = [[Scores((ScoredPosition(-math.inf, 2, TopLogprobs()),), 0)]]
    assert cli("score", "--ids", "0,1", "--json")["positions"][0]["logprob"] is None


@pytest.mark.parametrize("words", [["info"], ["top", "--count", 1, "--interval", 0.05]])
def test_replicas_are_listed(scripted, cli, words):
    scripted.backend.infos = [with_tokens(0)]
    assert re.search(r"^0 +ready +77 on node.*\n1 +starting +2 ", cli(*words).out, re.M)
    assert cli("info", "--json")["replicas"][1]["restarts"] == 2


def test_rates_are_those_of_the_interval():
    old = with_tokens(100, prompt_tokens=10, first_token_counts=(1, 0), first_token_seconds=1)
    new = with_tokens(
        300,
        prompt_tokens=50,
        cached_prompt_tokens=30,
        scored_positions=8,
        drafted_tokens=12,
        accepted_tokens=6,
        first_token_counts=(2, 3),
        first_token_seconds=3,
    )
    assert rates_between(old, new, 2) == Rates(100, 20, 4, 0.75, 0.5, {0: 100, 1: 0}, 6, 3)
    assert rates_between(new, old, 2) == Rates(0, 0, 0, None, None, {0: 0, 1: 0}, 0, 0)


def test_top_outlasts_a_restart(scripted, cli, monkeypatch):
    monkeypatch.setattr("rollout_client.retries.FIRST_PAUSE", 0.001)
    restarted = replace(with_tokens(900), instance_id="new")
    away = [UnavailableError("loading")] * 5
    scripted.backend.infos = [with_tokens(0), with_tokens(50), *away, restarted]
    lines = cli("top", "--count=3", "--interval=0.05", "--json", lines=True)
    busy, gone, back = map(json.loads, lines)
    assert busy["rates"]["generated_tokens_per_second"] > 0
    assert "loading" in gone["unavailable"]
    assert (back["info"]["instance_id"], back["rates"]["generated_tokens_per_second"]) == ("new", 0)


@pytest.mark.parametrize(
    "words",
    [[], ["abort"], ["abort", "a", "--all"], ["generate"], ["score", "--ids", "1,x"]],
)
def test_a_wrong_use_gets_one_line(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(words)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_prompt_that_looks_like_a_flag_stays_as_it_is():
    assert parse_arguments(["generate", "--", "--a_b"]).text == "--a_b"
    assert parse_arguments(["generate", "--a_b c"]).text == "--a_b c"
