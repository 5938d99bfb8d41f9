"""Which device a model runs on, and in which dtype."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.machine import available_memory


def pick_device(name: str | None) -> torch.device:
    if name is None:
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise StartupError(f"The device {name!r} cannot be used: {reason}") from error
    return device


def use_device(device: torch.device) -> torch.device:
    """Makes a GPU this thread's own, and returns it with its number.

    Kernels, streams and pinned memory go to the thread's GPU, which is the first unless it is set.
    """
    if device.type != "cuda":
        return device
    index = torch.cuda.current_device() if device.index is None else device.index
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def raise_if_gpu_lost() -> None:
    """After an error such as an illegal address, every CUDA call in the process fails for good."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RuntimeError(f"This process can no longer use its GPU: {cause}") from error


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, and float32 elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
        native = device.type == "cpu" and probe is not None and probe()
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device) -> int:
    """Bytes that this process may still take on the device, within its container's limit."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return available_memory()


def to_device(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Uploads an array without waiting for the device's queued work."""
    tensor = torch.from_numpy(np.asarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Begins a download. Read it only after waiting for a `marker` that was set later."""
    return tensor.to("cpu", non_blocking=tensor.device.type == "cuda")


def marker(device: torch.device) -> Callable[[], None]:
    """Gives a function that waits for the work that is queued now, and for none that follows."""
    if device.type != "cuda":
        return lambda: None
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event.synchronize
