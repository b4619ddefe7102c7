"""What the experiments hand back to `analyze`. Imports no torch."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from torchverdict.candidates.recipes import Conversion
from torchverdict.results import Analysis, Source, Timing

Choice = TypeVar("Choice")


@dataclass
class Curve:
    """The losses of one run of the program, one for each backward pass."""

    losses: list[float] = field(default_factory=list)
    # The relative spacing of the loss's dtype.
    resolution: float = 0.0
    weights_nudged: int = 0


class RemedyKind(str, Enum):
    """The kinds of remedy. The comment on each says which fields of `Remedy` it uses."""

    # Assign `settings`.
    SETTINGS = "settings"
    # Run eager mode's kernel for the operator `name`, inside the graph.
    FALLBACK = "fallback"
    # Leave to eager mode the expression at `source` that is called one of `words`.
    EXPRESSION = "expression"
    # Apply `conversion` to the call at `source` that is called `words[0]`.
    CONVERSION = "conversion"
    # Do not compile the submodule `name`.
    MODULE = "module"
    # Do not compile the function around `source`.
    FUNCTION = "function"
    # Declare that the custom operator `name` writes to the arguments `words`.
    DECLARATION = "declaration"


@dataclass
class Remedy:
    """A change that cured a small trial, or is likely to. It becomes a workaround once a rerun has verified it."""

    kind: RemedyKind
    settings: dict[str, str] = field(default_factory=dict)
    name: str = ""
    source: Source | None = None
    words: list[str] = field(default_factory=list)
    # The remedy also slows down much unrelated code.
    is_broad: bool = False
    conversion: Conversion | None = None


@dataclass
class Diagnosis:
    """The analysis of one finding, with what the search for a workaround needs."""

    analysis: Analysis
    # The remedies for each culprit, the narrowest first.
    remedies: list[list[Remedy]] = field(default_factory=list)
    # Where the user's functions that the call runs are defined, the most deeply nested first.
    functions: list[Source] = field(default_factory=list)
    timing: Timing | None = None
    # A compile cache is blamed. That says little unless the program started with empty caches.
    blames_a_cache: bool = False
    # False if the bug does not show in reruns, where any patch would seem to cure it.
    needs_patch: bool = True
    # It comes from the saved case, so it is not yet known whether a rerun of the program has the bug.
    is_from_case: bool = False
    # The part of the case that had the bug, if the whole was not run.
    part: int | None = None
    # Where there is no remedy, the calls that might be left to eager mode, the likeliest first.
    guesses: list[Remedy] = field(default_factory=list)


def narrowest_first(choices: Iterable[Iterable[Choice]]) -> list[list[Choice]]:
    """Return the ways to pick one choice for each culprit that has any, with the early choices first."""
    ranked = [each for each in (list(enumerate(own)) for own in choices) if each]
    combinations = sorted(itertools.product(*ranked), key=lambda each: sum(rank for rank, _ in each))
    return [[choice for _, choice in each] for each in combinations if each]
