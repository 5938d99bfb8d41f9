"""The servers of one run, and how those that it starts share the machine with the trainer."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from rollout_client.trl.config import RolloutArguments
from rollout_client.trl.serving.local_server import LocalServer
from rollout_client.trl.serving.server import Server


class Servers(ExitStack):
    """They compute in `dtype`, and either `take_turns` with the trainer or run beside it."""

    def __init__(self, config: RolloutArguments, dtype: str, *, take_turns: bool) -> None:
        super().__init__()
        self.folder = Path(config.output_dir or ".")
        self._config = config
        self._dtype = dtype
        self._take_turns = take_turns
        self._threads = torch.get_num_threads()
        self._servers: list[Server] = []
        self.callback(torch.set_num_threads, self._threads)

    def __iter__(self) -> Iterator[Server]:
        return iter(self._servers)

    def reach(self, address: str, url: str = "") -> Server:
        return self._add(Server(address, self._config.vllm_server_timeout, url))

    def start(self, model: str, extra: Sequence[str], log: str) -> Server:
        """Returns at once, so that several can load together. `extra` overrides our flags."""
        config = self._config
        parser = argparse.ArgumentParser("the server's flags", add_help=False, allow_abbrev=False)
        parser.add_argument("--device")
        parser.add_argument("--threads", type=int)
        parser.add_argument("--replicas")
        parser.add_argument("--tensor-parallel", type=int, default=1)
        chosen, _ = parser.parse_known_args(extra)
        # A server of several processes gives each a device of its own.
        several = chosen.replicas is not None or chosen.tensor_parallel > 1
        device = chosen.device or (config.device.type if several else str(config.device))
        flags = ["--model", model, "--dtype", self._dtype, "--device", device]
        if config.trust_remote_code:
            flags.append("--trust-remote-code")
        same_cores = config.device.type == "cpu" and device.partition(":")[0] in ("cpu", "auto")
        if same_cores and not self._take_turns:
            flags += ["--threads", str(self._set_threads_aside(chosen.threads))]
        self.folder.mkdir(parents=True, exist_ok=True)
        process = LocalServer([*flags, *extra], self.folder / log, config.vllm_server_timeout)
        return self._add(Server(process, config.vllm_server_timeout))

    def explain(self, error: Exception) -> None:
        """Adds the end of the log of any that has died."""
        for exit_report in filter(None, (server.exit_report() for server in self)):
            if exit_report not in str(error):
                error.add_note(exit_report)

    def _add(self, server: Server) -> Server:
        self._servers.append(self.enter_context(server))
        return server

    def _set_threads_aside(self, wanted: int | None) -> int:
        """Gives up half of our threads, because two thread pools on one core stall each other."""
        given = wanted or max(1, self._threads // 2)
        torch.set_num_threads(max(1, self._threads - given))
        return given
