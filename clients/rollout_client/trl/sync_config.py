"""What becomes of a synchronous trainer's options for vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout_client import GenerateOptions
from rollout_client.trl.config import RolloutArguments
from rollout_client.trl.options import batch_options, generation_kwargs

_USE_THE_ADDRESS = (
    "transport is 'grpc'. Give the server's address as rollout_server, or set transport='vllm'."
)
_NOT_IN_PROCESS = "the rollout server does the sampling. Leave it out, or set transport='vllm'."
_REFUSED = {
    "vllm_server_base_url": _USE_THE_ADDRESS,
    "vllm_server_host": _USE_THE_ADDRESS,
    "vllm_server_port": _USE_THE_ADDRESS,
    "vllm_group_port": "the weights travel over the server's own port. Leave it out.",
    "use_transformers_continuous_batching": _NOT_IN_PROCESS,
    "cache_implementation": _NOT_IN_PROCESS,
}
_AS_FLAGS = {
    "vllm_gpu_memory_utilization": "--gpu-memory-utilization",
    "vllm_max_model_length": "--max-model-len",
    "vllm_tensor_parallel_size": "--tensor-parallel",
}


@dataclass
class SyncArguments(RolloutArguments):
    """Goes before the config of a trainer that builds TRL's `VLLMGeneration`."""

    def __post_init__(self) -> None:
        if self.transport == "http":
            raise ValueError(
                "transport is 'http', which is for the asynchronous trainers' workers. "
                "This trainer takes 'grpc' or 'vllm'."
            )
        # These turn on what TRL does for any server: syncs, and importance sampling.
        self.use_vllm = True
        if self.transport == "grpc":
            self.vllm_mode = "server"
        super().__post_init__()
        if self.transport == "vllm":
            return
        for option, reason in _REFUSED.items():
            self._refuse(option, reason)
        if not hasattr(self, "teacher_model_server_url"):
            self._refuse(
                "use_teacher_server",
                "this trainer would then score through vLLM's own client. Leave it out, and the "
                "teacher runs in the trainer's process.",
            )
        if self.rollout_server is not None:
            for option, flag in _AS_FLAGS.items():
                self._refuse(option, f"rollout_server is set. Start that server with {flag}.")
        if self.use_cpu:
            self._refuse(
                "vllm_gpu_memory_utilization",
                "the run is on a CPU. Put --kv-cache-tokens N in rollout_server_flags.",
            )
        self._sampling_options([])

    def _server_flags(self) -> list[str]:
        defaults = next(kind for kind in type(self).__mro__ if _has_own_defaults(kind))
        flags = [
            f"{flag}={getattr(self, option)}"
            for option, flag in _AS_FLAGS.items()
            if getattr(self, option, None) != getattr(defaults, option, None)
        ]
        return flags + super()._server_flags()

    def _sampling_options(self, eos_token_ids: Sequence[int]) -> GenerateOptions:
        return batch_options(self, self._regex, eos_token_ids)

    def _generation_kwargs(self) -> dict[str, Any]:
        return generation_kwargs(self, self._regex)

    @property
    def _regex(self) -> str | None:
        return getattr(self, "vllm_structured_outputs_regex", None)

    def _refuse_equal_samples(self) -> None:
        if self.transport != "vllm" and self._sampling_options([])["temperature"] == 0:
            raise ValueError(
                "temperature is 0, but then a group's samples would all be equal. Raise it."
            )

    def _notices(self) -> list[str]:
        """What the trainer says once, at the start."""
        given = self._generation_kwargs()
        stops = [name for name in ("stop", "stop_token_ids", "ignore_eos") if name in given]
        if not (stops and getattr(self, "mask_truncated_completions", False)):
            return []
        return [
            f"generation_kwargs has {stops[0]!r}, and mask_truncated_completions is on. TRL takes "
            "a completion that does not end in an end-of-sequence token for truncated, so such "
            "completions are left out of the loss."
        ]


def _has_own_defaults(kind: type) -> bool:
    """The config that brought the options in, and not a subclass that sets one as its default."""
    option = "vllm_server_timeout"
    return hasattr(kind, option) and not any(hasattr(base, option) for base in kind.__bases__)
