"""The rows behind the plot. The graphs are rewritten and the buffers made by hand, so nothing is compiled."""

import copy

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchverdict.compat.compiler.lowered import Kernel, Lowered
from torchverdict.compat.runtime import devices, tensors
from torchverdict.experiments import intermediates
from torchverdict.experiments.recording import GraphRun
from torchverdict.judge.kernels.stored_values import Outside, Right
from torchverdict.reasons import Fault

aten = torch.ops.aten


def residual(x, weight):
    return torch.add(x.sin() @ weight, x, alpha=0.5).tanh()


def fuse_and_lose_alpha(graph):
    nodes = {node.name: node for node in graph.nodes}
    with graph.inserting_after(nodes["add"]):
        fused = graph.call_function(aten.addmm.default, (nodes["add"].args[1], *nodes["mm"].args))
    nodes["add"].replace_all_uses_with(fused)
    graph.eliminate_dead_code()


def compare(rewrite=lambda graph: None, nameless=(), wrong=()):
    """Each node is a kernel. The buffers of the `nameless` are no node's value."""
    inputs = list(torch.randn(2, 8, 8))
    module = make_fx(residual)(*inputs)
    earlier = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    rewrite(module.graph)
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs)
    kept = [((each, each.device), tensors.storage_bytes(each)) for each in inputs]
    run = GraphRun(Lowered(False, module, earlier=earlier), kept, devices.random_states())
    for node, value in interpreter.env.items():
        if node.op == "call_function":
            kernel = Kernel(False, [node], {node.name: None if node.name in nameless else node.name})
            run.buffers[node.name] = kernel, value
            if node.name not in nameless:
                computed = {node, *(each for each in node.all_input_nodes if each.name in nameless)}
                outside = Outside(Fault.KERNEL(effect=1e-3), [node])
                run.statuses[node] = outside if node.name in wrong else Right(computed, 1e-5)
    rows = intermediates.compare_run(run, "forward 1", {}, None)
    return {row.shown.buffer: row.shown for row in rows}


def test_a_wrong_rewrite_is_a_jump_in_the_accumulated_error_and_no_kernels_fault():
    rows = compare(fuse_and_lose_alpha)
    assert {name: row.compiled_error > 0.01 for name, row in rows.items()} == {
        "sin": False,
        "addmm_default": True,
        "tanh": True,
    }
    assert all(row.eager_error < 1e-5 and row.local_verdict.harmless for row in rows.values())


def test_each_row_has_the_kernel_judges_ruling_in_the_size_of_its_values():
    right, wrong = (compare(wrong=["mm"])[name] for name in ("sin", "mm"))
    assert (right.local_verdict, right.local_error, right.allowance) == ("identical", 0, right.size * 1e-5)
    assert (wrong.local_verdict, wrong.local_error) == ("bug", wrong.size * 1e-3)


def test_a_buffer_is_a_checked_partial_result_only_if_a_ruling_rests_on_it():
    rows = compare(nameless=("mm", "tanh"))
    assert [(rows[name].local_verdict, rows[name].is_partial_result) for name in ("mm", "tanh")] == [
        (None, True),
        (None, False),
    ]


def test_huge_buffers_get_the_same_figures_one_replay_at_a_time(monkeypatch):
    def figures():
        torch.manual_seed(0)
        return compare(fuse_and_lose_alpha)

    together = figures()
    monkeypatch.setattr(intermediates, "_HUGE", 0)
    assert figures() == together
