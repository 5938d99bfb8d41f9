"""The process of a rank other than 0. It holds shards, and does what rank 0 does."""

import contextlib
import gc
import os
import shutil
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from rollout_grpc.cluster.tensor_parallel.channel import Channel
from rollout_grpc.cluster.tensor_parallel.group import Membership
from rollout_grpc.core.errors import StartupError


def _follow(
    membership: Membership, steps: Channel, weights: Channel, beside: Callable[[Any], None]
) -> None:
    gc.disable()  # Collecting while torch is imported adds a third to that time.
    import torch
    from transformers import PreTrainedModel

    from rollout_grpc.cluster.tensor_parallel import joining
    from rollout_grpc.cluster.tensor_parallel.adapters import AdapterCutter
    from rollout_grpc.cluster.tensor_parallel.driver import RankWorker
    from rollout_grpc.cluster.tensor_parallel.local_model import served_model
    from rollout_grpc.cluster.tensor_parallel.shards import Shards
    from rollout_grpc.engine.build import Hooks, build_engine
    from rollout_grpc.runners.interface import Runner
    from rollout_grpc.weights.memory import Memory
    from rollout_grpc.weights.store import WeightStore

    gc.freeze()
    gc.enable()
    torch.set_grad_enabled(False)
    shards: Shards
    model: PreTrainedModel
    served: PreTrainedModel

    def keep_shards(holders: Any) -> Memory:
        nonlocal shards
        shards = Shards(holders)
        weights.send(shards.layouts)
        weights.receive()
        beside(partial(shards.serve, weights))
        return shards.memory

    def serve(loaded: PreTrainedModel) -> PreTrainedModel:
        nonlocal model, served
        model, served = loaded, served_model(loaded, options, membership, [steps])
        return served

    def serve_steps(runner: Runner) -> NoReturn:
        """This rank needs no engine, so its build ends here."""
        RankWorker(runner, AdapterCutter(model, served, runner), shards.swap).serve(steps)

    steps.send("Imported.")
    steps.receive()
    options = joining.join(membership)
    hooks = Hooks(
        load_options=partial(joining.load_options, membership.size),
        store=partial(WeightStore, memory=keep_shards),
        model=serve,
        runner=serve_steps,
    )
    build_engine(options, lambda _: None, hooks)


def _main() -> None:
    lifeline, steps, weights = (Channel(socket.socket(fileno=int(n))) for n in sys.argv[1:])
    membership: Membership = lifeline.receive()

    def run_to_the_end(work: Callable[[], object]) -> NoReturn:
        try:
            work()
        except Exception as error:
            reason = str(error) if isinstance(error, StartupError) else repr(error)
            with contextlib.suppress(OSError):  # If rank 0 is gone, that is the cause.
                lifeline.send(reason)
                if not isinstance(error, StartupError | ConnectionError):
                    traceback.print_exc()
        finally:
            shutil.rmtree(membership.folder, ignore_errors=True)
            os._exit(1)

    def beside(work: Callable[[], object]) -> None:
        threading.Thread(target=run_to_the_end, args=[work], daemon=True).start()

    beside(lifeline.receive)
    run_to_the_end(partial(_follow, membership, steps, weights, beside))


if __name__ == "__main__":
    _main()
