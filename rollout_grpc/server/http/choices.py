"""What the choices of all three sampling routes have in common."""

from rollout_grpc.server.http import logprobs
from rollout_grpc.server.http.calls import Piece
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.spelling import Speller, as_id


class Choices:
    """Shapes the pieces of one request."""

    def __init__(
        self, speller: Speller, prompt_logprobs: int | None, *, with_ids: bool, as_ids: bool
    ) -> None:
        self.speller, self.spell = speller, as_id if as_ids else speller.text
        self._prompt_logprobs, self._with_ids = prompt_logprobs, with_ids
        self._begun: set[int] = set()

    def common(self, piece: Piece) -> Json:
        sample = piece.sample
        choice: Json = {
            "index": piece.choice,
            "finish_reason": sample.finish_reason,
            "logprobs": None,
            "policy_versions": sample.policy_versions,
        }
        if self._with_ids:
            choice["token_ids"] = sample.token_ids
        if sample.prompt_token_ids:
            choice["prompt_token_ids"] = sample.prompt_token_ids
        if self._prompt_logprobs is not None and piece.choice not in self._begun:
            self._begun.add(piece.choice)
            choice["prompt_logprobs"] = logprobs.for_prompt(
                piece.prompt, piece.scores, self._prompt_logprobs, self.spell
            )
        return choice
