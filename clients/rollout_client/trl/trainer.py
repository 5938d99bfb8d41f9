"""What every trainer gains: its servers for the length of a run, and the checks of parity."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from transformers import ProcessorMixin, TrainerCallback

from rollout_client import RolloutClient
from rollout_client.training import startup
from rollout_client.training.link import ServerLink
from rollout_client.training.parity import ParityCheck
from rollout_client.training.policy import Policy
from rollout_client.training.server import Server
from rollout_client.training.servers import Servers
from rollout_client.training.weights import PolicyWeights, bare_model
from rollout_client.trl.config import RolloutArguments
from rollout_client.trl.internals import record
from rollout_client.trl.over_http import check_same_server
from rollout_client.trl.ranks import AccelerateRanks
from rollout_client.weights.sharding import has_flat_shards

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_Config = TypeVar("_Config", bound=RolloutArguments)


class RolloutTrainer(_Base):
    """Goes before TRL's trainer among the base classes. With transport "vllm" it does nothing."""

    args: Any
    model: Any
    processing_class: Any
    compute_dtype: str
    _link: ServerLink | None
    _parity: ParityCheck | None = None
    _weights: PolicyWeights | None = None
    _step_is_uncounted = False
    """The optimizer has stepped, and `global_step` does not show it yet."""
    _takes_turns = False
    """Whether the trainer rests while the server samples."""

    @property
    def policy(self) -> Policy:
        """Samples and scores with the current weights, and the adapter if there is one."""
        if self._link is None:
            raise RuntimeError("There is no policy to sample from, because transport is 'vllm'.")
        return Policy(self._link)

    @property
    def rollout_client(self) -> RolloutClient:
        """A client of the server, for callbacks. It is open during `train`, on the main process."""
        if self._link is None:
            raise RuntimeError("There is no rollout client, because transport is 'vllm'.")
        return self._link.trainer_client

    @property
    def rollout_adapter(self) -> str:
        """The `adapter` to name in order to sample from the policy. It is empty without one."""
        return "" if self._link is None else self._link.adapter

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._connected():
                return super().train(*args, **kwargs)
        finally:
            self._parity, self._step_is_uncounted = None, False

    # For each trainer to fill in

    def _label(self) -> int:
        """The version to serve the weights as, as they are now. Runs on every rank."""
        raise NotImplementedError

    def _may_sync_early(self) -> bool:
        """Whether a sync at the end of this step leaves the samples that are trained on alone."""
        raise NotImplementedError

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        """What a training step would compute for each sequence's tokens from the second on."""
        raise NotImplementedError

    def _logprob_temperature(self) -> float:
        return float(self.args.temperature)

    # These run on every rank, before any callback of the user's

    def _on_train_begin(self) -> None:
        assert self._link is not None
        self._link.send(early=True)
        self._parity = ParityCheck(
            self._link,
            self.model,
            self._logprobs,
            self._text_tokenizer,
            temperature=self._logprob_temperature(),
            dtype=self.compute_dtype,
            limit=self.args.max_logprob_gap,
        )
        gap = self._parity.at_start(self.state.global_step)
        self._record("sampling/startup_logprob_gap", torch.tensor([gap]))

    def _before_callbacks(self) -> None:
        """A callback may run on one rank alone, and could not then call the others to a sync."""
        assert self._link is not None
        homes = {type(c).__module__.partition(".")[0] for c in self.callback_handler.callbacks}
        has_own = bool(homes - {"transformers", "trl", "rollout_client"})
        ranks = self._link.ranks
        if ranks.count > 1 and self._may_sync_early() and any(ranks.gather(has_own)):
            self._link.send(early=True)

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
            advice = f"Import {kind.__name__} from rollout_client.trl too."
            if kind.__module__.endswith("other_trainers"):
                advice = f"Use the {kind.__name__} that with_rollout_server has returned."
            raise TypeError(f"args is a {type(args).__module__}.{type(args).__name__}. {advice}")
        as_published = (
            isinstance(model, str)
            and (processing_class is None or getattr(processing_class, "name_or_path", "") == name)
            and set(getattr(args, "model_init_kwargs", None) or ()) <= _SAME_MODEL_KWARGS
        )
        self._published_name = name if as_published else ""
        self._link = None
        if args.transport != "vllm":
            self._link = ServerLink(self._label, args.vllm_server_timeout, AccelerateRanks)
        return args

    def _after_construction(self) -> None:
        if self._link is None:
            return
        startup.prepare_model(self.model)
        handler: Any = self.callback_handler
        handler.callbacks.insert(0, _FirstCallback(self, self._link))
        handler.call_event = self._link.weights_readable()(handler.call_event)

    def _sync(self) -> None:
        """The sync that the trainer's schedule asks for. Runs on every rank."""
        assert self._link is not None
        self._link.send()
        gap = self._parity.after_sync(self.state.global_step) if self._parity else None
        if gap is not None:
            self._record("sampling/logprob_gap", torch.tensor([gap]))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        link = self._link
        if link is None or link.is_open:
            yield
            return
        # Once FSDP1 has wrapped the model, it no longer shows which parameters are trained.
        if self._weights is None or not has_flat_shards(self.model):
            merge = self.args.merge_lora
            self._weights = startup.policy_weights(lambda: self.model, merge, link.ranks)
        weights, name = self._weights, self._published_name
        servers = Servers(self.args._servers_config(self.compute_dtype, self._takes_turns))
        with ExitStack() as stack:
            if self.args.rollout_server is None:
                processor, folder = self.processing_class, servers.folder
                loadable = startup.loadable(name, weights, processor, folder, link.ranks)
                name = stack.enter_context(loadable)
            stack.enter_context(link.open(weights, servers, partial(self._open_servers, name)))
            yield

    def _open_servers(self, model: str, servers: Servers) -> Server:
        """`model` is what a server of the trainer's own loads."""
        args, over_http = self.args, self.args.transport == "http"
        if args.rollout_server is not None:
            url = args.vllm_server_base_url.rstrip("/") if over_http else ""
            server = servers.reach(args.rollout_server, url)
        else:
            flags = ["--http-port", "0"] * self._needs_http + args._server_flags()
            server = servers.start(model, flags, "rollout_server.log", samples=True)
        info = server.wait()
        if over_http:
            check_same_server(server.target(), info.instance_id)
        startup.warn_of_another_dtype(info, self.compute_dtype)
        return server

    def _record(self, metric: str, values: torch.Tensor) -> None:
        record(self, metric, values.tolist())

    @property
    def _needs_http(self) -> bool:
        return bool(self.args.transport == "http")

    @property
    def _steps_taken(self) -> int:
        return self.state.global_step + self._step_is_uncounted

    @property
    def _bare_model(self) -> Any:
        return bare_model(self.model)

    @property
    def _text_tokenizer(self) -> Any:
        processor: Any = self.processing_class
        is_processor: bool = isinstance(processor, ProcessorMixin)
        return processor.tokenizer if is_processor else processor


# Whichever of these it is loaded with, a model's name still describes it to a server.
_SAME_MODEL_KWARGS = {"attn_implementation", "device_map", "dtype", "quantization_config"}


class _FirstCallback(TrainerCallback):
    def __init__(self, trainer: RolloutTrainer, link: ServerLink) -> None:
        self._trainer, self._link = trainer, link

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._on_train_begin()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._link.is_behind = self._trainer._step_is_uncounted = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._link.is_behind, self._trainer._step_is_uncounted = True, False
        self._trainer._before_callbacks()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._link.ranks.on_main(lambda: self._link.is_asleep):
            self._trainer._before_callbacks()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._trainer._on_train_end()
