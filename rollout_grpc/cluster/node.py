"""Makes this machine a node of a Ray cluster for replicas. Run the same command on every machine.

Unlike `ray start` it runs no API server, stays in the foreground, and joins again after a cut.
"""

import argparse
import contextlib
import ipaddress
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from functools import partial

from rollout_grpc.cluster.replicas.node import LocalNode
from rollout_grpc.cluster.replicas.on_ray import check_installed, check_reachable
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.flags import Parser, whole_number
from rollout_grpc.core.machine import raise_open_file_limit, usable_cores

_RETRY_SECONDS = 2.0


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="python -m rollout_grpc.cluster.node", description=__doc__)
    add = parser.add_argument
    add("--head", metavar="HOST:PORT", required=True, help="the machine named is the head")
    count = partial(add, type=partial(whole_number, low=0), metavar="N")
    count("--cpus", default=usable_cores(), help="offered to replicas (default: %(default)s)")
    count("--gpus", help="offered to replicas (default: all that are visible)")
    return parser.parse(arguments)


def _addresses(head: str) -> tuple[str, str, int]:
    """This machine's IP on the way to the head, the head's IP, and its port."""
    host, _, port = head.rpartition(":")
    try:
        found = socket.getaddrinfo(host, whole_number(port, high=65535), socket.AF_INET)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(found[0][4])  # It sends nothing, and only chooses the route.
            own, (ip, number) = probe.getsockname()[0], probe.getpeername()
    except (OSError, UnicodeError, argparse.ArgumentTypeError) as error:
        raise StartupError(
            f"--head is {head!r}, but must be a HOST:PORT that IPv4 reaches: {error}"
        ) from None
    if ipaddress.ip_address(ip).is_loopback and host != own:
        raise StartupError(
            f"{host!r} stands for {ip} here, which no other machine reaches. Give the head's IP."
        )
    return own, ip, number


def run(options: argparse.Namespace) -> None:
    own, head, port = _addresses(options.head)
    if not os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_MODE") != "token":
        raise StartupError(
            "Ray's ports run any code for whoever reaches them. Give every node and the server "
            "RAY_AUTH_MODE=token and one secret RAY_AUTH_TOKEN."
        )
    check_installed()
    join = None if own == head else f"{head}:{port}"
    has_joined = False
    while True:
        if join:
            _wait_for_head(join)
        node = LocalNode(options.cpus, {}, join, ip=own, port=port, gpus=options.gpus)
        try:
            address = node.wait_for_address()
            has_joined = True
            print(f"{own} is {'a node' if join else 'the head'} of Ray at {address}", flush=True)
            node.wait()
        except StartupError:
            if not has_joined:
                raise
        finally:
            node.stop()
        if not join:
            raise StartupError("The head has ended, and the cluster with it.")
        print(f"{own} has lost the cluster, and will join it again", flush=True)
        time.sleep(_RETRY_SECONDS)


def _wait_for_head(address: str) -> None:
    has_said = False
    while True:
        with contextlib.suppress(StartupError):
            return check_reachable(address)
        if not has_said:
            print(f"Waiting for the head at {address}", flush=True)
            has_said = True
        time.sleep(_RETRY_SECONDS)


def main() -> None:
    options = parse_arguments(sys.argv[1:])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    raise_open_file_limit()
    try:
        run(options)
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
