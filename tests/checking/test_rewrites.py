"""In 16 bits, a graph that computes something else is found however little that moves the result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import ScaleGradient, changed, codes, first_output, flat
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from torchverdict import check, watch

aten = torch.ops.aten


def block(x, weight):
    return F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight) @ weight.T + x


def broken_up(x, weight):
    hidden = block(x, weight)
    torch._dynamo.graph_break()
    return block(torch.compiler.disable(torch.tanh)(hidden), weight)


def arguments(dtype, requires_grad=False):
    return [each.to(dtype).requires_grad_(requires_grad) for each in (torch.randn(32, 16), torch.randn(16, 16) / 4)]


def in_float32(change=lambda result: result):
    """A backend that rounds only at the end, as a fused kernel does."""

    def backend(graph, _):
        return lambda *inputs: [change(each).to(inputs[0].dtype) for each in graph(*(x.float() for x in inputs))]

    return backend


def skipped(report):
    """But for the kernels of these backends, which no tap sees."""
    reasons = (each for each in report.not_checked_reasons if each.code != "skipped.kernels")
    return {each.code: each.facts.get("why") for each in reasons}


@pytest.mark.parametrize("function", [block, broken_up])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scale", "verdict"), [(1, "rounding"), (1.0002, "bug")])
def test_a_scale_far_below_one_rounding(function, dtype, scale, verdict):
    report = check(function, arguments(dtype), backend=in_float32(lambda result: result * scale))
    assert (report.verdict, skipped(report)) == (verdict, {})


def test_the_report_says_how_little_it_moves_the_result():
    report = check(block, arguments(torch.bfloat16), backend=in_float32(lambda result: result * 1.0002))
    (reason,) = report.findings[0].reasons
    assert (reason.code, reason.facts["effect"]) == ("fault.rewritten", pytest.approx(2e-4, rel=0.01))
    assert reason.facts["rounding"] > 5 * reason.facts["effect"]
    assert "That moves it by 0.0002 of its size" in flat(report)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "rounding"), (1.0002, "bug")])
def test_gradients(scale, verdict):
    backend = in_float32(lambda result: ScaleGradient.apply(result, scale))
    report = check(block, arguments(torch.bfloat16, requires_grad=True), backend=backend)
    assert {each.phase: each.verdict for each in report.findings} == {"forward": "rounding", "backward": verdict}


class Changing(CustomGraphPass):
    """Replaces a constant of the last node that has it."""

    def __init__(self, old, new):
        self.old, self.new = old, new

    def __call__(self, graph):
        for node in [node for node in graph.nodes if self.old in node.args[1:]][-1:]:
            node.args = tuple(self.new if each == self.old else each for each in node.args)

    def uuid(self):
        return None


@pytest.mark.parametrize(
    ("old", "new", "verdict"), [(0.5, 0.5, "rounding"), (0.5, 0.5001, "bug"), (1e-5, 1e-4, "bug")], ids=str
)
def test_a_fault_in_the_last_pass_of_inductor_under_autocast(old, new, verdict):
    with config.patch(post_grad_custom_post_pass=Changing(old, new), fx_graph_cache=False), torch.autocast("cpu"):
        report = check(lambda x, weight: block(x.bfloat16() * 0.3, weight), arguments(torch.float32))
    assert (report.verdict, "skipped.rewrites" in skipped(report)) == (verdict, False)
    assert codes(report.findings[0]) == ["fault.rewritten" if verdict == "bug" else "rounding.kernel_by_kernel"]


@pytest.mark.parametrize(("new", "verdict"), [(0.5, "unspecified"), (0.5001, "bug")])
def test_dropout_hides_nothing(new, verdict):
    def with_dropout(x, weight):
        return F.dropout(F.gelu(F.dropout(x, 0.1) @ weight) * x, 0.3) + torch.randn_like(x)

    with config.patch(post_grad_custom_post_pass=Changing(0.5, new), fx_graph_cache=False):
        report = check(with_dropout, arguments(torch.bfloat16, requires_grad=True))
    assert (report.verdict, "skipped.rewrites" in skipped(report)) == (verdict, False)


def test_constants_that_the_compiler_folds_in_16_bits_are_legal():
    def with_constants(x, mask):
        third = torch.full_like(x, 0.7) / 3
        scaled = (x * third * torch.tensor(0.3).to(x.dtype)).sin() * torch.full((), 257, dtype=x.dtype)
        return scaled, (x.exp() * x).masked_fill(mask, 0.1)

    x = torch.randn(16, 16).bfloat16()
    report = check(with_constants, (x, x > 1))
    assert (report.verdict, skipped(report)["skipped.rewrites"]) == ("rounding", "left_narrow")


def out_of_sight(result):
    """As an extension's kernel does."""
    return torch.from_numpy(result.half().numpy().copy()).float()


@pytest.mark.parametrize(
    ("function", "change", "why"),
    [
        (block, out_of_sight, "unseen"),
        (block, lambda result: (result.view(torch.int32) & -(1 << 13)).view(torch.float32), "not_widened"),
    ],
)
def test_what_cannot_be_compared_is_not_accused_and_is_named(function, change, why):
    report = check(function, arguments(torch.float16), backend=in_float32(change))
    assert (report.verdict, skipped(report)) == ("rounding", {"skipped.rewrites": why})


def test_memory_that_a_kernel_fills_out_of_sight_is_not_taken_for_zeros():
    def filled(result):
        copy = torch.empty_like(result)
        copy.numpy()[:] = result.numpy()
        return copy

    report = check(block, arguments(torch.float16), backend=in_float32(filled))
    assert (report.verdict, skipped(report)) == ("rounding", {"skipped.rewrites": "unseen"})


