"""What the tests take from a page of the manual."""

import re

from tests.support.programs import ROOT


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def function_on(page, name):
    """One that a page only defines, since calling it takes more than the shared server."""
    (block,) = (b for b in blocks((ROOT / page).read_text(), "python") if f"def {name}(" in b)
    exec(block, names := {})
    return names[name]
