"""Prints a command's result for a person, or as JSON for a program."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console, RenderableType
from rich.table import Table

from rollout_client import RolloutError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNBOUNDED_WIDTH = 1 << 20


class Output:
    """Results go to standard output. Notes, progress and errors go to standard error."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.console, self.notes = _console(stderr=False), _console(stderr=True)

    def result(self, value: object, readable: RenderableType) -> None:
        if self.as_json:
            self.json(value)
        else:
            self.console.print(inert(readable) if isinstance(readable, str) else readable)

    def json(self, value: object) -> None:
        print(json.dumps(_plain(value), allow_nan=False), flush=True)

    def text(self, text: str) -> None:
        """Adds no line break, and wraps nothing."""
        encoding = self.console.encoding
        print(inert(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)

    def note(self, line: str) -> None:
        self.notes.print(inert(line), style="dim", soft_wrap=True)

    def error(self, error: RolloutError) -> None:
        if self.as_json:
            self.json(
                {"error": {"type": type(error).__name__, "message": str(error)} | vars(error)}
            )
        print(inert(f"error: {error}"), file=sys.stderr)


def inert(text: str) -> str:
    """A model's text, or a name that another caller chose, must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(inert(str(cell)) for cell in row))
    return made


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED_WIDTH
    return console


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # JSON has no infinity, which is the logprob of a token that the model rules out.
    return None if isinstance(value, float) and not math.isfinite(value) else value
