"""The result of the search for a faulty step."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch.fx import Node

from torchverdict.graphs.program import Program
from torchverdict.reasons import Reason
from torchverdict.results import Misfit

Value = TypeVar("Value")


@dataclass
class FaultyStep:
    """A kernel, pass or decomposition that is wrong."""

    stage: str | None
    reasons: list[Reason]
    # The nodes that it got wrong, in Dynamo's graph or in one of Inductor's. The first gives the source line.
    nodes: list[Node]
    ops: list[str]
    # The run of Dynamo's graph that they belong to, if it is known.
    program: Program | None = None
    code: str = ""
    # False for a fused kernel in which the fault could be on any of several lines.
    is_placed: bool = True
    # True for a kernel that writes in place, since a pass may have made it overwrite what it has yet to read.
    may_follow_from_pass: bool = False


@dataclass
class SearchResult:
    """The misfit of each step that was examined, and the faulty step if one was found."""

    misfits: list[Misfit] = field(default_factory=list)
    faulty: FaultyStep | None = None


def unless_it_fails(work: Callable[[], Value]) -> Value | None:
    try:
        return work()
    except Exception:  # a wrong graph may raise anything, and `analyze` then has to search
        if os.environ.get("TORCHVERDICT_DEBUG") == "2":
            raise
        return None
