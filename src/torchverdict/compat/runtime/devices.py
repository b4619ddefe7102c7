"""What differs between a CPU and an accelerator: generators, and work that is still queued."""

import functools
import platform
from typing import Any

import torch


@functools.cache
def kinds() -> tuple[str, ...]:
    """Return "cpu", "cuda" and the type of this build's accelerator, without initialising any device."""
    accelerator = torch.accelerator.current_accelerator()
    return tuple(dict.fromkeys(("cpu", "cuda", accelerator.type if accelerator else "cpu")))


def _in_use() -> list[torch.device]:
    found = []
    for kind in kinds()[1:]:
        module = torch.get_device_module(kind)
        if getattr(module, "is_initialized", module.is_available)():
            found += [torch.device(kind, index) for index in range(module.device_count())]
    return found


def default_generator(device: torch.device) -> torch.Generator:
    if device.type not in kinds()[1:]:
        return torch.default_generator
    module: Any = torch.get_device_module(device)
    if device.type == "mps":
        return module._get_default_mps_generator()  # type: ignore[no-any-return]
    module.init()
    generator: torch.Generator = module.default_generators[
        module.current_device() if device.index is None else device.index
    ]
    return generator


def random_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(default_generator(device).get_state() for device in _in_use())]


def set_random_states(states: list[torch.Tensor]) -> None:
    for device, state in zip([torch.device("cpu"), *_in_use()], states, strict=False):
        default_generator(device).set_state(state)


def wait() -> None:
    """Wait for the current stream of each GPU in use. Only then is a kernel's illegal address or assertion raised.

    Other streams are left alone, since one may be waiting for a rank that waits for this one.
    """
    for index in _gpus_in_use():
        torch.cuda.current_stream(index).synchronize()


def read_all(answers: list[torch.Tensor]) -> list[Any]:
    """Return the values of some small tensors of one shape and dtype, waiting for each device once."""
    values: dict[int, Any] = {}
    for device in {each.device for each in answers}:
        on_device = {n: each for n, each in enumerate(answers) if each.device == device}
        values |= zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True)
    return [values[n] for n in range(len(answers))]


class Download:
    """An asynchronous copy of a tensor to the host, which can go on queueing work for the GPU meanwhile."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def has_arrived(self) -> bool:
        return self._done is None or self._done.query()

    def read(self) -> torch.Tensor:
        if self._done and not self._done.query():
            self._done.synchronize()
        return self._copy


def allocated() -> dict[torch.device, int]:
    """Return the bytes of all live tensors, for each GPU in use."""
    return {torch.device("cuda", index): torch.cuda.memory_allocated(index) for index in _gpus_in_use()}


def _gpus_in_use() -> list[int]:
    """Return the indices of the GPUs that have a CUDA context. Querying any other would allocate memory on it."""
    return list(filter(_has_context, range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)))


def _has_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined,unused-ignore]


def failure() -> RuntimeError | None:
    """Wait for the GPUs and return the error that a kernel has raised, if any.

    Nothing works on its device after that.
    """
    try:
        wait()
    except RuntimeError as error:
        return error
    return None


def is_capturing() -> bool:
    """Tell whether kernels are being captured in a CUDA graph. Reading any value would break the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_on_usual_stream(device: torch.device) -> bool:
    """Tell whether work for this device goes to the default stream of the current GPU, or to no GPU."""
    return device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream()


def multiplies_slowly(dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether this is a 16-bit dtype on a CPU that lacks oneDNN support for it.

    A matrix product then takes tens of times longer than in float32.
    """
    if device.type != "cpu" or dtype not in (torch.bfloat16, torch.float16):
        return False
    name = "_is_mkldnn_bf16_supported" if dtype is torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def kind_of(device: torch.device) -> str:
    """Return the device's architecture, such as sm_90. Devices of one kind share their libraries and number formats."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return platform.machine().lower().replace("amd64", "x86_64") if device.type == "cpu" else device.type
