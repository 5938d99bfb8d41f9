"""A Ray node that lives exactly as long as the process that started it.

`ray.init` and `ray start` both run Ray's API server, even without a dashboard and with usage
reporting off, and that asks the cloud providers' metadata addresses where it is. Ray has no switch
for it, so the node is put together here, without that server.
"""

import contextlib
import json
import os
import queue
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import psutil

from rollout_grpc.core.errors import StartupError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it holds on Linux too. Ray then takes loopback for its own address, where it
    # would look for the route to a public DNS server, and listens nowhere else.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would upload the working folder and build an environment from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LEAN = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    # Ray would kill replicas whenever anything, a trainer included, has filled the memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # By default, a trainer on the same machine would have the first call on every core.
    "RAY_worker_niceness": "0",
}


def new_credentials() -> dict[str, str]:
    """Ray's ports run any code for whoever reaches them, and every local user reaches loopback."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


class LocalNode:
    """The head of a new cluster, or one more node of the cluster at `join`. It ends if Ray does."""

    def __init__(
        self,
        cpus: int,
        credentials: Mapping[str, str],
        join: str | None = None,
        *,
        ip: str = "127.0.0.1",
        port: int | None = None,
        gpus: int | None = None,
    ) -> None:
        """`port` is the head's. Without `gpus`, it offers all that Ray finds."""
        settings = {"num_cpus": cpus, "num_gpus": gpus, "node_ip_address": ip}
        settings |= {"gcs_address": join} if join else {"gcs_server_port": port}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**_LEAN, **os.environ, **QUIET, **credentials},
            # Ctrl-C is for the server, which still needs Ray while it drains.
            start_new_session=True,
        )

    def wait_for_address(self) -> str:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                if line.startswith("address "):
                    return line.split()[1]
        raise StartupError("The local Ray did not start. Its own error is above.")

    def wait(self) -> None:
        self._process.wait()

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()


def _start(folder: str, settings: dict[str, Any]) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):
        def start_api_server(self, *args: Any, **kwargs: Any) -> None:
            pass

    if not hasattr(Node, "start_api_server"):
        sys.exit("This release of Ray starts its API server in a way that cannot be turned off.")
    head = "gcs_address" not in settings
    parameters = RayParams(
        **settings,
        resources={"TPU": 0},  # Ray would ask a metadata address about any that it found.
        temp_dir=folder,
        session_name="session",  # The default leaves little of a socket path's 104 bytes.
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        dashboard_agent_listen_port=0,
    )
    return NodeWithoutApiServer(parameters, head=head, shutdown_at_exit=False)


def _main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    folder = tempfile.mkdtemp(prefix="rollout-ray-")
    os.environ["TMPDIR"] = folder  # Replicas are killed, and so clean nothing up themselves.
    try:
        node = _start(folder, json.loads(sys.argv[1]))
        os.write(1, f"address {node.gcs_address}\n".encode())
        raylet = node.all_processes["raylet"][0].process
        ended: queue.SimpleQueue[object] = queue.SimpleQueue()
        for wait in (partial(os.read, 0, 1), raylet.wait):
            threading.Thread(target=lambda w=wait: ended.put(w()), daemon=True).start()
        ended.get()
    finally:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main()
