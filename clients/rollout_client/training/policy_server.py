"""The whole layer in one object, for a training loop that has no adapter."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from rollout_client.training import startup
from rollout_client.training.link import ServerLink
from rollout_client.training.parity import ParityCheck, plain_logprobs
from rollout_client.training.policy import Policy
from rollout_client.training.server import Server
from rollout_client.training.servers import Servers, ServersConfig
from rollout_client.training.weights import bare_model


class PolicyServer:
    """A context in which a server samples from `model`, a transformers or PEFT model.

    It starts a server with `rollout_server_flags`, which logs to `output_dir`, or reaches the one
    at `rollout_server`. It sends the weights, checks that both compute the same logprobs, and sends
    the weights again after a restart. Under torch.distributed, every rank enters it and syncs.
    """

    policy: Policy
    """Samples and scores with the weights of the last sync."""
    logprob_gap: float
    """The mean gap that the latest parity check found."""

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: Any,
        output_dir: str | os.PathLike[str],
        *,
        rollout_server: str | None = None,
        rollout_server_flags: Sequence[str] = (),
        merge_lora: bool = False,
        max_logprob_gap: float | None = None,
        timeout: float = 240.0,
    ) -> None:
        if isinstance(rollout_server_flags, str):
            raise TypeError("rollout_server_flags must be a list of strings, not one string.")
        if rollout_server is not None and rollout_server_flags:
            raise ValueError(
                "No server is started when rollout_server is set. Leave the flags out."
            )
        for name, limit in (("timeout", timeout), ("max_logprob_gap", max_logprob_gap)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} is {limit}, but must be above 0.")
        startup.prepare_model(model)
        self._model, self._tokenizer, self._folder = model, tokenizer, Path(output_dir)
        self._address, self._flags = rollout_server, rollout_server_flags
        self._merge_lora, self._limit = merge_lora, max_logprob_gap
        self._link = ServerLink(self._next_version, timeout)
        self._stack = ExitStack()
        self._syncs = 0
        self.policy = Policy(self._link)

    def sync(self) -> int:
        """Call it after each optimizer step. Returns the version that the weights are served as."""
        if not self._link.is_open:
            raise RuntimeError("PolicyServer syncs only inside its `with` block.")
        self._link.send()
        self._syncs += 1
        if (gap := self._parity.after_sync(self._syncs)) is not None:
            self.logprob_gap = gap
        return self._link.version

    def __enter__(self) -> Self:
        self._stack.enter_context(self._connected())
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        link, model, bare = self._link, self._model, bare_model(self._model)
        dtype = str(bare.dtype).removeprefix("torch.")
        config = ServersConfig(
            folder=self._folder,
            device=bare.device,
            dtype=dtype,
            timeout=link.timeout,
            take_turns=True,
        )
        weights = startup.policy_weights(lambda: model, self._merge_lora, link.ranks)
        with ExitStack() as stack:
            name = ""
            if self._address is None:
                saved = startup.loadable("", weights, self._tokenizer, self._folder, link.ranks)
                name = stack.enter_context(saved)

            def choose(servers: Servers) -> Server:
                if self._address is None:
                    return servers.start(name, self._flags, "rollout_server.log", samples=True)
                server = servers.reach(self._address)
                startup.warn_of_another_dtype(server.wait(), dtype)
                return server

            stack.enter_context(link.open(weights, Servers(config), choose))
            link.send()
            self._parity = ParityCheck(
                link,
                model,
                partial(plain_logprobs, model, bare.device),
                getattr(self._tokenizer, "tokenizer", self._tokenizer),
                temperature=1.0,
                dtype=dtype,
                limit=self._limit,
            )
            self.logprob_gap = self._parity.at_start(self._syncs)
            yield

    def _next_version(self) -> int:
        """Also after a restart, since the weights may have changed since the last sync."""
        return self._link.ranks.on_main(lambda: self._link.version + 1)
