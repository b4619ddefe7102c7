"""Lets Triton's own interpreter run Inductor's kernels, in place, on the simulated GPU's memory."""

import functools
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import simulated_graphs
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra import libdevice
from triton.runtime import interpreter

# The functions of NVIDIA's libdevice that the interpreter lacks, where torch has another name for them.
RENAMED = {"nearbyint": "round", "llrint": "round", "mul_rn": "mul", "fast_tanhf": "tanh", "cyl_bessel_i0": "i0"}
# Those that take a subnormal argument for zero, as the PTX for sm90 shows.
FLUSHING = ("rsqrt", "ceil", "floor")
# A tensor core adds this many exact products to its running sum at once.
TERMS_AT_ONCE = 16
_orders = np.random.default_rng(0)


def from_torch(name):
    def compute(*arguments):
        handles = [interpreter.interpreter_semantic.to_tensor(each) for each in arguments]
        values = [torch.from_numpy(np.array(each.handle.data)) for each in handles]
        if name in FLUSHING and not sys.modules["torch._inductor.config"].eager_numerics.disable_ftz:
            values = [each * (each.abs() >= torch.finfo(each.dtype).tiny) for each in values]
        result = getattr(torch, name)(*values).numpy()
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


def dot(builder, left, right, total, precision, _):
    """Tensor cores cut float32 to TF32 if they may, and round their running sum toward zero."""
    first, second = (
        cast(builder, each, tl.float32).data if each.dtype.scalar.is_floating() else each.data for each in (left, right)
    )
    is_float32 = left.dtype.scalar == tl.float32
    if total.data.dtype != np.float32 or (is_float32 and precision.name != "TF32"):
        return interpreter.TensorHandle(
            np.matmul(first, second, dtype=total.data.dtype) + total.data, total.dtype.scalar
        )
    if is_float32:
        first, second = ((each.view(np.uint32) & 0xFFFFE000).view(np.float32) for each in (first, second))
    running = total.data
    for start in range(0, first.shape[-1], TERMS_AT_ONCE):
        terms = slice(start, start + TERMS_AT_ONCE)
        exact = running + first[..., terms].astype(np.float64) @ second[..., terms, :].astype(np.float64)
        running = (exact.view(np.uint64) & ~np.uint64((1 << 29) - 1)).view(np.float64).astype(np.float32)
    return interpreter.TensorHandle(running, tl.float32)


def atomic(builder, op, addresses, values, mask, *others, original=interpreter.InterpreterBuilder.create_atomic_rmw):
    """The interpreter reads its arrays as if they were contiguous, and goes through them in a fixed order."""
    shape = np.broadcast_shapes(*(each.data.shape for each in (addresses, values, mask)))
    order = _orders.permutation(int(np.prod(shape)))
    shuffled = (
        interpreter.TensorHandle(np.broadcast_to(each.data, shape).ravel()[order], each.dtype)
        for each in (addresses, values, mask)
    )
    before = original(builder, op, *shuffled, *others)
    return interpreter.TensorHandle(before.data[order.argsort()].reshape(shape), before.dtype)


def reduce_as_tree(reduction, tensors):
    """The interpreter calls the combining function for each element, where a GPU combines halves."""
    is_whole = reduction.axis is None
    parts = [
        each.handle.data.ravel() if is_whole else np.moveaxis(each.handle.data, reduction.axis, 0) for each in tensors
    ]
    while (half := len(parts[0]) // 2) > 0:
        halves = (
            reduction.to_tensor(part[side], each.dtype)
            for side in (slice(half), slice(half, None))
            for part, each in zip(parts, tensors, strict=True)
        )
        combined = reduction.combine_fn.fn(*halves)
        parts = [each.handle.data for each in (combined if isinstance(combined, tuple | tl.tuple) else [combined])]
    if reduction.keep_dims:
        shaped = (
            part.reshape([1] * len(tensors[0].shape)) if is_whole else np.moveaxis(part, 0, reduction.axis)
            for part in parts
        )
    else:
        shaped = (part[0] for part in parts)
    return [
        reduction.to_tensor(np.ascontiguousarray(part) if part.ndim else part, each.dtype)
        for part, each in zip(shaped, tensors, strict=True)
    ]


@functools.cache
def patch_language(original=interpreter._patch_lang):
    """The interpreter does that anew for each call of a helper function, which takes most of its time."""
    original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    return SimpleNamespace(restore=lambda: None)


def start_grid(builder, *sizes):
    builder.grid_dim = sizes
    builder.blocks = iter(_orders.permutation(list(itertools.product(*map(range, sizes)))).tolist())


def start_block(builder, *_):
    builder.grid_idx = tuple(next(builder.blocks))


def launch(executor, *args, original=interpreter.GridExecutor.__call__, **kwargs):
    run = np.errstate(all="ignore")(functools.partial(original, executor))
    simulated_graphs.capture_kernel(run, args, kwargs)
    run(*args, **kwargs)


def install(_):
    builder = interpreter.InterpreterBuilder
    builder.cast_impl, builder.create_dot, builder.create_atomic_rmw = cast, dot, atomic
    builder.set_grid_dim, builder.set_grid_idx = start_grid, start_block
    interpreter.GridExecutor.__call__ = launch
    # Triton makes that check only in its debug mode, and it takes most of the time of integer arithmetic.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter.ReduceOps.generic_reduce = reduce_as_tree
    interpreter._patch_lang = lambda _: patch_language()
    CudaDriver.__init__ = lambda _: None
    CudaDriver.is_active = staticmethod(lambda: True)
    CudaDriver.get_current_target = lambda _: GPUTarget("cuda", 90, 32)
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    for name in dir(libdevice):
        if not name.startswith("_") and hasattr(torch, RENAMED.get(name, name)):
            setattr(libdevice, name, from_torch(RENAMED.get(name, name)))
    libdevice.fma = lambda a, b, c: tl.fma(a, b, c)
