"""Lets a value gain fields, and still load from the pickles that users have stored."""

from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def loads_older_pickles(kind: T) -> T:
    """For a frozen dataclass with slots, which pickles by position. New fields go last."""
    every = fields(kind)

    def set_state(self: object, state: list[Any]) -> None:
        for position, field in enumerate(every):
            value = state[position] if position < len(state) else field.default
            object.__setattr__(self, field.name, value)

    setattr(kind, "__setstate__", set_state)  # noqa: B010
    return kind
