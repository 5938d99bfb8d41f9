"""TRL's configs, with the options that say where the rollout server is."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers.utils.import_utils import is_torch_xla_available
from trl.trainer.async_grpo_config import AsyncGRPOConfig as TrlConfig

from rollout_client.training.servers import ServersConfig
from rollout_client.trl.options import sampling_options

# At run time it has no base, or TrainingArguments' defaults would replace those that TRL sets.
if TYPE_CHECKING:
    from transformers import TrainingArguments

    class _Base(TrainingArguments):
        vllm_server_timeout: float
        trust_remote_code: bool
else:
    _Base = object

TRANSPORTS = ("grpc", "http", "vllm")


def check_transport(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise ValueError(f"transport is {transport!r}, but must be 'grpc', 'http' or 'vllm'.")


@dataclass
class RolloutArguments(_Base):
    """What every trainer's config gains. It goes before TRL's config among the base classes."""

    transport: str = field(
        default="grpc",
        metadata={
            "help": "How samples travel. 'grpc' and 'http' use a rollout server, and send it the "
            "weights over gRPC. 'vllm' is TRL's own path, to vLLM and over NCCL.",
            "choices": TRANSPORTS,
        },
    )
    rollout_server: str | None = field(
        default=None,
        metadata={"help": "The server's address. Without it, the trainer starts its own server."},
    )
    rollout_server_flags: str = field(
        default="",
        metadata={"help": "More flags for the server that the trainer starts, as in a shell."},
    )
    merge_lora: bool = field(
        default=False,
        metadata={"help": "Send merged weights even if the LoRA adapter could travel by itself."},
    )
    max_logprob_gap: float | None = field(
        default=None,
        metadata={
            "help": "Stop the run if the server's and the trainer's logprobs differ by more "
            "than this on average. The default follows the dtypes of the two."
        },
    )

    def __post_init__(self) -> None:
        check_transport(self.transport)
        if self.transport == "vllm":
            for name in ("rollout_server", "rollout_server_flags", "merge_lora", "max_logprob_gap"):
                self._refuse(name, "transport='vllm' uses no rollout server. Leave it out.")
        if shlex.split(self.rollout_server_flags) and self.rollout_server is not None:
            self._refuse(
                "rollout_server_flags",
                "the trainer starts no server when rollout_server is set. Leave the flags out.",
            )
        if self.max_logprob_gap is not None and not self.max_logprob_gap > 0:
            raise ValueError(f"max_logprob_gap is {self.max_logprob_gap}, but must be above 0.")
        if not self.vllm_server_timeout > 0:
            self._refuse("vllm_server_timeout", "must be above 0.")
        if not (torch.accelerator.is_available() or is_torch_xla_available()):
            self.use_cpu = True
        # TRL turns bfloat16 on unless told otherwise, and most processors only emulate it.
        if self.use_cpu and self.bf16 is None:
            self.bf16 = False
        super().__post_init__()  # type: ignore[no-untyped-call]

    def _server_flags(self) -> list[str]:
        """For the server that the trainer starts."""
        return shlex.split(self.rollout_server_flags)

    def _servers_config(self, dtype: str, take_turns: bool) -> ServersConfig:
        return ServersConfig(
            folder=Path(self.output_dir or "."),
            device=self.device,
            dtype=dtype,
            timeout=self.vllm_server_timeout,
            take_turns=take_turns,
            uses_every_gpu=self.n_gpu > 1,
            trust_remote_code=getattr(self, "trust_remote_code", False),
        )

    def _refuse(self, option: str, reason: str) -> None:
        """Raises if the config has `option`, at another value than its default."""
        if (value := getattr(self, option, None)) != getattr(type(self), option, None):
            raise ValueError(f"{option} is {value!r}, but {reason}")

    def _check_base_url(self) -> None:
        if self.transport == "grpc":
            self._refuse(
                "vllm_server_base_url",
                "transport is 'grpc'. Give the server's address as rollout_server, or set "
                "transport='vllm' for vLLM.",
            )
        elif self.transport == "http" and self.rollout_server is None:
            self._refuse(
                "vllm_server_base_url",
                "the weights travel over gRPC. Give that server's gRPC address as rollout_server, "
                "or set transport='vllm' for vLLM.",
            )


@dataclass
class AsyncGRPOConfig(RolloutArguments, TrlConfig):
    """`trl.AsyncGRPOConfig` with `transport`, `rollout_server` and their companions."""

    max_dropped_groups: int = field(
        default=1000,
        metadata={
            "help": "End the run once so many groups in a row, or a whole epoch of them, were "
            "dropped because their rewards were all equal."
        },
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_base_url()
        if self.max_dropped_groups < 1:
            self._refuse("max_dropped_groups", "must be at least 1.")
        if self.transport != "vllm":
            if self.temperature == 0:
                self._refuse("temperature", "then a group's samples would all be equal. Raise it.")
            sampling_options(self)


HarnessAsyncGRPOConfig = AsyncGRPOConfig
"""TRL's harness trainer takes AsyncGRPO's config."""
