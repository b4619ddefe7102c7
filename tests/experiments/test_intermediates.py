"""The rows behind the plot. The graphs are rewritten and the buffers made by hand, so nothing is compiled."""

import copy

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchverdict.compat.lowered import Kernel, Lowered
from torchverdict.errors import NoReference
from torchverdict.experiments import intermediates

aten = torch.ops.aten


def residual(x, weight):
    return torch.add(x.sin() @ weight, x, alpha=0.5).tanh()


def fuse_and_lose_alpha(graph):
    nodes = {node.name: node for node in graph.nodes}
    with graph.inserting_after(nodes["add"]):
        fused = graph.call_function(aten.addmm.default, (nodes["add"].args[1], *nodes["mm"].args))
    nodes["add"].replace_all_uses_with(fused)
    graph.eliminate_dead_code()


def compare(rewrite=lambda graph: None, nameless=(), size=8):
    """Each node is a kernel. The buffers of the `nameless` are no node's value."""
    inputs = list(torch.randn(2, size, size))
    module = make_fx(residual)(*inputs)
    earlier = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    rewrite(module.graph)
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs)
    recording = intermediates.Recording()
    recording.start(Lowered(False, module, earlier=earlier), inputs)
    for node, value in interpreter.env.items():
        if node.op == "call_function":
            kernel = Kernel(False, [node], {node.name: None if node.name in nameless else node.name})
            recording.take(kernel, {node.name: value})
    rows = intermediates.compare_run(recording.runs[0], "forward 1", {}, None)
    return {row.shown.buffer: row.shown for row in rows}


def test_a_wrong_rewrite_is_a_jump_in_the_accumulated_error_and_no_kernels_fault():
    rows = compare(fuse_and_lose_alpha)
    assert {name: row.compiled_error > 0.01 for name, row in rows.items()} == {
        "sin": False,
        "addmm_default": True,
        "tanh": True,
    }
    assert all(row.eager_error < 1e-5 and row.local_verdict == "identical" for row in rows.values())


def test_the_allowance_lies_above_rounding_and_far_below_the_values():
    for row in (*compare().values(), *compare(size=1).values()):
        assert row.local_error < row.allowance < 1e-4 * max(row.size, 1)


def test_a_buffer_is_a_checked_partial_result_only_if_a_ruling_rests_on_it():
    rows = compare(nameless=("mm", "tanh"))
    assert [(rows[name].local_verdict, rows[name].is_partial_result) for name in ("mm", "tanh")] == [
        (None, True),
        (None, False),
    ]


def test_rows_are_not_called_identical_when_the_replay_fails_before_their_ruling(monkeypatch):
    in_lockstep = intermediates._in_lockstep

    def failing_after_one(*arguments):
        for first in in_lockstep(*arguments):
            yield first
            raise NoReference("the next operator has no float64 kernel")

    monkeypatch.setattr(intermediates, "_in_lockstep", failing_after_one)
    rows = compare()
    assert rows["sin"].local_error is not None
    assert {(row.local_verdict, row.is_partial_result) for row in rows.values()} == {(None, False)}


def test_huge_buffers_get_the_same_figures_one_replay_at_a_time(monkeypatch):
    def figures():
        torch.manual_seed(0)
        return compare(fuse_and_lose_alpha)

    together = figures()
    monkeypatch.setattr(intermediates, "_HUGE", 0)
    assert figures() == together
