"""Where a harmless difference began, what amplified it, and which settings remove it."""

import pytest
import torch
import torch.nn.functional as F
from planted import effects, investigate, line_of
from torch._inductor.exc import InductorError

from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.compat.runtime import settings
from torchverdict.diagnosis.causes import harmless
from torchverdict.experiments import timing


def test_skipped_casts_are_shown_to_be_the_cause():
    def program(x, y):
        return x * y + x

    x, y = torch.randn(2, 64).bfloat16()
    try:
        emulated = torch.compile(program, options={"emulate_precision_casts": True})(x, y)
    except InductorError:
        pytest.skip("this torch cannot emulate the casts in C++")
    if not torch.equal(emulated, program(x, y)):
        pytest.skip("this torch does not emulate the casts exactly in C++")
    torch._dynamo.reset()
    finding, diagnosis = investigate(lambda: torch.compile(program)(x, y))
    (culprit,) = diagnosis.analysis.culprits
    assert finding.verdict == "rounding"
    assert "emulate_precision_casts=True removes all" in culprit.cause
    assert effects(culprit)["batch_fusion=False"] == effects(culprit)["epilogue_fusion=False"] == "none"
    assert diagnosis.analysis.exact_settings == ["torch._inductor.config.emulate_precision_casts = True"]
    assert diagnosis.analysis.error < 1
    assert diagnosis.analysis.before.compiled > 0 < diagnosis.analysis.after.compiled


def test_the_timing_of_a_call_leaves_out_the_check_of_its_kernels(monkeypatch):
    def refuse(*_):
        raise SystemExit

    def time_unjudged(call):
        monkeypatch.setattr(KernelJudge, "start", refuse)
        return timing.time_call(call.check, backward=False)

    monkeypatch.setattr(harmless, "explain_harmless", time_unjudged)
    assert investigate(lambda: torch.compile(lambda x: x.sum(0))(torch.rand(300, 2)))[1].compiled > 0


def test_where_no_setting_gives_eagers_bits_the_closest_is_given(monkeypatch):
    def program(x, table):
        return x * x + x, table.sum(0)

    monkeypatch.setattr(settings, "for_eager_kernels", dict)
    _, diagnosis = investigate(lambda: torch.compile(program)(torch.randn(64).bfloat16(), torch.rand(3000, 2)))
    analysis = diagnosis.analysis
    if analysis.exact_settings or not analysis.closest_settings:
        pytest.skip("this torch adds in eager mode's order, or does not emulate the casts")
    assert "torch._inductor.config.emulate_precision_casts = True" in analysis.closest_settings
    assert 0 < analysis.remaining < 0.5


def test_the_origin_and_the_amplifier_are_told_apart():
    def program(table, nearly_singular):
        totals = table.sum(0)
        return nearly_singular @ totals

    table = torch.rand(3000, 1).expand(-1, 2) + 1e-3 * torch.rand(3000, 2)
    _, diagnosis = investigate(lambda: torch.compile(program)(table, torch.tensor([[1.0, -1.0], [-2.0, 2.0]])))
    rows = diagnosis.analysis.trace.intermediates
    assert rows[diagnosis.analysis.began].source.line == line_of(program, "table.sum")
    assert rows[diagnosis.analysis.amplified].source.line == line_of(program, "nearly_singular @")
    assert rows[diagnosis.analysis.amplified].growth > 1000


def test_another_random_stream():
    finding, diagnosis = investigate(lambda: torch.compile(lambda x: x + torch.rand_like(x))(torch.ones(8)))
    assert finding.verdict == "unspecified"
    assert "random number generator of its own" in diagnosis.analysis.culprits[0].cause
    assert diagnosis.analysis.exact_settings == ["torch._inductor.config.fallback_random = True"]


def test_tf32_is_named_where_convolutions_use_it(rounding_processor):
    def in_tf32(x):
        return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)

    def conv2d(x, weight):
        allowed = torch.backends.mkldnn.conv.fp32_precision == "tf32"
        return F.conv2d(*(map(in_tf32, (x, weight)) if allowed else (x, weight)))

    def backend(graph, _):
        return lambda *inputs: [conv2d(*inputs)]

    torch.backends.mkldnn.conv.fp32_precision = "tf32"
    compiled = torch.compile(lambda x, weight: F.conv2d(x, weight), backend=backend)
    _, diagnosis = investigate(lambda: compiled(torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)))
    assert "TF32 turned off removes all" in diagnosis.analysis.culprits[0].cause


def test_max_autotune_is_compared_with_the_default_mode_and_with_eager():
    _, diagnosis = investigate(lambda: torch.compile(lambda x: x.sum(0), mode="max-autotune")(torch.rand(300, 2)))
    expected = (
        f"max-autotune gives the same bits as the default mode, with {diagnosis.analysis.error:.2f} times eager's"
    )
    assert expected in diagnosis.analysis.culprits[0].cause
