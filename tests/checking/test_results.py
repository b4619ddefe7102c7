"""Whatever a call returns is looked into, or keeps the verdict from being harmless."""

import array
import collections
import datetime
import functools
import io
import itertools
import threading
import time
import types

import numpy as np
import pytest
import torch
from support import backend_with, first_output, found, watched

from torchverdict import check

doubling = first_output(lambda value: value * 2)


def closure_over_list(y):
    rows = [y]
    return lambda: rows[0]


def with_attribute(y):
    marked = torch.ones(1)
    marked.scores = y
    return marked


def suspended(y):
    yield y


WRAPPERS = {
    "a generator": lambda y: (each for each in (y, y)),
    "a generator made in eager mode": torch.compiler.disable(suspended),
    "zip": lambda y: zip([y], [y], strict=True),
    "enumerate": lambda y: enumerate([y]),
    "map": lambda y: map(torch.neg, [y]),
    "chain": lambda y: itertools.chain([y], [y]),
    "a dict's values": lambda y: {"y": y}.values(),
    "a dict's items": lambda y: {"y": y}.items(),
    "a dict's key": lambda y: {y: 1},
    "a mapping proxy": lambda y: types.MappingProxyType({"y": y}),
    "partial": lambda y: functools.partial(torch.add, y),
    "a closure": closure_over_list,
    "a default": lambda y: lambda value=y: value,
    "a bound method": torch.compiler.disable(lambda y: y.add),
    "an exception": lambda y: ValueError(y),
    "a tensor's attribute": with_attribute,
    "a function's attribute": torch.compiler.disable(
        lambda y: functools.update_wrapper(lambda: None, types.SimpleNamespace(y=y))
    ),
    "a class's attribute": torch.compiler.disable(lambda y: type("Made", (), {"y": y, "__module__": __name__})),
    "a default factory": torch.compiler.disable(lambda y: collections.defaultdict(lambda: y)),
    "a file in memory": torch.compiler.disable(lambda y: io.BytesIO(y.numpy().tobytes())),
    "a mask": torch.compiler.disable(lambda y: np.ma.masked_array(np.ones(8), y.numpy() > 1)),
    "a storage": torch.compiler.disable(torch.Tensor.untyped_storage),
    "an array": torch.compiler.disable(lambda y: array.array("f", y.tolist())),
    "a time span": torch.compiler.disable(lambda y: datetime.timedelta(seconds=y[0].item())),
    "a nested tensor": torch.compiler.disable(lambda y: torch.nested.nested_tensor([y[:2], y[2:]])),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_tensor_is_compared_wherever_it_is_held(name):
    wrap, x = WRAPPERS[name], torch.rand(8) + 1
    right, wrong = (check(lambda x: wrap(x.tanh()), x, backend=each) for each in ("eager", doubling))
    assert (right.verdict, right.not_checked) == ("identical", [])
    assert not wrong.verdict.harmless


def test_an_object_that_cannot_be_looked_into():
    opaque = torch.compiler.disable(lambda y: memoryview(y.numpy()).cast("B").__iter__())
    report = check(lambda x: opaque(x.tanh()), torch.ones(2), backend="eager")
    assert (report.verdict, found(report)) == ("inconclusive", {"doubt.opaque"})


def test_a_hooks_handle_that_the_call_keeps():
    def hooked(x):
        hidden = x.sin()
        return torch.compiler.disable(lambda: hidden.register_hook(torch.neg))(), hidden.grad_fn, hidden.cos()

    assert check(hooked, torch.ones(2, requires_grad=True), backend="aot_eager").verdict == "identical"


def test_a_result_can_still_be_resized():
    assert watched(lambda: torch.compile(torch.sin, backend="eager")(torch.ones(2)).resize_(99)).verdict == "identical"


def test_objects_that_hold_nothing_computed():
    others = torch.compiler.disable(lambda: (threading.Lock(), object(), torch.empty(2, device="meta"), len, torch.sin))
    report = check(lambda x: (x.tanh(), others()), torch.ones(2), backend="eager")
    assert (report.verdict, report.not_checked) == ("identical", [])


@pytest.mark.parametrize("reads", ["a tensor", "an attribute"])
@pytest.mark.parametrize(("is_changed", "verdict"), [(False, "unspecified"), (True, "bug")])
def test_a_generator_that_is_run_early(reads, is_changed, verdict):
    state = types.SimpleNamespace(scale=torch.ones(()) if reads == "a tensor" else 1.0)

    def scaled(rows, state):
        for row in rows:
            yield row * state.scale

    def program():
        items = torch.compile(lambda x: scaled([x.sin(), x.cos()], state), backend="eager")(torch.zeros(1))
        if is_changed:
            state.scale *= 2
        assert [each.item() for each in items] == [0, 1]

    report = watched(program)
    assert (report.verdict, "fault.run_early" in found(report)) == (verdict, is_changed)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda y: y.as_subclass(Marked), "fault.other_form"),
        (torch.Tensor.requires_grad_, "fault.attached"),
        (torch.inference_mode()(torch.clone), "fault.inference_tensor"),
    ],
)
def test_what_kind_of_tensor_a_result_is(change, code):
    report = check(lambda x: x.sin(), torch.ones(2), backend=first_output(change))
    assert (report.verdict, found(report)) == ("bug", {code})


def test_a_result_that_keeps_its_subclass():
    assert check(lambda x: x.sin(), torch.ones(2).as_subclass(Marked), backend="eager").verdict == "identical"


def test_an_ordinary_tensor_in_place_of_an_inference_tensor():
    backend = first_output(torch.inference_mode(False)(torch.clone))
    with torch.inference_mode():
        report = check(lambda x: x.sin(), torch.ones(2), backend=backend)
    assert (report.verdict, found(report)) == ("unspecified", {"free.no_inference_tensor"})


@pytest.mark.parametrize(("fill", "verdict"), [(torch.nan, "identical"), (0.0, "bug")])
def test_the_fill_that_deterministic_mode_documents(fill, verdict):
    def half_written(x):
        table = torch.empty(4)
        table[:2] = x
        return table

    backend = first_output(lambda y: y.index_fill(0, torch.tensor([2, 3]), fill))
    torch.use_deterministic_algorithms(True)
    try:
        assert check(half_written, torch.ones(2), backend=backend).verdict == verdict
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_result_that_is_written_over_an_earlier_one_in_a_single_element():
    kept = torch.zeros(100_000)
    fast = torch.compile(lambda x: x * 2, backend=backend_with(lambda outputs, _: [kept.copy_(outputs[0])]))
    first, second = torch.zeros(2, 100_000)
    second[12_346] = 1
    assert found(watched(lambda: (fast(first), fast(second)))) == {"fault.reuses_result"}


@pytest.mark.parametrize(
    ("freeze", "verdict"),
    [(torch.compiler.disable, "identical"), (torch.compiler.assume_constant_result, "inconclusive")],
)
def test_a_clock_that_has_stopped(freeze, verdict):
    now = freeze(lambda: time.perf_counter())
    fast = torch.compile(lambda x: (x + 1, now()), backend="eager")
    assert watched(lambda: [fast(torch.ones(2)) for _ in range(2)]).verdict == verdict
