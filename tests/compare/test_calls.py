"""What `compare` takes, what it lines up, and what it leaves as it was."""

import copy

import pytest
import torch
from support import codes, first_output, flat
from torch import nn

import torchverdict


def model(approximate="none"):
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(approximate), nn.LayerNorm(16), nn.LayerNorm(16)).bfloat16()


def like(reference, approximate="none"):
    candidate = model(approximate)
    candidate.load_state_dict(reference.state_dict())
    return candidate


class Norm(nn.BatchNorm1d):
    def forward(self, x):
        variance, mean = torch.var_mean(x, 0, correction=0)
        with torch.no_grad():
            self.running_mean = self.running_mean.lerp(mean, self.momentum)
            self.running_var.lerp_(x.var(0), 0.1)
            self.num_batches_tracked += 1
        return (x - mean) * torch.rsqrt(variance + self.eps) * self.weight + self.bias


@pytest.fixture
def x():
    return torch.randn(8, 16).bfloat16()


def test_two_modules_have_their_gradients_matched_by_name(x):
    reference = model()
    report = torchverdict.assert_equivalent(reference, like(reference), x)
    assert (report.verdict, report.total("gradients_checked"), report.not_checked) == ("identical", 1, [])
    with pytest.raises(AssertionError, match="in module 1"):
        torchverdict.assert_equivalent(reference, like(reference, "tanh"), x)


def test_two_functions_that_each_call_a_model(x):
    reference = model()
    candidate = like(reference)
    right = torchverdict.compare(lambda x: reference(x), lambda x: candidate(x), x)
    assert (right.verdict, right.not_checked) == ("identical", [])
    candidate[3].register_full_backward_pre_hook(lambda _, grads: (grads[0] * 1.01,))
    wrong = torchverdict.compare(lambda x: reference(x), lambda x: candidate(x), x)
    assert (wrong.verdict, wrong.findings[0].phase) == ("bug", "backward")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda candidate: candidate.pop(3), "Only the reference has `3.bias`, `3.weight`"),
        (
            lambda candidate: candidate[0].float(),
            r"`0.weight` is bfloat16\[16, 16\] on cpu in the reference, and float32",
        ),
        (lambda candidate: candidate[2].bias.data.add_(1), "other values in `2.bias`"),
    ],
)
def test_a_mismatch_of_parameters_is_named(x, change, message):
    reference = model()
    change(candidate := like(reference))
    with pytest.raises(torchverdict.TorchVerdictError, match=message):
        torchverdict.compare(reference, candidate, x)


def test_buffers_are_compared_whether_they_are_written_to_or_replaced():
    x = torch.randn(8, 16)
    right = torchverdict.compare(nn.BatchNorm1d(16), Norm(16), x)
    wrong = torchverdict.compare(nn.BatchNorm1d(16), Norm(16, momentum=0.01), x)
    assert (right.verdict, right.remarks, wrong.findings[0].differences[0].name) == (
        "rounding",
        [],
        "self.running_mean",
    )


def test_writes_to_arguments(x):
    def in_place(x):
        return x.mul_(2).sum()

    def out_of_place(x):
        return (x * 2).sum()

    assert codes(torchverdict.compare(out_of_place, in_place, x).findings[0]) == ["fault.writes"]
    assert codes(torchverdict.compare(in_place, out_of_place, x).findings[0]) == ["fault.does_not_write"]


def test_a_candidate_may_keep_a_cache_of_its_own(x):
    scratch = torch.zeros_like(x)
    report = torchverdict.compare(lambda x: x * 2, lambda x: scratch.copy_(x) * 2, x)
    assert (report.verdict, "keeps for itself, such as `scratch`" in flat(report)) == ("identical", True)


def test_python_state_of_a_module_is_listed_as_not_checked(x):
    class Counting(nn.Module):
        position = 0

        def forward(self, x):
            self.position += 1
            return x

    assert "such as `self.position`" in flat(torchverdict.compare(Counting(), Counting(), x))


def test_agreement_about_nothing_is_not_harmless(x):
    for function in lambda x: None, lambda x: x * torch.nan:
        assert torchverdict.compare(function, function, x).verdict == "inconclusive"


def test_everything_is_left_as_it_was():
    reference, candidate, x = nn.BatchNorm1d(16), Norm(16), torch.randn(8, 16)
    before = copy.deepcopy([reference.state_dict(), candidate.state_dict(), x, torch.get_rng_state()])
    torchverdict.compare(lambda x: reference(x.add_(torch.rand(16))), lambda x: candidate(x.add_(torch.rand(16))), x)
    after = [reference.state_dict(), candidate.state_dict(), x, torch.get_rng_state()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert reference.weight.grad is candidate.weight.grad is None


def test_errors_and_other_forms(x):
    raises = torchverdict.compare(torch.sin, lambda x: x.view(7), x)
    assert (raises.verdict, "where the reference does not" in flat(raises)) == ("bug", True)
    assert "float32 where the reference gives bfloat16" in flat(torchverdict.compare(torch.sin, lambda x: x.float(), x))
    with pytest.raises(RuntimeError, match="invalid for input"):
        torchverdict.compare(lambda x: x.view(7), torch.sin, x)
    with pytest.raises(TypeError, match="candidate must be a function or a module, not Tensor"):
        torchverdict.compare(torch.sin, x, x)


def test_a_compiled_side_is_judged_as_it_is_written_and_as_it_is_compiled(x):
    reference = model()
    assert torchverdict.compare(reference, torch.compile(like(reference), backend="eager"), x).verdict == "identical"
    written = torchverdict.compare(reference, torch.compile(like(reference, "tanh"), backend="eager"), x)
    compiled = torchverdict.compare(reference, torch.compile(like(reference), backend=first_output(torch.neg)), x)
    assert "The candidate is wrong" in flat(written)
    assert "The compiled program is wrong" in flat(compiled)


def test_the_full_report_and_the_page_speak_of_the_two_sides(x):
    report = torchverdict.compare(torch.sin, lambda x: x.sin() * 1.01, x)
    page = report._repr_mimebundle_()["text/html"]
    assert "eager" not in report.details
    assert "between candidate and reference" in page


@pytest.mark.slow
def test_a_package_from_disk(tmp_path, x):
    reference = model()
    exported = torch.export.export(reference, (x,))
    path = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "model.pt2"))
    package = torch._inductor.aoti_load_package(path)
    assert torchverdict.compare(reference, package, x).verdict == "rounding"
    reference[3].eps = 2e-2
    assert torchverdict.compare(reference, package, x).verdict == "bug"


def test_attention_and_cached_decoding_in_transformers():
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    eager, sdpa = (
        AutoModelForCausalLM.from_config(
            LlamaConfig(**sizes, num_attention_heads=2), attn_implementation=each
        ).bfloat16()
        for each in ("eager", "sdpa")
    )
    sdpa.load_state_dict(eager.state_dict())

    def decode(ids):
        steps = [sdpa(ids[:, :4], use_cache=True)]
        steps += (sdpa(ids[:, t : t + 1], past_key_values=steps[0].past_key_values) for t in range(4, 8))
        return torch.cat([each.logits for each in steps], 1)

    ids = torch.randint(50, (2, 8))
    attention = torchverdict.compare(eager, sdpa, ids)
    assert (attention.verdict, attention.findings[0].source.module) == ("rounding", "model.layers.0.self_attn")
    assert torchverdict.compare(lambda ids: sdpa(ids).logits, decode, ids).verdict == "rounding"
