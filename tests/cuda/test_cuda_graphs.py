"""mode="reduce-overhead", with torch's own cudagraph_trees: the kernels are judged, and the replay is held to them."""

import pytest
import torch
from gpu_programs import assert_all_kernels_judged, network, watched_and_not
from support import flat, found, needs_cuda
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees
from wrong_triton import wrong_kernel

import torchverdict

pytestmark = needs_cuda


def graphed(model):
    return torch.compile(model, mode="reduce-overhead")


def train(blocks, steps, dtype=torch.float32):
    weights = [each for block in blocks for each in block.parameters()]
    optimizer, losses = torch.optim.SGD(weights, lr=0.1), []
    for x in torch.randn(steps, 32, 64, device="cuda", dtype=dtype):
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        for block in blocks:
            x = block(x)
        loss = x.float().square().mean()
        del x
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def recordings():
    return next(cudagraph_trees.get_manager(0).graph_counter)


@pytest.mark.parametrize("order", ["zero_grad first", "zero_grad between", "two graphs"])
def test_training(order):
    def program():
        model, losses = network(), []
        optimizer, fast = torch.optim.SGD(model.parameters(), lr=0.1), graphed(model)
        head = torch.compile(lambda y: y.square().mean(), mode="reduce-overhead", disable=order != "two graphs")
        for x in torch.randn(6, 32, 64, device="cuda"):
            if order == "zero_grad first":
                optimizer.zero_grad()
            loss = head(fast(x))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, model.state_dict()

    report = watched_and_not(program)
    assert_all_kernels_judged(report)
    assert [each.gradients_checked for each in report.regions] == [6] * len(report.regions)
    assert ("whose memory they reuse" in flat(report)) == (order != "zero_grad first")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_wrong_kernel_inside_a_cuda_graph(phase):
    with wrong_kernel("gelu", phase=phase), torchverdict.watch() as session:
        train([graphed(network().bfloat16())], 3, torch.bfloat16)
    assert (session.verdict, session.report.findings[0].phase) == ("bug", phase), str(session)
    assert found(session.report) & {"fault.kernel", "detail.first_kernel"}


def test_the_programs_own_kernels_are_judged_without_another_compile():
    with wrong_kernel("gelu", factor=1), torchverdict.watch() as session:
        before = counters["aot_autograd"]["total"]
        train([graphed(network().bfloat16())], 4, torch.bfloat16)
    assert_all_kernels_judged(session.report)
    assert counters["aot_autograd"]["total"] == before + 1


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_replay_that_reads_a_stale_input(monkeypatch, phase):
    """The inputs are so alike that the result stays far within the allowance."""
    copy_in = cudagraph_trees.CUDAGraphNode._copy_inputs_and_remove_from_src

    def forgetting(node, targets, sources):
        is_wrong = getattr(node, "graph", None) and (node.parent is None) == (phase == "forward")
        copy_in(node, [each.clone() if is_wrong and torch.is_tensor(each) else each for each in targets], sources)

    monkeypatch.setattr(cudagraph_trees.CUDAGraphNode, "_copy_inputs_and_remove_from_src", forgetting)
    model, (x, cotangent) = network().bfloat16(), torch.randn(2, 32, 64, device="cuda")
    fast = graphed(model)
    with torchverdict.watch(check_every=1) as session:
        for step in range(4):
            model.zero_grad()
            scale = 1 + 0.001 * step
            fast((x * scale).bfloat16()).backward((cotangent * scale).bfloat16())
    finding = session.report.findings[0]
    assert (finding.verdict, finding.phase, finding.call) == ("bug", phase, 3), str(session)
    assert "the replay of their CUDA graph differs" in flat(session)


def test_a_weight_that_the_replay_reads_from_its_old_address(monkeypatch):
    monkeypatch.setattr(torch._C, "_tensors_data_ptrs_at_indices_equal", lambda *_: True)
    model, x = network().bfloat16(), torch.randn(32, 64, device="cuda", dtype=torch.bfloat16)
    fast, old = graphed(model), model[0].weight.data
    with torchverdict.watch(check_every=1) as session, torch.no_grad():
        for _ in range(3):
            fast(x)
        assert session.report.findings[0].verdict.harmless, str(session)
        model[0].weight.data = (old.float() * 1.003).bfloat16()
        fast(x)
    assert "fault.replay" in found(session.report), str(session)


@pytest.mark.parametrize(("keep", "verdict"), [(lambda y: y, "bug"), (torch.detach, "bug"), (torch.clone, "rounding")])
def test_a_program_that_collects_results(keep, verdict):
    fast, batches = graphed(network()), torch.randn(8, 32, 64, device="cuda")
    with torchverdict.watch() as session, torch.no_grad():
        for x in batches[:3]:
            fast(x)
        results = [keep(fast(x)) for x in batches[:3]]
    assert torch.equal(results[0], results[-1]) == (verdict == "bug")
    assert session.verdict == verdict, str(session)
    assert ("Keep a `.clone()` of each" in flat(session)) == (verdict == "bug")


def test_a_module_that_keeps_its_latest_result():
    def program():
        model = network()
        fast, results = graphed(model), []
        with torch.no_grad():
            for x in torch.randn(8, 32, 64, device="cuda"):
                model.latest = fast(x)
                results.append(model.latest.clone())
        return results

    report = watched_and_not(program)
    assert (report.verdict, report.total("calls_checked")) == ("rounding", 8), str(report)


@pytest.mark.parametrize("warmed_up", [False, True])
def test_blocks_whose_results_must_die_when_they_did_in_the_recording(warmed_up):
    def program(watching):
        blocks = [graphed(torch.nn.Sequential(torch.nn.Tanh(), network())) for _ in range(3)]
        losses = train(blocks, 3 * warmed_up)
        with watching as session:
            losses += train(blocks, 8)
        return losses, recordings(), session

    *seen, session = program(torchverdict.watch(check_first=3, check_every=4))
    torch._dynamo.reset()
    assert tuple(seen) == program(torch.enable_grad())[:2]
    assert session.verdict == "rounding", str(session)
    assert all(each.gradients_checked == each.calls_checked for each in session.report.regions)


def test_reruns_do_not_overwrite_the_results():
    batches = torch.randn(5, 8, 300, device="cuda")

    def program():
        torch.manual_seed(0)
        fast = graphed(lambda x: (x.sum(-1) * 1e7).sin() + torch.rand_like(x[:, 0]))
        return [fast(x).clone() for x in batches]

    assert watched_and_not(program).verdict == "unspecified"


def test_a_compiled_optimizer():
    def program():
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
        step = graphed(optimizer.step)
        for x in torch.randn(4, 32, 64, device="cuda"):
            optimizer.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            step()
        return model.state_dict()

    assert_all_kernels_judged(watched_and_not(program))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_another_gpu_than_the_current_one():
    report = torchverdict.check(network().to("cuda:1"), torch.randn(32, 64, device="cuda:1"), mode="reduce-overhead")
    assert_all_kernels_judged(report)


def test_a_decoding_loop_holds_no_collection():
    fast, x = graphed(network()), torch.randn(32, 64, device="cuda")
    with torchverdict.watch() as session, torch.no_grad():
        for _ in range(8):
            scores = fast(x)
            last = scores[-1]
            x = x + last * 0.01
    assert session.verdict == "rounding", str(session)
