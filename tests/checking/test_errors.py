"""When both sides raise, the caller's handler must catch the same, and go on from the same state."""

import contextlib

import pytest
import torch
from planted import WRONG_RELU
from support import first_output, found, watched

from torchverdict import check


def caught(function, *args, **options):
    def program():
        with contextlib.suppress(Exception):
            torch.compile(function, **options)(*args)

    return watched(program)


def raising(error, after_graph=True):
    def backend(graph, _):
        def run(*inputs):
            with contextlib.suppress(IndexError):
                graph(*inputs) if after_graph else None
            raise error

        return run

    return backend


def look_up(table, index, tries):
    tries.add_(1)
    return table[index]


def arguments():
    return torch.ones(3), torch.tensor([7]), torch.zeros(())


class KernelIndexError(IndexError):
    pass


@pytest.mark.parametrize(
    ("backend", "verdict"),
    [
        ("eager", "identical"),
        (raising(KernelIndexError("in the kernel")), "unspecified"),
        (raising(RuntimeError("index out of bounds")), "bug"),
    ],
)
def test_the_class_of_the_error(backend, verdict):
    assert caught(look_up, *arguments(), backend=backend).verdict == verdict


@pytest.mark.parametrize(("kind", "verdict"), [(ValueError, "bug"), (RuntimeError, "inconclusive")])
def test_a_crash_of_the_compiler_is_not_the_programs_own_error(kind, verdict):
    def validated(x):
        if x.tanh().sum() < 0:
            raise kind("bad batch")

    def crashing(*_):
        raise AssertionError("no lowering")

    assert caught(validated, -torch.ones(2), backend=crashing).verdict == verdict


@pytest.mark.parametrize(("has_written", "verdict"), [(True, "identical"), (False, "bug")])
def test_a_write_before_the_error(has_written, verdict):
    error = IndexError("index 7 is out of bounds for dimension 0 with size 3")
    report = caught(look_up, *arguments(), backend=raising(error, has_written))
    assert (report.verdict, "after both sides have raised" in report.summary) == (verdict, not has_written)


def test_python_state_that_a_finally_block_should_restore():
    state = {"depth": 0}

    def nested(table, index):
        state["depth"] += 1
        torch._dynamo.graph_break()
        return table[index]

    def undoing(graph, _):
        return lambda *inputs: state.update(depth=0) or graph(*inputs)

    assert caught(nested, *arguments()[:2], backend="eager").verdict == "identical"
    assert found(caught(nested, *arguments()[:2], backend=undoing)) == {"fault.other_object", "detail.after_error"}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (2, "bug")])
def test_a_tensor_that_the_error_carries(factor, verdict):
    def rejecting(x):
        rows = x.sin()
        torch._dynamo.graph_break()
        raise ValueError("bad rows", rows)

    assert caught(rejecting, torch.ones(2), backend=first_output(lambda y: y * factor)).verdict == verdict


def test_an_invalid_program_that_tracing_meets_first():
    calls = []
    report = caught(lambda x: calls.append(1) or x @ x, torch.ones(2, 3), backend="eager")
    assert (report.verdict, found(report)) == ("unspecified", {"free.other_error", "free.not_run"})


def test_an_invalid_program_excuses_no_wrong_kernel_before_it():
    def clipping(x, kept):
        kept.copy_(x.relu())
        torch._dynamo.graph_break()
        return x @ x

    assert caught(clipping, torch.randn(2, 3), torch.zeros(2, 3), options=WRONG_RELU).verdict == "bug"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "unspecified"), (2, "inconclusive")])
def test_an_invalid_program_excuses_no_wrong_graph_before_it(factor, verdict):
    kept = []

    def keeping(x):
        kept.append(x.sin())
        torch._dynamo.graph_break()
        return x @ x

    assert caught(keeping, torch.ones(2, 3), backend=first_output(lambda y: y * factor)).verdict == verdict


def test_check_raises_where_the_mistake_is_in_the_call():
    with pytest.raises(RuntimeError):
        check(lambda x: x @ x, torch.randn(2, 3), backend="eager")
