"""Turns a call that has a bug into a case that can be saved."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.candidates.recipes import INDUCTOR
from torchverdict.cases import graph_data
from torchverdict.cases.manifest import NotInACase, Outline, SavedRun, line_to_save
from torchverdict.checking import failures
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import devices, settings, tensors
from torchverdict.graphs.capture import graph_runs
from torchverdict.graphs.program import Program
from torchverdict.locating.locate import locate, locate_others
from torchverdict.locating.other_faults import NotSearched
from torchverdict.reasons import Detail, Fault
from torchverdict.results import Excerpt, Finding, Report, Source
from torchverdict.rundir import codec, directory
from torchverdict.rundir.directory import RunDirectory
from torchverdict.rundir.inputs import InputStore
from torchverdict.tape import free_memory
from torchverdict.user_code import describe_error


@dataclass
class Case:
    """A case in memory: its outline, and each tensor with whether it requires grad."""

    outline: Outline
    tensors: dict[str, tuple[torch.Tensor, bool]]

    def save(self, out: RunDirectory, report: Report, finding: Finding) -> None:
        finding.case = InputStore(out).save(report, self.tensors, {}, {}, case=codec.plain(self.outline))
        finding.no_case = None if finding.case else "the folder has no room for its tensors"


def located_case(finding: Finding, outcome: Outcome, check: CheckedCall, real_pass: BackwardPass | None) -> Case:
    """Set the finding's suspect, if one can be found, and return its case. Raise NotInACase if there is none."""
    programs: list[Program] = []
    try:
        programs = _programs_of(check, real_pass, finding)
    finally:
        # A faulty kernel can be named even if the graphs could not be captured.
        parts = locate(finding, outcome, check, programs)
    return _case_of(programs, parts, finding)


def other_cases(
    finding: Finding, check: CheckedCall, real_pass: BackwardPass | None
) -> list[tuple[Finding, Case | None]]:
    """Return the call's bugs other than the finding's, each with a case that holds only its own operators.

    Raise NotInACase or NotSearched, with the reason, if they cannot be looked for.
    """
    if not (finding.suspect and finding.suspect.nodes):
        raise NotInACase("its own operators are not known")
    found: list[tuple[Finding, Case | None]] = []
    for other, parts in locate_others(finding, check, _programs_of(check, real_pass, finding)):
        try:
            found.append((other, _case_of([], parts, other)))
        except NotInACase:
            other.no_case = "it could not be cut apart from the known bug"
            found.append((other, None))
    return found


def why_no_case(error: Exception) -> str:
    """Say why a case could not be made. A failure of torchverdict's own is raised again under TORCHVERDICT_DEBUG."""
    if isinstance(error, NotInACase | NotSearched):
        return str(error)
    if os.environ.get("TORCHVERDICT_DEBUG") and not failures.is_out_of_memory(error):
        raise error
    return f"torchverdict failed with {describe_error(error)}"


def _programs_of(check: CheckedCall, real_pass: BackwardPass | None, finding: Finding) -> list[Program]:
    """List the call's graph runs, with copies of their inputs. Raise NotInACase, with the reason, if it cannot."""
    if not all(settings.is_stock_backend(graph.candidate.name) for graph in check.graphs) or not check.graphs:
        raise NotInACase("it has a custom backend, or was compiled before the watching began")
    if any(each.is_a(Detail.SECOND_PASS, Fault.IGNORED_CACHE) for each in finding.reasons):
        raise NotInACase("no single run of a graph has this bug")
    if devices.failure():
        raise NotInACase("the device had failed")
    reached = [each.live for each in check.snapshot.tensors.values()]
    size = _size(reached)
    if any(free_memory.shortage(size, device) for device in {each.device for each in reached}):
        raise NotInACase("there was no memory for a copy of its tensors")
    unbuilt = [Program.of(graph, graph.failed_on) for graph in check.graphs if graph.failed_on is not None]
    return unbuilt or graph_runs(check, real_pass, may_trace=False)


