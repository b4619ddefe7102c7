"""Finds which of the candidate's weights and buffers stands for which of the reference's."""

import itertools
from collections import defaultdict
from typing import Any

import torch

from torchverdict.checking.state.snapshot import Reached
from torchverdict.compat.capture import dynamo
from torchverdict.compat.runtime import tensors
from torchverdict.errors import TorchVerdictError
from torchverdict.judge.reference.precision import dtype_name

# Maps the id of a tensor of the reference to the candidate's matching tensor.
Counterparts = dict[int, torch.Tensor]
_MOST_NAMED = 3


def by_name(reference: Any, candidate: Any) -> Counterparts:
    """Match the parameters and buffers of two modules. Raise TorchVerdictError if the parameters are not the same."""
    if not (isinstance(reference, torch.nn.Module) and isinstance(candidate, torch.nn.Module)):
        return {}
    theirs, mine = (_named(each.named_parameters(remove_duplicate=False)) for each in (reference, candidate))
    if theirs.keys() != mine.keys():
        sides = {"reference": theirs.keys() - mine.keys(), "candidate": mine.keys() - theirs.keys()}
        only = " ".join(f"Only the {side} has {_listed(names)}." for side, names in sides.items() if names)
        raise TorchVerdictError(
            f"The parameters of two modules are matched by name. {only} If they are arranged differently on purpose, "
            "compare functions that call the modules, as in `lambda x: candidate(x)`."
        )
    for name in theirs:
        if (forms := list(map(_form, (theirs[name], mine[name]))))[0] != forms[1]:
            raise TorchVerdictError(
                f"The parameter `{name}` is {forms[0]} in the reference, and {forms[1]} in the candidate."
            )
    if unequal := {name for name in theirs if not _are_equal(theirs[name], mine[name])}:
        raise TorchVerdictError(
            f"The two modules have other values in {_listed(unequal)}. To give both the same weights, call "
            "`candidate.load_state_dict(reference.state_dict())`."
        )
    their_buffers, my_buffers = (_named(each.named_buffers(remove_duplicate=False)) for each in (reference, candidate))
    shared = their_buffers.keys() & my_buffers.keys()
    mine |= {name: my_buffers[name] for name in shared if _are_equal(their_buffers[name], my_buffers[name])}
    theirs |= their_buffers
    return {id(theirs[name]): each for name, each in mine.items() if each is not theirs[name]}


def by_value(theirs: list[Reached], mine: list[Reached]) -> Counterparts:
    """Match tensors that only one side uses, as two functions that each call a model of their own do.

    Among those with equal values, such as the weights of new norms, the one whose name ends most alike is taken.
    """
    free: dict[str, list[Reached]] = defaultdict(list)
    for each in mine:
        free[_form(each.live)].append(each)
    found = {}
    for each in theirs:
        alike = free[_form(each.live)]
        alike.sort(key=lambda other: -_common_ending(each.name, other.name))
        position = next((n for n, other in enumerate(alike) if _are_equal(each.before, other.before)), None)
        if position is not None:
            found[id(each.live)] = alike.pop(position).live
    return found


def _common_ending(first: str, second: str) -> int:
    """Return the number of dotted parts with which both names end."""
    parts = zip(first.split(".")[::-1], second.split(".")[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], parts)))


def _named(found: Any) -> dict[str, torch.Tensor]:
    return {dynamo.without_wrappers(name): tensor for name, tensor in found}


def _form(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)} on {tensor.device}"


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or (_form(first) == _form(second) and tensors.same_values(first.detach(), second.detach()))


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"`{name}`" for name in sorted(names)[:_MOST_NAMED]) + more
