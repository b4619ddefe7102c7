"""Ways to build a graph other than the user's own. Plain data, so that they can pass between processes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

INDUCTOR = "torch._inductor.config."
AOT = "torch._functorch.config."
DYNAMO = "torch._dynamo.config."


class Level(IntEnum):
    """The stage at which compilation stops. Below KERNELS, eager mode's kernels run the graph as it stands there."""

    DYNAMO = 0
    AOT = 1
    DECOMPOSED = 2
    PASSES = 3
    KERNELS = 4

    @property
    def term(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Recipe:
    """One way to build a graph: where to stop, which settings to change, and which passes and lowerings to skip."""

    level: Level = Level.KERNELS
    # Full names, such as torch._inductor.config.pattern_matcher, and their values.
    settings: tuple[tuple[str, Any], ...] = ()
    # Graph passes and patterns to leave out.
    skipped: frozenset[str] = frozenset()
    # Operators, such as aten.erf, to be run by eager mode's kernel inside the graph.
    fallbacks: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return hash((self.level, repr(self.settings), self.skipped, self.fallbacks))

    def __or__(self, other: Recipe) -> Recipe:
        return Recipe(
            min(self.level, other.level),
            self.settings + other.settings,
            self.skipped | other.skipped,
            self.fallbacks | other.fallbacks,
        )

    def at(self, level: Level) -> Recipe:
        return dataclasses.replace(self, level=level)


@dataclass(frozen=True)
class Variant:
    """How to run a compiled function again. Without a recipe, each graph is built as it was the first time."""

    eager_random: bool = False
    # Build each kernel separately, so that every buffer reaches a tap.
    tapped: bool = False
    recipe: Recipe | None = None
    # Compile again instead of reusing the program's own build, about whose kernels nothing is known.
    anew: bool = False


@dataclass
class Conversion:
    """A change that makes one call work on converted copies of its operands."""

    # The tensor method that makes the copies, and the operands' positions or keywords. A method's `self` is at 0.
    method: str
    operands: list[Any]
    is_method: bool
    # For a cast, the operands' original dtype, and the one that the result is cast back to.
    dtype: str | None = None
    result: str | None = None
