"""Plants small faults in the Triton kernels that Inductor generates."""

import contextlib
import copy
import re
from unittest import mock

from support import without_caches
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V


def before_casts(kernel, value):
    """A value that has been rounded to 16 bits would be rounded back to itself."""
    code, name = kernel.compute.getvalue(), str(value)
    while cast := re.search(rf"\b{name} = (tmp\d+)\.to\(tl\.b?float\d+\)$", code, re.M):
        name = cast[1]
    return name


@contextlib.contextmanager
def wrong_kernel(op, factor=1.001, phase="forward", cached=False):
    """Scale what the kernels of that phase store for `op`. The caches are off, unless it is to be `cached`."""
    planted = []

    def is_wanted(name):
        origins = V.graph.get_buffer(name).get_origins() if V.graph.try_get_buffer(name) else ()
        ops = {str(each) for node in origins for each in (node.target, node.meta.get("original_aten"))}
        is_float = V.graph.get_dtype(name).is_floating_point
        return is_float and V.graph.is_backward == (phase == "backward") and any(op in each for each in ops)

    def scaling(store):
        def scaled(kernel, name, index, value, *args, **kwargs):
            if factor != 1 and is_wanted(name):
                planted.append(name)
                value = copy.copy(value)
                value.name = f"({before_casts(kernel, value)} * {factor})"
            return store(kernel, name, index, value, *args, **kwargs)

        return scaled

    stores = {name: scaling(getattr(TritonKernel, name)) for name in ("store", "store_reduction")}
    with mock.patch.multiple(TritonKernel, **stores), contextlib.nullcontext() if cached else without_caches():
        yield
    assert planted or factor == 1, f"no {phase} kernel stores a result of {op}"
