"""Finds the few nodes of a graph that have a bug on their own, the stage where they get it, and the one to blame."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from torchverdict.candidates.recipes import Level, Recipe
from torchverdict.experiments import narrowing
from torchverdict.experiments.answers import Result, Tried
from torchverdict.experiments.narrowing import Names
from torchverdict.experiments.program import Kind, Program, facts_of, line_key
from torchverdict.experiments.tracing import KernelOutline, outline_kernels
from torchverdict.experiments.trials import Trials
from torchverdict.operators.table import rule_named

# Up to here, a trial of the whole graph costs about as much as one of a part.
SMALL_GRAPH = 24
_MOST_CULPRITS = 3
_MOST_SUSPECTS = 3
_MOST_BLAMED = 10
Suspects = Callable[[Program], list[set[str]]]


@dataclass
class Piece:
    """A program from which no node can be taken, and that fails from `level` on."""

    program: Program
    level: Level
    failure: Tried
    # Of the phase that fails.
    kernels: list[KernelOutline]
    blamed: Node
    # The nodes whose move out of the graph cures it.
    curing: list[Node]
    # What its trials had added to their recipes.
    shortcut: Recipe


class Search:
    def __init__(self, trials: Trials, progress: Callable[[str], None]) -> None:
        self._trials, self._progress = trials, progress

    def pieces(self, program: Program, suspects: Suspects, thorough: bool) -> list[Piece]:
        """Unless `thorough`, stops at the first of a large graph, which may be harmless where it stands."""
        found: list[Piece] = []
        while len(found) < _MOST_CULPRITS:
            rest = program.leaving_to_eager([piece.blamed for piece in found])
            if found and len(rest.units) > SMALL_GRAPH and not self._trials.shows(rest):
                break
            if (piece := self._one_piece(rest, suspects)) is None:
                break
            if line_key(piece.blamed) in rest.left_to_eager:
                break
            found.append(piece)
            if not piece.curing or not (thorough or len(program.units) <= SMALL_GRAPH):
                break
        return self._that_matter(program, found) if len(found) > 1 else found

    def _that_matter(self, program: Program, found: list[Piece]) -> list[Piece]:
        """A step can be wrong by itself, and yet move no result beyond its allowance."""
        self._trials.shortcut = Recipe()
        others = ([other.blamed for other in found if other is not piece] for piece in found)
        tried = self._trials.attempts((program.leaving_to_eager(nodes), Recipe()) for nodes in others)
        return [piece for piece, each in zip(found, tried, strict=True) if each.result is not Result.PASS] or found

    def _one_piece(self, program: Program, suspects: Suspects) -> Piece | None:
        # The next fault may be one of vectorised code.
        self._trials.shortcut = Recipe()
        if (part := self.failing_part(program, suspects)) is None:
            return None
        level = self.first_failing_level(part)
        self._progress(f"narrowing down {len(part.units)} operators")
        smallest = part.keeping(narrowing.minimise(part.names, self._first_failing(part, level)))
        failure = self._trials.attempt(smallest, Recipe(level))
        if not failure.fails:
            smallest, failure = part, self._trials.attempt(part, Recipe(level))
        is_backward = self._trials.symptom.phase == "backward"
        kernels = outline_kernels(smallest, self._trials.shortcut, is_backward)
        curing = self._curing(smallest, level)
        blamed = max(curing or smallest.units, key=lambda node: (_does_own_work(node, kernels), node))
        kernels = [kernel for kernel in kernels if kernel.is_backward == is_backward]
        return Piece(smallest, level, failure, kernels, blamed, curing, self._trials.shortcut)

    def part_around(self, program: Program, seeds: set[str]) -> Program | None:
        return self._first_failing_part(program, narrowing.around(program.units, seeds))

    def failing_part(self, program: Program, suspects: Suspects) -> Program | None:
        """The cheapest guesses first. `suspects` gives the nodes of kernels that are wrong on their own inputs."""
        if len(program.units) > SMALL_GRAPH:
            if part := self._first_failing_part(program, narrowing.unusual_parts(program.units)):
                return part
            for seeds in suspects(program)[:_MOST_SUSPECTS]:
                if part := self.part_around(program, seeds):
                    return part
            # Before kernels, a trial needs no C++ compiler.
            level = Level.PASSES if Level.PASSES in program.origin.candidate.stops else Level.KERNELS
            self._progress(f"halving a graph of {len(program.units)} operators")
            names = narrowing.halve(program.names, self._first_failing(program, level))
            if names != program.names:
                return program.keeping(names)
        return program if program.units and self._trials.shows(program) else None

    def _first_failing_part(self, program: Program, candidates: list[Names]) -> Program | None:
        # One at a time: each is larger than the last, and would take the processor from it.
        parts = map(program.keeping, candidates)
        return next((part for part in parts if self._trials.shows(part)), None)

    def _first_failing(self, program: Program, level: Level) -> narrowing.FirstFailing:
        def first_failing(candidates: list[Names]) -> Names | None:
            tried = self._trials.attempts((program.keeping(names), Recipe(level)) for names in candidates)
            return next((names for names, each in zip(candidates, tried, strict=True) if each.fails), None)

        return first_failing

    def first_failing_level(self, program: Program) -> Level:
        levels = program.origin.candidate.stops
        tried = self._trials.attempts((program, Recipe(level)) for level in levels)
        return next((level for level, each in zip(levels, tried, strict=True) if each.fails), Level.KERNELS)

    def _curing(self, program: Program, level: Level) -> list[Node]:
        if len(program.units) == 1:
            return program.units
        nodes = [node for node in program.units if facts_of(node).kind is not Kind.NUMBER][-_MOST_BLAMED:]
        tried = self._trials.attempts((program.leaving_to_eager([node]), Recipe(level)) for node in nodes)
        return [node for node, each in zip(nodes, tried, strict=True) if each.result is Result.PASS]


def _does_own_work(node: Node, kernels: list[KernelOutline]) -> bool:
    """A matmul that stays a library call runs eager mode's kernel. It shows a fault rather than makes it."""
    in_library = any(kernel.is_library_call and _any_library_op(kernel.ops) for kernel in kernels)
    return not (in_library and _any_library_op(list(facts_of(node).ops)))


def _any_library_op(ops: list[str]) -> bool:
    return any(rule_named(op).precision_setting for op in ops)
