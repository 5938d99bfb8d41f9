"""What the server's command line and the client's have in common."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Gives a wrong flag one line."""

    def __init__(self, **options: Any) -> None:
        # Abbreviations would stop working whenever a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Training scripts spell their flags `--max_model_len`, and so do their users."""
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return self.parse_args([*map(_with_dashes, arguments[:end]), *arguments[end:]])


def whole_number(text: str, low: int = 1, high: int = 2**31 - 1) -> int:
    with contextlib.suppress(ValueError):
        if low <= int(text) <= high:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")


def number(text: str, low: float = 0, high: float = 1e6) -> float:
    with contextlib.suppress(ValueError):
        if low <= float(text) <= high:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low:g} to {high:,.0f}")


def _with_dashes(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    is_flag = flag.startswith("--") and " " not in flag
    return flag.replace("_", "-") + equals + value if is_flag else argument
