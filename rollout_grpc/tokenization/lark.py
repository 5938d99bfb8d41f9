"""Writes a grammar in llguidance's Lark syntax, rule by rule."""

import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

from rollout_grpc.core.limits import MAX_TOOL_GRAMMAR_CHARACTERS, check_limit
from rollout_grpc.tokenization.formats import literal

ANY_TEXT = "/(?s:.*)/"
SOME_TEXT = "/(?s:.+)/"
NOTHING = '""'


class Lark:
    def __init__(self, tags: Mapping[int, str]) -> None:
        """`tags` are the tokens that no text matches, and that a rule names by their id."""
        self._ids = {text: number for number, text in tags.items()}
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._characters = 0

    def rule(self, body: str, attributes: str = "") -> str:
        """Gives its name."""
        return self._define("r", body, attributes)

    def terminal(self, body: str) -> str:
        """A rule of regular expressions and strings alone, which becomes one automaton."""
        return self._define("T", body, "")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def text(self, text: str) -> str:
        """A chat template's own text, in which a tag stands for its token."""
        symbols = [
            f"<[{self._ids[p]}]>" if p in self._ids else literal(p) for p in self.split(text)
        ]
        return " ".join(symbols) or NOTHING

    def split(self, text: str) -> list[str]:
        """Into tags, and the text between them."""
        tags = sorted((tag for tag in self._ids if tag in text), key=len, reverse=True)
        pattern = "|".join(map(re.escape, tags)) or "(?!)"
        return list(filter(None, re.split(f"({pattern})", text)))

    def starts_with_tag(self, text: str) -> bool:
        return bool(text) and self.split(text)[0] in self._ids

    def up_to(self, end: str) -> str:
        """Any text, and then the first `end`."""
        if self.starts_with_tag(end):
            return f"{self.terminal(SOME_TEXT)}? {self.text(end)}"
        first, *rest = self.split(end)
        return f"{self.rule(f'{ANY_TEXT} {literal(first)}', '[lazy]')} {self.text(''.join(rest))}"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, kind: str, body: str, attributes: str) -> str:
        if (key := kind + attributes + body) not in self._names:
            self._characters += len(body)
            limit, unit = MAX_TOOL_GRAMMAR_CHARACTERS, "characters of grammar"
            check_limit("tools", self._characters, limit, unit, "Send fewer, or smaller schemas.")
            self._names[key] = name = f"{kind}{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[key]


def without(text: str) -> str:
    """For a terminal, after `&`: whatever does not contain this."""
    return f"~/(?s:.*){regex_to_lark(re.escape(text), '')}(?s:.*)/"
