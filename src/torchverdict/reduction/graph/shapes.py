"""Proposes smaller shapes. Which sizes must change together is found by running the program in eager mode."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torchverdict.reduction.graph.draft import Draft, is_compact
from torchverdict.reduction.graph.function_text import input_names
from torchverdict.reduction.reducer import Proposal

_CAPS = (1, 2, 4, 8, 16, 32)
_MOST_TIED = 6
_MOST_SUBSETS = 200


@dataclass(frozen=True)
class Size:
    """A dimension of an input, or the n-th whole number among a node's arguments."""

    owner: str
    index: int
    value: int
    is_dimension: bool


# Sizes that change together. Each maps to 1 if it shrinks when the first does, and to -1 if it grows.
Group = dict[Size, int]


def around_element(draft: Draft, shape: Sequence[int], index: Sequence[int]) -> Iterator[Proposal[Draft]]:
    """Propose small slices of the inputs around the wrong element.

    A result of this `shape` is wrong at `index`. Where an input has the same size, that position likely matters.
    """
    groups, starts = _groups(draft) if any(index) else [], dict[Size, int]()
    for group in groups:
        for size in (each for each in group if each.is_dimension):
            from_the_right = draft.program.inputs[_position(draft, size)].dim() - size.index
            alike = [dim for dim, length in enumerate(shape) if length == size.value]
            if alike and size not in starts:
                dim = min(alike, key=lambda dim: abs(len(shape) - dim - from_the_right))
                starts |= {each: index[dim] for each in group if each.value == size.value}
    for cap in _CAPS if any(starts.values()) else ():
        if (capped := _capped(draft, groups, cap, starts)) is not None:
            yield Proposal(capped, f"every size at most {cap}, around the error")


def smaller_shapes(draft: Draft) -> Iterator[Proposal[Draft]]:
    groups = _groups(draft)
    if len(groups) > 1:
        for cap in _CAPS:
            if (capped := _capped(draft, groups, cap, {})) is not None:
                yield Proposal(capped, f"every size at most {cap}")
    for group in groups:
        first = next(iter(group))
        for target in _targets(first.value):
            resized = _resized(
                draft, {size: size.value + direction * (target - first.value) for size, direction in group.items()}
            )
            if resized is not None:
                what = f"{input_names(draft.program)[_position(draft, first)]}.shape[{first.index}]"
                needs = f"{what} being at least {first.value}" if target == first.value - 1 else ""
                yield Proposal(resized, f"{first.owner}[{first.index}] = {target}", needs, 0.0)


