"""Reads the settings that bear on compiled results, as text that a person can read and paste."""

import ast
import contextlib
import functools
import json
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.backends import registry

from torchverdict.candidates.recipes import AOT, DYNAMO, INDUCTOR
from torchverdict.compat.runtime import devices
from torchverdict.compat.runtime.dispatch import without_modes

_CONFIGS = (DYNAMO, AOT, INDUCTOR)
_NAMED_CHOICES = ("_backends", "_search_space", "_TESTING_ONLY", "precision", "precision()")

# The expression that reads each flag, and the flag's default.
_FLAGS: dict[str, Any] = {
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "torch.backends.cuda.matmul.allow_fp16_accumulation": False,
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "torch.backends.cuda.matmul.fp32_precision": "none",
    "torch.backends.cudnn.allow_tf32": True,
    "torch.backends.cudnn.benchmark": False,
    "torch.backends.cudnn.conv.fp32_precision": "tf32",
    "torch.backends.cudnn.deterministic": False,
    "torch.backends.cudnn.rnn.fp32_precision": "tf32",
    "torch.backends.cudnn.enabled": True,
    "torch.backends.fp32_precision": "none",
    "torch.backends.mkldnn.conv.fp32_precision": "none",
    "torch.backends.mkldnn.deterministic": False,
    "torch.backends.mkldnn.enabled": True,
    "torch.backends.mkldnn.matmul.fp32_precision": "none",
    "torch.backends.cuda.cudnn_sdp_enabled()": True,
    "torch.backends.cuda.flash_sdp_enabled()": True,
    "torch.backends.cuda.math_sdp_enabled()": True,
    "torch.backends.cuda.mem_efficient_sdp_enabled()": True,
    "torch.backends.mha.get_fastpath_enabled()": True,
    "torch.are_deterministic_algorithms_enabled()": False,
    "torch.get_default_dtype()": torch.float32,
    "torch.get_float32_matmul_precision()": "highest",
    "torch.is_grad_enabled()": True,
    "torch.is_inference_mode_enabled()": False,
}
# The old interface to TF32. Where it and the new flags disagree, torch's getters raise, and autotuning calls those.
_MATMUL_PRECISION = "torch.get_float32_matmul_precision()"
_CUDNN_TF32 = "torch.backends.cudnn.allow_tf32"
_IMPLIED_FLAGS = {
    _MATMUL_PRECISION: {f"torch.backends.{name}.matmul.fp32_precision" for name in ("cuda", "mkldnn")},
    _CUDNN_TF32: {f"torch.backends.cudnn.{name}.fp32_precision" for name in ("conv", "rnn")},
}
_SETTERS = {
    _MATMUL_PRECISION: "torch.set_float32_matmul_precision",
    "torch.are_deterministic_algorithms_enabled()": "torch.use_deterministic_algorithms",
    "torch.get_default_dtype()": "torch.set_default_dtype",
    "torch.backends.mha.get_fastpath_enabled()": "torch.backends.mha.set_fastpath_enabled",
} | {
    f"torch.backends.cuda.{kind}_sdp_enabled()": f"torch.backends.cuda.enable_{kind}_sdp"
    for kind in ("cudnn", "flash", "math", "mem_efficient")
}


def non_default_settings() -> dict[str, str]:
    casting = filter(torch.is_autocast_enabled, devices.kinds())
    autocast = {f"torch.autocast({device!r})": torch.get_autocast_dtype(device) for device in casting}
    configs = {name: value for name, value in changed_in(*_CONFIGS).items() if value != default_of(name)}
    return {name: repr(value) for name, value in (_changed_flags() | autocast | configs).items()}


def changed_in(*prefixes: str) -> dict[str, Any]:
    """Return the settings of these config modules that were changed from their defaults, keyed by full name."""
    changed = ((prefix, read(prefix[:-1])._get_dict(skip_default=True)) for prefix in prefixes)
    found = {prefix + name: value for prefix, settings in changed for name, value in settings.items()}
    # Drop an unchanged None: `load_config` assigns every setting, and `torch.compile` takes some of those as no option.
    return {name: value for name, value in found.items() if value is not None or default_of(name) is not None}


def _changed_flags() -> dict[str, Any]:
    return {name: value for name, default in _FLAGS.items() if (value := read(name, default)) != default}


def default_of(name: str) -> Any:
    """Return the default of a setting, given its full name, such as torch._inductor.config.cpp.simdlen."""
    module, found, key = name.partition(".config.")
    return read(f"{module}.config")._config[key].default if found else _FLAGS[name]


def named_changes() -> dict[str, Any]:
    """Return the settings that are not at their default and that `assigned` can change, keyed by full name."""
    flags = _changed_flags()
    found = {name: value for name, value in flags.items() if name == _MATMUL_PRECISION or not name.endswith("()")}
    found = _without_implied(found) | changed_in(*_CONFIGS)
    return {name: value for name, value in found.items() if value != default_of(name)}


def is_plain_choice(name: str, value: Any) -> bool:
    """Tell whether the setting exists and the value only selects among torch's own code.

    Any other string could name a compiler to run, or a folder.
    """
    prefix = next((each for each in _CONFIGS if name.startswith(each)), None)
    exists = name.removeprefix(prefix) in read(prefix[:-1])._config if prefix else name in _FLAGS
    is_word = isinstance(value, str) and re.fullmatch(r"[\w,]*", value) and name.endswith(_NAMED_CHOICES)
    return exists and (bool(is_word) or type(value) in (type(None), bool, int, float))


def _without_implied(flags: dict[str, Any]) -> dict[str, Any]:
    implied = set().union(*(_IMPLIED_FLAGS.get(name, ()) for name in flags))
    return {name: value for name, value in flags.items() if name not in implied}


