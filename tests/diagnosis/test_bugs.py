"""Stage, place and cause of faults planted in each stage of the compiler."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from planted import WRONG_RELU, SwappingPass, aten, decomposing, effects, investigate, line_of, swapping
from torch import nn

from torchverdict.candidates.recipes import Conversion
from torchverdict.diagnosis.remedies import RemedyKind


class Block(nn.Module):
    def __init__(self, is_odd):
        super().__init__()
        self.linear, self.is_odd = nn.Linear(8, 8), is_odd

    def forward(self, x):
        hidden = self.linear(x).tanh()
        if self.is_odd:
            hidden = torch.relu(hidden)
        return x + hidden * 0.5


def test_a_wrong_kernel_is_traced_to_its_op_line_and_module():
    model = nn.Sequential(*(Block(is_odd=n == 4) for n in range(7))).requires_grad_(False)
    finding, diagnosis = investigate(lambda: torch.compile(model, options=WRONG_RELU)(torch.randn(4, 8)))
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.stage, culprit.ops) == ("inductor", ["aten.relu"])
    assert (culprit.source.line, culprit.source.module) == (line_of(Block.forward, "torch.relu"), "4")
    assert "C++ code" in culprit.cause
    assert "void" in culprit.generated_code
    assert effects(culprit)["stopping after Inductor's graph passes"] == "cures"
    assert effects(culprit)["epilogue_fusion=False"] == "none"

    assert (finding.suspect.source, finding.suspect.ops) == (culprit.source, culprit.ops)
    assert [row.source for row in finding.misfits if row.verdict == "bug"] == [culprit.source]
    assert sum(row.ops == ["aten.addmm"] and row.verdict == "rounding" for row in finding.misfits) == 5


def chain(x):
    scaled = x * 2
    turned = torch.sin(scaled)
    return turned + 1


def test_a_wrong_graph_pass_is_named():
    options = {"post_grad_custom_post_pass": SwappingPass(aten.sin.default, aten.cos.default)}
    _, diagnosis = investigate(lambda: torch.compile(chain, options=options)(torch.randn(8)))
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.stage, culprit.source.line) == ("inductor", line_of(chain, "torch.sin"))
    assert "The pass post_grad_custom_post_pass rewrites aten.sin wrongly. It is not PyTorch's own" in culprit.cause


def test_a_pass_that_gets_only_the_whole_graph_wrong_keeps_its_line():
    class LastOfSeveral(SwappingPass):
        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=self.old)[2:]:
                node.target = self.new

    def program(x):
        twice = x.sin().sin()
        thrice = twice.sin()
        return thrice.exp()

    options = {"post_grad_custom_post_pass": LastOfSeveral(aten.sin.default, aten.cos.default)}
    _, diagnosis = investigate(lambda: torch.compile(program, options=options)(torch.randn(8)))
    assert [each.source.line for each in diagnosis.analysis.culprits] == [line_of(program, "twice.sin")]


def test_a_fault_of_one_argument_or_of_16_bits_says_so_and_gets_a_cast():
    def program(x):
        return F.avg_pool1d(x, 2, 2, 0, True)

    def backend(graph, inputs):
        (node,) = (each for each in graph.graph.nodes if each.target is F.avg_pool1d)
        is_wrong = node.kwargs.get("ceil_mode", node.args[-1]) is True and node.meta["example_value"].itemsize == 2
        return (lambda *given: [-each for each in graph(*given)]) if is_wrong else graph.forward

    _, diagnosis = investigate(lambda: torch.compile(program, backend=backend)(torch.randn(2, 8).bfloat16()))
    cause, first = diagnosis.analysis.culprits[0].cause, diagnosis.remedies[0][0]
    assert cause.endswith("It happens only with ceil_mode=True. It happens in bfloat16, and not in float32.")
    assert first.conversion == Conversion("float", [0], is_method=False, dtype="bfloat16", result="bfloat16")


def test_a_running_sum_in_16_bits_is_explained():
    def degrees(target):
        ones = torch.ones_like(target, dtype=torch.bfloat16)
        return torch.zeros(4, dtype=torch.bfloat16).scatter_add(0, target, ones)

    compiled = torch.compile(degrees, options={"cpp.fallback_scatter_reduce_sum": False, "cpp.threads": 1})
    if not (found := investigate(lambda: compiled(torch.zeros(1500, dtype=torch.long)))):
        pytest.skip("this torch adds them up in float32")
    assert "The running sum is kept in bfloat16, and stops at 256" in found[1].analysis.culprits[0].cause
    assert found[1].remedies[0][0].kind is RemedyKind.CONVERSION


@pytest.mark.parametrize("context", [contextlib.nullcontext(), torch.device("cpu")], ids=["plain", "default device"])
def test_a_wrong_decomposition_of_a_backward_op(context):
    def program(x):
        squashed = torch.tanh(x * 2)
        return squashed + 1

    with context, decomposing(aten.tanh_backward.default, lambda gradient, y: gradient * (1 - y)):
        x = torch.randn(8, requires_grad=True)
        _, diagnosis = investigate(lambda: torch.compile(program)(x).sum().backward(), "backward")
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.stage, culprit.ops) == ("decomposition", ["aten.tanh_backward"])
    assert culprit.source.line == line_of(program, "torch.tanh")
    assert [remedy.name for remedy in diagnosis.remedies[0] if remedy.kind is RemedyKind.FALLBACK] == [
        "aten.tanh_backward"
    ]


def test_a_fault_in_a_compiled_optimizer():
    weight = torch.nn.Parameter(torch.randn(8))
    weight.grad = torch.randn(8)
    options = {"post_grad_custom_post_pass": SwappingPass(aten.sqrt.default, aten.abs.default)}
    _, diagnosis = investigate(torch.compile(torch.optim.RMSprop([weight]).step, options=options))
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.stage, culprit.ops) == ("inductor", ["aten.sqrt"]), culprit


def test_a_fault_that_needs_dynamic_shapes():
    def backend(graph, inputs):
        is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        return swapping(torch.sin, torch.cos)(graph, inputs) if is_dynamic else graph.forward

    compiled = torch.compile(chain, backend=backend)
    finding, diagnosis = investigate(lambda: [compiled(torch.randn(size)) for size in (4, 5)])
    assert (finding.call, diagnosis.analysis.culprits[0].source.line) == (2, line_of(chain, "torch.sin"))
    assert diagnosis.analysis.culprits[0].stage is None


def test_the_faulty_graph_is_found_among_several():
    def program(x):
        x = x.exp() + 1
        torch._dynamo.graph_break()
        return torch.sin(x) * 3

    _, diagnosis = investigate(lambda: torch.compile(program, backend=swapping(torch.sin, torch.cos))(torch.randn(8)))
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.source.line, culprit.graph_run) == (line_of(program, "torch.sin"), 1)


def test_two_bugs_in_one_call_are_both_found():
    def program(x):
        first = torch.sin(x)
        second = torch.exp(x)
        return first * second

    def backend(graph, inputs):
        swapping(torch.exp, torch.expm1)(graph, inputs)
        return swapping(torch.sin, torch.cos)(graph, inputs)

    _, diagnosis = investigate(lambda: torch.compile(program, backend=backend)(torch.randn(8)))
    assert sorted(culprit.ops for culprit in diagnosis.analysis.culprits) == [["aten.exp"], ["aten.sin"]]


def test_a_wrong_step_that_moves_no_result_is_not_blamed():
    def program(x):
        ignored = torch.exp(x) * 1e-30
        return torch.sin(x) + 2 + ignored

    def backend(graph, inputs):
        swapping(torch.exp, torch.expm1)(graph, inputs)
        return swapping(torch.sin, torch.cos)(graph, inputs)

    _, diagnosis = investigate(lambda: torch.compile(program, backend=backend)(torch.randn(8)))
    assert [culprit.ops for culprit in diagnosis.analysis.culprits] == [["aten.sin"]]


@pytest.mark.parametrize("noise", ["amplified rounding", "dropout"])
def test_a_bug_is_found_beside_a_large_harmless_difference(noise):
    def program(angles, x):
        other = F.dropout(angles, 0.5) if noise == "dropout" else torch.tan(angles.mean())
        return other, torch.relu(x)

    angles = torch.randn(4000)
    angles += torch.pi / 2 - angles.double().mean()
    finding, diagnosis = investigate(lambda: torch.compile(program, options=WRONG_RELU)(angles, torch.randn(16)))
    assert finding.verdict == "bug"
    assert [culprit.ops for culprit in diagnosis.analysis.culprits] == [["aten.relu"]]


def test_a_missing_guard_is_dynamos():
    layer = nn.Linear(4, 4)
    compiled = torch.compile(lambda x: layer(x).tanh(), backend="eager")

    def program():
        compiled(torch.randn(4))
        layer.register_forward_hook(lambda *hooked: hooked[2] * 2)
        compiled(torch.randn(4))

    _, diagnosis = investigate(program)
    assert diagnosis.analysis.culprits[0].stage == "dynamo"
    assert "a guard is missing" in diagnosis.analysis.culprits[0].cause
    assert diagnosis.remedies[0][0].settings == {"torch._dynamo.config.skip_nnmodule_hook_guards": "False"}


def test_a_backend_that_remembers_its_first_inputs():
    def backend(graph, _):
        first = []
        return lambda *inputs: graph(*(first or (first.extend(inputs), inputs)[1]))

    compiled = torch.compile(chain, backend=backend)
    _, diagnosis = investigate(lambda: [compiled(torch.randn(4)) for _ in range(2)])
    assert "an earlier call" in diagnosis.analysis.culprits[0].cause


@torch.library.custom_op("lab::shift", mutates_args=())
def shift(x: torch.Tensor, amount: float) -> None:
    x.add_(amount)


shift.register_fake(lambda x, amount: None)


def test_a_misdeclared_custom_op_is_the_users_to_fix():
    def program(x):
        hidden = x * 2
        shift(hidden, 1.0)
        return hidden + 1

    _, diagnosis = investigate(lambda: torch.compile(program, backend="aot_eager")(torch.randn(4)))
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.ops, culprit.source.line) == (["lab.shift"], line_of(program, "shift("))
    assert "yours to fix" in culprit.cause
    assert "torch.library.opcheck" in culprit.cause
    assert (diagnosis.remedies[0][0].kind, diagnosis.remedies[0][0].words) == (RemedyKind.DECLARATION, ["x"])


_drift = itertools.count(1)


@torch.library.custom_op("lab::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    return x + torch.tensor(float(_drift.__next__()))


drifting.register_fake(torch.empty_like)


def test_the_first_intermediate_that_changes_between_runs_is_named():
    def program(x):
        return drifting(x.sin()).cos()

    _, diagnosis = investigate(lambda: torch.compile(program)(torch.randn(8)))
    trace = diagnosis.analysis.trace
    changed = {side: trace.intermediates[row].ops for side, row in trace.first_unrepeatable.items()}
    assert changed == {side: ["lab.drifting"] for side in ("compiled", "eager", "float64")}
    assert not trace.matches_real_run


def test_a_slight_fault_does_not_stand_for_a_large_one():
    def both(x):
        slight = torch.sinh(x)
        return torch.cosh(slight) + 1

    slightly = decomposing(aten.sinh.default, lambda x: (x.exp() - (-x).exp()) * 0.50003)
    with slightly, decomposing(aten.cosh.default, lambda x: x.exp()):
        _, diagnosis = investigate(lambda: torch.compile(both)(torch.randn(64).clamp(-1, 1)))
    assert diagnosis.analysis.culprits[0].ops == ["aten.cosh"]


def test_a_result_that_gets_no_gradient_gets_none_in_the_trials():
    def loss_and_norms(x):
        squares = x * x
        norms = squares.sqrt()
        return squares.sum(), norms

    x = torch.zeros(3, requires_grad=True)
    _, diagnosis = investigate(lambda: torch.compile(loss_and_norms, backend="aot_eager")(x)[0].backward(), "backward")
    (culprit,) = diagnosis.analysis.culprits
    assert (culprit.source.line, "on zeros" in culprit.cause) == (line_of(loss_and_norms, ".sqrt()"), True)


def test_a_value_that_a_backward_function_reads_and_the_program_changes():
    schedule = {"strength": 1.0}

    class Reversing(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * -schedule["strength"])

    def program():
        schedule["strength"] = 1.0
        loss = torch.compile(lambda x: Reversing.apply(x).sin().sum(), backend="aot_eager")(
            torch.ones(2, requires_grad=True)
        )
        schedule["strength"] = 0.25
        loss.backward()

    (culprit,) = investigate(program, "backward")[1].analysis.culprits
    assert (culprit.stage, "The program changed `schedule['strength']`" in culprit.cause) == ("dynamo", True)
