"""Names the suspect of a bug, in the same run that found it."""

import dataclasses
import functools
import itertools
from collections import Counter

import torch

from torchverdict import policy, sentences
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.compat import probes
from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import devices, settings
from torchverdict.graphs import narrowing
from torchverdict.graphs.capture import graph_runs
from torchverdict.graphs.cotangents import ready_to_cut
from torchverdict.graphs.program import Program
from torchverdict.locating.decompositions import among_decompositions
from torchverdict.locating.kernels import among_kernels
from torchverdict.locating.near_ties import node_that_flips
from torchverdict.locating.other_faults import NotSearched, other_faults
from torchverdict.locating.passes import among_passes
from torchverdict.locating.question import Question
from torchverdict.locating.search_result import FaultyStep, SearchResult, unless_it_fails
from torchverdict.reasons import Detail, Fault
from torchverdict.results import Culprit, Finding, Misfit, Sign
from torchverdict.tape import free_memory
from torchverdict.user_code import excerpt_at
from torchverdict.verdict import Verdict

_MOST_ROWS = 500
_REWRITES = {among_passes: "graph passes", among_decompositions: "decompositions"}
# Bytes needed for each byte of the call's tensors, which may have 16 bits. Two evaluations in float64 are alive at a
# time, beside a copy.
_BYTES_PER_TAPE_BYTE = 8


def locate(finding: Finding, outcome: Outcome, check: CheckedCall, programs: list[Program]) -> list[Program]:
    """Set the finding's suspect, and return subgraphs around it. `programs` are the call's runs of Dynamo's graphs."""
    signs = {each.sign for each in finding.differences if each.verdict is Verdict.BUG}
    # With advice, the fault is known to be a custom operator's.
    if signs.isdisjoint((Sign.VALUES, Sign.FORM, Sign.SHARING)) or outcome.advice or devices.failure():
        return []
    question = Question.of(finding)
    with CompiledTwin(check.snapshot, check.untracked).isolated():
        found = among_kernels(outcome.kernels, question.is_backward, programs, check.snapshot)
        can_evaluate = _can_evaluate(check)
        if found.faulty and found.faulty.may_follow_from_pass and found.faulty.program and can_evaluate:
            earlier = unless_it_fails(functools.partial(among_passes, found.faulty.program, question))
            found = earlier if earlier and earlier.faulty else found
        for program, search in itertools.product(_first_runs(programs), _REWRITES):
            if found.faulty is None and program.origin.candidate.has_kernels:
                more = unless_it_fails(functools.partial(search, program, question)) if can_evaluate else None
                more = more or SearchResult([Misfit("Dynamo's", _REWRITES[search], [], None, None)])
                found = SearchResult(found.misfits + more.misfits, more.faulty)
        finding.misfits = found.misfits[-_MOST_ROWS:]
        if found.faulty is None:
            return []
        _record_suspect(found.faulty, finding, programs)
        return unless_it_fails(functools.partial(_parts_around, found.faulty, question.is_backward)) or []


def locate_others(finding: Finding, check: CheckedCall, programs: list[Program]) -> list[tuple[Finding, list[Program]]]:
    """Return a finding for each faulty step of a call other than its suspect, with the subgraphs around that step."""
    assert finding.suspect is not None and finding.suspect.graph_run is not None
    if not _can_evaluate(check):
        raise NotSearched("its graph passes cannot be evaluated, for lack of memory or of a hook in this torch")
    found, is_backward = [], finding.phase == "backward"
    with CompiledTwin(check.snapshot, check.untracked).isolated():
        for program in _first_runs(programs):
            wrong = finding.suspect.nodes if program.origin is programs[finding.suspect.graph_run].origin else []
            for faulty in other_faults(program, wrong, is_backward, check.snapshot):
                other = dataclasses.replace(finding, misfits=[], case=None, no_case=None)
                _record_suspect(faulty, other, programs)
                place = dataclasses.asdict(other.source) if other.source else None
                other.reasons = [Fault.BESIDE_KNOWN(region=other.region, ops=other.ops, source=place)]
                other.summary = sentences.say(*other.reasons)
                found.append((other, unless_it_fails(functools.partial(_parts_around, faulty, is_backward)) or []))
    return found


def locate_flips(finding: Finding, check: CheckedCall) -> None:
    """Add to a harmless finding the step whose near-ties make its difference so large, if there is one."""
    measured = next(filter(None, (each.measurements for each in finding.differences)), None)
    is_stock = all(settings.is_stock_backend(graph.candidate.name) for graph in check.graphs)
    if not (measured and measured.typical_size and is_stock and _has_room(check)):
        return
    error = min(1.0, max(measured.eager_error.rms, measured.compiled_error.rms) / measured.typical_size)
    programs = unless_it_fails(functools.partial(graph_runs, check, None, may_trace=False)) or []
    with CompiledTwin(check.snapshot, check.untracked).isolated():
        nodes = (unless_it_fails(functools.partial(node_that_flips, each, error)) for each in programs)
        node = next(filter(None, nodes), None)
    if node:
        source = provenance.source_of(node, finding.called_from)
        place = {"file": source.file, "line": source.line} if source else None
        finding.reasons.append(Detail.FLIPS(op=provenance.name_of(node), source=place))


def _can_evaluate(check: CheckedCall) -> bool:
    return _has_room(check) and not (probes.missing("named_passes") or probes.missing("lowering"))


def _has_room(check: CheckedCall) -> bool:
    sizes: Counter[torch.device] = Counter()
    for storage in check.tape.storages:
        sizes[storage.device] += storage.size_in_bytes
    return not any(free_memory.shortage(size * _BYTES_PER_TAPE_BYTE, device) for device, size in sizes.items())


def _first_runs(programs: list[Program]) -> list[Program]:
    return [each for n, each in enumerate(programs) if all(each.origin is not other.origin for other in programs[:n])]


def _record_suspect(faulty: FaultyStep, finding: Finding, programs: list[Program]) -> None:
    suspect = finding.suspect = Culprit.of(faulty.stage, *faulty.reasons, ops=faulty.ops, generated_code=faulty.code)
    finding.stage, finding.ops, finding.cause = suspect.stage, suspect.ops, suspect.cause
    own = faulty.program.nodes_behind(faulty.nodes) if faulty.program else []
    if faulty.program:
        suspect.graph_run, suspect.nodes = programs.index(faulty.program), [node.name for node in own]
    placed = next((node for node in faulty.nodes if provenance.frames_of(node)), next(iter(own or faulty.nodes), None))
    if placed and faulty.is_placed:
        finding.source = suspect.source = provenance.source_of(placed, finding.called_from) or finding.source
        finding.excerpt = excerpt_at(suspect.source)
        suspect.source_text = finding.excerpt.line_of(suspect.source) if finding.excerpt and suspect.source else ""
    if finding.misfits:
        finding.misfits[-1].source = suspect.source or finding.misfits[-1].source
        finding.misfits[-1].ops = finding.misfits[-1].ops or suspect.ops


def _parts_around(faulty: FaultyStep, is_backward: bool) -> list[Program]:
    """Cut out the faulty nodes by themselves, and again with their neighbours, which the fault may need."""
    if (program := faulty.program) is None or not (own := program.nodes_behind(faulty.nodes)):
        return []
    whole = ready_to_cut(program, is_backward)
    alone, *wider = narrowing.around(whole.units, {node.name for node in own})
    small = [names for names in wider[:2] if len(names) <= policy.SMALL_GRAPH]
    return [whole.keeping(names) for names in (alone, *small[-1:])]
