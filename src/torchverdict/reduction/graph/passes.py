"""The passes that shrink a draft. Each only proposes, and what it proposes is strictly simpler and valid."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Graph, Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import settings, tensors
from torchverdict.graphs.program import Kind, facts_of
from torchverdict.judge.reference.precision import dtype_name
from torchverdict.reduction.graph import formulas, shapes
from torchverdict.reduction.graph.draft import Draft, bases_of, is_compact, with_values
from torchverdict.reduction.graph.function_text import input_names
from torchverdict.reduction.reducer import Pass, Proposal
from torchverdict.results import Difference

Proposals = Iterator[Proposal[Draft]]


def _only_valid(propose: Callable[[Draft], Iterable[Proposal[Draft]]]) -> Pass[Draft]:
    return lambda draft: (each for each in propose(draft) if each.case.program.runs_eagerly())


def fewer_nodes(draft: Draft) -> Proposals:
    program = draft.program
    names = program.names
    if any(facts_of(node).kind is Kind.MODE for node in program.module.graph.nodes):
        yield Proposal(draft.changing(program=program.keeping(names, modes=False)), "no switches of mode")
    size = len(names) // 2
    while size:
        for start in range(0, len(names), size):
            cut = names[start : start + size]
            rest = program.keeping([name for name in names if name not in cut])
            yield Proposal(draft.changing(program=rest), f"without {cut}")
        size //= 2


def bypassed_nodes(draft: Draft) -> Proposals:
    """Propose replacing a node by one of its inputs, which shortens a chain that removing the node would break."""

    def bypass(graph: Graph, nodes: dict[str, Node], name: str, source: str) -> None:
        nodes[name].replace_all_uses_with(nodes[source])
        graph.erase_node(nodes[name])

    for node in draft.program.units if len(draft.program.units) > 1 else ():
        for source in node.all_input_nodes if facts_of(node).kind is Kind.TENSOR else ():
            if facts_of(source).kind is Kind.TENSOR:
                edit = functools.partial(bypass, name=node.name, source=source.name)
                yield Proposal(draft.editing(edit), f"{source.name} for {node.name}")


def fewer_outputs(draft: Draft) -> Proposals:
    def drop(graph: Graph, _: dict[str, Node], position: int) -> None:
        (output,) = graph.find_nodes(op="output")
        output.args = (tuple(each for n, each in enumerate(output.args[0]) if n != position),)

    outputs = draft.program.outputs
    for position, output in enumerate(outputs if len(outputs) > 1 else ()):
        yield Proposal(draft.editing(functools.partial(drop, position=position)), f"not returning {output}")


def fewer_arguments(draft: Draft) -> Proposals:
    for node in draft.program.units:
        for keyword, value in node.kwargs.items():
            rest = draft.changing(program=draft.program.without_keyword(node.name, keyword))
            needs = f"{keyword}={value!r}" if not isinstance(value, Node) else f"the argument {keyword}"
            yield Proposal(rest, f"{node.name} without {keyword}", needs, 0.1)


def plainer_layouts(draft: Draft) -> Proposals:
    inputs = draft.program.inputs
    for base in bases_of(inputs):
        for position in base.positions:
            value, name = inputs[position], draft.program.placeholders[position].name
            plain = value.detach().clone(memory_format=torch.contiguous_format).requires_grad_(value.requires_grad)
            shares = len(base.positions) > 1
            if base.is_storage or not value.is_contiguous():
                needs = "inputs sharing memory" if shares else f"the strides of {input_names(draft.program)[position]}"
                yield Proposal(draft.with_input(position, plain), f"{name} contiguous", needs, 0.2)
            if base.is_storage and not value.is_contiguous() and is_compact(compact := value.detach().clone()):
                yield Proposal(draft.with_input(position, compact.requires_grad_(value.requires_grad)), f"{name} dense")
        if base.is_storage and (used := max(tensors.end_of(inputs[n]) for n in base.positions)) < len(base.values):
            trimmed = with_values(inputs, base, base.values[:used].clone())
            yield Proposal(draft.changing_program(inputs=trimmed), f"storage of {used}")


def plainer_dtypes(draft: Draft) -> Proposals:
    inputs = draft.program.inputs
    bases = bases_of(inputs)
    for dtype in dict.fromkeys(base.values.dtype for base in bases):
        plain = torch.float32 if dtype.is_floating_point or dtype.is_complex else torch.int64
        if dtype not in (plain, torch.bool) and not dtype.is_complex:
            changed = inputs
            for base in (base for base in bases if base.values.dtype is dtype):
                changed = with_values(changed, base, base.values.to(plain))
            needs = f"{dtype_name(dtype)} (it passes in {dtype_name(plain)})"
            yield Proposal(draft.changing_program(inputs=changed), f"no {dtype}", needs, 0.3)


def plainer_values(draft: Draft) -> Proposals:
    program = draft.program
    bases = bases_of(program.inputs)
    ranks = _ranks(draft)
    for n, (base, (_, simpler)) in enumerate(zip(bases, formulas.recognise([b.values for b in bases]), strict=True)):
        for formula in simpler:
            inputs = with_values(program.inputs, base, formula.values.to(base.values.device))
            changed = draft.changing_program(inputs=inputs)
            # Rounding can leave values as they were.
            if _ranks(changed)[n] < ranks[n]:
                needs = f"the values of {input_names(program)[base.positions[0]]}" if formula is simpler[-1] else ""
                name = program.placeholders[base.positions[0]].name
                yield Proposal(changed, f"{name}{list(base.values.shape)}: {formula.label}", needs, 0.5)


def _ranks(draft: Draft) -> list[int]:
    found = formulas.recognise([base.values for base in bases_of(draft.program.inputs)])
    return [formula.rank if formula else formulas.UNSIMPLIFIED for formula, _ in found]


def plainer_modes(draft: Draft) -> Proposals:
    """Propose dropping modes such as autocast and dynamic shapes: all at once first, as most faults need none."""
    plainest, steps = draft, 0
    while proposal := next(_one_mode_fewer(plainest), None):
        plainest, steps = proposal.case, steps + 1
    if steps > 1:
        yield Proposal(plainest, "no modes")
    yield from _one_mode_fewer(draft)


def _one_mode_fewer(draft: Draft) -> Proposals:
    program = draft.program
    needing = [n for n, value in enumerate(program.inputs) if getattr(value, "requires_grad", False)]
    all_at_once = [needing] if needing else []
    for positions in ([n] for n in needing) if draft.backward else all_at_once:
        inputs = [value.detach() if n in positions else value for n, value in enumerate(program.inputs)]
        if len(needing) > 1 or not draft.backward:
            names = [program.placeholders[n].name for n in positions]
            needs = "" if draft.backward else "inputs that require grad"
            yield Proposal(draft.changing_program(inputs=inputs), f"no gradients for {names}", needs, 0.4)
    if draft.backward and not draft.from_sum:
        yield Proposal(draft.changing(from_sum=True), "backward from a sum", "uneven gradients", 0.6)
    if not program.modes.grad:
        plain = [value.detach() if isinstance(value, torch.Tensor) else value for value in program.inputs]
        modes = dataclasses.replace(program.modes, grad=True)
        yield Proposal(draft.changing_program(modes=modes, inputs=plain), "without no_grad", "torch.no_grad()", 0.4)
    if any(program.modes.autocast):
        modes = dataclasses.replace(program.modes, autocast=(None,) * len(program.modes.autocast))
        yield Proposal(draft.changing_program(modes=modes), "no autocast", "autocast", 0.3)
    if any(map(provenance.varying_dims, program.placeholders)):
        static = draft.editing(lambda graph, _: provenance.forget_examples(graph))
        yield Proposal(static, "static shapes", "dynamic shapes", 0.1)


def fewer_settings(draft: Draft) -> Proposals:
    for name, value in draft.settings.items():
        # Without fallback_random, two random streams would pass for a bug.
        if not name.endswith("fallback_random") or not draft.program.draws:
            rest = {key: each for key, each in draft.settings.items() if key != name}
            yield Proposal(draft.changing(settings=rest), f"default {name}", settings.statement(name, repr(value)), 0.1)


def in_order(latest: Callable[[], Difference | None]) -> dict[str, Pass[Draft]]:
    """Return the passes by name: first those that make later trials cheaper, and last those that need no new kernel.

    `latest` returns how the best draft so far fails.
    """

    def around_the_error(draft: Draft) -> Proposals:
        if (difference := latest()) and (measured := difference.measurements):
            yield from shapes.around_element(draft, measured.shape, measured.largest_absolute.index)

    return {
        "nodes": _only_valid(fewer_nodes),
        "outputs": _only_valid(fewer_outputs),
        "bypasses": _only_valid(bypassed_nodes),
        "modes": _only_valid(plainer_modes),
        "settings": fewer_settings,
        "layouts": _only_valid(plainer_layouts),
        "dtypes": _only_valid(plainer_dtypes),
        "window": around_the_error,
        "shapes": shapes.smaller_shapes,
        "elements": shapes.other_elements,
        "arguments": _only_valid(fewer_arguments),
        "values": _only_valid(plainer_values),
    }
