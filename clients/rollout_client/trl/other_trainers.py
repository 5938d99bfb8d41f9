"""Any other trainer that builds TRL's `VLLMGeneration`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from rollout_client.trl.grpo import GRPOTrainer
from rollout_client.trl.internals.sync_trainers import builder_of, constructor
from rollout_client.trl.rloo import RLOOTrainer
from rollout_client.trl.sync_config import SyncArguments
from rollout_client.trl.sync_distillation import DistillationTrainer
from rollout_client.trl.sync_trainer import SyncTrainer

_OURS: tuple[type[SyncTrainer], ...] = (GRPOTrainer, RLOOTrainer, DistillationTrainer)


@cache
def with_rollout_server(trainer: type, config: type) -> tuple[type[Any], type[Any]]:
    """Subclasses of a trainer and of its config that sample from a rollout server.

    The trainer's constructor, or that of a base class, must build TRL's `VLLMGeneration`. Both take
    the arguments that they did, and the config also takes `rollout_server` and its companions.
    """
    builder: Any = builder_of(trainer) if isinstance(trainer, type) else None
    if builder is None:
        raise TypeError(
            f"{trainer!r} is no class whose constructor builds TRL's VLLMGeneration, so there is "
            "nothing for a rollout server to replace."
        )
    if not (isinstance(config, type) and hasattr(config, "vllm_server_timeout")):
        raise TypeError(f"{config!r} is no config class with TRL's options for vLLM.")
    ours = next((kind for kind in _OURS if issubclass(kind, builder)), None) or _class(
        builder, (SyncTrainer, builder), __init__=constructor(builder.__init__)
    )
    our_config = _config_for(config)
    return _class(trainer, _bases(trainer, ours), _config_class=our_config), our_config


@cache
def _config_for(config: type) -> type:
    bases: tuple[type, ...] = (SyncArguments, config)
    for kind in (trainer._config_class for trainer in _OURS):
        if issubclass(config, kind.__bases__[-1]):
            bases = _bases(config, kind)

    def reduce(self: object, protocol: int) -> object:
        """A checkpoint pickles its config, and pickle cannot import a class made at run time."""
        if type(self) is not made:
            return object.__reduce_ex__(self, protocol)
        return _empty_config, (config,), vars(self)

    made: type = dataclass(_class(config, bases, __reduce_ex__=reduce))
    return made


def _empty_config(config: type) -> object:
    """Pickles name this function."""
    return object.__new__(_config_for(config))


def _bases(theirs: type, ours: type) -> tuple[type, ...]:
    """Their class comes first, so that its `super()` calls reach ours."""
    if issubclass(theirs, ours):
        return (theirs,)
    return (ours,) if issubclass(ours, theirs) else (theirs, ours)


def _class(like: type, bases: tuple[type, ...], **members: object) -> Any:
    return type(like.__name__, bases, {"__doc__": like.__doc__, "__module__": __name__, **members})
