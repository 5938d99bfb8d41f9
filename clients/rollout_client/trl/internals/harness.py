"""The loop that runs OpenEnv's sessions, in the worker's process."""

from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from trl.experimental.async_grpo import openenv_harness as harness
from trl.trainer.async_grpo_trainer import Rollout, TurnRecord

from rollout_client.trl.internals import rebound, require

require(
    harness,
    {"_HarnessRolloutLoop": "_EMPTY_ROLLOUT"},
    {
        "HarnessAsyncGRPOTrainer.__init__": "_rollout_loop_kwargs",
        "_HarnessRolloutLoop.__init__": "_adapter _factory",
        "_HarnessRolloutLoop._run_session": "_stop_event _turns_from_training_trace logger",
    },
)


def agent_samples_by_itself(trainer: harness.HarnessAsyncGRPOTrainer) -> bool:
    return trainer._rollout_loop_kwargs["harness_adapter"] is None


class HarnessLoopBase(harness._HarnessRolloutLoop):
    def _captured_turns(self, trace: Any, turns: list[TurnRecord]) -> list[TurnRecord]:
        """`turns` are what TRL has made of an outside agent's `trace`."""
        raise NotImplementedError

    @property
    def _outside_factory(self) -> Any:
        """The factory of sessions, if their agent samples by itself."""
        return self._factory if self._adapter is None else None

    @property
    def _unscorable(self) -> Rollout:
        return self._EMPTY_ROLLOUT

    def _run_session(self, *args: Any, **kwargs: Any) -> Any:
        return self.__run_session(self, *args, **kwargs)

    @cached_property
    def __run_session(self) -> Callable[..., Any]:
        def turns(trace: Any) -> list[TurnRecord]:
            return self._captured_turns(trace, harness._turns_from_training_trace(trace))

        def warning(message: str, *args: Any, **kwargs: Any) -> None:
            # The end of training cuts every session short. One that fails to close may leak.
            if not self._stop_event.is_set() or "close" in message:
                harness.logger.warning(message, *args, **kwargs)

        return rebound(
            harness._HarnessRolloutLoop._run_session,
            _turns_from_training_trace=turns,
            logger=SimpleNamespace(warning=warning),
        )
