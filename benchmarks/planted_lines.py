"""Plants faults at random in a pass or a lowering of a 12-layer model, and counts those that get their exact line.

Only the check runs, with no `analyze`. A fault in a pass changes one node of one layer, and one in a lowering every use
of one operator. Exits with 1 if fewer than 19 of 20 get their line.
"""

import argparse
import contextlib
import random
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V

import torchverdict
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import faults

aten = torch.ops.aten
LAYERS, WIDTH, TARGET = 12, 32, 0.95
HOOKS = ("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass")
UNARY = (aten.tanh, aten.sigmoid, aten.erf, aten.rsqrt, aten.exp, aten.log1p, aten.sin, aten.sqrt, aten.abs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3)
        q, k, v = self.qkv(x * scale).chunk(3, -1)
        scores = torch.tanh(q @ k.T * 0.3)
        weights = scores.softmax(-1)
        x = x + weights @ v
        hidden = F.gelu(self.up(x))
        size = hidden.abs()
        damped = torch.log1p(size)
        wave = torch.sin(hidden * 1.5)
        gate = torch.sigmoid(damped - wave)
        spread = torch.sqrt(gate + 0.5)
        return x + self.down(hidden * gate / spread)


class Fault(CustomGraphPass):
    """Notes the place of the first node that it gets wrong."""

    def __init__(self, draw, is_backward):
        self.draw, self.is_backward, self.source = draw, is_backward, None
        self.layer, self.position = str(draw.randrange(LAYERS)), draw.random()
        self.factor = 1 + draw.choice((0.5, 0.05, 0.01))
        self.how = draw.choice(("scaled", "dropped", "negated"))

    def is_in_phase(self, node):
        return ("fwd_nn_module_stack" in node.meta) == self.is_backward

    def __call__(self, graph):
        own = [node for node in graph.nodes if (provenance.module_of(node) or "").split(".")[0] == self.layer]
        pointwise = [node for node in own if torch.Tag.pointwise in getattr(node.target, "tags", ())]
        nodes = [node for node in pointwise if self.is_in_phase(node) and provenance.works_on_floats(node)]
        if not nodes:
            return
        node = nodes[int(self.position * len(nodes))]
        self.source, first = provenance.source_of(node), node.all_input_nodes[0]
        if (
            self.how == "dropped"
            and first.meta["val"].shape == node.meta["val"].shape
            and node.target is not aten.clone.default
        ):
            node.replace_all_uses_with(first)
            graph.erase_node(node)
            return
        with graph.inserting_after(node):
            wrong = graph.call_function(aten.mul.Tensor, (node, self.factor if self.how == "scaled" else -1.0))
        wrong.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(wrong, lambda user: user is not wrong)

    def uuid(self):
        return None

    def __deepcopy__(self, _):
        return self

    @contextlib.contextmanager
    def in_pass(self):
        hook = self.draw.choice(HOOKS)
        with config.patch({hook: self}):
            yield f"{hook}, {self.how}"

    @contextlib.contextmanager
    def in_lowering(self):
        op = self.draw.choice(UNARY).default
        right = lowering.lowerings[op]

        def wrong(value):
            self.source = self.source or provenance.source_of(V.graph.current_node)
            return lowering.lowerings[aten.mul.Tensor](right(value), self.factor)

        with mock.patch.dict(lowering.lowerings, {op: wrong}):
            yield f"lowering of {op}"


def gets_its_line(seed):
    draw = random.Random(seed)
    in_pass = seed % 2 == 0
    fault, dtype = Fault(draw, in_pass and draw.random() < 0.3), draw.choice((torch.float32, torch.bfloat16))
    torch.manual_seed(seed)
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).to(dtype).requires_grad_(fault.is_backward)
    faults.compile_from_scratch()
    with fault.in_pass() if in_pass else fault.in_lowering() as what:
        report = torchverdict.check(model, (torch.randn(16, WIDTH, dtype=dtype),))
    found = next((each.suspect.source for each in report.findings if each.suspect), None)
    is_right = found is not None and found == fault.source
    planted, named = (f"{each.module}:{each.line}" if each else "-" for each in (fault.source, found))
    phase = "backward" if fault.is_backward else "forward"
    print(f"{seed:4} {what:40}{phase:9}{dtype!s:15}{report.verdict:13}{planted:8}{named:8}{'MISSED' * (not is_right)}")
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FIRST", "END"))
    found = list(map(gets_its_line, range(*parser.parse_args().seeds)))
    print(f"{sum(found)} of {len(found)} got their exact line and layer")
    return sum(found) < TARGET * len(found)


if __name__ == "__main__":
    sys.exit(main())
