"""Finds the few nodes of a graph that have a bug on their own, the stage where they get it, and the one to blame."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from torchverdict import policy
from torchverdict.candidates.recipes import Level, Recipe
from torchverdict.experiments.answers import Result, Symptom, Tried
from torchverdict.experiments.outlines import KernelOutline, outline_kernels
from torchverdict.experiments.trials import Trials
from torchverdict.graphs import narrowing
from torchverdict.graphs.narrowing import Names
from torchverdict.graphs.program import Kind, Program, facts_of, line_key
from torchverdict.operators.table import rule_named

_MOST_CULPRITS = 3
_MOST_BLAMED = 10
# Names the nodes of a program that the fault is believed to be in.
Suspects = Callable[[Program], set[str]]


@dataclass
class Piece:
    """A minimal failing program: no node can be removed from it, and it fails from `level` on."""

    program: Program
    level: Level
    failure: Tried
    # The kernels of the pass, forward or backward, that fails.
    kernels: list[KernelOutline]
    blamed: Node
    # The nodes that cure the bug when any one of them is left to eager mode.
    curing: list[Node]
    # What this piece's trials added to every recipe.
    shortcut: Recipe
    # What those trials counted as the bug.
    symptom: Symptom


class Search:
    """Narrows a failing program down to its minimal failing pieces."""

    def __init__(
        self,
        trials: Trials,
        progress: Callable[[str], None],
        suspects: Suspects,
        on_blame: Callable[[Node], None] = lambda _: None,
    ) -> None:
        self._trials, self._progress, self._suspects, self._on_blame = trials, progress, suspects, on_blame

    def only_piece(self, program: Program, is_minimal: bool) -> list[Piece]:
        """Narrow down a program that was cut out around one fault, if that fault is as large as the user's."""
        return [self._narrowed(program, is_minimal)] if self._trials.shows(program) else []

    def pieces(self, program: Program, thorough: bool) -> list[Piece]:
        """Return the minimal failing pieces of a program.

        Unless `thorough`, stop after the first piece of a large graph, although that piece may be harmless where it
        stands.
        """
        found: list[Piece] = []
        users_symptom = self._trials.symptom
        while len(found) < _MOST_CULPRITS:
            # The first piece has to account for the user's error. Further ones may be of any size.
            self._trials.symptom = users_symptom.of_any_size() if found else users_symptom
            rest = program.leaving_to_eager([piece.blamed for piece in found])
            if found and len(rest.units) > policy.SMALL_GRAPH and not self._trials.shows(rest):
                break
            # Drop the quick build, which would hide a further fault in vectorised code.
            self._trials.shortcut = Recipe()
            if (part := self.failing_part(rest, set() if found else self._suspects(rest))) is None:
                break
            piece = self._narrowed(part)
            if line_key(piece.blamed) in rest.left_to_eager:
                break
            found.append(piece)
            if not piece.curing or not (thorough or len(program.units) <= policy.SMALL_GRAPH):
                break
        self._trials.symptom = users_symptom.of_any_size()
        found = self._pieces_that_matter(program, found) if len(found) > 1 else found
        self._trials.symptom = users_symptom
        return found

    def _pieces_that_matter(self, program: Program, found: list[Piece]) -> list[Piece]:
        """Return the pieces that still make the program fail when the others are left to eager mode, or else all.

        A step can be wrong by itself, and yet move no result beyond its allowance.
        """
        self._trials.shortcut = Recipe()
        others = ([other.blamed for other in found if other is not piece] for piece in found)
        tried = self._trials.attempts((program.leaving_to_eager(nodes), Recipe()) for nodes in others)
        return [piece for piece, each in zip(found, tried, strict=True) if each.result is not Result.PASS] or found

    def _narrowed(self, part: Program, is_minimal: bool = False) -> Piece:
        level = self.first_failing_level(part)
        names, self._trials.saw_lesser_fault = part.names, False
        if len(names) > 1 and not is_minimal:
            self._progress(f"narrowing down {len(part.units)} operators")
            names = narrowing.minimise(names, self._first_failing(part, level))
        smallest = part.keeping(names)
        if self._trials.saw_lesser_fault:
            smallest = self._origin_in(smallest, level)
        failure = self._trials.attempt(smallest, Recipe(level))
        if not failure.fails:
            smallest, failure = part, self._trials.attempt(part, Recipe(level))
        is_backward = self._trials.symptom.phase == "backward"
        kernels = outline_kernels(smallest, self._trials.shortcut, is_backward)
        curing = self._curing(smallest, level)
        unused = [smallest.outputs[position] for position in smallest.unused]
        suspects = self._suspects(smallest)
        blamed = max(
            curing or smallest.units,
            key=lambda node: (node in unused, node.name in suspects, _does_own_work(node, kernels), node),
        )
        kernels = [kernel for kernel in kernels if kernel.is_backward == is_backward]
        self._on_blame(blamed)
        return Piece(smallest, level, failure, kernels, blamed, curing, self._trials.shortcut, self._trials.symptom)

    def _origin_in(self, piece: Program, level: Level) -> Program:
        """Return the part of a piece that is only slightly wrong, if the rest amplifies that into the user's error.

        The rest runs in eager mode for this test. If there is no such part, return the whole piece.
        """
        users_symptom = self._trials.symptom
        self._trials.symptom = users_symptom.of_any_size()
        names = narrowing.minimise(piece.names, self._first_failing(piece, level))
        self._trials.symptom = users_symptom
        carried = piece.leaving_to_eager([node for node in piece.units if node.name not in names])
        if names == piece.names or not self._trials.attempt(carried, Recipe(level)).fails:
            return piece
        self._trials.symptom = users_symptom.of_any_size()
        return piece.keeping(names)

    def failing_part(self, program: Program, suspects: set[str]) -> Program | None:
        self._trials.saw_lesser_fault = False
        part = self._search(program, suspects)
        if part is None and self._trials.saw_lesser_fault:
            # What enlarges the error lies outside this graph.
            self._trials.symptom = self._trials.symptom.of_any_size()
            return self._search(program, suspects)
        return part

    def _search(self, program: Program, suspects: set[str]) -> Program | None:
        """Return a part of the program that has the bug, or None. The cheapest guesses are tried first."""
        around = [each for each in narrowing.around(program.units, suspects) if len(each) < len(program.units)]
        if part := self._first_failing_part(program, around if len(program.units) > policy.SMALL_GRAPH else around[:1]):
            return part
        if len(program.units) > policy.SMALL_GRAPH:
            if part := self._first_failing_part(program, narrowing.unusual_parts(program.units)):
                return part
            # A trial that stops before kernels are generated needs no C++ compiler.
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
    """Return False if the node is a matmul or the like that stays a library call.

    Such a node runs eager mode's kernel, so it can show a fault but does not cause one.
    """
    in_library = any(kernel.is_library_call and _any_library_op(kernel.ops) for kernel in kernels)
    return not (in_library and _any_library_op(list(facts_of(node).ops)))


def _any_library_op(ops: list[str]) -> bool:
    return any(rule_named(op).precision_setting for op in ops)
