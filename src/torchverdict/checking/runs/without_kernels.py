"""Runs the compiler's last graphs in eager mode, with the random numbers of the real call, to get their tape."""

from typing import Any

import torch
from torch.fx import Interpreter, Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import taps
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.compat.runtime import devices, dispatch
from torchverdict.judge.kernels.draws import GraphDraws
from torchverdict.judge.kernels.plan import plan_of
from torchverdict.tape.recorder import Recorder


class WithoutKernels(taps.Sink):
    """A sink that interprets each graph operator by operator, in place of running its kernels."""

    def __init__(self, recorder: Recorder, draws: list[list[GraphDraws]]) -> None:
        """Prepare to run graphs. `draws` has the random draws of each forward graph that is to run, in order."""
        self._recorder, self._coming = recorder, iter(draws)
        # A backward graph may draw a forward graph's numbers again.
        self._by_seed = {draw.seed: draw for run in draws for graph in run for draw in graph.draws if draw.seed}
        self.met_unknown_graph = False

    def run_unseen(self, loaded: taps.Loaded, inputs: list[Any]) -> Any:
        self.met_unknown_graph = True
        raise taps.CannotRun("its last graph is not known")

    def run(self, graph: Lowered, inputs: list[Any]) -> Any:
        plan, recorder, by_seed = plan_of(graph), self._recorder, self._by_seed
        drawn = [] if graph.is_backward else next(self._coming, [])
        seeds = {name: value for each in drawn for name, value in each.seeds.items()}
        by_name = {draw.node.name: (draw, each.device) for each in drawn for draw in each.draws}
        seed_nodes = {site.node: site.seed for site in plan.draws if site.seed}
        steps = recorder.tape.steps

        class Noting(Interpreter):
            def __init__(self, module: torch.fx.GraphModule) -> None:
                super().__init__(module)
                self._seeds: dict[Node, int] = {}

            def run_node(self, n: Node) -> Any:
                draw, device = by_name.get(n.name) or (by_seed.get(self._seeds.get(seed_nodes.get(n, n), 0)), None)
                if n.name in seeds:
                    return recorder.drawn(seeds[n.name])
                if draw and draw.values is not None:
                    return recorder.drawn(draw.values, may_be_unrounded=draw.seed is not None).clone()
                if draw and draw.state is not None and device:
                    devices.default_generator(device).set_state(draw.state)
                first, result = len(steps), graph.constants[n] if n in graph.constants else super().run_node(n)
                if isinstance(result, torch.Tensor) and (n.op == "get_attr" or n in graph.constants):
                    recorder.built_in(result)
                if provenance.is_loop_in_place(n):
                    result = self.fetch_args_kwargs_from_env(n)[0][0]
                for step in steps[first:]:
                    step.may_skip_rounding = n not in plan.layout.always_rounded
                if n in seed_nodes.values() and result.numel() == 1:
                    with dispatch.without_modes():
                        self._seeds[n] = int(result)
                return result

        outputs = taps.interpreted(graph.module, Noting)(inputs)
        for each in drawn:
            devices.default_generator(each.device).set_state(each.end)
        return outputs
