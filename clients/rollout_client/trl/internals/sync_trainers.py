"""The trainers that build TRL's `VLLMGeneration`, and the object that takes its place."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from trl.trainer import distillation_trainer, grpo_trainer, rloo_trainer

from rollout_client.training.batches import Completion
from rollout_client.trl.internals import rebound, require
from rollout_client.trl.trainer import RolloutTrainer

_Init = TypeVar("_Init", bound=Callable[..., None])

_BUILDS = "VLLMGeneration _last_loaded_step _metrics _step"
_SAMPLES = "generate sync_weights"
_ASKS_FOR_CONTEXT = "colocate llm llm_engine max_model_len model_config"
_REWARDS_AND_LOGPROBS = "_calculate_rewards _generate _get_per_token_logps_and_entropies"

require(
    grpo_trainer,
    {"GRPOTrainer": _REWARDS_AND_LOGPROBS},
    {
        "GRPOTrainer.__init__": f"{_BUILDS} get_server_info is_vllm_available rollout_func",
        "GRPOTrainer._generate_single_turn": _SAMPLES,
        "GRPOTrainer._tool_call_loop": _ASKS_FOR_CONTEXT,
    },
)
require(
    rloo_trainer,
    {"RLOOTrainer": _REWARDS_AND_LOGPROBS},
    {"RLOOTrainer.__init__": _BUILDS, "RLOOTrainer._generate_single_turn": _SAMPLES},
)
require(
    distillation_trainer,
    {"DistillationTrainer": "_generate"},
    {
        "DistillationTrainer.__init__": f"{_BUILDS} is_vllm_available",
        "DistillationTrainer._generate_single_turn": _SAMPLES,
        "DistillationTrainer._tool_call_loop": _ASKS_FOR_CONTEXT,
    },
)


class Generation:
    """What the trainers use of TRL's `VLLMGeneration`, and of that one's client."""

    repetition_penalty = temperature = top_p = 1.0
    top_k, max_completion_length = 0, 16
    structured_outputs_regex: str | None = None
    logprobs: int | None = 0
    return_sampling_mask = False

    def __init__(self, trainer: "SyncTrainerBase", **settings: Any) -> None:
        vars(self).update(settings)
        if self.logprobs:
            raise ValueError(
                f"{type(trainer).__name__} asks VLLMGeneration for the top {self.logprobs} "
                "logprobs, but the adapter returns only those of the sampled tokens."
            )
        self.trainer = trainer
        self.vllm_client = self

    def get_server_info(self) -> dict[str, Any]:
        return {
            "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        }

    def sync_weights(self) -> None:
        self.trainer._sync()

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        with profiler or nullcontext():
            done = self.trainer._complete(prompts, images, num_generations)
        token_ids = [completion.token_ids for completion in done]
        if self.logprobs is None:
            return prompts, token_ids, None, None, None
        logprobs = [[[value] for value in completion.logprobs] for completion in done]
        chosen = [[[token] for token in ids] for ids in token_ids]
        masks = [c.candidates for c in done] if self.return_sampling_mask else None
        return prompts, token_ids, logprobs, chosen, masks


def builder_of(trainer: type) -> type | None:
    """The class whose constructor builds the `VLLMGeneration`: `trainer`, or one of its bases."""
    for kind in trainer.__mro__:
        code = getattr(vars(kind).get("__init__"), "__code__", None)
        if code and "VLLMGeneration" in code.co_names:
            return kind
    return None


def constructor(original: _Init) -> _Init:
    """TRL's `__init__`, with its signature, building our `Generation`."""
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(self: "SyncTrainerBase", *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, *args, **kwargs)
        given = call.arguments
        given["args"] = self._before_construction(
            given.get("model"), given.get("args"), self._config_class, given.get("processing_class")
        )
        names = {
            "VLLMGeneration": partial(Generation, self),
            "is_vllm_available": lambda *_, **__: True,
        }
        (original if self._link is None else rebound(original, **names))(*call.args, **call.kwargs)
        self._after_construction()

    return cast(_Init, __init__)


class SyncTrainerBase(RolloutTrainer):
    """Goes before TRL's trainer among the base classes, which may lack some of these methods."""

    vllm_generation: Any
    _config_class: type

    def _complete(self, prompts: list[list[int]], images: Any, group_size: int) -> list[Completion]:
        """Runs on every rank, each with its own prompts."""
        raise NotImplementedError

    def _free_the_device(self) -> None:
        raise NotImplementedError

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """All turns of one batch."""
        with self._weights_readable():
            generated = super()._generate(*args, **kwargs)  # type: ignore[misc]
        self._free_the_device()
        return generated

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        """Async reward functions run on another thread, which may have to wake the server."""
        with self._weights_readable():
            return super()._calculate_rewards(*args, **kwargs)  # type: ignore[misc]

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super()._prepare_inputs(*args, **kwargs)
        self._free_the_device()  # A callback or a reward function may have woken the server.
        return inputs

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        """TRL drops a tool's result that overflows the context, but asks only a colocated vLLM."""
        loop = super()._tool_call_loop.__func__  # type: ignore[misc]
        if (link := self._link) is None:
            return loop(self, *args, **kwargs)
        info = link.ranks.on_main(lambda: link.server.wait())
        self.vllm_generation.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=info))
        return rebound(loop, {"colocate": self.args.vllm_mode})(self, *args, **kwargs)

    def _weights_readable(self) -> AbstractContextManager[None]:
        return self._link.weights_readable() if self._link else nullcontext()

    def _forget_last_sync(self) -> None:
        """TRL then syncs before its next batch. It keeps the step under one of two names."""
        self._last_loaded_step = -1
        self._last_vllm_sync_step = -self._sync_frequency

    def _samples_next_step(self) -> bool:
        if not self._reuses_batches:
            return self.state.global_step % self._sync_frequency == 0
        interval = self.args.steps_per_generation * getattr(self.args, "num_iterations", 1)
        return bool(vars(self)["_step"] % interval == 0)

    @property
    def _reuses_batches(self) -> bool:
        """Whether one sampled batch may serve several optimizer steps."""
        return hasattr(self.args, "steps_per_generation") and hasattr(self, "_step")

    @property
    def _sync_frequency(self) -> int:
        return getattr(self.args, "vllm_sync_frequency", 1)


class PolicyGradientBase(SyncTrainerBase):
    """GRPO and RLOO, whose parity is checked through the method that their losses use."""

    _get_per_token_logps_and_entropies: Any

    def _logprob_temperature(self) -> float:
        return float(self.args.temperature)

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        # Padded on the left, as the trainer pads its prompts.
        width, device = max(map(len, sequences)), self.accelerator.device
        pad = self._text_tokenizer.pad_token_id
        ids = torch.tensor([[pad] * (width - len(s)) + s for s in sequences], device=device)
        mask = torch.tensor([[0] * (width - len(s)) + [1] * len(s) for s in sequences]).to(device)
        logprobs = self._get_per_token_logps_and_entropies(self.model, ids, mask, width - 1)[0]
        kept: torch.Tensor = logprobs[mask[:, :-1].bool()]
        return kept


class GrpoBase(PolicyGradientBase):
    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        generate = super()._generate_single_turn  # type: ignore[misc]
        token_ids, logprobs, candidates = generate(*args, **kwargs)
        # Uncorrected, they would still reach the loss, through its off-policy mask.
        return token_ids, None if self.args._drops_correction else logprobs, candidates
