"""A CUDA device for a machine that has none. The whole engine runs on it.

Its tensors say that they are on `cuda:0`, and keep their values in host memory. It refuses to mix
devices, fills new memory with NaN, and counts what the host asks of it. Triton kernels run in the
interpreter. A graph is a list of the operators that were called, on the memory that they were
given, so a replay sees no more of Python than a real one does.

It shows nothing of streams, races, tensor cores or speed. It rests on torch's private interfaces.
"""

import ctypes
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.jit import JITFunction

from tests.support.triton_interpreter import interpret

aten = torch.ops.aten
GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_MEMORY = 80 << 30
_COPIES = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
# c10::DeviceType
_CUDA, _META = 1, 14


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=GPU, **layout
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return SimulatedGpu.current.dispatch(operator, args, kwargs or {})

    # With these two, `Module.to` swaps a parameter for one of this class.
    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return GpuTensor(parts["on_host"])

    def __repr__(self):
        return f"GpuTensor({self.on_host})"

    def data_ptr(self):
        return self.on_host.data_ptr()

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    def _point_to(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.on_host = other.on_host

    data = property(torch.Tensor.detach, _point_to)


class SimulatedGpu:
    current = None

    def __init__(self):
        self.counts = Counter()
        """Of operators, uploads, waits, captures and replays, and of launches by kernel name.
        What a graph holds is counted as "replayed", and as nothing else."""
        self.capability = (9, 0)
        self._recording = None
        self._waits_raise = False

    def dispatch(self, operator, args, kwargs):
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_gpu = any(isinstance(tensor, GpuTensor) for tensor in tensors)
        target = args[0].device if operator is aten.copy_.default else kwargs.get("device")
        on_gpu = reads_gpu if target is None else target.type == "cuda"
        if not (reads_gpu or on_gpu):
            return operator(*args, **kwargs)
        if operator.overloadpacket in (aten.to, aten.item, aten.is_nonzero):
            with _Operators():  # Inference mode hands these over whole, which hides their copies.
                return operator.decompose(*args, **kwargs)
        self._check(operator, args, kwargs, tensors, on_gpu)
        host_args, host_kwargs = _on_host((args, kwargs))
        if host_kwargs.get("device"):
            host_kwargs["device"] = HOST
        compute = partial(_ON_HOST.get(operator, operator), *host_args, **host_kwargs)
        results = compute()
        allocates = "empty" in operator.__name__
        if allocates and on_gpu and results.is_floating_point():
            results.fill_(torch.nan)
        if not (operator.is_view or allocates):
            self._note("operators", partial(_again, compute, results))
        given = {id(x.on_host): x for x in tensors if isinstance(x, GpuTensor)}
        if operator._schema.is_mutable:
            if torch.Tag.inplace_view in operator.tags:
                args[0].data = GpuTensor(results)
                return args[0]
            return pytree.tree_map(lambda x: given.get(id(x), x), results)
        if not on_gpu:
            return results
        # A view of an ordinary tensor must be ordinary, even in inference mode.
        ordinary = operator.is_view and not args[0].is_inference()
        with torch.inference_mode(False) if ordinary else nullcontext():
            return pytree.tree_map_only(torch.Tensor, GpuTensor, results)

    def launch(self, kernel, *args, grid, warmup, **kwargs):
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Tensor) and not isinstance(argument, GpuTensor):
                raise ValueError(f"{kernel.__name__} was given a tensor that is not on the GPU.")
        run = partial(interpret, kernel, grid, *_on_host((args, kwargs)), self.counts)
        self._note("operators", run)
        if self._recording is None:
            self.counts[kernel.__name__] += 1
            with _plain_torch():
                run()

    def wait(self, *_):
        if self._recording is not None or self._waits_raise:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.counts["waits"] += 1

    def _note(self, kind, action):
        if self._recording is None:
            self.counts[kind] += 1
        else:
            self._recording.append(action)

    def _check(self, operator, args, kwargs, tensors, on_gpu):
        strangers = [x for x in tensors if x.ndim and not isinstance(x, GpuTensor)]
        if operator in _COPIES:
            if isinstance(tensors[-1], GpuTensor) != on_gpu and (tensors[-1].ndim or not on_gpu):
                if self._recording is not None:
                    raise RuntimeError("A graph would copy from or to host memory that is gone.")
                self.counts["uploads"] += on_gpu
                if not (kwargs.get("non_blocking") or True in args[len(tensors) :]):
                    self.wait()
        elif operator in _INDEXING and isinstance(args[0], GpuTensor):
            self.counts["uploads"] += len(strangers)
            if strangers or any(x is not None and x.dtype == torch.bool for x in args[1]):
                self.wait()
        elif strangers and len(strangers) < len(tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}.")
        elif torch.Tag.data_dependent_output in operator.tags or (
            torch.Tag.dynamic_output_shape in operator.tags and not kwargs.get("output_size")
        ):
            self.wait()

    @contextmanager
    def _capture(self, graph, pool=None, **_):
        self.wait()
        self.counts["captures"] += 1
        self._recording = graph.actions
        try:
            yield
        finally:
            self._recording = None

    def _new_graph(self):
        def replay():
            self.counts.update(replays=1, replayed=len(actions))
            with _plain_torch():
                for action in actions:
                    action()

        actions = []
        return SimpleNamespace(actions=actions, replay=replay)

    def _stand_ins(self):
        """For the functions of `torch.cuda`."""
        stream = mock.Mock(synchronize=self.wait)
        card = SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
        return {
            "_lazy_init": lambda: None,
            "current_device": lambda: 0,
            "set_device": lambda _: None,
            "get_device_capability": lambda *_: self.capability,
            "get_device_properties": lambda *_: card,
            "is_bf16_supported": lambda **_: True,
            "mem_get_info": lambda *_: (_MEMORY, _MEMORY),
            "memory_reserved": lambda *_: 0,
            "synchronize": self.wait,
            "set_sync_debug_mode": lambda mode: setattr(self, "_waits_raise", mode == "error"),
            "Stream": lambda *_, **__: stream,
            "current_stream": lambda *_: stream,
            "stream": lambda _: nullcontext(),
            "graph_pool_handle": object,
            "CUDAGraph": self._new_graph,
            "graph": self._capture,
            "is_current_stream_capturing": lambda: self._recording is not None,
        }


