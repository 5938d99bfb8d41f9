"""Keeps the trainer's weights on its server, through restarts."""

import enum
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from rollout_client import RolloutClient, ServerInfo
from rollout_client.training.policy import TrainerClient
from rollout_client.training.ranks import Ranks
from rollout_client.training.retry import TIMEOUT, Retry
from rollout_client.training.server import Server, Target
from rollout_client.training.servers import Servers
from rollout_client.training.shard_senders import ShardSenders
from rollout_client.training.weights import PolicyWeights, Tensors
from rollout_client.weights.adapters import LoraWeights
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    PreconditionError,
    RolloutError,
    UnavailableError,
)

logger = logging.getLogger(__name__)

ADAPTER = "trl-policy"
_NO_SERVER = "The server is reached only during train(), from the main process."


class _Outcome(enum.Enum):
    SENT = enum.auto()
    AGAIN = enum.auto()
    MERGE = enum.auto()


class ServerLink:
    """Every rank calls `open`, `send` and `sleep`, and any may call `catch_up`. The rest belongs
    to the main one.

    A server that has just started is at version 0 and has no adapters, while every request of ours
    waits for a version of at least 1. So nothing is sampled until `send` has run again. `label`
    gives the version for the trainer's weights as they are now, and every rank calls it.
    """

    def __init__(
        self, label: Callable[[], int], timeout: float, ranks: type[Ranks] = Ranks
    ) -> None:
        self.ranks = ranks(self.send)
        self.timeout = timeout
        self.is_open = False
        self.adapter = ""
        """The name that the policy is served under, or empty if it is the model itself."""
        self.version = 0
        """The last one sent."""
        self.is_behind = False
        """The trainer sets it when its weights change."""
        self.policy_calls = 0
        """Counts the calls that are known to sample from the policy."""
        self._label = label
        self._server: Server | None = None
        self._trainer_client: TrainerClient | None = None
        self._instance = ""
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._readable = False

    @property
    def server(self) -> Server:
        if self._server is None:
            raise RuntimeError(_NO_SERVER)
        return self._server

    @property
    def client(self) -> RolloutClient:
        return self.server.client

    @property
    def trainer_client(self) -> RolloutClient:
        if self._trainer_client is None:
            raise RuntimeError(_NO_SERVER)
        return self._trainer_client

    def sampling_client(self) -> RolloutClient:
        """On any rank. It does not retry."""
        if not self.is_open:
            raise RuntimeError(
                "The policy can be sampled only during train() and evaluate(), or inside the "
                "`with` block of a PolicyServer."
            )
        if self._sampling_client is None:
            raise PreconditionError(
                "The trainer's own server listens only on the main process's machine. Sample "
                "there, or start a server that every machine reaches and set rollout_server."
            )
        return self._sampling_client

    def target(self) -> Target:
        return self.server.target(self.server.wait().model, self.adapter)

    @contextmanager
    def open(
        self, weights: PolicyWeights, servers: Servers, choose: Callable[[Servers], Server]
    ) -> Iterator[None]:
        """`choose` starts or reaches the run's servers, and returns the policy's."""
        self._weights, self._servers = weights, servers
        self._instance, self.version = "", 0
        self.adapter = ADAPTER if weights.travels_as_adapter else ""
        self.is_behind, self.is_asleep = True, False
        self._shard_senders = ShardSenders(self.ranks, servers)
        self._early_checksums: list[float] | None = None
        self._trainer_thread = threading.current_thread()

        def connect() -> tuple[Target, str]:
            self._server = choose(servers)
            self._check_ties()
            self._trainer_client = self._server.connect(TrainerClient)
            self._trainer_client.link = self
            return self.target(), socket.gethostname()

        with servers:
            try:
                self._sampling_client = self._connect_rank(*self.ranks.on_main(connect))
                self.is_open = True
                yield
            except Exception as error:
                servers.explain(error)
                raise
            finally:
                self._server, self._trainer_client, self.is_open = None, None, False

    def send(self, *, early: bool = False) -> None:
        """Returns once the trainer's weights are served.

        An `early` sync, for callbacks, takes the next one's place unless they change the weights.
        """
        with self._lock:
            if self.is_asleep:  # torch keeps what a step has freed, and the server needs it now.
                torch.cuda.empty_cache()
            version = self._label()
            self.ranks.on_main(lambda: self._check_versions(self.server.wait()))
            if not self._was_sent_early(version):
                retry = Retry(self.timeout)
                while (outcome := self._try_to_send(version, retry)) is not _Outcome.SENT:
                    if outcome is _Outcome.MERGE:
                        self.adapter = ""
            self._early_checksums = self._checksums() if early else None
            self.is_behind = self.is_asleep = False
            if version != self.version:
                self.version = version
                for server in self._servers:
                    server.note_progress()

    @contextmanager
    def weights_readable(self) -> Iterator[None]:
        """Inside this no training step runs, so `catch_up` may read the weights on any thread."""
        before, self._readable = self._readable, True
        try:
            yield
        finally:
            with self._lock:
                self._readable = before

    def catch_up(self, *, required: bool) -> None:
        """Sends the weights if the server lacks them. It never waits for another rank."""
        with self._lock:
            if not (self._readable or threading.current_thread() is self._trainer_thread):
                return
            is_main = self.ranks.is_main
            lost = self.is_asleep or (
                required and is_main and self._lacks_our_weights(self.server.wait())
            )
            if not (lost or self.is_behind):
                return
            if is_main and (self.ranks.count == 1 or not self._weights.is_sharded):
                with self.ranks.alone():
                    self.send(early=True)
                return
        reason = (
            "The server does not have the trainer's current weights, and this rank cannot send "
            "them alone. With several processes, sample in on_step_end, at a step that ends with a "
            "sync."
        )
        if required or lost:
            raise PreconditionError(reason)
        self.warn_once("behind", f"{reason} This call gets version {self.version}.")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)

    def warn_of_outside_samples(self, source: str) -> None:
        """For samples that are trained on, and that came through none of our clients."""
        if self.adapter:
            self.warn_once(
                "base",
                f"{source} gave samples that did not come through the trainer. The LoRA is served "
                f"as the adapter {self.adapter!r}, and a request that does not name it samples "
                "from the untrained base model. Name it (over HTTP, as `model`), or set "
                "merge_lora=True.",
            )

    def recover(self) -> None:
        """Brings back what has died or lost its weights. Call it inside `ranks.on_main`."""
        for server in self._servers:
            if server.exit_report():
                server.wait()
        if self._lacks_our_weights(info := self.server.wait()):
            self.ranks.run_together()
        else:
            self._check_versions(info)

    def watchdog(self) -> Callable[[], None]:
        """Like `recover`, for samples with no deadline: it raises once the server stands still."""
        progress, deadline = ("", 0), 0.0

        def watch() -> None:
            nonlocal progress, deadline
            self.recover()
            info = self.server.wait()
            if (latest := (info.instance_id, info.counters.generated_tokens)) != progress:
                progress, deadline = latest, time.monotonic() + self.timeout
            elif time.monotonic() > deadline:
                state = "is paused" if info.paused else "is asleep" if info.sleep_level else "runs"
                raise DeadlineExceededError(
                    f"The server at {self.server.address} {state}, and has sampled no token for "
                    f"{self.timeout:g} s, which is {TIMEOUT}."
                )

        return watch

    def sleep(self) -> None:
        def sleep() -> None:
            with suppress(UnavailableError):  # Then it holds no memory either.
                if not self.is_asleep:
                    self.client.sleep(SleepLevel.WEIGHTS)

        with self._lock:
            self.ranks.on_main(sleep)
            self.is_asleep = True

    def _connect_rank(self, target: Target, host: str) -> RolloutClient | None:
        if target.token and host != socket.gethostname():
            return None
        return self._servers.enter_context(
            RolloutClient(
                target.address, timeout=self.timeout, retries=0, token=target.token, tls=target.tls
            )
        )

    def _check_ties(self) -> None:
        if (names := self._weights.trained_apart) and self.server.ties(*names):
            raise PreconditionError(
                f"The trainer changes {names[0]!r} and {names[1]!r} separately, but the server at "
                f"{self.server.address} ties them, and so would sample from another model. Leave "
                "the embeddings and the head out of the PEFT config, or leave rollout_server "
                "unset: the trainer's own server holds the two apart."
            )

    def _checksums(self) -> list[float]:
        return self._weights.checksums(of_adapter=bool(self.adapter))

    def _was_sent_early(self, version: int) -> bool:
        before = self._early_checksums

        def is_served() -> bool:
            is_ours = before is not None and version == self.version
            return is_ours and not self._lacks_our_weights(self.server.wait())

        if not self.ranks.on_main(is_served):
            return False
        return all(self.ranks.gather(before is None or before == self._checksums()))

    def _lacks_our_weights(self, info: ServerInfo) -> bool:
        self._latest_instance = info.instance_id
        return info.instance_id != self._instance or info.needs_weights

    def _check_versions(self, info: ServerInfo) -> None:
        """No sample would show that the base under our adapter has been replaced."""
        if self._lacks_our_weights(info):
            return
        served = {"": info.policy_version}
        if not info.replicas:  # Their router may give an earlier reading of the adapters.
            served |= {adapter.name: adapter.policy_version for adapter in info.adapters}
        for name, sent in ({"": 0} | {self.adapter: self.version}).items():
            if served.get(name, sent) != sent:
                raise PreconditionError(
                    f"The server at {self.server.address} has version {served[name]} of "
                    f"{name or 'the model'}, but this trainer sent {sent}, so something else "
                    "sends it weights. Give each run a server of its own."
                )

    def _try_to_send(self, version: int, retry: Retry) -> _Outcome:
        is_new = self.ranks.on_main(lambda: self._lacks_our_weights(self.server.wait()))
        if not self.adapter:
            outcome = self._push(self._weights.merged(), version, retry)
        else:
            outcome = self._push(self._weights.base(), 0, retry) if is_new else _Outcome.SENT
            if outcome is _Outcome.SENT:
                lora = self._weights.adapter()
                outcome = self._push(iter(lora.tensors), version, retry, lora)
        if outcome is _Outcome.SENT and self.ranks.is_main:
            if self._instance not in ("", self._latest_instance):
                logger.warning(
                    "The server at %s has restarted. It has the weights again, as version %d.",
                    *(self.server.address, version),
                )
            self._instance = self._latest_instance
        return outcome

    def _push(
        self, tensors: Tensors, version: int, retry: Retry, lora: LoraWeights | None = None
    ) -> _Outcome:
        if lora is None and (client := self._own_sender()):
            return self._push_shards(client, tensors, version, retry)

        def push() -> _Outcome:
            try:
                if lora is None:
                    self.client.push_weights(tensors, policy_version=version)
                else:
                    source = replace(lora, tensors=self._onto_our_base(tensors))
                    self.client.push_weights(source, adapter=self.adapter, policy_version=version)
            except RolloutError as error:
                refused = isinstance(error, InvalidRequestError | PreconditionError)
                if lora is not None and refused and not self.version:
                    logger.warning("Every sync sends merged weights. %s", error)
                    return _Outcome.MERGE
                time.sleep(retry.pause_after(error))
                return _Outcome.AGAIN
            finally:
                _drain(tensors)
            return _Outcome.SENT

        if not self.ranks.is_main:
            with suppress(RolloutError):  # The main one meets the same fault, and reports it.
                _drain(tensors)
        return self.ranks.on_main(push)

    def _own_sender(self) -> RolloutClient | None:
        """This rank's client, if every rank sends its own shard."""
        if self.ranks.group is None or not self._weights.is_held_in_slices:
            return None
        return self._shard_senders.client(lambda: self.server)

    def _push_shards(
        self, client: RolloutClient, tensors: Tensors, version: int, retry: Retry
    ) -> _Outcome:
        try:
            client.push_weights(tensors, policy_version=version, group=self.ranks.group)
        except RolloutError as error:  # It is raised on every rank.
            time.sleep(self.ranks.on_main(partial(retry.pause_after, error)))
            return _Outcome.AGAIN
        return _Outcome.SENT

    def _onto_our_base(self, tensors: Tensors) -> Tensors:
        """It runs once the update is open, and an open update cannot outlive its server."""
        if self.client.info().instance_id != self._latest_instance:
            raise UnavailableError(f"The server at {self.server.address} has restarted.")
        for pair in tensors:  # noqa: UP028 - `yield from` would close what is still to be drained.
            yield pair


def _drain(tensors: Tensors) -> None:
    """The ranks gather each tensor together, so all must go through all of them."""
    deque(tensors, maxlen=0)
