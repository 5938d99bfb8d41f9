"""The distillation trainer's config, and the forms in which people name a teacher."""

import os
import shlex
from dataclasses import dataclass, field
from typing import Any, cast

from trl.experimental.async_distillation.async_distillation_config import (
    AsyncDistillationConfig as TrlConfig,
)

from rollout_client.trl.config import RolloutArguments
from rollout_client.trl.options import sampling_options
from rollout_grpc.core.checks import check_count, check_real


def is_address(teacher: str) -> bool:
    """A model id never holds a colon."""
    return ":" in teacher and not os.path.isdir(teacher)


@dataclass
class AsyncDistillationConfig(RolloutArguments, TrlConfig):
    """TRL's `AsyncDistillationConfig` with `rollout_server`, `teacher_servers` and the like."""

    _VALID_DICT_FIELDS = [*TrlConfig._VALID_DICT_FIELDS, "teacher_servers"]  # noqa: RUF012

    teacher_servers: dict[str, str] | str | None = field(
        default=None,
        metadata={
            "help": "A teacher, or several by their `teacher_id`. Each is the address of a rollout "
            "server, or a model id or folder that the trainer then serves itself."
        },
    )
    teacher_server_flags: str = field(
        default="",
        metadata={"help": "More flags for the teachers' servers that the trainer starts."},
    )

    def __post_init__(self) -> None:
        has_urls = bool(self.teacher_server_urls)
        if self.transport != "vllm" and not has_urls:
            self.teacher_server_urls = None
        super().__post_init__()
        self._check_base_url()
        if self.transport == "vllm":
            for option in ("teacher_servers", "teacher_server_flags"):
                self._refuse(option, "transport='vllm' takes only teacher_server_urls.")
            return
        if not has_urls:
            self.teacher_server_urls = {}  # TRL has put a port of this machine there.
        self._check_teachers()
        check_count("teacher_top_k", self.teacher_top_k, low=1)
        check_real("teacher_temperature", self.teacher_temperature, allow_zero=False)
        sampling_options(self)

    def _teachers(self) -> dict[str, str]:
        given: Any = self.teacher_servers
        if isinstance(given, str | os.PathLike):
            given = {"default": given}
        if not isinstance(given, dict | None):
            raise ValueError(
                f"teacher_servers is {given!r}, but must be one teacher, or a dict of them by the "
                "`teacher_id` that the dataset's rows name."
            )
        return {
            name: os.path.expanduser(os.fspath(teacher).strip())
            for name, teacher in (given or {}).items()
        }

    def _teacher_urls(self) -> dict[str, str]:
        urls = cast(dict[str, str], self.teacher_server_urls)
        return {name: url.rstrip("/") for name, url in urls.items()}

    def _check_teachers(self) -> None:
        teachers, urls = self._teachers(), self._teacher_urls()
        if not (teachers or urls):
            raise ValueError(
                "There is no teacher. Set teacher_servers to a model id, a folder or an address."
            )
        if twice := teachers.keys() & urls.keys():
            raise ValueError(
                f"The teacher {min(twice)!r} is in both teacher_servers and teacher_server_urls."
            )
        if shlex.split(self.teacher_server_flags) and all(map(is_address, teachers.values())):
            self._refuse(
                "teacher_server_flags", "the trainer starts no teacher. Leave the flags out."
            )
