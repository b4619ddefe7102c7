"""Has eager mode run the compiler's last graphs, and notes on the tape which roundings their kernels may skip."""

from typing import Any

from torch.fx import Interpreter, Node

from torchverdict.compat import taps
from torchverdict.compat.lowered import Lowered
from torchverdict.judge.kernels.layout import layout_of
from torchverdict.tape.model import Tape


class WithoutKernels(taps.Sink):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.met_unknown_graph = False

    def run_unseen(self, loaded: taps.Loaded, inputs: list[Any]) -> Any:
        self.met_unknown_graph = True
        raise taps.CannotRun("its last graph is not known")

    def run(self, graph: Lowered, inputs: list[Any]) -> Any:
        steps, always_rounded = self._tape.steps, layout_of(graph).always_rounded

        class Noting(Interpreter):
            def run_node(self, n: Node) -> Any:
                first, result = len(steps), super().run_node(n)
                for step in steps[first:]:
                    step.may_skip_rounding = n not in always_rounded
                return result

        return taps.interpreted(graph.module, Noting)(inputs)
