"""Everything that a caller can see is compared. Faults are planted by a real Dynamo backend."""

import collections
import contextlib
import contextvars
import dataclasses
import threading
import time

import numpy as np
import pytest
import torch
from support import backend_with, first_output, flat, watched
from torch import nn
from torch._inductor import config, lowering

import torchverdict
from torchverdict import check

off_by_one = first_output(lambda value: value + 1)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Result:
    label: str
    value: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


def worst(report):
    difference = report.findings[0].differences[0]
    return report.verdict.value, difference.name, difference.reason


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda y: y, "output"),
        (lambda y: (1, [None, {"a": y}]), "output[1][1]['a']"),
        (lambda y: Point(0, y), "output.y"),
        (lambda y: Result("r", y), "output.value"),
        (lambda y: Slotted(y), "output.value"),
    ],
)
def test_outputs_in_any_nesting(wrap, name):
    x = torch.randn(4)
    assert check(lambda x: wrap(x.sin()), x, backend="eager").verdict == "identical"
    assert worst(check(lambda x: wrap(x.sin()), x, backend=off_by_one))[:2] == ("bug", name)


def test_hugging_face_outputs_and_caches():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=11, bos_token_id=0, eos_token_id=0)
    ).eval()
    ids = torch.tensor([[1, 2, 3]])
    assert check(model, ids, backend="eager").verdict == "identical"
    report = check(model, ids, backend=backend_with(lambda outputs, _: [each + 1 for each in outputs]))
    names = {difference.name for finding in report.findings for difference in finding.differences}
    assert "output['logits']" in names
    assert any(name.endswith(".layers[0].keys") for name in names)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (torch.Tensor.double, "has dtype float64 where eager mode gives float32"),
        (lambda y: y[None], "has shape [1, 4] where eager mode gives [4]"),
        (torch.Tensor.detach, "is cut off from autograd, where in eager mode gradients flow back through it"),
    ],
)
def test_metadata(fault, reason):
    x = torch.randn(4, requires_grad=True)
    assert worst(check(lambda x: x.sin(), x, backend=first_output(fault))) == ("bug", "output", reason)


def test_an_output_that_should_be_a_copy():
    report = check(lambda x: x * 1, torch.randn(4), backend=backend_with(lambda _, inputs: inputs))
    assert worst(report) == ("bug", "output", "shares memory with `x`, where in eager mode it does not")


def test_an_output_that_should_be_a_view():
    report = check(lambda x: x[1:], torch.randn(4), backend=first_output(torch.clone))
    assert worst(report) == ("bug", "output", "does not share memory with `x`, where in eager mode it does")


def test_outputs_that_only_share_a_storage_do_not_alias():
    one_buffer = backend_with(lambda outputs, _: torch.stack(outputs).unbind())
    assert check(lambda x: (x.sin(), x.cos()), torch.randn(4), backend=one_buffer).verdict == "identical"


def on_copies(graph, _):
    return lambda *inputs: graph(*(each.clone() for each in inputs))


def test_a_lost_input_mutation():
    assert worst(check(lambda x: x.add_(1).sum(), torch.randn(4), backend=on_copies))[:2] == ("bug", "x")


def test_an_input_that_should_not_change():
    scribble = backend_with(lambda outputs, inputs: (inputs[0].zero_(), outputs)[1])
    assert worst(check(lambda x: x.sum(), torch.randn(4), backend=scribble))[:2] == ("bug", "x")


def test_a_write_beside_an_input():
    scribble = backend_with(lambda outputs, inputs: (inputs[0].as_strided((1,), (1,), 5).zero_(), outputs)[1])
    assert worst(check(lambda x: x.sum(), torch.randn(8)[:4], backend=scribble))[:2] == ("bug", "the storage behind x")


def test_buffers():
    with torch.no_grad():
        report = check(nn.BatchNorm1d(3), torch.randn(8, 3), backend=on_copies)
    assert {each.name for each in report.findings[0].differences} == {
        "self.running_mean",
        "self.running_var",
        "self.num_batches_tracked",
    }


def test_inputs_that_overlap_still_do_in_the_twin():
    def blend(first, second):
        return first.mul_(2) + second

    stream = torch.randn(8)
    assert check(blend, (stream[:6], stream[2:]), backend="eager").verdict == "identical"


def test_python_side_effects():
    log = ["first"]
    overwriting = backend_with(lambda outputs, _: (log.__setitem__(0, "other"), outputs)[1])
    assert worst(check(lambda x, log: x + 1, (torch.randn(2), log), backend=overwriting)) == (
        "bug",
        "log[0]",
        "is 'other' where in eager mode it is 'first'",
    )


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_keys(kind):
    recent = kind(a=1, b=2)
    reordering = backend_with(lambda outputs, _: (recent.update(a=recent.pop("a")), outputs)[1])
    assert worst(check(lambda x, recent: x + 1, (torch.randn(2), recent), backend=reordering)) == (
        "bug",
        "recent",
        "has its keys in another order: 'b' stands where eager mode has 'a'",
    )


