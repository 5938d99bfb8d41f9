"""Only the main process talks to a server. The others learn how that went."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

T = TypeVar("T")


class MainProcessError(RuntimeError):
    """What the other ranks raise, in place of waiting for ever, when the main one has failed."""


class Ranks:
    """`together` is work that needs every rank, and that only the main one can see the need for."""

    def __init__(self, together: Callable[[], None]) -> None:
        self._together = together

    @property
    def is_main(self) -> bool:
        return bool(PartialState().is_main_process)

    def on_main(self, work: Callable[[], T]) -> T:
        """Every rank calls this, and gets the main one's result. `work` may call `summon`."""
        if not self.is_main:
            return self._stand_by()  # type: ignore[no-any-return]
        try:
            result = work()
        except Exception as error:
            _broadcast("error", f"The main process failed with {type(error).__name__}: {error}")
            raise
        _broadcast("result", result)
        return result

    def summon(self) -> None:
        _broadcast("summons")
        self._together()

    def _stand_by(self) -> Any:
        while True:
            kind, value = _broadcast()
            if kind == "result":
                return value
            if kind == "error":
                raise MainProcessError(value)
            # The main process reports such a failure once more, when it ends `work`.
            with suppress(MainProcessError):
                self._together()


def _broadcast(kind: str = "", value: object = None) -> tuple[str, Any]:
    kind, value = broadcast_object_list([kind, value])
    return kind, value
