"""The synchronous GRPO trainer's config, and when its loss corrects for the server's logprobs."""

from dataclasses import dataclass

from trl.trainer.grpo_config import GRPOConfig as TrlConfig

from rollout_client.options import plain_options
from rollout_client.trl.sync_config import SyncArguments

# TRL reads these from the config when it decides whether to ask for each token's candidates.
_TRUNCATION = ("top_k", "top_p", "min_p", "repetition_penalty")
_PENALTIES = ("presence_penalty", "frequency_penalty", "logit_bias")
_MASKS = ("json_schema", "regex", "choices", "allowed_token_ids", "bad_words", "min_tokens")


@dataclass
class GRPOConfig(SyncArguments, TrlConfig):
    """`trl.GRPOConfig` with `transport`, `rollout_server` and their companions."""

    _loss_notice = ""
    _drops_correction = False

    def __post_init__(self) -> None:
        if self.transport == "grpc":
            given = self._generation_kwargs()
            vars(self).update({name: given[name] for name in _TRUNCATION if name in given})
            self._choose_correction()
        super().__post_init__()
        self._refuse_equal_samples()

    def _notices(self) -> list[str]:
        return [*filter(None, [self._loss_notice]), *super()._notices()]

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
            candidates = ", both taken over the top-k candidates" if self._has_top_k else ""
            self._loss_notice = (
                "The loss gains TRL's importance sampling correction: it is weighted by the ratio "
                f"of the trainer's probabilities to the server's{candidates}. Set "
                "vllm_importance_sampling_correction=False to go without it, or use_vllm=True to "
                "keep it without this notice."
            )

    def _why_no_correction(self) -> str | None:
        """A ratio that is far from 1 on equal weights would have TRL mask the whole sequence."""
        given = plain_options(self._generation_kwargs())
        changes = {
            "repetition_penalty": self.repetition_penalty != 1,
            "the temperature in generation_kwargs": (
                given.get("temperature", self.temperature) != self.temperature
            ),
        } | {name: bool(given.get(name)) for name in _PENALTIES}
        if changed := [name for name, is_set in changes.items() if is_set]:
            return f"{changed[0]} changes the server's logprobs and not the trainer's"
        if not self._has_top_k:
            if self.top_p < 1 or self.min_p:
                return "top_p and min_p need a top_k, such as 512, to bound each token's candidates"
            if masks := [name for name in _MASKS if given.get(name)]:
                return f"{masks[0]} needs a top_k, such as 512, to bound each token's candidates"
        if self.loss_type == "vespo" and "token" not in self.vllm_importance_sampling_mode:
            return "the VESPO loss needs a vllm_importance_sampling_mode for single tokens"
        return None

    @property
    def _has_top_k(self) -> bool:
        return (self.top_k or 0) > 0