def test_strides():
    report = check(torch.sin, torch.randn(2, 3), backend=first_output(lambda y: y.t().contiguous().t()))
    assert report.verdict == "unspecified"
    assert "has strides (1, 2) where eager mode gives (3, 1)" in report.summary


@pytest.mark.parametrize(("largest", "code"), [(0.5, "fault.kernel"), (1.0, "fault.out_of_range")])
def test_random_numbers_that_do_not_follow_from_their_seed(monkeypatch, largest, code):
    def draw(*args, real=lowering.lowerings[torch.ops.prims.inductor_random.default], **kwargs):
        drawn = real(*args, **kwargs)
        return lowering.where(lowering.gt(drawn, 0.99), lowering.full_like(drawn, largest), drawn)

    monkeypatch.setitem(lowering.lowerings, torch.ops.prims.inductor_random.default, draw)
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        report = check(torch.rand_like, torch.empty(2000))
    assert (report.verdict, report.findings[0].reasons[0].code) == ("bug", code)


def test_a_tensor_stored_on_the_module():
    class Remembers(nn.Module):
        def forward(self, x):
            self.last = x * 2

    assert worst(check(Remembers(), torch.randn(2), backend=off_by_one))[:2] == ("bug", "self.last")


def test_numbers_that_leave_torch():
    def summarise(x):
        y = x.sin()
        return y.sum().item(), y.tolist(), y.numpy()

    assert check(summarise, torch.randn(5), backend="eager").verdict == "identical"
    assert check(summarise, torch.randn(5), backend=off_by_one).verdict == "bug"


def test_numpy_arrays_in_and_out():
    assert check(lambda a: np.sin(a).sum(0), (np.linspace(0, 1, 12).reshape(4, 3),), backend="eager").verdict.harmless


def test_what_differs_between_two_eager_runs_is_listed_and_not_compared():
    report = check(lambda x: (x + 1, time.perf_counter_ns()), torch.randn(2), backend="eager")
    assert report.verdict == "identical"
    assert "`output[1]`, which differs between two eager runs" in flat(report)


def test_later_calls():
    calls = []
    third_is_wrong = first_output(lambda y: (calls.append(1), y + (len(calls) == 3))[1])
    compiled = torch.compile(lambda x: x.sin(), backend=third_is_wrong)
    report = watched(lambda: [compiled(torch.randn(3)) for _ in range(5)])
    assert (report.verdict, report.findings[0].call, report.regions[0].calls_checked) == ("bug", 3, 5)


def test_raising_where_eager_does_not():
    report = check(lambda x: x.sin(), torch.randn(2), backend=first_output(lambda y: y[7]))
    assert report.verdict == "bug"
    assert "raises IndexError" in report.summary


def test_failing_to_compile():
    def backend(graph, inputs):
        raise KeyError("no lowering")

    assert "raises KeyError: 'no lowering'" in check(lambda x: x.sin(), torch.randn(2), backend=backend).summary


def test_not_raising_where_eager_does():
    args = torch.randn(3), torch.tensor([9])
    report = check(lambda x, index: x[index], args, backend=lambda *_: lambda *_: [torch.zeros(1)])
    assert (report.verdict, "succeeds where eager mode raises IndexError" in report.summary) == ("bug", True)


def test_declining_a_graph_break_is_no_bug():
    report = check(lambda x: (print(end=""), x + 1)[1], torch.randn(2), backend="eager", fullgraph=True)
    assert report.verdict == "inconclusive"


def test_a_python_branch_on_a_close_call_may_go_either_way():
    terms = torch.randn(200)
    terms = torch.cat([terms, -terms])[torch.randperm(400)]

    def branchy(x):
        return x * 2 if x.sum() > 0 else x * 3

    def other_way(scale):
        return backend_with(lambda outputs, _: [~y if y.dtype is torch.bool else y * scale for y in outputs])

    assert check(branchy, terms, backend=other_way(1)).verdict == "rounding"
    assert not check(branchy, terms, backend=other_way(1.01)).verdict.harmless
    assert check(branchy, terms + 1, backend=other_way(1)).verdict == "bug"


def test_a_misdeclared_custom_operator_is_named_as_the_users():
    @torch.library.custom_op("verdict_tests::clip", mutates_args=())
    def clip(x: torch.Tensor) -> None:
        x.clamp_(-0.1, 0.1)

    clip.register_fake(lambda x: None)

    def program(x):
        y = x * 2
        clip(y)
        return y + 1

    report = torchverdict.check(program, torch.randn(9), backend="aot_eager")
    assert report.verdict == "bug"
    assert "yours to fix, not PyTorch's: the custom operator verdict_tests::clip writes to its argument `x`" in flat(
        report
    )


