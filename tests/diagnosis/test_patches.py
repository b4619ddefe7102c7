"""Remedies as changes to source, and as diffs that git applies. Nothing is compiled."""

import subprocess
import textwrap

import pytest

from torchverdict.candidates.recipes import Conversion
from torchverdict.changes import Changes
from torchverdict.diagnosis import patches
from torchverdict.diagnosis.other_torch import fate_of
from torchverdict.diagnosis.remedies import Remedy, RemedyKind
from torchverdict.results import Ending, Finding, Region, Report, Source, Stop
from torchverdict.verdict import Verdict

PROGRAM = textwrap.dedent("""\
    import torch


    def helper(x):
        return "é" and torch.acosh(x * 2) / 3


    def model(x):
        return helper(x)


    fast = torch.compile(model)
    fast(1)
""")
OFF = Remedy(RemedyKind.SETTINGS, {"torch._inductor.config.pattern_matcher": "False"})


def patches_for(folder, remedy, content=PROGRAM, name="program.py", compiled_at=12):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if isinstance(remedy.source, int):
        remedy.source = Source(str(path), remedy.source)
    finding = Finding(Verdict.BUG, "", source=Source(str(path), 8), compiled_at=Source(str(path), compiled_at))
    return patches.Patcher().patches_for(remedy, finding, [])


def applied(folder, patch, name="program.py"):
    (folder / "fix.patch").write_bytes(patches.unified_diff([patch], folder))
    subprocess.run(["git", "apply", "fix.patch"], cwd=folder, check=True, capture_output=True)
    return (folder / name).read_bytes()


def test_the_named_call_is_wrapped_before_the_whole_expression(tmp_path):
    first, second = patches_for(tmp_path, Remedy(RemedyKind.EXPRESSION, source=5, words=["acosh"]))
    assert first.code.endswith('return "é" and run_eagerly(lambda: torch.acosh(x * 2)) / 3')
    assert second.code.endswith('return run_eagerly(lambda: "é" and torch.acosh(x * 2) / 3)')
    assert applied(tmp_path, first).decode().startswith("import torch\n\n\n@torch.compiler.disable\ndef run_eagerly")


@pytest.mark.parametrize(
    ("expression", "word", "operands", "patched"),
    [
        ("x.cumsum(0)", "cumsum", [0], "x.float().cumsum(0).to(torch.float16)"),
        ("torch.add(x, other=-y)", "add", [0, "other"], "torch.add(x.float(), other=(-y).float()).to(torch.float16)"),
        ("-x * y[0]", "mul", [0, 1], "((-x).float() * y[0].float()).to(torch.float16)"),
        ("torch.add(*pair)", "add", [0, 1], None),
        ("x.cumsum(0).cumsum(1)", "cumsum", [0], None),
    ],
)
def test_a_cast_goes_on_each_operand_and_back_on_the_result(tmp_path, expression, word, operands, patched):
    conversion = Conversion("float", operands, expression.startswith("x."), "float16", "float16")
    remedy = Remedy(RemedyKind.CONVERSION, source=5, words=[word], conversion=conversion)
    found = patches_for(tmp_path, remedy, PROGRAM.replace('"é" and torch.acosh(x * 2) / 3', expression))
    assert [each.code for each in found] == ([f"return {patched}"] if patched else [])
    assert all(patched in applied(tmp_path, each).decode() for each in found)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torch.compile(model)", 'torch.compile(model, options={"pattern_matcher": False})'),
        ("torch.compile(model,)", 'torch.compile(model,options={"pattern_matcher": False})'),
        (
            "torch.compile(model, dynamic=True)",
            'torch.compile(model, options={"pattern_matcher": False}, dynamic=True)',
        ),
        ("model.compile()", 'model.compile(options={"pattern_matcher": False})'),
        (
            'torch.compile(model, options={"pattern_matcher": 1})',
            'torch.compile(model, options={"pattern_matcher": False})',
        ),
    ],
)
def test_an_option_goes_into_the_compile_call(tmp_path, before, after):
    patch, *_ = patches_for(tmp_path, OFF, PROGRAM.replace("torch.compile(model)", before))
    assert applied(tmp_path, patch).decode() == PROGRAM.replace("torch.compile(model)", after)


def test_an_option_for_a_bare_decorator(tmp_path):
    (patch,) = patches_for(tmp_path, OFF, PROGRAM.replace("def model", "@torch.compile\ndef model"), compiled_at=8)
    assert b'@torch.compile(options={"pattern_matcher": False})\ndef model' in applied(tmp_path, patch)


