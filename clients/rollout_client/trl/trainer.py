"""What every trainer gains: its servers for the length of a run, and the check at the start."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from accelerate.utils import is_peft_model
from transformers import ProcessorMixin, TrainerCallback

from rollout_client import RolloutClient
from rollout_client.trl.config import RolloutArguments
from rollout_client.trl.over_http import check_same_server
from rollout_client.trl.parity import Probe
from rollout_client.trl.serving.checkpoint import saved_for_server
from rollout_client.trl.serving.link import ServerLink
from rollout_client.trl.serving.policy import Policy
from rollout_client.trl.serving.server import Server
from rollout_client.trl.serving.servers import Servers
from rollout_client.weights.adapters import why_not_adapter

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

logger = logging.getLogger(__name__)

_Config = TypeVar("_Config", bound=RolloutArguments)


class RolloutTrainer(_Base):
    """Goes before TRL's trainer among the base classes. With transport "vllm" it does nothing."""

    args: Any
    model: Any
    processing_class: Any
    compute_dtype: str
    _metrics: Any
    _link: ServerLink | None
    _takes_turns = False
    """Whether the trainer rests while the server samples."""

    @property
    def rollout_client(self) -> RolloutClient:
        """A client of the server, for callbacks. It is open during `train`, on the main process."""
        if self._link is None:
            raise RuntimeError("There is no rollout client, because transport is 'vllm'.")
        return self._link.client

    @property
    def rollout_adapter(self) -> str:
        """The `adapter` to name in order to sample from the policy. It is empty without one."""
        return "" if self._link is None else self._link.adapter

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._connected():
            return super().train(*args, **kwargs)

    # For each trainer to fill in

    def _policy(self) -> Policy:
        raise NotImplementedError

    def _publish(self) -> None:
        """Sends the weights. Runs on every rank."""
        raise NotImplementedError

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        """What a training step would compute for each sequence's tokens from the second on."""
        raise NotImplementedError

    def _logprob_temperature(self) -> float:
        return float(self.args.temperature)

    def _on_train_begin(self) -> None:
        """Runs before any callback of the user's, and so does `_on_train_end`."""

    def _on_train_end(self) -> None:
        raise NotImplementedError

    # For each trainer to call

    def _before_construction(
        self, model: Any, args: _Config | None, kind: type[_Config], processing_class: Any
    ) -> _Config:
        name = model if isinstance(model, str) else str(model.name_or_path)
        if args is None:
            args = kind(f"{name.split('/')[-1]}-{kind.__name__.removesuffix('Config')}")
        if not isinstance(args, kind):
            raise TypeError(
                f"args is a {type(args).__module__}.{type(args).__name__}. "
                f"Import {kind.__name__} from rollout_client.trl too."
            )
        as_published = (
            isinstance(model, str)
            and (processing_class is None or getattr(processing_class, "name_or_path", "") == name)
            and set(getattr(args, "model_init_kwargs", None) or ()) <= _SAME_MODEL_KWARGS
        )
        self._published_name = name if as_published else None
        uses_server = args.transport != "vllm"
        self._link = ServerLink(self._publish, args.vllm_server_timeout) if uses_server else None
        return args

    def _after_construction(self) -> None:
        if self._link is not None:
            ours = _AtBothEnds(self._on_train_begin, self._on_train_end)
            self.callback_handler.callbacks.insert(0, ours)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        if self._link is None or self._link.is_open:
            yield
            return
        servers = Servers(self.args, self.compute_dtype, take_turns=self._takes_turns)
        with self._link.open(self._policy(), servers, self._open_servers):
            yield

    def _open_servers(self, servers: Servers) -> Server:
        args, over_http = self.args, self.args.transport == "http"
        if args.rollout_server is not None:
            url = args.vllm_server_base_url.rstrip("/") if over_http else ""
            server = servers.reach(args.rollout_server, url)
        else:
            model = self._published_name or servers.enter_context(
                saved_for_server(self.model, self.processing_class, servers.folder)
            )
            flags = ["--http-port", "0"] * over_http + args._server_flags()
            server = servers.start(model, flags, "rollout_server.log")
        info = server.wait()
        if over_http:
            check_same_server(server.target(), info.instance_id)
        if info.dtype != self.compute_dtype:
            logger.warning(
                "The server computes in %s and the trainer in %s, which adds noise to the "
                "importance ratios. Start the server with --dtype %s.",
                *(info.dtype, self.compute_dtype, self.compute_dtype),
            )
        return server

    def _can_send_adapter(self, obstacle: str | None = None) -> bool:
        if not is_peft_model(self.model) or self.args.merge_lora:
            return False
        obstacle = obstacle or why_not_adapter(self.model)
        if obstacle and self.accelerator.is_main_process:
            logger.warning(
                "Every sync sends merged weights, not the adapter, because %s.", obstacle
            )
        return not obstacle

    def _check_parity(self) -> None:
        link, temperature = self._link, self._logprob_temperature()
        assert link is not None
        probe = link.ranks.on_main(
            lambda: Probe.take(link.client, link.adapter, self._text_tokenizer, temperature)
        )
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():  # On every rank, because a sharded model's forward pass needs all.
            logprobs = self._logprobs(probe.sequences)
        self.model.train(was_training)
        gap = probe.check(logprobs, self.compute_dtype, self.args.max_logprob_gap)
        self._record("sampling/startup_logprob_gap", torch.tensor([gap]))

    def _record(self, metric: str, values: torch.Tensor) -> None:
        self._metrics["train"][metric].extend(values.tolist())

    @property
    def _bare_model(self) -> Any:
        return self.model.get_base_model() if is_peft_model(self.model) else self.model

    @property
    def _text_tokenizer(self) -> Any:
        processor: Any = self.processing_class
        is_processor: bool = isinstance(processor, ProcessorMixin)
        return processor.tokenizer if is_processor else processor


# Whichever of these it is loaded with, a model's name still describes it to a server.
_SAME_MODEL_KWARGS = {"attn_implementation", "device_map", "dtype", "quantization_config"}


class _AtBothEnds(TrainerCallback):
    def __init__(self, begin: Callable[[], None], end: Callable[[], None]) -> None:
        self._begin, self._end = begin, end

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._begin()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end()