def other_elements(draft: Draft) -> Iterator[Proposal[Draft]]:
    """Propose cutting from the start of each dimension, in case the bug needs the end that `smaller_shapes` cuts."""
    for group in _groups(draft):
        first = next(iter(group))
        cuts = (first.value // 2**n for n in range(1, first.value.bit_length()))
        for cut in cuts:
            smaller = {size: size.value - direction * cut for size, direction in group.items()}
            if (resized := _resized(draft, smaller, {size: size.value for size in group})) is not None:
                yield Proposal(resized, f"{first.owner}[{first.index}] loses its first {cut} of {first.value}")


def _targets(value: int) -> list[int]:
    """Return the sizes to try in place of `value`: 1 and 2, then ever smaller steps down, which reach any threshold."""
    steps = (value - value // 2**n for n in range(1, value.bit_length()))
    return [target for target in dict.fromkeys([1, 2, *steps]) if target < value]


def _capped(draft: Draft, groups: list[Group], cap: int, starts: dict[Size, int]) -> Draft | None:
    values: dict[Size, int] = {}
    best = None
    for group in groups:
        first = next(iter(group))
        if first.value > cap and not values.keys() & group.keys():
            more = values | {size: size.value + direction * (cap - first.value) for size, direction in group.items()}
            if (resized := _resized(draft, more, starts)) is not None:
                values, best = more, resized
    return best


def _position(draft: Draft, size: Size) -> int:
    return [node.name for node in draft.program.placeholders].index(size.owner)


def _sizes(draft: Draft) -> list[Size]:
    program, sizes = draft.program, []
    for node, value in zip(program.placeholders, program.inputs, strict=True):
        sizes += [Size(node.name, dim, size, True) for dim, size in enumerate(getattr(value, "shape", ()))]
    for node in program.units:
        numbers: list[int] = []
        map_aggregate((node.args, node.kwargs), lambda value, found=numbers: _collect_int(found, value))  # type: ignore[misc]
        sizes += [Size(node.name, index, number, False) for index, number in enumerate(numbers)]
    return sizes


def _collect_int(numbers: list[int], value: Any) -> None:
    if type(value) is int:
        numbers.append(value)


def _groups(draft: Draft) -> list[Group]:
    sizes = _sizes(draft)
    dimensions = sorted((size for size in sizes if size.is_dimension and size.value > 1), key=lambda size: -size.value)
    groups: list[Group] = []
    for size in dimensions:
        if not any(size in group for group in groups) and (group := _smallest_group(draft, size, sizes)):
            groups.append(group)
    # A fault may need sizes to be equal where the program does not.
    for value in dict.fromkeys(size.value for size in dimensions):
        alike = [group for group in groups if next(iter(group)).value == value]
        if len(alike) > 1:
            groups.append({size: direction for group in alike for size, direction in group.items()})
    return groups


def _smallest_group(draft: Draft, first: Size, sizes: list[Size]) -> Group | None:
    equal = [size for size in sizes if size.value == first.value and size != first]
    subsets = (each for count in range(_MOST_TIED) for each in itertools.combinations(equal, count))
    groups = [dict.fromkeys((first, *each), 1) for each in (*itertools.islice(subsets, _MOST_SUBSETS), equal)]
    # A padding, say, is the difference of two sizes.
    numbers = [size for size in sizes if not size.is_dimension and abs(size.value) > 1 and size.value != first.value]
    for value, direction in itertools.product(dict.fromkeys(size.value for size in numbers), (1, -1)):
        following = {size: direction for size in numbers if size.value == value}
        groups += [group | following for group in (groups[0], dict.fromkeys((first, *equal), 1))]
    # Halving keeps a size divisible, and a step of one keeps it from passing as a broadcast.
    steps = dict.fromkeys((1, first.value // 2))
    valid = (
        g for g in groups for n in steps if _resized(draft, {x: x.value - direction * n for x, direction in g.items()})
    )
    return next(valid, None)


def _resized(draft: Draft, values: dict[Size, int], starts: dict[Size, int] | None = None) -> Draft | None:
    """Return the draft with these sizes, or None unless that runs in eager mode.

    The slice that is kept of a dimension begins as near to its entry in `starts` as it can.
    """
    program, inputs = draft.program, []
    for node, value in zip(program.placeholders, program.inputs, strict=True):
        cut = value.detach() if getattr(value, "requires_grad", False) else value
        mine = [(size, new) for size, new in values.items() if size.is_dimension and size.owner == node.name]
        if any(not 0 < new <= size.value for size, new in mine):
            return None
        for size, new in mine:
            cut = cut.narrow(size.index, min((starts or {}).get(size, 0), size.value - new), new)
        if mine and is_compact(value) and not program.inputs_overlap:
            cut = cut.clone()
        inputs.append(cut.requires_grad_(value.requires_grad) if mine else value)
    numbers = {(size.owner, size.index): new for size, new in values.items() if not size.is_dimension}

    def renumber(_: Graph, nodes: dict[str, Node]) -> None:
        for name in {owner for owner, _ in numbers}:
            counter = itertools.count()

            def replaced(value: Any, name: str = name, counter: Iterator[int] = counter) -> Any:
                return numbers.get((name, next(counter)), value) if type(value) is int else value

            nodes[name].args, nodes[name].kwargs = map_aggregate((nodes[name].args, nodes[name].kwargs), replaced)

    resized = draft.editing(renumber, inputs) if numbers else draft.changing_program(inputs=inputs)
    return resized if resized.program.runs_eagerly() else None
