"""Real server processes under bursts, tight limits and damaged caches."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from rollout_client import AsyncRolloutClient, DeadlineExceededError, RolloutClient
from tests.support.servers import running_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These are Linux's limits.")


def test_a_burst_of_calls_is_served_whole(server):
    async def burst():
        async with AsyncRolloutClient(server.address, timeout=240, retries=0) as client:
            await client.info()
            # They pile up in the socket, and reach gRPC all at once.
            os.kill(server.process.pid, signal.SIGSTOP)
            try:
                calls = asyncio.gather(*(client.generate([5], max_tokens=1) for _ in range(4000)))
                await asyncio.sleep(1)
            finally:
                os.kill(server.process.pid, signal.SIGCONT)
            return await calls

    assert [len(sample.token_ids) for (sample,) in asyncio.run(burst())] == [1] * 4000


def test_a_push_at_the_limit_of_open_files_goes_over_the_connection(model_folder, model):
    with running_server(model_folder) as server, RolloutClient(server.address) as client:
        process = psutil.Process(server.process.pid)
        soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard
        assert client.push_weights(model).shared_memory
        process.rlimit(psutil.RLIMIT_NOFILE, (3, hard))
        assert not client.push_weights(model).shared_memory
        assert client.verify_weights(model) == 2


def test_a_damaged_or_unusable_kernel_cache_costs_only_a_compilation(model_folder, tmp_path):
    def assert_has_kernels(cache):
        with running_server(model_folder, env={"XDG_CACHE_HOME": str(cache)}) as server:
            assert "C kernels" in server.output
            assert "no C kernels" not in server.output

    assert_has_kernels(tmp_path)
    (library,) = tmp_path.glob("rollout_grpc/*")
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 3])
    assert_has_kernels(tmp_path)
    assert len(library.read_bytes()) == len(whole)


@pytest.mark.parametrize("options", ["noexec", "size=4k"])
def test_a_cache_folder_that_is_full_or_noexec_still_gives_kernels(tmp_path, options):
    script = f'mount -t tmpfs -o {options} none "$XDG_CACHE_HOME" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    if not shutil.which("unshare") or subprocess.run([*private, "true"], env=env).returncode:
        pytest.skip("This needs a mount namespace.")
    load = "import torch, rollout_grpc.ops.cpu.build as b; b.load_kernels(torch.float32)"
    subprocess.run([*private, sys.executable, "-c", load], env=env, check=True)


def test_a_call_that_times_out_says_what_it_waited_for(client, server, monkeypatch):
    for module in ("client", "async_client"):
        monkeypatch.setattr(f"rollout_client.{module}.DIAGNOSIS_SECONDS", 60)
    served = client.info().policy_version
    versions = f"version {served + 7} of the weights, and the server has version {served}"
    with pytest.raises(DeadlineExceededError, match=versions):
        client.generate([5], min_policy_version=served + 7, timeout=0.2)
    with pytest.raises(DeadlineExceededError, match="adapter 'p', which is not loaded"):
        client.score_top_k([5, 6], adapter="p", min_policy_version=1, timeout=0.2)

    async def while_paused():
        async with AsyncRolloutClient(server.address) as other:
            await other.pause()
            try:
                await other.generate([5], timeout=0.2)
            finally:
                await other.resume()

    with pytest.raises(DeadlineExceededError, match="pause to end"):
        asyncio.run(while_paused())