def test_a_float32_program_is_not_run_again():
    runs = []
    report = check(block, arguments(torch.float32), backend=first_output(lambda x: runs.append(1) or x * (1 + 2**-23)))
    assert (codes(report.findings[0]), runs) == (["rounding.within_allowance"], [1])


def test_a_running_sum_that_only_the_compiler_keeps_in_16_bits():
    def total(rows):
        return (rows * 1.3).sin().sum(0)

    def one_by_one(graph, _):
        return lambda rows: [functools.reduce(torch.add, (rows * 1.3).sin().unbind())]

    report = check(total, (torch.randn(24, 256).bfloat16(),), backend=one_by_one)
    assert (report.verdict, codes(report.findings[0])) == ("bug", ["fault.added_roundings"])


def add_rows_one_by_one(dtype, graph):
    (node,) = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    rows = node.args[0]

    def call(op, *args):
        new = graph.call_function(op, args)
        new.meta["val"] = op(*torch.fx.map_arg(args, lambda each: each.meta["val"]))
        return new

    def add(total, term):
        if dtype is torch.bfloat16:
            return call(aten.add.Tensor, total, term)
        cast = torch.ops.prims.convert_element_type.default
        return call(cast, call(aten.add.Tensor, total, call(cast, term, dtype)), torch.bfloat16)

    with graph.inserting_before(node):
        terms = [call(aten.select.int, rows, 0, n) for n in range(len(rows.meta["val"]))]
        node.replace_all_uses_with(functools.reduce(add, terms))
    graph.erase_node(node)


@pytest.mark.parametrize(
    ("dtype", "settings", "code"),
    [
        (torch.float32, {}, "rounding.kernel_by_kernel"),
        pytest.param(
            torch.float32,
            {"emulate_precision_casts": True},
            "fault.added_roundings",
            marks=pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch fails to compile it"),
        ),
        (torch.bfloat16, {}, "rounding.kernel_by_kernel"),
        (torch.bfloat16, {"max_fusion_size": 1, "realize_opcount_threshold": 1}, "fault.added_roundings"),
    ],
    ids=["casts skipped", "casts kept", "in registers", "through memory"],
)
def test_a_running_sum_of_inductor_is_a_bug_where_its_kernels_really_round(dtype, settings, code):
    def total(rows):
        return (rows * 1.3).sum(0)

    rows, rewrite = torch.randn(24, 256).bfloat16(), functools.partial(add_rows_one_by_one, dtype)
    with config.patch(settings), config.patch(post_grad_custom_post_pass=rewrite, fx_graph_cache=False):
        fast = torch.compile(total)
        report = check(fast, (rows,))
        error, eager_error = ((each(rows) - total(rows.double())).norm() for each in (fast, total))
    assert (codes(report.findings[0]), error > 1.3 * eager_error) == ([code], report.verdict == "bug")


class WrongForLargeValues(CustomGraphPass):
    def __call__(self, graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.clamp_max.default)
        node.update_arg(1, 50)

    def uuid(self):
        return None


def test_a_rewrite_that_is_wrong_only_for_the_values_of_a_late_call():
    fast = torch.compile(lambda x: (x * 1.7 + 0.3).clamp(max=90) * 0.7)
    with config.patch(post_grad_custom_post_pass=WrongForLargeValues()), watch(check_every=1) as session:
        for largest in (1, 1, 1, 40):
            fast(changed(torch.randn(32, 64), (3, 5), largest).bfloat16())
    assert [(each.verdict, each.call) for each in session.report.findings] == [("bug", 4), ("rounding", 1)]


def test_a_wrong_graph_behind_an_amplified_result_is_not_cleared_by_its_right_kernels():
    with config.patch(post_grad_custom_post_pass=Changing(1e-7, 2e-7)):
        report = check(lambda x: 1 / (F.layer_norm(x, (256,)).abs() + 1e-7), (torch.randn(256, 256),))
    assert not report.verdict.harmless


def test_a_wrong_graph_from_before_is_a_bug():
    def gated(x):
        return torch.sigmoid(x * 0.5) * x

    x = torch.randn(32, 32).bfloat16()
    with config.patch(post_grad_custom_post_pass=Changing(0.5, 0.502), fx_graph_cache=False):
        torch.compile(gated)(x)
        with watch() as session:
            torch.compile(gated)(x)
        assert check(gated, x).verdict == "bug"
    assert (codes(session.report.findings[0]), session.report.not_checked) == (["fault.rewritten"], [])


def test_a_graph_from_before_that_no_new_build_is_like_is_not_vouched_for():
    def gated(x):
        return torch.cat([torch.sigmoid(x * 0.5) * x, x @ x])

    x = torch.randn(32, 32).bfloat16()
    with config.patch(post_grad_custom_post_pass=Changing(0.5, 0.502), fx_graph_cache=False, size_asserts=False):
        torch.compile(gated)(x)
    with watch() as session:
        torch.compile(gated)(x)
    assert codes(session.report.findings[0]) == ["doubt.older_graph", "advice.compile_anew"]


def test_a_graph_from_before_is_judged_in_float32_and_if_an_earlier_session_saw_it_built():
    fast, x = torch.compile(lambda x: torch.sigmoid(x * 0.3).cumsum(0).sum(1)), torch.randn(32, 32)
    fast(x)
    with watch():
        fast(x.bfloat16())
    with watch() as session:
        fast(x), fast(x.bfloat16())
    assert session.verdict == "rounding"


def test_a_result_that_turns_to_nan_is_said_to():
    report = check(block, arguments(torch.float32), backend=first_output(lambda x: changed(x, (0, 1), torch.nan)))
    assert "; it is NaN or infinite in 1 of them, where eager mode is finite" in report.summary
