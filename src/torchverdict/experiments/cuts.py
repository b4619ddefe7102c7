"""A tape cut at values that the compiled code really had, so that each stretch between them can be judged alone."""

from collections import defaultdict
from collections.abc import Callable

import torch

from torchverdict.compat import tensors
from torchverdict.tape.model import Ref, Step, Storage, Tape

# A window on a storage, just after a step.
Place = tuple[Step, Ref]

_CLONE = torch.ops.aten.clone.default


class CutTape:
    """At each place it sets the tape's own value aside, and then goes on from the given one, if there is one."""

    def __init__(
        self, tape: Tape, given: dict[Place, torch.Tensor | None], is_approximate: Callable[[Ref], bool]
    ) -> None:
        self.tape = Tape(list(tape.storages), gap=tape.gap, reduced=tape.reduced)
        self.asides: dict[Place, Ref] = {}
        self.splices: dict[Place, Step] = {}
        after = defaultdict(list)
        for step, ref in given:
            after[step].append(ref)
        for step in tape.steps:
            self.tape.steps.append(step)
            for ref in after.get(step, ()):
                device = tape.storages[ref.storage].device
                aside = self.asides[step, ref] = self._new_ref(
                    torch.empty(ref.shape, dtype=ref.dtype, device="meta"), device
                )
                self.tape.steps.append(Step(_CLONE, {"self": ref}, results=(aside,)))
                if (value := given[step, ref]) is not None:
                    source = self._new_ref(value, device)
                    storage = self.tape.storages[source.storage]
                    storage.initial, storage.approximate = tensors.storage_bytes(value), is_approximate(ref)
                    self.splices[step, ref] = Step(_CLONE, {"self": source}, results=(ref,))
                    self.tape.steps.append(self.splices[step, ref])

    def _new_ref(self, like: torch.Tensor, device: torch.device) -> Ref:
        self.tape.storages.append(Storage(like.numel() * like.element_size(), like.dtype, device))
        return Ref(len(self.tape.storages) - 1, like.dtype, tuple(like.shape), like.stride(), 0)
