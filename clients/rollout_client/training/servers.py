"""The servers of one run, and how those that it starts share the machine with the trainer."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from rollout_client.training.gpus import free_gpus
from rollout_client.training.local_server import LocalServer
from rollout_client.training.server import Server

logger = logging.getLogger(__name__)

_OWN_GPU_SHARE = "0.9"


@dataclass(frozen=True, kw_only=True)
class ServersConfig:
    folder: Path
    """For the servers' logs."""
    device: torch.device
    """The trainer's."""
    dtype: str
    timeout: float
    take_turns: bool
    """Whether the trainer rests while a server samples."""
    uses_every_gpu: bool = False
    """Whether this one process trains on all visible GPUs."""
    trust_remote_code: bool = False


class Servers(ExitStack):
    def __init__(self, config: ServersConfig) -> None:
        super().__init__()
        self.folder = config.folder
        self._config = config
        self._threads = torch.get_num_threads()
        self._servers: list[Server] = []
        self._taken_gpus: set[int] = set()
        self.callback(torch.set_num_threads, self._threads)

    def __iter__(self) -> Iterator[Server]:
        return iter(self._servers)

    def reach(self, address: str, url: str = "") -> Server:
        return self._add(Server(address, self._config.timeout, url))

    def start(self, model: str, extra: Sequence[str], log: str, *, samples: bool = False) -> Server:
        """Returns at once, so that several can load together. `extra` overrides our flags.

        One that `samples` beside the trainer gets GPUs of its own, if enough are free.
        """
        config, chosen = self._config, _known_flags(extra)
        # A server of several processes gives each a device of its own.
        several = chosen.replicas is not None or chosen.tensor_parallel > 1
        device = chosen.device or (config.device.type if several else str(config.device))
        env = {}
        if samples and not config.take_turns and (gpus := self._own_gpus(chosen)):
            logger.info("The rollout server takes %s.", ", ".join(f"cuda:{n}" for n in gpus))
            device, env = "cuda", {"CUDA_VISIBLE_DEVICES": ",".join(gpus.values())}
            if not (chosen.kv_cache_tokens or chosen.gpu_memory_utilization):
                extra = ["--gpu-memory-utilization", _OWN_GPU_SHARE, *extra]
        elif device.startswith(("cuda", "auto")):
            number = device.partition(":")[2]
            first = int(number) if number.isdigit() else 0
            self._taken_gpus.update(range(first, first + chosen.processes))
        flags = ["--model", model, "--dtype", config.dtype, "--device", device]
        if config.trust_remote_code:
            flags.append("--trust-remote-code")
        same_cores = config.device.type == "cpu" and device.partition(":")[0] in ("cpu", "auto")
        if same_cores and not config.take_turns:
            flags += ["--threads", str(self._set_threads_aside(chosen.threads))]
        self.folder.mkdir(parents=True, exist_ok=True)
        process = LocalServer([*flags, *extra], self.folder / log, config.timeout, env)
        return self._add(Server(process, config.timeout))

    def explain(self, error: Exception) -> None:
        """Adds the end of the log of any that has died."""
        for exit_report in filter(None, (server.exit_report() for server in self)):
            if exit_report not in str(error):
                error.add_note(exit_report)

    def _add(self, server: Server) -> Server:
        self._servers.append(self.enter_context(server))
        return server

    def _own_gpus(self, chosen: argparse.Namespace) -> dict[int, str]:
        config = self._config
        has_choice = config.device.type == "cuda" and not config.uses_every_gpu
        if not has_choice or chosen.device or chosen.ray_address:
            return {}
        free = free_gpus(self._taken_gpus | {config.device.index or 0})
        return dict(islice(free.items(), chosen.processes)) if len(free) >= chosen.processes else {}

    def _set_threads_aside(self, wanted: int | None) -> int:
        """Gives up half of our threads, because two thread pools on one core stall each other."""
        given = wanted or max(1, self._threads // 2)
        torch.set_num_threads(max(1, self._threads - given))
        return given


def _known_flags(flags: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("the server's flags", add_help=False, allow_abbrev=False)
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--replicas", type=int)
    parser.add_argument("--tensor-parallel", "--tensor_parallel", type=int, default=1)
    parser.add_argument("--ray-address", "--ray_address")
    parser.add_argument("--kv-cache-tokens", "--kv_cache_tokens")
    parser.add_argument("--gpu-memory-utilization", "--gpu_memory_utilization")
    chosen, _ = parser.parse_known_args(flags)
    chosen.processes = (chosen.replicas or 1) * chosen.tensor_parallel
    return chosen
