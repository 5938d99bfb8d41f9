"""The synchronous trainer, and the object that it generates through."""

from contextlib import nullcontext
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from rollout_client.trl.batches import Completion
from rollout_client.trl.internals import rebound, require, without_merging
from rollout_client.trl.internals.tensors import plain_tensors
from rollout_client.trl.serving.policy import Policy, Tensors
from rollout_client.trl.trainer import RolloutTrainer

require(
    grpo_trainer,
    {"GRPOTrainer": "_generate _get_per_token_logps_and_entropies"},
    {
        "GRPOTrainer.__init__": (
            "VLLMGeneration _last_loaded_step _metrics get_server_info is_vllm_available"
        ),
        "GRPOTrainer._generate_single_turn": "generate sync_weights",
        "GRPOTrainer._tool_call_loop": "colocate llm llm_engine max_model_len model_config",
    },
)
require(
    vllm_generation,
    {},
    {
        "VLLMGeneration.__init__": "_dist _init_vllm return_sampling_mask",
        "VLLMGeneration._iter_named_params": "_merge_lora",
        "VLLMGeneration._iter_fsdp2_params": "_merge_lora",
    },
)


class _Generation(vllm_generation.VLLMGeneration):
    """TRL's code still gathers the weights, from FSDP, DeepSpeed or bitsandbytes."""

    trainer: "GrpoBase"

    def _init_vllm(self) -> None:
        self.vllm_client: Any = self

    def get_server_info(self) -> dict[str, Any]:
        return {
            "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        }

    def sync_weights(self) -> None:
        self.trainer._publish()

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

    def tensors(self) -> Tensors:
        """TRL leaves out the buffers, which a whole update needs."""
        buffers = (
            (name, tensor)
            for name, tensor in plain_tensors(self.model).items()
            if not isinstance(tensor, torch.nn.Parameter)
        )
        return chain(self._iter_named_params(), buffers)  # type: ignore[no-untyped-call]


class _Unmerged(_Generation):
    _iter_named_params = without_merging(_Generation._iter_named_params)
    _iter_fsdp2_params = without_merging(_Generation._iter_fsdp2_params)


class GrpoBase(RolloutTrainer, grpo_trainer.GRPOTrainer):
    vllm_generation: Any

    def _construct(self, **arguments: Any) -> None:
        if self._link is None:
            grpo_trainer.GRPOTrainer.__init__(self, **arguments)
            return
        names = {"VLLMGeneration": _Generation, "is_vllm_available": lambda **_: True}
        rebound(grpo_trainer.GRPOTrainer.__init__, **names)(self, **arguments)
        self.vllm_generation.trainer = self

    def _complete(
        self, prompts: list[list[int]], images: Any, group_size: int, with_candidates: bool
    ) -> list[Completion]:
        """Runs on every rank, each with its own prompts."""
        raise NotImplementedError

    def _after_generating(self) -> None:
        raise NotImplementedError

    def _generate(self, prompts: list[Any]) -> Any:
        """All turns of one batch."""
        generated = super()._generate(prompts)
        self._after_generating()
        return generated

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

    def _policy(self) -> Policy:
        merged, backend = self.vllm_generation, self.vllm_generation._dist
        unmerged = _Unmerged.__new__(_Unmerged)
        vars(unmerged).update(vars(merged))
        flattened = "FSDP 1 flattens its parameters" if backend.fsdp_version == 1 else None
        return Policy(
            model=self.model,
            travels_as_adapter=self._can_send_adapter(flattened),
            merged=merged.tensors,
            base=unmerged.tensors,
            unsharded=backend.gather_params,
        )

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        # Padded on the left, as the trainer pads its prompts.
        width, device = max(map(len, sequences)), self.accelerator.device
        pad = self._text_tokenizer.pad_token_id
        ids = torch.tensor([[pad] * (width - len(s)) + s for s in sequences], device=device)
        mask = torch.tensor([[0] * (width - len(s)) + [1] * len(s) for s in sequences]).to(device)
        logprobs = self._get_per_token_logps_and_entropies(self.model, ids, mask, width - 1)[0]
        kept: torch.Tensor = logprobs[mask[:, :-1].bool()]
        return kept
