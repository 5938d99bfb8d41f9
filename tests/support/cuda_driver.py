"""A stand-in for the CUDA driver, for the weights' way from GPU to GPU where there is no GPU.

As a module it is a real server process. Its model runs on the CPU, over the very memory that the
weights' code takes for a GPU's.
"""

import os
import subprocess
from pathlib import Path
from unittest import mock

import torch

from rollout_grpc.core import cuda_driver

LIBRARY_VARIABLE = "STAND_IN_CUDA_DRIVER"


class OnGpu(torch.Tensor):
    """Host memory that says it is a GPU's, and that numpy therefore cannot see."""

    is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.numpy:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.cpu or (func is torch.Tensor.to and str(args[1]) == "cpu"):
            return result.as_subclass(torch.Tensor).clone()
        return args[0] if func is torch.Tensor.copy_ else result


def build(folder):
    library = str(folder / "libcuda.so")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def install(library, patch):
    """`patch` is like `setattr`."""
    patch(cuda_driver, "LIBRARY", library)
    stream, empty = mock.Mock(cuda_stream=0), torch.empty
    for name in ("set_device", "set_stream", "Stream", "current_stream", "synchronize"):
        patch(torch.cuda, name, lambda *_, **__: stream)
    patch(torch.cuda, "is_initialized", lambda: True)
    patch(torch.cuda, "empty_cache", lambda: None)
    patch(torch.cuda, "mem_get_info", lambda _=None: (1 << 30, 1 << 30))
    with torch.device("meta"):
        empty(0)  # Torch lists its constructors once, and must find the real one.
    patch(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))


def main():
    from rollout_grpc import serve
    from rollout_grpc.engine import build
    from rollout_grpc.weights.cuda_memory import CudaMemory
    from rollout_grpc.weights.store import WeightStore

    def memory(holders):
        for group in holders:
            own = group[0].detach().clone()
            for holder in group:
                holder.data = own
        return CudaMemory([[h.detach().as_subclass(OnGpu) for h in group] for group in holders])

    install(os.environ[LIBRARY_VARIABLE], setattr)
    object.__setattr__(build._ALONE, "store", lambda model: WeightStore(model, memory))
    serve.main()


if __name__ == "__main__":
    main()
