"""A correct program, and the faults that must be caught in it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

# Each program multiplies by this once, and a planted fault changes it. Nothing else uses this number.
GAIN = 0.83

Step = Callable[[], object]


class Place(str, Enum):
    """Where a fault is planted."""

    GRAPH = "graph"
    KERNEL = "kernel"
    BACKWARD_GRAPH = "backward graph"
    BACKWARD_KERNEL = "backward kernel"

    @property
    def is_backward(self) -> bool:
        return self in (Place.BACKWARD_GRAPH, Place.BACKWARD_KERNEL)

    @property
    def is_graph(self) -> bool:
        return self in (Place.GRAPH, Place.BACKWARD_GRAPH)


@dataclass
class Case:
    """A correct program, and the size of fault that must be caught at each place in it."""

    name: str
    # Makes its tensors on the default device, and returns what calls the compiled code. It may change torch's flags.
    build: Callable[[], Step]
    # For each place, the relative error that must be judged a bug. It is ten times the smallest that usually is.
    required: dict[Place, float]
