"""Runs Triton kernels on tensors in host memory, in Triton's interpreter.

`TRITON_INTERPRET=1` would do that for a whole process, and only if it is set before any import.
"""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_Builder = interpreter.InterpreterBuilder
# Checks for overflow would take half of the time.
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_NUMPY_DTYPES = {}
_own_cast, _own_dot, _own_load = (
    _Builder.cast_impl,
    _Builder.create_dot,
    _Builder.create_masked_load,
)


def interpret(kernel, grid, args, kwargs, counts):
    """Adds the bytes that the kernel loads to `counts`."""

    def load(builder, pointers, mask, *rest):
        counts["bytes loaded"] += int(mask.data.sum()) * pointers.get_element_ty().itemsize
        return _own_load(builder, pointers, mask, *rest)

    methods = {"cast_impl": _cast, "create_dot": _dot, "create_masked_load": load}
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", _call))
        stack.enter_context(mock.patch.multiple(_Builder, **methods))
        stack.enter_context(mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS))
        stack.enter_context(mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype))
        stack.enter_context(_language_interpreted())
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


@contextmanager
def _language_interpreted():
    """The interpreter does this for a kernel's own module, but not for the library's functions."""
    scope = interpreter._patch_lang(tl.sum.fn)
    # Triton before 3.7 makes an index of a one-element array in a way that numpy 2.4 refuses.
    own = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    try:
        with mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor):
            yield
    finally:
        scope.restore()


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _numpy_dtype(dtype, own=interpreter._get_np_dtype):
    """The interpreter would build its table of them for every operation."""
    name = dtype.scalar.name
    if name not in _NUMPY_DTYPES:
        _NUMPY_DTYPES[name] = own(dtype)
    return _NUMPY_DTYPES[name]


def _call(function, *args, **kwargs):
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


# The interpreter holds bfloat16 as integers. It would multiply those, and truncate to them.


def _cast(builder, source, target):
    match source.dtype.scalar, target.scalar:
        case tl.float32, tl.bfloat16:
            data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        case tl.bfloat16, tl.float32:
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        case _:
            return _own_cast(builder, source, target)
    return interpreter.TensorHandle(data, target.scalar)


def _dot(builder, a, b, *rest):
    return _own_dot(builder, _cast(builder, a, tl.float32), _cast(builder, b, tl.float32), *rest)
