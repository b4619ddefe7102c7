"""Private parts of tensors and their storages."""

import ctypes
import itertools
import operator
import zlib
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchverdict.compat.runtime import devices

# Equal for two handles on one storage. While it lives, no other storage can take its identity.
StorageKey = StorageWeakRef
Key = TypeVar("Key")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def storage_key(tensor: torch.Tensor) -> StorageKey:
    return StorageWeakRef(tensor.untyped_storage())


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether this is an ordinary strided tensor, whose values are the bytes of its storage."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and (type(tensor) in PLAIN_TYPES or not (torch.nn.parameter.is_lazy(tensor) or _dispatches_to_python(tensor)))
        and torch._C._has_storage(tensor)
        and not is_withdrawn(tensor)
    )


def _dispatches_to_python(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_withdrawn(tensor: torch.Tensor) -> bool:
    """Tell whether CUDA graphs have reclaimed the tensor's memory, which makes any use of it an error."""
    if type(tensor) is not torch.Tensor or not tensor.is_cuda:
        return False
    try:
        address_of(tensor)
    except RuntimeError as error:
        return "CUDAGraphs" in str(error)
    return False


def address_of(tensor: torch.Tensor) -> int:
    """Return the address of the tensor's data. Unlike `data_ptr`, this does not materialise a lazy copy."""
    return int(torch._C._data_address(tensor))  # type: ignore[attr-defined]


def lies_in(tensor: torch.Tensor, addresses: list[range]) -> bool:
    return any(address_of(tensor) in each for each in addresses)


def use_count(storage: StorageKey) -> int:
    """Return how many tensors and storage objects hold a storage."""
    return int(torch._C._storage_Use_Count(storage.cdata))


def is_erased(value: Any) -> bool:
    """Tell whether the value stands in for a weight that `freezing_discard_parameters` has dropped."""
    return type(value).__name__ == "ErasedTensor" and type(value).__module__.startswith("torch._inductor.")


def is_freed(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor's storage has shrunk under it, as FSDP's do between uses. Reading it would crash."""
    return bool(tensor.numel()) and end_of(tensor) * tensor.element_size() > tensor.untyped_storage().nbytes()


def is_zero_placeholder(tensor: torch.Tensor) -> bool:
    """Tell whether this is autograd's ZeroTensor, which stands for zeros and has no memory behind it."""
    return tensor._is_zerotensor()


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the whole storage of `tensor` as a uint8 tensor on the same memory."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copy_on_write(data: torch.Tensor) -> torch.Tensor:
    """Return a lazy copy of `data`, or an immediate one if its GPU or stream is not the usual one.

    A lazy copy on a GPU is filled on the current device and its default stream, wherever the tensor is used.
    """
    return torch._lazy_clone(data) if devices.is_on_usual_stream(data.device) else data.clone()


def is_about_lazy_copy(error: BaseException) -> bool:
    """Tell whether the error is the assertion that fails on a write to a lazy copy whose storage was resized."""
    return "COW.cpp" in str(error)


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.equal(_as_int64_words(first), _as_int64_words(second))


def _as_int64_words(data: torch.Tensor) -> torch.Tensor:
    return data.view(torch.int64) if data.numel() and data.numel() % 8 == 0 else data


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two tensors hold the same values bit for bit, whatever their layouts."""
    compact = (each.detach().resolve_conj().resolve_neg().contiguous().flatten() for each in (first, second))
    # A single element counts as contiguous whatever its stride.
    return same_bytes(*(each.as_strided(each.shape, (1,)).view(torch.uint8) for each in compact))


def still_equals(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Tell whether the storage of `tensor` holds `data`."""
    return not changed_among({0: (tensor, data)})


def changed_among(sides: dict[Key, tuple[torch.Tensor, torch.Tensor]]) -> set[Key]:
    """Return the keys of the (tensor, bytes) pairs in which the tensor's storage no longer holds those bytes.

    It synchronises with each GPU only once.
    """
    changed, pending = set(), {}
    for key, (tensor, data) in sides.items():
        # An unwritten lazy copy is the same memory, so it is not read.
        if address_of(now := storage_bytes(tensor)) == address_of(data):
            continue
        if not now.is_cpu and now.shape == data.shape:
            pending[key] = (_as_int64_words(now) != _as_int64_words(data)).any()
        elif not same_bytes(now, data):
            changed.add(key)
    return changed.union(itertools.compress(pending, devices.read_all(list(pending.values()))))


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def end_of(tensor: torch.Tensor) -> int:
    """Return the position in the tensor's storage just after its last element."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + last + 1


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()) * tensor.element_size(), end_of(tensor) * tensor.element_size()


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two tensors on one storage have an element in common."""
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    if end <= other_start or other_end <= start:
        return False
    if start == other_start or first.element_size() != second.element_size():
        return True
    # Interleaved views, such as the chunks of a last dimension, span each other without touching.
    marks = torch.zeros(max(end, other_end) // first.element_size(), dtype=torch.bool, device=first.device)
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def is_same_memory(first: Any, second: Any) -> bool:
    """Tell whether two tensors have each element at the same address."""
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)) or first.shape != second.shape:
        return False
    starts = [
        (storage_key(each), each.storage_offset(), each.dtype, each.is_conj(), each.is_neg())
        for each in (first, second)
    ]
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return starts[0] == starts[1] and all(size == 1 or mine == theirs for size, mine, theirs in strides)


def fills_storage(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor reaches from the first element of its storage to the last."""
    return not tensor.storage_offset() and end_of(tensor) * tensor.element_size() == tensor.untyped_storage().nbytes()


def holds_address(tensor: torch.Tensor, address: int) -> bool:
    storage = tensor.untyped_storage()
    return 0 <= address - storage.data_ptr() < storage.nbytes()


def on_storage(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor on the storage of `data`, with the dtype and layout of `like` and no autograd state."""
    tensor = torch.empty(0, dtype=like.dtype, device=data.device)
    tensor.set_(data.untyped_storage(), like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def own_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor on the same memory, which can be moved to other memory without autograd noticing."""
    return tensor.data if type(tensor) in PLAIN_TYPES and not tensor.is_inference() else on_storage(tensor, tensor)


def copy_in_layout(values: torch.Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    """Return a copy of `values` with this dtype and these strides.

    Gaps between rows are kept, since a kernel may need its rows aligned.
    """
    spans = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True) if size]
    # A kernel may also read the gap after the last row.
    count = max(sum(spans) + 1, 0, *map(operator.mul, values.shape, strides))
    copy = values.new_zeros(count, dtype=dtype).as_strided(values.shape, strides)
    unexpanded = tuple(slice(None if stride else 1) for stride in strides)
    copy[unexpanded].copy_(values[unexpanded])
    return copy


def as_leaf_of_type(tensor: torch.Tensor, kind: Any, requires_grad: bool) -> torch.Tensor:
    if kind is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    leaf: torch.Tensor = torch.Tensor._make_subclass(kind, tensor, requires_grad)
    return leaf


def copy_gradient_dtype(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give `target` the `grad_dtype` of `source`.

    A leaf can ask for its gradient in a dtype other than its own, as under FSDP's mixed precision.
    """
    if (dtype := getattr(source, "grad_dtype", source.dtype)) is not getattr(target, "grad_dtype", dtype):
        target.grad_dtype = dtype


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def plain_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a view's base, if `as_strided` on the base recreates the view and neither requires a gradient."""
    base = tensor._base
    if base is None or base.requires_grad or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return None
    alike = is_dense(base) and base.dtype is tensor.dtype and not (base.is_conj() or base.is_neg())
    return base if alike and storage_key(base) == storage_key(tensor) else None


def checksum_of_storage(storage: torch.UntypedStorage) -> int:
    """Return the CRC-32 of a CPU storage, read in place.

    Going through NumPy would stop the program from resizing the storage.
    """
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def readable_bytes(tensor: torch.Tensor) -> memoryview:
    return storage_bytes(tensor).cpu().numpy().data