def test_tensors_that_would_share_a_name_are_all_compared():
    def counter():
        total = torch.zeros(2)
        return total, lambda x: total.add_(x)

    totals, counters = zip(*(counter() for _ in range(3)), strict=True)
    spoiling = backend_with(lambda outputs, _: (totals[1].add_(1), outputs)[1])
    fast = torch.compile(lambda x: [each(x).shape for each in counters], backend=spoiling)
    report = watched(lambda: fast(torch.ones(2)))
    assert (report.verdict, "total (2) has" in report.summary) == ("bug", True)


@pytest.mark.parametrize(("inputs", "verdict"), [((1.0, 2.0), "bug"), ((1.0, 1.0), "identical")])
def test_a_result_that_is_written_over_an_earlier_one(inputs, verdict):
    memory = torch.empty(3)
    fast = torch.compile(lambda x: x + 1, backend=first_output(memory.copy_))
    assert watched(lambda: [fast(torch.full((3,), each)) for each in inputs]).verdict == verdict


def test_a_library_tensor_that_both_sides_return_may_change(monkeypatch):
    monkeypatch.setattr(torch.nn.Identity, "kept", torch.zeros(3), raising=False)
    fast = torch.compile(lambda x: (x + 1, torch.nn.Identity.kept), backend="eager")
    assert watched(lambda: [fast(torch.ones(1))[1].add_(1) for _ in range(2)]).verdict == "identical"


def test_grad_mode_that_is_left_switched_off():
    leaky = backend_with(lambda outputs, _: (torch.set_grad_enabled(False), outputs)[1])
    with torch.enable_grad():
        report = watched(lambda: torch.compile(lambda x: x + 1, backend=leaky)(torch.ones(2)))
    assert "grad mode after the call is off where in eager mode it is on" in report.summary


def test_a_generator_that_does_not_advance():
    def backend(graph, _):
        def run(*inputs):
            with torch.random.fork_rng():
                return graph(*inputs)

        return run

    report = check(lambda x: torch.nn.functional.dropout(x), torch.ones(50), backend=backend)
    assert (report.verdict, "did not advance" in report.summary) == ("inconclusive", True)


@pytest.mark.parametrize(("fault", "verdict"), [(torch.clone, "identical"), (torch.neg, "bug")])
def test_state_in_a_thread_local_is_compared_and_changed_once(fault, verdict):
    local = threading.local()
    local.losses = []
    fast = torch.compile(lambda x: local.losses.append(x * 2), backend=first_output(fault))
    assert (watched(lambda: fast(torch.ones(2))).verdict, len(local.losses)) == (verdict, 1)


def test_a_tensor_in_a_closure_that_is_returned():
    def make(x):
        doubled = x * 2
        return lambda: doubled

    assert check(make, torch.ones(2), backend=first_output(torch.neg)).verdict == "bug"


def test_two_results_that_have_become_one_object():
    report = check(lambda x: (y := x.sin(), y.view(-1)), torch.ones(2), backend=backend_with(lambda ys, _: ys[:1] * 2))
    assert (report.verdict, "is the very object `output[0]`" in report.summary) == ("unspecified", True)


@pytest.mark.parametrize(
    ("switch", "undo", "name"),
    [
        (torch.autocast_increment_nesting, torch.autocast_decrement_nesting, "open autocast blocks"),
        (lambda: torch.set_default_dtype(torch.half), lambda: torch.set_default_dtype(torch.float), "default dtype"),
        (lambda: torch.set_deterministic_debug_mode(2), lambda: torch.set_deterministic_debug_mode(0), "deterministic"),
    ],
)
@pytest.mark.parametrize("raises", [False, True])
def test_a_switch_of_torch_that_only_the_compiled_call_leaves_changed(switch, undo, name, raises):
    def program():
        leaking = backend_with(lambda outputs, _: (switch(), outputs)[1])
        finish = torch.compiler.disable(lambda y: y[9] if raises else y)
        with contextlib.suppress(IndexError):
            torch.compile(lambda x: finish(x + 1), backend=leaking)(torch.ones(2))
        undo()

    report = watched(program)
    assert (report.verdict, name in report.summary) == ("bug", True)


def test_twins_leave_the_default_dtype_and_context_variables_to_the_program():
    calls = contextvars.ContextVar("calls", default=0)

    @torch.compiler.disable
    def count_and_widen():
        made = torch.full((2,), calls.get() + 0.5)
        calls.set(calls.get() + 1)
        torch.set_default_dtype(torch.float64)
        return made

    try:
        with torchverdict.watch() as session:
            result = torch.compile(lambda: count_and_widen() * 2, backend="eager")()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (session.verdict, result.dtype, result.tolist(), calls.get()) == ("identical", torch.float32, [1, 1], 1)
