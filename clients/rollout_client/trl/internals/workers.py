"""What the two asynchronous trainers' workers, and the loops in their processes, have in common."""

import asyncio
import math
import multiprocessing
import multiprocessing.queues
import os
import queue
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

from rollout_client.training.server import Target

LOOP_NAMES = "_generate_loop _post _push_metrics _run_loops"
LOOP_ATTRIBUTES = "_metrics_queue _rates rollout_buffer session vllm_server_url"
WORKER_ATTRIBUTES = "_exception_info_queue _failed_event _loop_kwargs _mp_ctx _process"

_POLL_SECONDS = 2


class LoopBase:
    """Goes before one of TRL's loops among the base classes.

    Users override `setup` and `close` without calling the base class, so the hooks are others, with
    names that a subclass is unlikely to have.
    """

    _rollout_target: Target
    rollout_buffer: Any
    _metrics_queue: Any
    _push_metrics: Any
    _rates: Any

    def _rollout_connection(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def _rollout_server_metrics(self) -> dict[str, float]:
        return {}

    def _add_to_rate(self, metric: str, part: float, whole: float) -> None:
        self._rates[metric][0] += part
        self._rates[metric][1] += whole

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        try:
            async with self._rollout_connection():
                watching = asyncio.create_task(self.__watch(stop_event))
                try:
                    await super()._run_loops(stop_event)  # type: ignore[misc]
                finally:
                    watching.cancel()
        finally:
            if stop_event.is_set():
                # Nobody reads these any more, and a process cannot exit while it has more to send.
                self.rollout_buffer.cancel_join_thread()
                self._metrics_queue.cancel_join_thread()

    async def _generate_loop(self, stop_event: asyncio.Event) -> None:
        generating = asyncio.create_task(super()._generate_loop(stop_event))  # type: ignore[misc]
        # TRL would finish every rollout in flight first, and nothing would be trained on them.
        stopping = asyncio.create_task(stop_event.wait())
        stopping.add_done_callback(lambda _: generating.cancel())
        await asyncio.wait([generating])
        stopping.cancel()
        if not generating.cancelled():
            generating.result()

    async def __watch(self, stop_event: asyncio.Event) -> None:
        trainer, parent = multiprocessing.parent_process(), os.getppid()
        # A killed trainer cannot stop its worker. `is_alive` alone is fooled by its forks.
        while trainer is None or (trainer.is_alive() and os.getppid() == parent):
            if metrics := await self._rollout_server_metrics():
                self._push_metrics(metrics)
            await asyncio.sleep(_POLL_SECONDS)
        stop_event.set()


class WorkerBase:
    """Goes before one of TRL's workers among the base classes."""

    _target: Target | None = None
    """Set by the trainer before `start`. It reaches the child through a pipe, and no file."""
    _exception_info_queue: Any
    _failed_event: Any
    _mp_ctx: Any
    _process: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rollout_buffer: Any = _RolloutQueue(ctx=self._mp_ctx)
        self.__failure: RuntimeError | None = None

    def check_health(self, stale_after_s: float) -> None:
        """TRL's own leaves the reason out of its message, and is slow to miss a dead child."""
        exit_code = None if self._process is None else self._process.exitcode
        if self.__failure is None and self._failed_event.is_set():
            with suppress(queue.Empty):
                kind, reason, trace = self._exception_info_queue.get(timeout=_POLL_SECONDS)
                self.__failure = RuntimeError(f"The rollout worker failed with {kind}: {reason}")
                self.__failure.__cause__ = RuntimeError(trace)
        if self.__failure is not None:
            raise self.__failure
        if exit_code is not None:
            raise RuntimeError(f"The rollout worker exited with status {exit_code}.")
        super().check_health(stale_after_s)  # type: ignore[misc]


class _RolloutQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    def qsize(self) -> Any:
        """TRL logs the size, which macOS cannot tell. It leaves a NaN out of its metrics."""
        try:
            return super().qsize()
        except NotImplementedError:
            return math.nan