def _case_of(programs: list[Program], parts: list[Program], finding: Finding) -> Case:
    """Build a case from the programs and parts that fit. Raise NotInACase, with the reason, if none can be saved.

    `parts` are subgraphs around the finding's suspect, smallest first.
    """
    parts = [each for n, each in enumerate(parts, 1) if _fits_size_limit(parts[:n])]
    whole = [each.with_numbers_inside() for each in programs] if _fits_size_limit([*programs, *parts]) else []
    case = Case(
        Outline(finding.phase, [], _savable_settings(settings.named_changes()), torch.get_num_threads(), {}), {}
    )
    why = "its graphs are tied to particular tensors, as an optimizer's are"
    if programs and not whole:
        why = "its tensors are too large, and no part that fits is known to have the bug"
    for number, program in enumerate([*whole, *parts]):
        try:
            (case.outline.runs if number < len(whole) else case.outline.parts).append(_add(case, program, number))
        except NotInACase as lacking:
            why = f"a case cannot hold {lacking}"
    if not (case.outline.runs or case.outline.parts):
        raise NotInACase(why)
    # A patch may have to change these lines too.
    _add_lines(case, [finding.compiled_at, finding.called_from])
    return case


def _fits_size_limit(programs: list[Program]) -> bool:
    values = [value for each in programs for value in (*each.inputs, *each.cotangents.values())]
    return _size(values) <= directory.MOST_TENSOR_BYTES // 2


def _size(values: list[Any]) -> int:
    dense = (each for each in values if isinstance(each, torch.Tensor) and tensors.is_dense(each))
    return sum({tensors.storage_key(each): each.untyped_storage().nbytes() for each in dense}.values())


def _savable_settings(changed: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a case may hold.

    If the bug needs one of the others, the case passes, and the user's program is run instead.
    """
    return {name: value for name, value in changed.items() if settings.is_plain_choice(name, value)}


def _add(case: Case, program: Program, number: int) -> SavedRun:
    """Put the program's tensors and lines in the case, and return its graph."""
    if not all(isinstance(each, torch.Tensor) and tensors.is_dense(each) for each in program.inputs):
        raise NotInACase("an input that is no ordinary tensor")
    origin, nodes = program.origin, graph_data.nodes_of(program.module)
    options = {INDUCTOR + name: value for name, value in origin.settings.items() if origin.candidate.has_kernels}
    options = _savable_settings({name: value for name, value in options.items() if value != settings.default_of(name)})
    names = [f"{number}.{node.name}" for node in program.placeholders]
    varying = list(map(provenance.varying_dims, program.placeholders))
    casting = zip(devices.kinds(), program.modes.autocast, strict=True)
    autocast = {device: str(dtype).removeprefix("torch.") for device, dtype in casting if dtype}
    run = SavedRun(nodes, names, varying, program.unused, program.modes.grad, autocast, origin.candidate.name, options)
    cotangent_names = {n: f"{number}.cotangent.{n}" for n in program.cotangents}
    run.cotangents = [cotangent_names.get(n) for n in range(len(program.outputs)) if n not in run.unused]
    case.tensors |= {cotangent_names[n]: (each, False) for n, each in program.cotangents.items()}
    case.tensors |= {
        name: (each.detach(), each.requires_grad) for name, each in zip(names, program.inputs, strict=True)
    }
    _add_lines(case, map(provenance.source_of, program.module.graph.nodes))
    return run


def _add_lines(case: Case, sources: Iterable[Source | None]) -> None:
    for source in dict.fromkeys(filter(None, sources)):
        for number in range(source.line - Excerpt.LINES_AROUND, source.line + Excerpt.LINES_AROUND + 1):
            if (text := line_to_save(source.file, number)) is not None:
                case.outline.lines.setdefault(source.file, {})[str(number)] = text
