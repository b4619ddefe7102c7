"""Compares what a CUDA graph's replay gave with what its kernels give when a twin launches them one by one."""

import math
from collections.abc import Callable

import torch
from torch.fx import Node

from torchverdict import policy
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.kernels import estimates
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.judge.kernels.plan import plan_of
from torchverdict.judge.pairs import Pair, as_real, same_bits
from torchverdict.operators.rule import PRODUCTS
from torchverdict.reasons import Fault

Named = dict[str, torch.Tensor]
# cuBLAS picks its algorithm by the operands' alignment, up to this many bytes, and a replay gets aligned copies.
_ALIGNMENT = 256


def judge_replay(twin: CompiledTwin, own: Named, pairs: list[Pair], again: Callable[[], Named]) -> None:
    """Add a fault or a doubt to the twin's findings, unless its `own` results stand for the replay's in the pairs."""
    findings = twin.judge.findings
    replayed = {pair.name: pair.compiled for pair in pairs if pair.ref}
    if findings.fault:
        return
    if any(name not in own or own[name].shape != each.shape for name, each in replayed.items()):
        findings.unseen = "other_bits"
        return
    apart = [name for name, each in replayed.items() if not (same_bits(each, own[name]) or _is_near(each, own[name]))]
    if not apart:
        return
    second = again()
    spreads = {name: _gap(own[name], second[name]) for name in apart if name in second}
    if all(_gap(replayed[name], own[name]) < policy.REPLAY_SPREADS * spreads.get(name, 0.0) for name in apart):
        return
    if len(spreads) < len(apart) or any(spreads.values()) or _may_vary(twin):
        findings.unseen = "other_bits"
        return
    name = apart[0]
    findings.fault = Fault.REPLAY(outside=int((replayed[name] != own[name]).count_nonzero()), total=own[name].numel())


def _is_near(replayed: torch.Tensor, own: torch.Tensor) -> bool:
    """Tell whether two results differ by no more than reordering one sum explains."""
    slack = estimates.slack_for(policy.LONGEST_CHAIN, own.dtype) if own.is_floating_point() else None
    return slack is not None and estimates.rounds_alike(replayed, own, slack)


def _gap(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = as_real(first).double().flatten(), as_real(second).double().flatten()
    return gap_norm(first, second) if torch.equal(first.isfinite(), second.isfinite()) else math.inf


def _may_vary(twin: CompiledTwin) -> bool:
    """Tell whether the same kernels may give other bits from the same inputs, although two runs have agreed."""
    graphs = [each for judge in twin.judges for each in judge.runs if isinstance(each, Lowered)]
    has_atomics = any("tl.atomic_" in graph.source for graph in graphs)
    calls = [node for graph in graphs for node in plan_of(graph).layout.library_calls]
    reached = (each.before for each in twin.snapshot.tensors.values() if each.copy)
    is_shifted = any(each.storage_offset() * each.element_size() % _ALIGNMENT for each in reached)
    return has_atomics or not all(map(_is_deterministic, calls)) or (is_shifted and bool(calls))


def _is_deterministic(call: Node) -> bool:
    """Tell whether a library call gives the same bits in every run.

    PyTorch documents that for matmuls. Forward convolutions and attention use no atomics either.
    """
    rule = rule_at(call)
    return rule.is_seed or ((rule.kind in PRODUCTS or bool(rule.plain)) and not rule.is_backward)
