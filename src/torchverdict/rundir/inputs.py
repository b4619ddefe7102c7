"""Saves the input tensors of a call. Storages are stored once, by content, so strides and aliasing survive."""

import hashlib
import json
from typing import Any

import torch

from torchverdict import redaction
from torchverdict.compat import subclasses
from torchverdict.compat.runtime import tensors
from torchverdict.results import Report
from torchverdict.rundir import directory
from torchverdict.rundir.directory import INPUTS, TENSORS, RunDirectory


class InputStore:
    def __init__(self, out: RunDirectory) -> None:
        self._directory = out
        # Callers pass private copies that never change, so a storage needs hashing only once.
        self._files: dict[tensors.StorageKey, str] = {}

    def save(
        self,
        report: Report,
        inputs: dict[str, tuple[torch.Tensor, bool]],
        cotangents: dict[str, torch.Tensor],
        others: dict[str, str],
        **more: Any,
    ) -> str | None:
        """Save a call's tensors and return the manifest's path, or None if they exceed the size limit.

        `inputs` maps a name to a tensor and whether it requires grad.
        """
        self._directory.remove_unused_inputs(report)
        parts = {path: it for name, each in cotangents.items() for path, it in subclasses.innermost(each, name).items()}
        stored = {f"{TENSORS}/{file.name}": file.stat().st_size for file in (self._directory.path / TENSORS).glob("*")}
        self._files = {key: file for key, file in self._files.items() if file in stored and not key.expired()}
        dense = filter(tensors.is_dense, (*(tensor for tensor, _ in inputs.values()), *parts.values()))
        sizes = {tensors.storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in dense}
        if (
            sum(stored.values()) + sum(size for key, size in sizes.items() if key not in self._files)
            > directory.MOST_TENSOR_BYTES
        ):
            return None
        storages: dict[tensors.StorageKey, int] = {}
        manifest = {
            "tensors": {name: self._entry(*entry, storages) for name, entry in inputs.items() if _has_values(entry[0])},
            "cotangents": {name: self._entry(value, False, storages) for name, value in parts.items()},
            "other_arguments": {name: redaction.redacted(text) for name, text in others.items()},
            **more,
        }
        content = json.dumps(manifest, indent=1).encode()
        name = f"{INPUTS}/{hashlib.sha256(content).hexdigest()[:16]}.json"
        self._directory.write(name, content)
        return name

    def _entry(self, tensor: torch.Tensor, requires_grad: bool, storages: dict[Any, int]) -> dict[str, Any]:
        tensor = (tensor if tensors.is_dense(tensor) else tensor.to_dense()).resolve_conj().resolve_neg()
        key = tensors.storage_key(tensor)
        if key not in self._files:
            # Handing the memory itself to NumPy would end its sharing with the twins' copies, for good.
            content = tensors.readable_bytes(tensors.storage_bytes(tensor).clone())
            file = f"{TENSORS}/{hashlib.sha256(content).hexdigest()}.bin"
            if not (self._directory.path / file).exists():
                self._directory.write(file, content)
            self._files[key] = file
        return {
            "file": self._files[key],
            "storage": storages.setdefault(key, len(storages)),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": tensor.storage_offset(),
            "device": str(tensor.device),
            "requires_grad": requires_grad,
        }


def _has_values(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor's values can be saved. Those of a wrapper subclass are saved with its inner tensors."""
    return not (subclasses.is_wrapper(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized)
