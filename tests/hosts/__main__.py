"""python -m tests.hosts: the cluster of docs/scaling.md on three hosts, with links that are cut.

The hosts are network namespaces, so it needs Linux, root and iproute2.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import trustme

from tests.hosts.network import IPS, Network
from tests.support.models import save_checkpoint, tiny_model
from tests.support.pages import blocks
from tests.support.programs import ROOT


def documented(module):
    """The page's command for a cluster, with our head in the place of its own."""
    page = (ROOT / "docs/scaling.md").read_text()
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    (line,) = (line for line in lines if f"-m {module} " in line and "10.0.0.1" in line)
    return [sys.executable, *shlex.split(line.replace("10.0.0.1", IPS["head"]), comments=True)[1:]]


def prepare(folder):
    # Its update is more than may be under way at once.
    save_checkpoint(tiny_model(intermediate_size=40_000, initializer_range=0.05), folder / "model")
    authority = trustme.CA()
    issued = authority.issue_cert(IPS["head"])
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        ROLLOUT_WRITE_TOKEN=secrets.token_hex(32),
        ROLLOUT_TLS_CA=str(folder / "ca.pem"),
        OMP_NUM_THREADS="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )


def main():
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("error: This needs root, and iproute2's ip and tc.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as stack:
        prepare(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        network = stack.enter_context(Network(f"rollout-{os.getpid()}").built())

        def start(host, *command):
            process = stack.enter_context(subprocess.Popen(network.command(host, *command)))
            stack.callback(process.terminate)
            return process

        for host in ("node", "head"):
            start(host, *documented("rollout_grpc.cluster.node"), "--cpus=1")
        flags = [f"--model={folder / 'model'}", "--replicas=2", "--threads=1", "--dtype=float32"]
        flags += [f"--tls-{part}={folder / 'server.pem'}" for part in ("cert", "key")]
        flags += ["--kv-cache-tokens=8192", "--status-seconds=86400", "--grace-seconds=0"]
        start("head", *documented("rollout_grpc.serve"), *flags)
        trainer = start(
            "trainer", sys.executable, "-m", "tests.hosts.trainer", network.name, folder
        )
        return trainer.wait(900)


sys.exit(main())
