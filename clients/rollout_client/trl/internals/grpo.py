"""The synchronous trainer, and the object that it generates through."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from trl.trainer import grpo_trainer

from rollout_client.training.batches import Completion
from rollout_client.trl.internals import rebound, require
from rollout_client.trl.trainer import RolloutTrainer

require(
    grpo_trainer,
    {
        "GRPOTrainer": (
            "_calculate_rewards _generate _prepare_inputs _get_per_token_logps_and_entropies"
        )
    },
    {
        "GRPOTrainer.__init__": (
            "VLLMGeneration _last_loaded_step _metrics _step get_server_info is_vllm_available"
        ),
        "GRPOTrainer._generate_single_turn": "generate sync_weights",
        "GRPOTrainer._tool_call_loop": "colocate llm llm_engine max_model_len model_config",
    },
)


class _Generation:
    """What the trainer uses of TRL's `VLLMGeneration`, and of that one's client."""

    def __init__(self, trainer: "GrpoBase", *, return_sampling_mask: bool, **_: Any) -> None:
        self.trainer = trainer
        self.return_sampling_mask = return_sampling_mask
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
            done = self.trainer._complete(
                prompts, images, num_generations, self.return_sampling_mask
            )
        token_ids = [completion.token_ids for completion in done]
        logprobs = [[[value] for value in completion.logprobs] for completion in done]
        chosen = [[[token] for token in ids] for ids in token_ids]
        masks = [c.candidates for c in done] if self.return_sampling_mask else None
        return prompts, token_ids, logprobs, chosen, masks


class GrpoBase(RolloutTrainer, grpo_trainer.GRPOTrainer):
    vllm_generation: Any

    def _construct(self, **arguments: Any) -> None:
        if self._link is None:
            grpo_trainer.GRPOTrainer.__init__(self, **arguments)
            return
        names = {
            "VLLMGeneration": partial(_Generation, self),
            "is_vllm_available": lambda **_: True,
        }
        rebound(grpo_trainer.GRPOTrainer.__init__, **names)(self, **arguments)

    def _complete(
        self, prompts: list[list[int]], images: Any, group_size: int, with_candidates: bool
    ) -> list[Completion]:
        """Runs on every rank, each with its own prompts."""
        raise NotImplementedError

    def _free_the_device(self) -> None:
        raise NotImplementedError

    def _generate(self, prompts: list[Any]) -> Any:
        """All turns of one batch."""
        with self._link.weights_readable() if self._link else nullcontext():
            generated = super()._generate(prompts)
        self._free_the_device()
        return generated

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        generate: Any = super()._generate_single_turn
        token_ids, logprobs, candidates = generate(*args, **kwargs)
        # Uncorrected, they would still reach the loss, through its off-policy mask.
        return token_ids, None if self.args._drops_correction else logprobs, candidates

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        """Async reward functions run on another thread, which may have to wake the server."""
        with self._link.weights_readable() if self._link else nullcontext():
            return super()._calculate_rewards(*args, **kwargs)

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super()._prepare_inputs(*args, **kwargs)
        self._free_the_device()  # A callback or a reward function may have woken the server.
        return inputs

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        """TRL drops a tool's result that overflows the context, but asks only a colocated vLLM."""
        loop: Any = grpo_trainer.GRPOTrainer._tool_call_loop
        if (link := self._link) is None:
            return loop(self, *args, **kwargs)
        info = link.ranks.on_main(lambda: link.server.wait())
        self.vllm_generation.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=info))
        return rebound(loop, {"colocate": self.vllm_mode})(self, *args, **kwargs)

    def _mark_synced(self, step: int | None) -> None:
        self._last_loaded_step = -1 if step is None else step

    def _samples_next_step(self) -> bool:
        return bool(self._step % (self.args.steps_per_generation * self.num_iterations) == 0)

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        # Padded on the left, as the trainer pads its prompts.
        width, device = max(map(len, sequences)), self.accelerator.device
        pad = self._text_tokenizer.pad_token_id
        ids = torch.tensor([[pad] * (width - len(s)) + s for s in sequences], device=device)
        mask = torch.tensor([[0] * (width - len(s)) + [1] * len(s) for s in sequences]).to(device)
        logprobs = self._get_per_token_logps_and_entropies(self.model, ids, mask, width - 1)[0]
        kept: torch.Tensor = logprobs[mask[:, :-1].bool()]
        return kept
