"""The loop that samples from the student and has the teachers score, in the worker's process."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from rollout_client import GenerateOptions
from rollout_client.training.sampler import RetryingClient, Sampler
from rollout_client.training.server import Target
from rollout_client.trl.internals.distillation import Candidates, DistillationLoopBase
from rollout_client.trl.teachers import Teacher
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError


class DistillationLoop(DistillationLoopBase):
    def __init__(
        self,
        student: Target,
        *,
        teachers: dict[str, Teacher],
        options: GenerateOptions,
        seed: int,
        vocab_size: int,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self._rollout_target = student
        self._teacher_targets = {name: teacher.target for name, teacher in teachers.items()}
        self._teachers = teachers
        self._options = options | {"stop_token_ids": self.eos_token_ids}
        self._seed = seed
        self._vocab_size = vocab_size

    @asynccontextmanager
    async def _rollout_connection(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self._sampler = Sampler(self._rollout_target, lambda: self.model_version, self._seed)
            await stack.enter_async_context(self._sampler)
            self._scorers = {
                name: await stack.enter_async_context(RetryingClient(target))
                for name, target in self._teacher_targets.items()
                if target.address
            }
            yield

    async def _rollout_server_metrics(self) -> dict[str, float]:
        return await self._sampler.load()

    async def _sample(self, prompt_ids: list[int]) -> list[int]:
        (sample,) = await self._sampler.sample(prompt_ids, **self._options)
        return list(sample.token_ids)

    async def _score(self, teacher: str, prompt: list[int], completion: list[int]) -> Candidates:
        """At each position the teacher's top k, and after them the student's token if it is not."""
        try:
            scores = await self._scorers[teacher].score(
                prompt + completion, len(prompt), self.teacher_top_k, self.teacher_temperature
            )
        except InvalidRequestError as error:
            raise InvalidRequestError(f"The teacher {teacher!r} cannot score: {error}") from None
        if scores.policy_version != (expected := self._teachers[teacher].version):
            raise PreconditionError(
                f"The teacher {teacher!r} began the run at version {expected}, and is now at "
                f"{scores.policy_version}. It was sent other weights, or lost its own in a restart."
            )
        rows = []
        for token, position in zip(completion, scores.positions, strict=True):
            top = zip(position.top.token_ids, position.top.logprobs, strict=True)
            # A larger model of one family may have more rows of padding than the student.
            row = {candidate: value for candidate, value in top if candidate < self._vocab_size}
            row.setdefault(token, position.logprob)
            rows.append(row)
        return [list(row) for row in rows], [list(row.values()) for row in rows]
