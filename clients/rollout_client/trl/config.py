"""TRL's configs, with the options that say where the rollout server is."""

import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from transformers.utils.import_utils import is_torch_xla_available
from trl.trainer.async_grpo_config import AsyncGRPOConfig as TrlConfig

from rollout_grpc.core.generation import SamplingParams

# At run time it has no base, or TrainingArguments' defaults would replace those that TRL sets.
if TYPE_CHECKING:
    from transformers import TrainingArguments as _Base
else:
    _Base = object

TRANSPORTS = ("grpc", "http")


def check_transport(transport: str, rollout_server: str | None) -> None:
    if transport not in TRANSPORTS:
        raise ValueError(f"transport is {transport!r}, but must be 'grpc' or 'http'.")
    if transport == "http" and rollout_server is not None:
        raise ValueError(
            f"rollout_server is {rollout_server!r}, but transport='http' samples from "
            "vllm_server_base_url. Leave out one of the two."
        )


@dataclass
class RolloutArguments(_Base):
    """What every trainer's config gains. It goes before TRL's config among the base classes."""

    transport: str = field(
        default="grpc",
        metadata={
            "help": "'grpc' for a rollout server, or 'http' for TRL's own path to vLLM.",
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
    max_logprob_gap: float | None = field(
        default=None,
        metadata={
            "help": "Stop at the start if the server's and the trainer's logprobs differ by more "
            "than this on average. The default follows the dtypes of the two."
        },
    )

    def __post_init__(self) -> None:
        check_transport(self.transport, self.rollout_server)
        starts_server = self.transport == "grpc" and self.rollout_server is None
        if shlex.split(self.rollout_server_flags) and not starts_server:
            raise ValueError(
                f"rollout_server_flags is {self.rollout_server_flags!r}, but the trainer starts no "
                "server when rollout_server is set or transport is 'http'. Leave the flags out."
            )
        if self.max_logprob_gap is not None:
            if self.transport == "http":
                raise ValueError("max_logprob_gap needs transport='grpc'. Leave it out.")
            if not self.max_logprob_gap > 0:
                raise ValueError(f"max_logprob_gap is {self.max_logprob_gap}, but must be above 0.")
        if not (torch.accelerator.is_available() or is_torch_xla_available()):
            self.use_cpu = True
        # TRL turns bfloat16 on unless told otherwise, and most processors only emulate it.
        if self.use_cpu and self.bf16 is None:
            self.bf16 = False
        super().__post_init__()  # type: ignore[no-untyped-call]


@dataclass
class AsyncGRPOConfig(RolloutArguments, TrlConfig):
    """`trl.AsyncGRPOConfig` with `transport`, `rollout_server` and their companions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transport == "http":
            return
        if self.vllm_server_base_url != TrlConfig.vllm_server_base_url:
            raise ValueError(
                f"vllm_server_base_url is {self.vllm_server_base_url!r}, but transport is 'grpc'. "
                "Give the server's address as rollout_server, or set transport='http' for vLLM."
            )
        if self.temperature == 0:
            raise ValueError("temperature is 0, so a group's samples would all be equal. Raise it.")
        sampling_params(self)


def sampling_params(config: TrlConfig) -> SamplingParams:
    return SamplingParams(
        max_tokens=config.max_completion_length,
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
        min_p=config.min_p or 0.0,
    )
