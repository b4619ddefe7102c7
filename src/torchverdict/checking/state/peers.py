"""What a call exchanged with other ranks. Twins get the same answers, and send nothing.

So checking adds no communication: ranks need not check the same calls, and no gradient is reduced twice.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat.compiler import cuda_graphs
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.compat.training.collectives import Message
from torchverdict.errors import CannotRepeat
from torchverdict.reasons import Refusal


class Communicates(CannotRepeat):
    """Raised when a twin calls a collective for which the real call has recorded no answer."""


@dataclass(eq=False)
class Exchange:
    """One collective of the real call, with what this rank sent and received."""

    name: str
    family: str
    address: Hashable
    sent: torch.Tensor
    received: torch.Tensor
    work: Any

    @property
    def is_broadcast(self) -> bool:
        return self.family == "broadcast"


def record(exchanges: list[Exchange], message: Message) -> Any:
    # The compiler also calls collectives, on tensors that have no values.
    if message.family is None or not all(map(tensors.is_dense, (*message.outgoing, *message.incoming))):
        return message.send()
    if cuda_graphs.is_building():
        return message.send()
    sent = _joined(message.outgoing)
    returned, work = message.send_and_wait()
    name = f"what it sends to {message.family} (collective {len(exchanges) + 1})"
    exchanges.append(Exchange(name, message.family, message.address, sent, _joined(message.incoming), work))
    return returned


def sent_in(exchanges: list[Exchange]) -> dict[str, torch.Tensor]:
    return {each.name: each.sent for each in exchanges}


class Peers:
    """Answers one twin's collectives from the real call's exchanges, in place of the other ranks."""

    def __init__(self, exchanges: list[Exchange]) -> None:
        self.unanswered = list(exchanges)
        self.sent: dict[str, torch.Tensor] = {}

    def answer(self, message: Message) -> Any:
        if message.family is None:
            raise CannotRepeat(Refusal.POINT_TO_POINT(op=str(message.op)))
        address, sent = message.address, _joined(message.outgoing)
        if not (alike := [each for each in self.unanswered if each.address == address]):
            is_called = any(each.family == message.family for each in self.unanswered)
            code = Refusal.OTHER_COLLECTIVE if is_called else Refusal.MISSING_COLLECTIVE
            raise Communicates(code(family=message.family))
        with dispatch.without_modes():
            # The compiler may reorder collectives.
            exchange = min(alike, key=lambda each: _gap(each.sent, sent))
        self.unanswered.remove(exchange)
        self.sent[exchange.name] = sent
        parts = exchange.received.split([each.numel() for each in message.incoming]) if message.incoming else ()
        for target, part in zip(message.incoming, parts, strict=True):
            target.detach().copy_(part.view(target.shape))
        return message.result_with(exchange.work)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([part.detach().flatten() for part in parts]) if parts else torch.empty(0)


def _gap(first: torch.Tensor, second: torch.Tensor) -> float:
    wide = torch.promote_types(first.dtype, torch.float32)
    return float((first.to(wide) - second.to(wide)).abs().nan_to_num(0.0).sum())
