"""Lets verl's trainer take the CPU for its accelerator. Every process of the run imports this."""

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Device:
    """Stands for `torch.cuda`. Whatever else verl asks of it is about memory."""

    def is_available(self):
        return False

    def get_device_name(self):
        return "CPU"

    def mem_get_info(self):
        return 0, 0

    def __getattr__(self, name):
        return lambda *args, **kwargs: 0


class Platform(PlatformCUDA):
    device_name = "cpu"

    @property
    def device_module(self):
        return Device()

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings): ...
    def manual_seed(self, seed): ...


def init_process_group(backend=None, *, original=torch.distributed.init_process_group, **options):
    """verl would name a backend for the CPU twice."""
    original("gloo", **options)


set_platform(Platform())
torch.distributed.init_process_group = init_process_group
