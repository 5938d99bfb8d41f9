"""Keeps the trainer's weights on its server, through restarts."""

import enum
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from rollout_client import RolloutClient, ServerInfo
from rollout_client.trl.serving.patience import Patience
from rollout_client.trl.serving.policy import Policy, Tensors
from rollout_client.trl.serving.ranks import Ranks
from rollout_client.trl.serving.server import Server, Target
from rollout_client.trl.serving.servers import Servers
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


class _Outcome(enum.Enum):
    SENT = enum.auto()
    AGAIN = enum.auto()
    MERGE = enum.auto()


class ServerLink:
    """Every rank calls `open` and `send`. The rest belongs to the main one.

    A server that has just started is at version 0 and has no adapters, while every request of ours
    waits for a version of at least 1. So nothing is sampled until `send` has run again, which
    `resend` must see to on every rank.
    """

    def __init__(self, resend: Callable[[], None], timeout: float) -> None:
        self.ranks = Ranks(resend)
        self.is_open = False
        self.adapter = ""
        """The name that the policy is served under, or empty if it is the model itself."""
        self._timeout = timeout
        self._server: Server | None = None
        self._instance = ""
        self._version = 0

    @property
    def server(self) -> Server:
        if self._server is None:
            raise RuntimeError("The server is reached only during train(), from the main process.")
        return self._server

    @property
    def client(self) -> RolloutClient:
        return self.server.client

    def target(self) -> Target:
        return self.server.target(self.server.wait().model, self.adapter)

    @contextmanager
    def open(
        self, policy: Policy, servers: Servers, choose: Callable[[Servers], Server]
    ) -> Iterator[None]:
        """`choose` starts or reaches the run's servers, and returns the policy's."""
        self._policy, self._servers = policy, servers
        self._instance, self._version = "", 0
        self.adapter = ADAPTER if policy.travels_as_adapter else ""

        def connect() -> None:
            self._server = choose(servers)

        with servers:
            try:
                self.ranks.on_main(connect)
                self.is_open = True
                yield
            except Exception as error:
                servers.explain(error)
                raise
            finally:
                self._server, self.is_open = None, False

    def send(self, version: int) -> None:
        """Returns once the policy is served as `version`."""
        self.ranks.on_main(lambda: self._check_versions(self.server.wait()))
        patience = Patience(self._timeout)
        while (outcome := self._try_to_send(version, patience)) is not _Outcome.SENT:
            if outcome is _Outcome.MERGE:
                self.adapter = ""
        if version != self._version:
            self._version = version
            for server in self._servers:
                server.note_progress()

    def tend(self) -> None:
        """Brings back what has died or lost its weights. Call it inside `ranks.on_main`."""
        for server in self._servers:
            if server.obituary():
                server.wait()
        if self._lacks_our_weights(info := self.server.wait()):
            self.ranks.summon()
        else:
            self._check_versions(info)

    def watchdog(self) -> Callable[[], None]:
        """Like `tend`, for samples with no deadline: it raises once the server stands still."""
        progress, deadline = ("", 0), 0.0

        def watch() -> None:
            nonlocal progress, deadline
            self.tend()
            info = self.server.wait()
            if (latest := (info.instance_id, info.counters.generated_tokens)) != progress:
                progress, deadline = latest, time.monotonic() + self._timeout
            elif time.monotonic() > deadline:
                state = "is paused" if info.paused else "is asleep" if info.sleep_level else "runs"
                raise DeadlineExceededError(
                    f"The server at {self.server.address} {state}, and has sampled no token for "
                    f"{self._timeout:g} s, which is vllm_server_timeout."
                )

        return watch

    def sleep(self) -> None:
        with suppress(UnavailableError):  # Then it holds no memory either.
            self.client.sleep(SleepLevel.WEIGHTS)

    def _lacks_our_weights(self, info: ServerInfo) -> bool:
        self._latest_instance = info.instance_id
        return info.instance_id != self._instance or info.needs_weights

    def _check_versions(self, info: ServerInfo) -> None:
        """No sample would show that the base under our adapter has been replaced."""
        if self._lacks_our_weights(info):
            return
        served = {"": info.policy_version}
        if not info.replicas:  # Their front door may give an earlier reading of the adapters.
            served |= {adapter.name: adapter.policy_version for adapter in info.adapters}
        for name, sent in ({"": 0} | {self.adapter: self._version}).items():
            if served.get(name, sent) != sent:
                raise PreconditionError(
                    f"The server at {self.server.address} has version {served[name]} of "
                    f"{name or 'the model'}, but this trainer sent {sent}, so something else "
                    "sends it weights. Give each run a server of its own."
                )

    def _try_to_send(self, version: int, patience: Patience) -> _Outcome:
        is_new = self.ranks.on_main(lambda: self._lacks_our_weights(self.server.wait()))
        if not self.adapter:
            outcome = self._push(self._policy.merged(), version, patience)
        else:
            outcome = self._push(self._policy.base(), 0, patience) if is_new else _Outcome.SENT
            if outcome is _Outcome.SENT:
                lora = self._policy.adapter()
                outcome = self._push(iter(lora.tensors), version, patience, lora)
        if outcome is _Outcome.SENT and self.ranks.is_main:
            if self._instance not in ("", self._latest_instance):
                logger.warning(
                    "The server at %s has restarted. It has the weights again, as version %d.",
                    *(self.server.address, version),
                )
            self._instance = self._latest_instance
        return outcome

    def _push(
        self, tensors: Tensors, version: int, patience: Patience, lora: LoraWeights | None = None
    ) -> _Outcome:
        def push() -> _Outcome:
            try:
                if lora is None:
                    self.client.push_weights(tensors, policy_version=version)
                else:
                    source = replace(lora, tensors=self._onto_our_base(tensors))
                    self.client.push_weights(source, adapter=self.adapter, policy_version=version)
            except RolloutError as error:
                refused = isinstance(error, InvalidRequestError | PreconditionError)
                if lora is not None and refused and not self._version:
                    logger.warning("Every sync sends merged weights. %s", error)
                    return _Outcome.MERGE
                time.sleep(patience.pause_after(error))
                return _Outcome.AGAIN
            finally:
                _drain(tensors)
            return _Outcome.SENT

        if not self.ranks.is_main:
            _drain(tensors)
        return self.ranks.on_main(push)

    def _onto_our_base(self, tensors: Tensors) -> Tensors:
        """It runs once the update is open, and an open update cannot outlive its server."""
        if self.client.info().instance_id != self._latest_instance:
            raise UnavailableError(f"The server at {self.server.address} has restarted.")
        for pair in tensors:  # noqa: UP028 - `yield from` would close what is still to be drained.
            yield pair


def _drain(tensors: Tensors) -> None:
    """The ranks gather each tensor together, so all must go through all of them."""
    deque(tensors, maxlen=0)
