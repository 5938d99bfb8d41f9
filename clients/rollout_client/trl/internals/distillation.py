"""The distillation trainer, its worker and its loop. TRL has no public seam in any of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trl.experimental.async_distillation import async_distillation_trainer as trainer
from trl.experimental.async_distillation import async_rollout_worker as worker

from rollout_client.training.server import Target
from rollout_client.trl import over_http
from rollout_client.trl.internals import rebound, require, workers
from rollout_client.trl.internals.async_trainers import AsyncTrainerBase, require_trainer

_GPU_KERNELS = [
    f"kernels-community/{kernel}"
    for kernel in ("aiter-flash-attn@v2", "flash-attn3", "flash-attn4")
]

require_trainer(trainer, "AsyncDistillationTrainer", "VLLMClient")
require(
    trainer,
    {},
    {
        "AsyncDistillationTrainer.__init__": " ".join(
            ["_teacher_id_to_idx _teacher_ids", *_GPU_KERNELS]
        )
    },
)
require(
    worker,
    {
        "_AsyncRolloutLoop": (
            f"{workers.LOOP_NAMES} _generate_one_turn _resolve_teacher_model_names "
            "_score_with_teacher"
        )
    },
    {
        "_AsyncRolloutLoop.__init__": (
            f"{workers.LOOP_ATTRIBUTES} teacher_max_model_lens teacher_model_names"
        ),
        "_child_main": "_AsyncRolloutLoop",
        "AsyncRolloutWorker.__init__": workers.WORKER_ATTRIBUTES,
        "AsyncRolloutWorker.start": "_child_main",
    },
)

Candidates = tuple[list[list[int]], list[list[float]]]


class DistillationLoopBase(workers.LoopBase, worker._AsyncRolloutLoop):
    """Whatever has a URL in its target goes through TRL's own requests, and the rest to hooks."""

    _teacher_targets: dict[str, Target]

    async def _sample(self, prompt_ids: list[int]) -> list[int]:
        raise NotImplementedError

    async def _score(self, teacher: str, prompt: list[int], completion: list[int]) -> Candidates:
        raise NotImplementedError

    async def _resolve_teacher_model_names(self) -> None:
        """The first use of the session."""
        assert self.session is not None
        targets = self._teacher_targets
        for target in (self._rollout_target, *targets.values()):
            if target.url:
                over_http.authorize(self.session, target)
        self.vllm_server_url = self._rollout_target.url
        self.teacher_server_urls = {n: t.url for n, t in targets.items() if not t.address}
        await super()._resolve_teacher_model_names()
        for name, target in targets.items():
            if target.address:
                self.teacher_server_urls[name] = target.address
                self.teacher_model_names[name] = name
                self.teacher_max_model_lens[name] = None

    async def _generate_one_turn(self, prompt_ids: list[int]) -> list[int]:
        if self._rollout_target.url:
            return await super()._generate_one_turn(prompt_ids)
        return await self._sample(prompt_ids)

    async def _score_with_teacher(
        self,
        prompt_ids: list[int],
        completion_ids: list[int],
        teacher_server_url: str,
        teacher_model_name: str,
    ) -> Candidates:
        target = self._teacher_targets.get(teacher_model_name)
        if target is not None and target.address == teacher_server_url:
            return await self._score(teacher_model_name, prompt_ids, completion_ids)
        return await super()._score_with_teacher(
            prompt_ids, completion_ids, teacher_server_url, teacher_model_name
        )

    async def _post(self, base_url: str, path: str, payload: Any, *args: Any, **kwargs: Any) -> Any:
        if base_url == self._rollout_target.url:
            payload = over_http.for_policy(payload, self._rollout_target, self.model_version)
        return await super()._post(base_url, path, payload, *args, **kwargs)


class DistillationWorker(workers.WorkerBase, worker.AsyncRolloutWorker):
    loop_factory: Callable[..., DistillationLoopBase]
    """Takes the student's target, and then TRL's arguments. It must be picklable."""

    def start(self) -> None:
        main = partial(_child_main, partial(self.loop_factory, self._target))
        rebound(worker.AsyncRolloutWorker.start, _child_main=main)(self)


def _child_main(loop_factory: Callable[..., DistillationLoopBase], *arguments: Any) -> None:
    rebound(worker._child_main, _AsyncRolloutLoop=loop_factory)(*arguments)


class DistillationBase(AsyncTrainerBase, trainer.AsyncDistillationTrainer):
    def _construct(self, teachers: list[str], *, flash: bool, **arguments: Any) -> None:
        names = self._replacements("VLLMClient")
        if self._link is not None:
            names["AsyncRolloutWorker"] = DistillationWorker
        # transformers' SDPA mask keeps packed samples apart by their positions too.
        kernels = {} if flash else dict.fromkeys(_GPU_KERNELS, "sdpa")
        rebound(trainer.AsyncDistillationTrainer.__init__, kernels, **names)(self, **arguments)
        self._teacher_ids = teachers
        self._teacher_id_to_idx = {name: index for index, name in enumerate(teachers)}
