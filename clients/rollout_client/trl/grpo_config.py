"""The synchronous trainer's config, and what becomes of its options for vLLM."""

from dataclasses import dataclass
from typing import Any, cast

from trl.trainer.grpo_config import GRPOConfig as TrlConfig

from rollout_client import GenerateOptions
from rollout_client.prompts import as_token_ids
from rollout_client.trl.config import RolloutArguments, sampling_options

_GENERATION_KWARGS = ("stop", "stop_token_ids")
_USE_THE_ADDRESS = (
    "transport is 'grpc'. Give the server's address as rollout_server, or set transport='vllm'."
)
_NOT_IN_PROCESS = "the rollout server does the sampling. Leave it out, or set transport='vllm'."
_REFUSED = {
    "vllm_server_base_url": _USE_THE_ADDRESS,
    "vllm_server_host": _USE_THE_ADDRESS,
    "vllm_server_port": _USE_THE_ADDRESS,
    "vllm_group_port": "the weights travel over the server's own port. Leave it out.",
    "vllm_structured_outputs_regex": "the rollout server has no structured outputs.",
    "use_transformers_continuous_batching": _NOT_IN_PROCESS,
    "cache_implementation": _NOT_IN_PROCESS,
}
_AS_FLAGS = {
    "vllm_gpu_memory_utilization": "--gpu-memory-utilization",
    "vllm_max_model_length": "--max-model-len",
    "vllm_tensor_parallel_size": "--tensor-parallel",
}


@dataclass
class GRPOConfig(RolloutArguments, TrlConfig):
    """`trl.GRPOConfig` with `transport`, `rollout_server` and their companions."""

    _loss_notice = ""
    _drops_correction = False

    def __post_init__(self) -> None:
        if self.transport == "http":
            raise ValueError(
                "transport is 'http', which is for the asynchronous trainers' workers. "
                "GRPOTrainer takes 'grpc' or 'vllm'."
            )
        if self.transport == "grpc":
            self._choose_correction()
        # These turn on what TRL does for any server: syncs, and importance sampling.
        self.use_vllm = True
        if self.transport == "grpc":
            self.vllm_mode = "server"
        super().__post_init__()
        if self.transport == "vllm":
            return
        for option, reason in _REFUSED.items():
            self._refuse(option, reason)
        if self.rollout_server is not None:
            for option, flag in _AS_FLAGS.items():
                self._refuse(option, f"rollout_server is set. Start that server with {flag}.")
        if self.use_cpu:
            self._refuse(
                "vllm_gpu_memory_utilization",
                "the run is on a CPU. Put --kv-cache-tokens N in rollout_server_flags.",
            )
        if unknown := self._generation_kwargs().keys() - set(_GENERATION_KWARGS):
            raise ValueError(
                f"generation_kwargs has {min(unknown)!r}, but takes only 'stop' and "
                "'stop_token_ids'. Temperature, top-k and the like are options of the config."
            )
        if self.temperature == 0:
            self._refuse("temperature", "then a group's samples would all be equal. Raise it.")
        self._sampling_options([])

    def _choose_correction(self) -> None:
        """Settles whether the loss corrects for the server's logprobs, and what to say about it."""
        if not self.vllm_importance_sampling_correction:
            return
        if obstacle := self._why_no_correction():
            self.vllm_importance_sampling_correction, self._drops_correction = False, True
            self._loss_notice = (
                f"The loss has no importance sampling correction, because {obstacle}. It is the "
                "loss that TRL computes when it samples in the trainer's process."
            )
        elif not self.use_vllm:
            candidates = ", both taken over the top-k candidates" if self.top_k else ""
            self._loss_notice = (
                "The loss gains TRL's importance sampling correction: it is weighted by the ratio "
                f"of the trainer's probabilities to the server's{candidates}. Set "
                "vllm_importance_sampling_correction=False to go without it, or use_vllm=True to "
                "keep it without this notice."
            )

    def _why_no_correction(self) -> str | None:
        if self.repetition_penalty != 1:
            return "repetition_penalty changes the server's logprobs and not the trainer's"
        if not self.top_k and (self.top_p < 1 or self.min_p):
            return "top_p and min_p need a top_k, such as 512, to bound each token's candidates"
        if self.loss_type == "vespo" and "token" not in self.vllm_importance_sampling_mode:
            return "the VESPO loss needs a vllm_importance_sampling_mode for single tokens"
        return None

    def _server_flags(self) -> list[str]:
        flags = [
            f"{flag}={getattr(self, option)}"
            for option, flag in _AS_FLAGS.items()
            if getattr(self, option) != getattr(TrlConfig, option)
        ]
        return flags + super()._server_flags()

    def _sampling_options(self, eos_token_ids: list[int]) -> GenerateOptions:
        given = self._generation_kwargs()
        more = given.get("stop_token_ids")
        # As in vLLM, the end of a sequence stops a sample whatever else does.
        ids = (*eos_token_ids, *(() if more is None else as_token_ids("stop_token_ids", more)))
        stops = GenerateOptions(stop_token_ids=ids, stop=given.get("stop"))
        return sampling_options(self) | stops

    def _generation_kwargs(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.generation_kwargs or {})
