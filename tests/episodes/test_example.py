"""examples/agent.py, and the page that shows it."""

import re
import runpy
import sys

from rollout_client import EpisodeOptions
from tests.episodes.parts import running_rig
from tests.support.pages import blocks
from tests.support.programs import ROOT

EXAMPLE, PAGE = ROOT / "examples/agent.py", (ROOT / "docs/agents.md").read_text()


def test_the_page_shows_the_examples_code_and_every_option():
    (shown,) = blocks(PAGE, "python")
    assert shown in EXAMPLE.read_text()
    assert [name for name in EpisodeOptions.__annotations__ if f"`{name}`" not in PAGE] == []


def test_the_example_raises_the_held_out_reward(folder, monkeypatch, capsys):
    main = runpy.run_path(str(EXAMPLE))["main"]
    # A random model knows no arithmetic, but it can learn to write letters.
    main.__globals__.update(
        reward=lambda answer, _: len(re.findall("[a-zA-Z]", answer)) / 8, QUESTIONS=1, HELD_OUT=12
    )
    with running_rig(folder) as rig:
        flags = "--server", rig.address, "--model", folder, "--learning-rate", "0.01"
        monkeypatch.setattr(sys, "argv", ["agent.py", *flags])
        main()
    before, after = map(float, re.findall(r"held-out reward \w+: (.+)", capsys.readouterr().out))
    assert after > before + 0.1