def statement(name: str, text: str) -> str:
    """Return the line of Python that gives the setting the value in `text`."""
    return f"{_SETTERS[name]}({text})" if name in _SETTERS else f"{name} = {text}"


@contextlib.contextmanager
def assigned(name: str, value: Any) -> Iterator[None]:
    path, _, attribute = name.rpartition(".")
    assign = read(_SETTERS[name]) if name in _SETTERS else functools.partial(setattr, read(path), attribute)
    before = read(name)
    assign(value)
    try:
        yield
    finally:
        assign(before)


def setup_statements() -> list[str]:
    """Return the lines of Python that call the setters of the changed flags that `named_changes` leaves out.

    If this process uses a single thread, a last line asks for that too.
    """
    changed = _changed_flags().items()
    lines = [statement(name, repr(value)) for name, value in changed if name in _SETTERS and name != _MATMUL_PRECISION]
    # A race between threads can hide a fault that one thread shows every time.
    if torch.get_num_threads() == 1:
        lines.append("torch.set_num_threads(1)")
    return lines


def as_literal(value: Any) -> str | None:
    """Return the value as a Python literal, or None if it has none."""
    with contextlib.suppress(ValueError, SyntaxError):  # its repr is not a literal
        if ast.literal_eval(repr(value)) == value:
            return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)
    return None


def is_stock_backend(name: str) -> bool:
    return name in registry.list_backends(()) and registry.lookup_backend(name).__module__.startswith("torch.")


def for_eager_kernels() -> dict[str, Any]:
    """Return the Inductor settings under which every operator runs eager mode's kernel, if this torch has them."""
    wanted = {"fallback_by_default": True, "selective_decompose": True, "pattern_matcher": False}
    known = read(INDUCTOR[:-1])._config
    return wanted if wanted.keys() <= known.keys() else {}


def read(expression: str, default: Any = None) -> Any:
    """Return the value of a dotted name that begins with torch, or of a call of one without arguments.

    Return `default` if it cannot be read.
    """
    try:
        value = operator.attrgetter(expression.removeprefix("torch.").removesuffix("()"))(torch)
        return value() if expression.endswith("()") else value
    except (AttributeError, RuntimeError):
        # Another release's flag, or the old TF32 getter, which refuses to answer once the new setters were used.
        return default


@contextlib.contextmanager
def in_full_float32(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and the other reduced-precision formats for float32 on this device."""
    with contextlib.ExitStack() as stack:
        for name, value in full_float32(device.type):
            stack.enter_context(assigned(name, value))
        yield


def reduced_float32(operation: str, device: torch.device) -> str | None:
    """Return the format ("tf32" or "bf16") to which a float32 "matmul", "conv" or "rnn" rounds its inputs, if any."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    allowed = torch._C._get_fp32_precision_getter(backend, operation)
    return allowed if allowed in ("bf16", "tf32") and _is_used(operation, device, allowed) else None


@functools.cache
def _is_used(operation: str, device: torch.device, allowed: str) -> bool:
    """Tell whether the device really uses the reduced format that a flag permits, which most CPUs do not.

    `allowed` only serves as part of the cache key.
    """
    if device.type == "cuda":
        # cuDNN and Triton choose shape by shape, so probing one product would prove nothing.
        with torch.cuda.device(device):
            return torch.cuda.is_tf32_supported()
    with torch.no_grad(), torch.autocast(device.type, enabled=False), without_modes():
        # Each product has a single term, which only float32 holds exactly.
        values = torch.full((2, 256, 16, 16), 1 + 2**-13, dtype=torch.float32, device=device)
        identity = torch.eye(256, dtype=torch.float32, device=device)
        if operation == "conv":
            result = torch.conv2d(values, torch.nn.functional.pad(identity[..., None, None], (1, 1, 1, 1)), padding=1)
        else:
            result = (values.view(-1, 256) @ identity).view_as(values)
        return not torch.equal(result, values)


def full_float32(device: str) -> tuple[tuple[str, Any], ...]:
    """Return the settings that turn off reduced-precision float32, through the interface that the program uses."""
    backends = ("cuda.matmul", "cudnn.conv", "cudnn.rnn") if device == "cuda" else ("mkldnn.matmul", "mkldnn.conv")
    flags = (f"torch.backends.{name}.fp32_precision" for name in backends)
    found: dict[str, Any] = {flag: "ieee" for flag in flags if read(flag, "none") not in ("none", "ieee")}
    if read(_MATMUL_PRECISION, "highest") != "highest":
        found[_MATMUL_PRECISION] = "highest"
    if device == "cuda" and read(_CUDNN_TF32):
        found[_CUDNN_TF32] = False
    return tuple(_without_implied(found).items())


def sums_in_low_precision(dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether a 16-bit matmul may keep partial sums in 16 bits."""
    flags = torch.backends.cuda.matmul
    if device.type != "cuda":
        return False
    if dtype is torch.float16:
        return bool(flags.allow_fp16_reduced_precision_reduction or flags.allow_fp16_accumulation)
    return dtype is torch.bfloat16 and bool(flags.allow_bf16_reduced_precision_reduction)


def gpu_environment() -> dict[str, str]:
    """Return the GPU's name and the versions of cuDNN and Triton. This initialises CUDA."""
    triton = getattr(sys.modules.get("triton"), "__version__", "none")
    return {"gpu": torch.cuda.get_device_name(), "cudnn": str(torch.backends.cudnn.version()), "triton": triton}


def environment() -> dict[str, str]:
    gpus = {"cuda": str(torch.version.cuda or torch.version.hip)} if torch.cuda.is_available() else {}
    return gpus | {
        "torch": torch.__version__,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
    }
