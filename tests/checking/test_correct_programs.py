"""What only a twin does differently is never the compiler's fault."""

import contextlib

import numpy as np
import pytest
import torch
from support import first_output, flat, watched
from torch import nn

from torchverdict import check


def compiled(function, **options):
    return torch.compile(function, backend="eager", **options)


def returns_a_closure():
    gain = torch.ones(3)

    def make():
        doubled = gain * 2
        return lambda x: x * doubled + gain

    assert compiled(make)()(1.0).tolist() == [3, 3, 3]


def grows_an_argument():
    compiled(lambda x, out: torch.add(x, 1, out=out.resize_(64)))(torch.ones(64), out := torch.zeros(2))
    assert out.sum() == 128


def looks_up_by_identity():
    weight = torch.ones(())
    decays = {id(weight): 0.5}
    assert compiled(lambda w: w * decays.get(id(w), 1.0))(weight) == 0.5


def frees_its_input():
    def use_then_free(shard):
        total = shard.square().sum()
        shard.untyped_storage().resize_(0)
        return total

    assert compiled(use_then_free)(torch.ones(4096)) == 4096


def marks_a_frozen_result():
    model = nn.Sequential(nn.Embedding(5, 3).requires_grad_(False), nn.Linear(3, 2))
    model[0].register_forward_hook(lambda module, args, output: output.requires_grad_())
    compiled(lambda ids: model[1](model[0](ids)).sum())(torch.tensor([1, 2])).backward()


@pytest.mark.parametrize(
    "program",
    [
        returns_a_closure,
        grows_an_argument,
        looks_up_by_identity,
        frees_its_input,
        marks_a_frozen_result,
    ],
)
def test_it_is_identical(program):
    assert watched(program).verdict == "identical"


def outside_its_marked_range():
    torch._dynamo.mark_dynamic(x := torch.ones(9), 0, min=2, max=4)
    compiled(lambda x: x.cos())(x)


def against_the_stance():
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(lambda x: x.cos())(torch.ones(9))


@pytest.mark.parametrize("refused", [outside_its_marked_range, against_the_stance])
def test_a_refusal_that_the_program_asked_for(refused):
    def program():
        with contextlib.suppress(RuntimeError):
            refused()

    report = watched(program)
    assert (report.verdict, "was not compiled" in report.summary) == ("inconclusive", True)


def doubled_if_compiled(x):
    return x * (2 if torch.compiler.is_compiling() else 1)


def test_a_program_that_asks_whether_it_is_compiled_is_compared_on_that_branch():
    report = check(doubled_if_compiled, torch.ones(2), backend="eager")
    assert (report.verdict, "so compare the two branches" in report.summary) == ("inconclusive", True)
    assert check(doubled_if_compiled, torch.ones(2), backend=first_output(torch.neg)).verdict == "bug"


def test_a_branch_for_compiled_code_that_gives_the_same_results():
    seen = []

    def noting(x):
        if not torch.compiler.is_compiling():
            seen.append(1)
        return x.sin()

    report = check(noting, torch.ones(2), backend="eager")
    assert (report.verdict, "about eager mode on the branch for compiled code" in flat(report)) == ("unspecified", True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_lora_step_with_gradient_checkpointing(reentrant):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=20, use_cache=False, **sizes))
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    base.enable_input_require_grads()
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).train()
    ids = torch.randint(20, (2, 5))
    report = watched(lambda: torch.compile(model, backend="aot_eager")(input_ids=ids, labels=ids).loss.backward())
    assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 1), report


@pytest.mark.parametrize(("calls", "verdict"), [(1, "inconclusive"), (2, "identical")])
def test_lazy_modules_are_checked_from_their_second_call(calls, verdict):
    model = compiled(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4)))
    report = watched(lambda: [model(torch.randn(5, 3)).square().sum().backward() for _ in range(calls)])
    assert (report.verdict, "belongs to a lazy module" in flat(report)) == (verdict, True)


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "unspecified"), (first_output(torch.neg), "bug")])
def test_draws_from_numpy(backend, verdict):
    def jitter(x):
        return x + torch.from_numpy(np.random.randn(200)).float()

    assert check(jitter, torch.randn(200), backend=backend).verdict == verdict


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), (first_output(torch.neg), "bug")])
def test_draws_that_are_left_to_numpy(backend, verdict):
    draw = torch.compiler.disable(lambda: torch.tensor(np.random.uniform(0.5, 1)))
    assert check(lambda x: x * draw(), torch.randn(4), backend=backend).verdict == verdict