@contextmanager
def simulated_gpu():
    """For this thread. Name the device `cuda`: `torch.cuda.is_available` stays false."""
    gpu = SimulatedGpu()
    event = SimpleNamespace(record=lambda *_: None, synchronize=gpu.wait)
    with ExitStack() as stack:
        for context in (
            _device_guard(),
            mock.patch.object(SimulatedGpu, "current", gpu),
            mock.patch.multiple(torch.cuda, **gpu._stand_ins()),
            mock.patch.object(torch, "Event", return_value=event),
            mock.patch.object(torch.accelerator, "current_stream", return_value=None),
            mock.patch.object(JITFunction, "run", lambda *a, **k: gpu.launch(*a, **k)),
            _Functions(),
            _Operators(),
        ):
            stack.enter_context(context)
        yield gpu


class _Operators(TorchDispatchMode):
    """Sees the operators that make a tensor from nothing, too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return SimulatedGpu.current.dispatch(operator, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """For the functions that would reach for CUDA before they call an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        first_on_gpu = bool(args) and isinstance(args[0], GpuTensor)
        if function is torch.Tensor.pin_memory:
            return args[0].clone()
        if function in (torch.tensor, torch.as_tensor) and "cuda" in str(kwargs.get("device")):
            values = pytree.tree_map_only(GpuTensor, torch.Tensor.cpu, args)
            return function(*values, **kwargs | {"device": None}).to(GPU)
        if function is torch.nn.functional.scaled_dot_product_attention and first_on_gpu:
            return SimulatedGpu.current.dispatch(
                aten.scaled_dot_product_attention.default, args, kwargs
            )
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and first_on_gpu:
            tensor, index, *value = args
            index = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(i) if isinstance(i, list | range) else i for i in index)
            if value and not isinstance(value[0], torch.Tensor):
                value = [tensor.new_full((), value[0])]
            args = (tensor, index, *value)
        return function(*args, **kwargs)


@contextmanager
def _device_guard():
    """Torch switches to a tensor's device through a table. The meta device's entry does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    name = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, name)
    own, guards[_CUDA] = guards[_CUDA], guards[_META]
    try:
        yield
    finally:
        guards[_CUDA] = own


@contextmanager
def _plain_torch():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _on_host(tree):
    return pytree.tree_map_only(GpuTensor, lambda tensor: tensor.on_host, tree)


def _again(compute, results):
    for old, new in zip(pytree.tree_leaves(results), pytree.tree_leaves(compute()), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)


# Operators that have these forms on CUDA alone.
_ON_HOST = {
    aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten.histc.default: lambda x, *rest: torch.histc(x.float(), *rest).to(x.dtype),
}
