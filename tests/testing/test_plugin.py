"""The plugin as a user's pytest run meets it."""

import subprocess
import sys

from tests.support.pages import blocks
from tests.support.programs import ROOT

pytest_plugins = ["pytester"]

PLUGIN = "rollout_client.testing.plugin"


def run_tests(pytester, source):
    pytester.makepyfile(source)
    # pytester would forget the modules that the run imports, and torch's cannot be imported twice.
    modules = {}

    class KeepModules:
        def pytest_unconfigure(self):
            modules.update(sys.modules)

    result = pytester.runpytest_inprocess(plugins=[KeepModules()])
    sys.modules.update(modules)
    return result


def test_a_script_that_runs_out_fails_the_test_whatever_became_of_the_call(pytester, model_folder):
    result = run_tests(
        pytester,
        f"""
        import contextlib
        import pytest

        @pytest.fixture
        def overrun(make_rollout_server):
            server = make_rollout_server({model_folder!r}, script=["one"])
            with contextlib.suppress(Exception):
                server.client.generate("Count", n=2)
            return server

        def test_swallowed(overrun):
            pass

        def test_hidden(overrun):
            raise TimeoutError("No rollouts came.")

        def test_expected(overrun):
            assert "ran out" in overrun.take_overrun()
        """,
    )
    result.assert_outcomes(failed=2, passed=1)
    reason = "*script of 1 completions ran out: a call asked for 2 more, and 1 were left*'Count'*"
    result.stdout.fnmatch_lines(["*test_swallowed*", reason, "*No rollouts came*", reason])


def test_the_manuals_tests_pass(pytester):
    page = (ROOT / "docs/testing.md").read_text()
    source = "\n".join(blocks(page, "python"))
    run_tests(pytester, source).assert_outcomes(passed=source.count("def test_"))


def test_loading_the_plugin_imports_no_torch():
    code = f"import sys, {PLUGIN}; print({{'torch', 'transformers'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
