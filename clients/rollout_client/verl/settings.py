"""verl's rollout config, as the flags of a server."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from rollout_grpc.core.checks import check_real
from rollout_grpc.core.errors import InvalidRequestError

NAME = "rollout_grpc"
_KEY = f"rollout.engine_kwargs.{NAME}"

# Those that would change the results or the layout, and have no counterpart in the server.
_ONLY_VALUES = {
    "data_parallel_size": 1,
    "expert_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "logprobs_mode": "processed_logprobs",
    "quantization": None,
    "scheduling_policy": "fcfs",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user gives under `rollout.engine_kwargs.rollout_grpc`."""

    python: str = ""
    flags: Sequence[str] = ()
    log_dir: str = ""
    addresses: Sequence[str] = ()
    http_addresses: Sequence[str] = ()
    timeout: float = 600

    @classmethod
    def of(cls, config: Any) -> Self:
        """Refuses a rollout config that cannot be followed."""
        _check_supported(config)
        given = (config.engine_kwargs or {}).get(NAME) or {}
        if not isinstance(given, Mapping):
            raise InvalidRequestError(f"{_KEY} must hold settings by name, not be {given!r}.")
        names = [field.name for field in fields(cls)]
        if unknown := given.keys() - names:
            raise InvalidRequestError(
                f"{_KEY} has no setting {min(unknown)!r}. It has {', '.join(names)}."
            )
        settings = cls(**{key: _plain(key, v) for key, v in given.items() if v is not None})
        if settings.python and config.prometheus.enable:
            raise InvalidRequestError(
                "rollout.prometheus.enable is not supported with servers that verl starts, "
                "because their metrics need a token, and verl's Prometheus sends none."
            )
        return settings

    def __post_init__(self) -> None:
        if bool(self.python) == bool(self.addresses):
            raise InvalidRequestError(
                f"Set one of {_KEY}.python, an interpreter that has rollout-grpc[http] installed, "
                f"and {_KEY}.addresses, a running server for each replica."
            )
        if self.addresses and (self.flags or self.log_dir):
            raise InvalidRequestError(f"{_KEY}.flags and log_dir go with python, not addresses.")
        if self.http_addresses and len(self.http_addresses) != len(self.addresses):
            raise InvalidRequestError(f"{_KEY}.http_addresses needs an entry for each address.")
        if len(set(self.addresses)) < len(self.addresses):
            raise InvalidRequestError(f"{_KEY}.addresses names a server twice.")
        check_real(f"{_KEY}.timeout", self.timeout, allow_zero=False)

    def running_server(self, replica_rank: int) -> tuple[str, str]:
        """Its gRPC and HTTP addresses. verl tells replicas apart by the second, so there is one."""
        if replica_rank >= len(self.addresses):
            raise InvalidRequestError(
                f"verl has a replica {replica_rank}, but {_KEY}.addresses has "
                f"{len(self.addresses)} entries. Give a server for each replica."
            )
        return self.addresses[replica_rank], (self.http_addresses or self.addresses)[replica_rank]

    def server_flags(self, config: Any, model: Any, host: str, *, on_gpu: bool) -> list[str]:
        """The user's come last, and so override those from verl's `config` and `model` config."""
        sized = any(flag.replace("_", "-").startswith("--kv-cache-tokens") for flag in self.flags)
        by_share = on_gpu and not sized
        values = {
            "model": model.local_path,
            "host": host,
            "http-port": 0,
            "device": None if on_gpu else "cpu",
            "dtype": config.dtype,
            "tensor-parallel": config.tensor_model_parallel_size,
            "max-model-len": config.max_model_len,
            "max-sequences": config.max_num_seqs,
            "max-step-tokens": config.max_num_batched_tokens,
            "gpu-memory-utilization": config.gpu_memory_utilization if by_share else None,
        }
        switches = {
            "trust-remote-code": model.trust_remote_code,
            "deterministic": config.full_determinism,
        }
        return [
            *(f"--{flag}={value}" for flag, value in values.items() if value is not None),
            *(f"--{flag}" for flag, is_on in switches.items() if is_on),
            *self.flags,
        ]


def has_adapter(model: Any) -> bool:
    """Whether the trainer sends a LoRA apart from its base weights."""
    lora = model.lora
    has_lora = model.lora_rank > 0 or lora.get("rank", 0) > 0 or model.lora_adapter_path
    return bool(has_lora) and not lora.get("merge", False)


def actor_name(replica_rank: int, role: str = "policy") -> str:
    return f"{NAME}_{role}_{replica_rank}"


def _check_supported(config: Any) -> None:
    for option, only in _ONLY_VALUES.items():
        if (value := getattr(config, option)) not in (only, None):
            raise InvalidRequestError(
                f"{NAME} does not support rollout.{option}={value}. "
                f"Set it to {'null' if only is None else only}."
            )
    if (config.qat or {}).get("enable"):
        raise InvalidRequestError(f"{NAME} does not support rollout.qat.enable.")
    if config.mtp and config.mtp.enable and config.mtp.enable_rollout:
        raise InvalidRequestError(f"{NAME} does not support model.mtp.enable_rollout.")


def _plain(key: str, value: Any) -> Any:
    if key in ("python", "log_dir"):
        return os.path.expanduser(str(value))
    if key == "timeout":
        return value
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise InvalidRequestError(f"{_KEY}.{key} must be a list, not {value!r}.")
    return tuple(map(str, value))  # Hydra reads the 2 in [--threads,2] as a number.
