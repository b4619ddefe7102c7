"""The functions that device.cpp exports. Each takes and returns 64-bit numbers."""

import contextlib
import ctypes
import os
import sys

DEVICES = 2
_library = ctypes.CDLL(os.path.join(sys.prefix, "simulated_gpu.so"))


def _struct(names):
    return type("Struct", (ctypes.Structure,), {"_fields_": [(name, ctypes.c_int64) for name in names.split()]})


Block, Totals = _struct("address size device pool is_active"), _struct("allocated reserved peak limit")


def __getattr__(name):
    function = getattr(_library, name)
    function.restype = ctypes.c_int64
    return lambda *args: function(*(ctypes.c_int64(each) if isinstance(each, int) else each for each in args))


def totals(device):
    return Totals.from_address(__getattr__("totals_of")(device))


def blocks():
    list_blocks = __getattr__("list_blocks")
    found = (Block * list_blocks(None, 0))()
    return found[: list_blocks(found, len(found))]


@contextlib.contextmanager
def hearing_waits(listener):
    """Call `listener` with the index of a device each time that the host waits for it."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(listener)
    _library.listen_for_waits(callback)
    try:
        yield
    finally:
        _library.listen_for_waits(None)
