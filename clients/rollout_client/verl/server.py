"""The Ray actor that stands for one server. Its methods have the names that verl calls."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tokenizer import normalize_token_ids
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode, TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from rollout_client import AsyncRolloutClient, FinishReason, Sample, SleepLevel
from rollout_client.images import Image
from rollout_client.training import LocalServer
from rollout_client.verl import generation
from rollout_client.verl.gate import Gate
from rollout_client.verl.settings import NAME, Settings, has_adapter
from rollout_grpc.core.credentials import READ_TOKEN_VARIABLE
from rollout_grpc.core.errors import (
    InvalidRequestError,
    PreconditionError,
    ServerError,
    UnavailableError,
)
from rollout_grpc.core.limits import MAX_LOGIT_BIAS


class Contact(NamedTuple):
    address: str
    http_address: str
    api_key: str | None
    client_options: dict[str, Any]
    """Those of a client that may write."""
    version: int


class ServerActor:
    def __init__(
        self, config: Any, model_config: Any, mode: Any, replica_rank: int, is_policy: bool = True
    ) -> None:
        self._config, self._settings = config, Settings.of(config)
        # Only now, so that a remote checkpoint is copied to this node.
        self._model = omega_conf_to_dataclass(model_config, HFModelConfig)
        self._mode, self._rank, self._is_policy = mode, replica_rank, is_policy
        self._process: LocalServer | None = None
        self._gate = Gate()
        self._version, self._adapter = 0, ""
        # verl's trainers fail on a sampled placeholder, which has no image behind it.
        placeholders = get_vision_placeholder_token_ids(self._model.processor)
        self._banned = dict.fromkeys(placeholders, -MAX_LOGIT_BIAS)

    async def start(self, host: str, gpus: Sequence[str]) -> Contact:
        if self._is_policy and self._mode is RolloutMode.STANDALONE and has_adapter(self._model):
            raise InvalidRequestError(
                "verl sends standalone replicas only the base weights of a LoRA model, so they "
                "would never see what it learns. Set model.lora.merge=True."
            )
        options: dict[str, Any] = {"timeout": self._settings.timeout}
        if self._settings.addresses:
            address, http_address = self._settings.running_server(self._rank)
            api_key = os.environ.get(READ_TOKEN_VARIABLE)
        else:
            process = self._process = self._spawn(host, gpus)
            process.wait_until_listening()
            address, http_address, api_key = process.address, process.url, process.token
            options |= {"token": process.write_token, "tls": False}
        self._client = AsyncRolloutClient(address, **options)
        self._context = (await self._client.wait_until_ready()).max_model_len
        self._context = min(self._context, self._config.max_model_len or self._context)
        http_address = http_address.rpartition("://")[2].removesuffix("/").removesuffix("/v1")
        self._contact = Contact(address, http_address, api_key, options, 0)
        return self._contact

    async def contact(self) -> Contact:
        return self._contact._replace(version=self._version)

    async def note_update(self, version: int, adapter: str) -> None:
        self._version, self._adapter = version, adapter

    async def generate(
        self,
        prompt_ids: Any,
        sampling_params: Mapping[str, Any],
        request_id: str,
        image_data: Sequence[Image] | None = None,
        **others: Any,
    ) -> Any:
        if unsupported := [name for name, value in others.items() if value]:
            raise InvalidRequestError(f"{NAME} does not support {unsupported[0]}.")
        prompt = normalize_token_ids(prompt_ids)
        room = self._context - len(prompt)
        options = generation.generate_options(sampling_params, self._config, room, len(prompt))
        if self._banned:
            options["logit_bias"] = self._banned | (options.get("logit_bias") or {})
        sample, extra = Sample(finish_reason=FinishReason.ABORT), {}
        async with self._gate.passage() as admitted:
            version = self._version
            if self._config.full_determinism:
                seed = generation.seed_for(self._config.seed, version, request_id)
                options.setdefault("seed", seed)
            # There is no telling how long verl keeps a server asleep.
            call: dict[str, Any] = {"timeout": math.inf, "request_id": request_id}
            call |= {"adapter": self._adapter, "images": image_data}
            with self._explained():
                if admitted and (k := sampling_params.get("prompt_logprobs")) is not None:
                    scores = await self._client.score_top_k(prompt, k=k, **call)
                    extra = generation.teacher_fields(prompt, scores, k)
                if admitted:
                    (sample,) = await self._client.generate(prompt, **options, **call)
        self._check_versions(sample, min(version, self._version))
        logprobs = bool(sampling_params.get("logprobs"))
        output = TokenOutput(**generation.output_fields(sample, version, logprobs=logprobs))
        output.extra_fields.update(extra)
        return output

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        with self._explained():
            await self._gate.close(self._client.abort_all, reject=reject_request)

    async def resume_generation(self) -> None:
        self._gate.open()

    async def sleep(self) -> None:
        # verl goes on calling a standalone reward model that it has told to sleep.
        if self._is_policy or self._mode is not RolloutMode.STANDALONE:
            # verl wakes a hybrid replica with all of the weights, and the server is its own.
            refilled = self._mode is RolloutMode.HYBRID and not has_adapter(self._model)
            await self._sleep(
                SleepLevel.WEIGHTS if refilled and self._process else SleepLevel.CACHE
            )

    async def wake_up(self) -> None:
        with self._explained():
            await self._client.wake()

    async def release_kv_cache(self) -> None:
        await self._sleep(SleepLevel.CACHE)

    async def resume_kv_cache(self) -> None:
        await self.wake_up()

    async def clear_kv_cache(self) -> None:
        """An update has already dropped whatever older weights computed."""

    async def _sleep(self, level: SleepLevel) -> None:
        if self._config.free_cache_engine:
            with self._explained():
                await self._client.sleep(level)

    def _spawn(self, host: str, gpus: Sequence[str]) -> LocalServer:
        settings = self._settings
        if settings.log_dir:
            os.makedirs(settings.log_dir, exist_ok=True)
        prefix = f"{NAME}-replica-{self._rank}-"
        handle, log = tempfile.mkstemp(".log", prefix, settings.log_dir or None)
        os.close(handle)
        print(f"Replica {self._rank} starts its server, which logs to {log}", flush=True)
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        if api_key := os.environ.get(READ_TOKEN_VARIABLE):
            env[READ_TOKEN_VARIABLE] = api_key
        flags = settings.server_flags(self._config, self._model, host, on_gpu=bool(gpus))
        return LocalServer(flags, log, settings.timeout, env, python=settings.python)

    def _check_versions(self, sample: Sample, oldest: int) -> None:
        """verl sends weights only after a step, so a server that lost them cannot be mended."""
        if (found := min(sample.policy_versions, default=oldest)) < oldest:
            raise PreconditionError(
                f"The server at {self._contact.address} sampled with version {found} of the "
                f"weights, but verl had sent it version {oldest}. It has been restarted, or has "
                "another sender. Resume the run from a checkpoint."
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, ServerError) as error:
            if self._process and (exit_report := self._process.exit_report()):
                raise UnavailableError(exit_report) from error
            raise
