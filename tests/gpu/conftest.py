"""`make gpu-check` runs these on a GPU. Without one, a stand-in takes the driver's place."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch

from tests.support import cuda_driver, servers
from tests.support.programs import ROOT


class RealGpu:
    real = True
    serving = staticmethod(servers.running_server)

    def put(self, tensor):
        return tensor.detach().cuda()


class StandInGpu:
    real = False

    def __init__(self, library):
        self._library = library

    def put(self, tensor):
        return tensor.detach().clone().as_subclass(cuda_driver.OnGpu)

    @contextlib.contextmanager
    def serving(self, folder, *flags):
        plain = servers.server_command

        def command(*arguments, **options):
            words = plain(*arguments, "--portable", **options)
            return [cuda_driver.__name__ if w == "rollout_grpc.serve" else w for w in words]

        env = {cuda_driver.LIBRARY_VARIABLE: self._library}
        with contextlib.ExitStack() as stack:
            with mock.patch.object(servers, "server_command", command):
                server = stack.enter_context(
                    servers.running_server(folder, *flags, env=env, cwd=ROOT)
                )
            yield server


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    if torch.cuda.is_available():
        yield RealGpu()
        return
    if sys.platform != "linux":
        pytest.skip("The stand-in for the driver needs Linux.")
    library = cuda_driver.build(tmp_path_factory.mktemp("driver"))
    with pytest.MonkeyPatch.context() as patch:
        cuda_driver.install(library, patch.setattr)
        yield StandInGpu(library)


@pytest.fixture(scope="session")
def device():
    """For the tests that are too large for the suite. A rehearsal runs them on the CPU."""
    return os.environ.get("GPU_CHECK_DEVICE") or pytest.skip("It is part of make gpu-check.")
