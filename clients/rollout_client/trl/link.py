"""A trainer's tie to its server for the length of one run."""

import argparse
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from rollout_client import RolloutClient
from rollout_client.trl.config import RolloutArguments
from rollout_client.trl.local_server import LocalServer

logger = logging.getLogger(__name__)


class ServerLink:
    """Reaches the server that the config names, or else starts one. Only the main rank opens it."""

    def __init__(self, config: RolloutArguments, timeout: float) -> None:
        self._config = config
        self._timeout = timeout
        self._client: RolloutClient | None = None

    @property
    def client(self) -> RolloutClient:
        if self._client is None:
            raise RuntimeError("The server is reached only during train(), from the main process.")
        return self._client

    @contextmanager
    def open(
        self, checkpoint: Callable[[], AbstractContextManager[str]], dtype: str
    ) -> Iterator[str]:
        """Yields the address. A server of our own loads `checkpoint`, and computes in `dtype`."""
        with ExitStack() as stack:
            address = self._config.rollout_server
            if address is None:
                with checkpoint() as model:
                    address = stack.enter_context(self._own_server(model, dtype))
            client = stack.enter_context(RolloutClient(address, timeout=self._timeout))
            logger.info("Waiting for the rollout server at %s", address)
            client.wait_until_ready(self._timeout)
            if (served := client.info().dtype) != dtype:
                logger.warning(
                    "The server computes in %s and the trainer in %s, which adds noise to the "
                    "importance ratios. Start the server with --dtype %s.",
                    *(served, dtype, dtype),
                )
            self._client = client
            try:
                yield address
            finally:
                self._client = None

    def push(self, weights: Iterator[tuple[str, torch.Tensor]], version: int) -> None:
        try:
            self.client.push_weights(weights, policy_version=version)
        except Exception:
            # The other ranks gather each tensor together with this one, and would wait for ever.
            for _ in weights:
                pass
            raise

    @contextmanager
    def _own_server(self, model: str, dtype: str) -> Iterator[str]:
        config = self._config
        extra = shlex.split(config.rollout_server_flags)
        parser = argparse.ArgumentParser("rollout_server_flags", add_help=False, allow_abbrev=False)
        parser.add_argument("--device", default=str(config.device))
        parser.add_argument("--threads", type=int)
        chosen, _ = parser.parse_known_args(extra)
        flags = ["--model", model, "--dtype", dtype, "--device", chosen.device]
        log = Path(config.output_dir or ".", "rollout_server.log")
        with ExitStack() as stack:
            if config.device.type == torch.device(chosen.device).type == "cpu":
                threads = stack.enter_context(_threads_set_aside(chosen.threads))
                flags += ["--threads", str(threads)]
            server = LocalServer([*flags, *extra], log, self._timeout)
            stack.callback(server.stop)
            try:
                yield server.address
            except Exception as error:
                if obituary := server.obituary():
                    error.add_note(obituary)
                raise


@contextmanager
def _threads_set_aside(wanted: int | None) -> Iterator[int]:
    """Gives up half of this process's threads: two thread pools on one core stall each other."""
    available = torch.get_num_threads()
    given = wanted or max(1, available // 2)
    torch.set_num_threads(max(1, available - given))
    try:
        yield given
    finally:
        torch.set_num_threads(available)
