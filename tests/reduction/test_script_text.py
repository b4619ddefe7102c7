"""A written repro has the very inputs and function of its draft. It is run with compilation off."""

import ast

import pytest
import torch
import torch.nn.functional as F
from planted import draft_of

from torchverdict.reasons import Fault
from torchverdict.reduction.graph.function_text import Unprintable
from torchverdict.reduction.graph.script_text import Setup, script_text
from torchverdict.results import Difference, Distance, Element, Measurements
from torchverdict.verdict import Verdict

WRONG = Difference("output[0]", Verdict.BUG, "is wrong")


def run_repro(draft, folder, with_data=True):
    """Returns the text, and the arguments that the repro gives its function."""
    text, inputs = script_text(draft, WRONG, Setup())
    for name, content in inputs.data().items() if with_data else ():
        (folder / name).write_bytes(content)
    seen, namespace = [], {"__file__": str(folder / "repro.py")}

    def compile_nothing(function, **_):
        return lambda *args: (seen.extend((each, each.detach().clone()) for each in args), function(*args))[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", compile_nothing)
        exec(text, namespace)
    return text, seen, namespace["f"]


def shared(count):
    base = torch.randn(count, 6)
    return base[1:], base[:-1].flip(0).t().t()[:, :6], base[:-1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),) * 1,
        lambda: (torch.tensor([torch.nan, -0.0, -torch.inf, 1e-45, 0.1]), torch.tensor(2.5).bfloat16()),
        lambda: (torch.randn(3, 2, 4).permute(2, 0, 1).double(), torch.arange(3, dtype=torch.uint8)[:2]),
        lambda: (torch.randn(4, dtype=torch.complex64), torch.rand(4) > 0.5),
        lambda: shared(3),
        lambda: shared(40),
    ],
    ids=["channels last", "special values", "permuted", "complex", "shared", "shared and large"],
)
def test_inputs_survive_with_values_strides_offsets_and_sharing(tmp_path, make):
    draft = draft_of(lambda *inputs: [each * 2 for each in inputs], *make())
    _, seen, _ = run_repro(draft, tmp_path)
    for original, (live, values) in zip(draft.program.inputs, seen, strict=True):
        torch.testing.assert_close(values, original, rtol=0, atol=0, equal_nan=True)
        assert (live.stride(), live.storage_offset()) == (original.stride(), original.storage_offset())
    storages = [[each.untyped_storage().data_ptr() for each in group] for group in (draft.program.inputs, dict(seen))]
    assert list(map(storages[0].index, storages[0])) == list(map(storages[1].index, storages[1]))


def test_without_its_data_the_repro_runs_on_stand_ins_and_says_so(tmp_path, capsys):
    draft = draft_of(lambda table, rows: table[rows], torch.rand(30, 9), torch.randint(30, (70,)))
    _, seen, _ = run_repro(draft, tmp_path, with_data=False)
    assert "is missing, so x is a seeded stand-in" in capsys.readouterr().out
    assert [values.shape for _, values in seen] == [each.shape for each in draft.program.inputs]


def test_the_function_reads_as_written_and_uses_no_private_name(tmp_path):
    def function(x, w):
        hidden = -(F.gelu(F.linear(x, w)) ** 2)
        hidden[1:, ..., ::2] = float("inf")
        hidden += 1
        values, _ = hidden.to(torch.float16).max(dim=1)
        return torch.special.erfcx(values.float()), (-2) ** x

    args = torch.randn(3, 2), torch.randn(4, 2)
    text, _, written = run_repro(draft_of(function, *args), tmp_path)
    for part in (
        "F.linear(x, y)",
        "hidden[1:, ..., ::2] = torch.inf",
        "hidden += 1",
        "(-2) ** x",
        "torch.special.erfcx(",
    ):
        assert part in text
    assert "._" not in text
    torch.testing.assert_close(written(*args), function(*args), equal_nan=True)


def test_only_the_sketchs_settings_appear(tmp_path):
    changed = {"torch._inductor.config.cpp.simdlen": 1, "torch._functorch.config.cse": False}
    text, _ = script_text(draft_of(torch.sin, torch.ones(2), settings=changed), WRONG, Setup())
    assert 'torch.compile(f, options={"cpp.simdlen": 1})' in text
    assert [line for line in text.splitlines() if "config" in line] == [
        "import torch._functorch.config",
        "torch._functorch.config.cse = False",
    ]


def test_an_error_below_the_default_tolerance_gets_one_that_sees_it():
    element = Element([0], 4e-5, 4.004e-5, 4e-5)
    measured = Measurements("float32", [1], 1, 4e-5, Distance(0, 0), Distance(4e-8, 4e-8), element, element)
    text, _ = script_text(draft_of(torch.erf, torch.ones(1)), Difference("", Verdict.BUG, "", measured), Setup())
    keywords = {each.arg: ast.literal_eval(each.value) for each in ast.parse(text).body[-1].value.keywords}
    assert keywords["atol"] == 0
    assert 1e-5 < keywords["rtol"] < 1e-3


@torch.library.custom_op("text::own", mutates_args=())
def own(x: torch.Tensor) -> torch.Tensor:
    return x + 1


own.register_fake(torch.empty_like)


def test_a_custom_operator_is_left_to_the_source_reducer():
    with pytest.raises(Unprintable, match="custom operator"):
        script_text(draft_of(lambda x: own(x), torch.ones(2)), WRONG, Setup())


@pytest.mark.parametrize(
    ("fault", "warns"), [(Fault.KERNEL, True), (Fault.REWRITTEN, True), (Fault.EXACT_VALUES, False)]
)
def test_a_repro_says_when_rounding_alone_could_fail_it(fault, warns):
    difference = Difference("output[0]", Verdict.BUG, "is wrong", reasons=[fault()])
    text, _ = script_text(draft_of(lambda x: x.sin(), torch.randn(2).bfloat16()), difference, Setup())
    assert ("# The fault is smaller than rounding" in text) is warns
