"""Lets Triton's own interpreter run Inductor's kernels, in place, on the simulated GPU's memory."""

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra import libdevice
from triton.runtime import interpreter

# The functions of NVIDIA's libdevice that the interpreter lacks, where torch has another name for them.
RENAMED = {"nearbyint": "round", "llrint": "round", "mul_rn": "mul", "fast_tanhf": "tanh", "cyl_bessel_i0": "i0"}


def from_torch(name):
    def compute(*arguments):
        handles = [interpreter.interpreter_semantic.to_tensor(each) for each in arguments]
        result = getattr(torch, name)(*(torch.from_numpy(np.array(each.handle.data)) for each in handles)).numpy()
        dtype = tl.int1 if result.dtype == bool else handles[0].dtype
        shape = max((each.type.shape for each in handles if each.type.is_block()), key=np.prod, default=None)
        return tl.tensor(interpreter.TensorHandle(result, dtype), tl.block_type(dtype, shape) if shape else dtype)

    return compute


def cast(builder, source, target, original=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter truncates to bfloat16, where a GPU rounds to nearest."""
    if source.dtype.scalar == tl.bfloat16:
        widened = (source.data.astype(np.uint32) << 16).view(np.float32)
        source = interpreter.TensorHandle(widened, tl.float32)
    if target.scalar != tl.bfloat16:
        return original(builder, source, target)
    bits = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def install(_):
    interpreter.InterpreterBuilder.cast_impl = cast
    CudaDriver.__init__ = lambda _: None
    CudaDriver.is_active = staticmethod(lambda: True)
    CudaDriver.get_current_target = lambda _: GPUTarget("cuda", 80, 32)
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    for name in dir(libdevice):
        if not name.startswith("_") and hasattr(torch, RENAMED.get(name, name)):
            setattr(libdevice, name, from_torch(RENAMED.get(name, name)))
    libdevice.fma = lambda a, b, c: tl.fma(a, b, c)
