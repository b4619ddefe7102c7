"""The graph passes, against faults that are predicates on a draft. Nothing is compiled."""

import operator
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import draft_of

from torchverdict.compat.capture import provenance
from torchverdict.experiments.answers import Result, Tried
from torchverdict.graphs import narrowing
from torchverdict.reduction.graph import passes
from torchverdict.reduction.reducer import Reducer

PASSES = passes.in_order(lambda: None)
ORDINARY = [torch.sin, torch.cos, torch.tanh, torch.add, torch.mul, torch.maximum]


def reduce(draft, has_bug):
    def test(drafts):
        return (Tried(Result.SAME_BUG if has_bug(each.program, each) else Result.PASS) for each in drafts)

    assert has_bug(draft.program, draft)
    reducer = Reducer(draft, test)
    reducer.run(PASSES)
    return reducer


def targets(program):
    return [node.target for node in program.units]


def shapes(reducer):
    return [tuple(value.shape) for value in reducer.best.program.inputs]


def random_function(seed, planted):
    """Applies the planted functions in a chain, somewhere among ordinary ones."""
    chooser = random.Random(seed)
    steps = [
        (chooser.choice(ORDINARY), chooser.randrange(99), chooser.randrange(99)) for _ in range(chooser.randint(2, 9))
    ]
    at = chooser.randrange(len(steps))
    steps[at:at] = [(function, -1, -1) for function in planted]

    def function(x, y):
        values = [x, y]
        for step, first, second in steps:
            operands = values[first % len(values)], values[second % len(values)]
            values.append(step(*operands) if step in ORDINARY[3:] else step(operands[0]))
        return values[2:]

    return function


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), width=st.integers(1, 20), is_pair=st.booleans())
def test_random_graphs_reach_the_known_minimum(seed, width, is_pair):
    planted = [torch.exp, torch.erf] if is_pair else [torch.erf]

    def has_bug(program, _):
        last = [node for node in program.units if node.target is torch.erf]
        in_a_chain = last and (not is_pair or last[0].args[0].target is torch.exp)
        return in_a_chain and all(value.shape[1] >= width for value in program.inputs)

    reducer = reduce(draft_of(random_function(seed, planted), torch.randn(6, 21), torch.randn(6, 21)), has_bug)
    assert targets(reducer.best.program) == planted
    assert shapes(reducer) == [(1, width)]
    assert torch.equal(reducer.best.program.inputs[0], torch.ones(1, width))


@settings(max_examples=200, derandomize=True, database=None)
@given(
    st.integers(1, 60).flatmap(
        lambda count: st.tuples(st.just(count), st.sets(st.integers(0, count - 1), min_size=1, max_size=4))
    )
)
def test_narrowing_finds_exactly_the_needed_names(problem):
    count, needed = problem[0], set(map(str, problem[1]))
    found = narrowing.minimise(
        [str(n) for n in range(count)],
        lambda candidates: next((each for each in candidates if needed <= set(each)), None),
    )
    assert set(found) == needed


def test_every_pass_fires():
    def function(x, y):
        hidden = torch.exp(x).sin()
        return torch.erf(hidden), torch.sum(hidden + y, dim=0, keepdim=True), hidden

    def has_bug(program, _):
        needs_ops = torch.exp in targets(program) and torch.erf in targets(program)
        is_joined = needs_ops and all(
            node.args[0].op != "placeholder" for node in program.units if node.target is torch.erf
        )
        return is_joined and torch.sum in targets(program) and bool(program.inputs[0].isnan().any())

    x = torch.randn(9, 7, dtype=torch.float64).t()
    x[5, 7] = torch.nan
    draft = draft_of(
        function, x.requires_grad_(), torch.randn(7, 9), settings={"torch._inductor.config.cpp.simdlen": 1}
    )
    reducer = reduce(draft, has_bug)
    assert set(reducer.successes) == set(PASSES) - {"window"}
    assert (shapes(reducer)[0], reducer.best.settings) == ((1, 1), {})


@pytest.mark.parametrize(("shape", "index"), [([40, 40], [31, 17]), ([40, 40], [0, 39]), ([3, 40, 40], [2, 9, 0])])
def test_the_first_cut_keeps_the_element_that_is_wrong(shape, index):
    x = torch.randn(shape)
    measured = SimpleNamespace(shape=shape, largest_absolute=SimpleNamespace(index=index))
    window = passes.in_order(lambda: SimpleNamespace(measurements=measured))["window"]
    first = next(window(draft_of(lambda x: x.exp(), x)))
    assert first.case.program.inputs[0].flatten().tolist() == [x[tuple(index)].item()]


def test_sizes_that_must_agree_shrink_together():
    def function(x, weight):
        return F.layer_norm(F.pad(x, (0, 30)) @ weight, (24,))

    everything = [F.pad, operator.matmul, F.layer_norm]
    reducer = reduce(
        draft_of(function, torch.randn(5, 10), torch.randn(40, 24)),
        lambda program, _: len(program.units) == len(everything) and program.inputs[-1].shape[1] >= 3,
    )
    assert shapes(reducer)[0] == (1, 1)
    assert shapes(reducer)[1][1] == 3


def test_what_the_bug_depends_on_is_what_passes_when_changed():
    def has_bug(program, _):
        (x,) = program.inputs
        return x.dtype is torch.float16 and len(x) >= 5 and program.units[0].kwargs.get("alpha") == 3

    reducer = reduce(draft_of(lambda x: torch.add(x, x, alpha=3), torch.randn(64).half()), has_bug)
    needs = {each.needs for each in reducer.near_misses}
    assert needs == {"x.shape[0] being at least 5", "alpha=3", "float16 (it passes in float32)"}


@pytest.mark.parametrize("outcome", [Result.OTHER_FAILURE, Result.INVALID, Result.TIMEOUT, Result.PASS])
def test_only_the_same_bug_is_progress(outcome):
    draft = draft_of(lambda x: x.sin().cos(), torch.randn(4))
    reducer = Reducer(draft, lambda all: (Tried(outcome) for _ in all))
    assert reducer.run(PASSES) is draft


def test_a_graph_with_dynamic_shapes_can_tell_its_size():
    program = draft_of(lambda x: x.flip(0), torch.ones(7, 5), dynamic=True).program
    assert (provenance.bytes_of(program.placeholders[0]), program.offloaded(False).disk) == (140, None)