def test_beside_a_mode_the_setting_is_assigned(tmp_path):
    (patch,) = patches_for(tmp_path, OFF, PROGRAM.replace("(model)", '(model, mode="max-autotune")'))
    result = applied(tmp_path, patch)
    assert result.startswith(b"import torch\nimport torch._inductor.config\n")
    assert b"torch._inductor.config.pattern_matcher = False\nfast = " in result


def test_fullgraph_is_dropped_only_for_a_patch_that_breaks_the_graph(tmp_path):
    content = PROGRAM.replace("(model)", "(model, fullgraph=True)")
    finding = Finding(Verdict.BUG, "", compiled_at=Source(str(tmp_path / "program.py"), 12))
    breaking = patches_for(tmp_path, Remedy(RemedyKind.FUNCTION, source=5), content)
    assert patches.Patcher().allowing_breaks(breaking, finding)[-1].code == "torch.compile(model, fullgraph=False)"
    assert len(patches.Patcher().allowing_breaks(patches_for(tmp_path, OFF, content), finding)) == 1


def test_a_function_is_left_out_but_not_the_compiled_one(tmp_path):
    assert patches_for(tmp_path, Remedy(RemedyKind.FUNCTION, source=9)) == []
    (patch,) = patches_for(tmp_path, Remedy(RemedyKind.FUNCTION, source=5))
    assert b"@torch.compiler.disable\ndef helper" in applied(tmp_path, patch)


def test_a_submodule_is_left_out(tmp_path):
    (patch,) = patches_for(tmp_path, Remedy(RemedyKind.MODULE, name="blocks.7"))
    assert b'fast = torch.compile(leave_to_eager(model, "blocks.7"))' in applied(tmp_path, patch)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("torch\n", "torch  # coding\n", 1).rstrip().encode(),
        lambda text: (
            text.replace("\n\n", "\n# coding: latin-1\n", 1).replace("import torch\n#", "#\n#").encode("latin-1")
        ),
        lambda text: text.replace("    ", "\t").encode(),
    ],
    ids=["crlf", "bom", "no last newline", "latin-1 and no import", "tabs"],
)
def test_every_other_byte_of_the_file_survives(tmp_path, save):
    content, name = save(PROGRAM), "my program.py"
    patch, _ = patches_for(tmp_path, Remedy(RemedyKind.EXPRESSION, source=5, words=["acosh"]), content, name)
    result = applied(tmp_path, patch, name)
    compile(result, name, "exec")
    untouched = [line for line in content.splitlines(keepends=True) if b"acosh" not in line]
    assert all(line in result.splitlines(keepends=True) for line in untouched)
    assert result.count(b"\r\n") in (0, result.count(b"\n"))
    assert b"run_eagerly(lambda: torch.acosh(x * 2)) / 3" in result


def test_no_diff_reaches_outside_the_folder_of_the_run(tmp_path):
    (patch,) = patches_for(tmp_path, OFF)
    with pytest.raises(patches.NoDiff, match="outside the folder"):
        patches.unified_diff([patch], tmp_path / "elsewhere")


@pytest.mark.parametrize(
    ("findings", "region", "gone"),
    [
        ([], Region("f", calls=3, calls_checked=3), True),
        ([Finding(Verdict.ROUNDING, "")], Region("f", calls=3, calls_checked=3), True),
        ([Finding(Verdict.BUG, "")], Region("f", calls=3, calls_checked=3), False),
        ([Finding(Verdict.INCONCLUSIVE, "")], Region("f", calls=3, calls_checked=3), None),
        ([], Region("f", calls=2, calls_checked=2), None),
        ([], Region("f", calls=3, calls_checked=1, calls_not_compiled=2), None),
        ([], None, None),
    ],
)
def test_a_bug_is_gone_in_another_torch_only_if_its_call_was_judged_there(findings, region, gone):
    there = Report(findings, [region] if region else [], ending=Ending(Stop.FINISHED))
    assert fate_in(there, Finding(Verdict.BUG, "", call=3), "f") is gone


def fate_in(there, finding, name):
    return fate_of(finding, Changes.between(Report([finding], [Region(name)]), there))[0]


@pytest.mark.parametrize(("judged", "gone"), [(1, None), (3, True)])
def test_a_wrong_gradient_is_not_gone_because_another_call_had_its_gradients_judged(judged, gone):
    region = Region("model", calls=3, calls_checked=3, calls_with_gradients=3, gradients_checked=judged)
    there = Report([], [region], ending=Ending(Stop.FINISHED))
    assert fate_in(there, Finding(Verdict.BUG, "", phase="backward", call=3), "model") is gone
