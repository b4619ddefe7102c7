"""Writes a draft as repro.py: it needs only torch, and its last line fails unless compilation is off."""

import math
import re
import textwrap
from dataclasses import dataclass

import torch

from torchverdict.compat.runtime import devices, settings
from torchverdict.experiments.answers import sign_of
from torchverdict.graphs.program import facts_of
from torchverdict.judge.measure import DEFAULT_TOLERANCES
from torchverdict.reasons import WRONG_KERNELS, Fault
from torchverdict.reduction.graph import formulas
from torchverdict.reduction.graph.draft import Draft
from torchverdict.reduction.graph.function_text import Unprintable, function_text, input_names
from torchverdict.reduction.graph.inputs_text import InputsText, inputs_text
from torchverdict.results import Difference, Sign

_WIDTH = 116
_BELOW_ROUNDING = (
    "The fault is smaller than rounding, so the assertion can fail without it too. `torchverdict run` tells them apart."
)


@dataclass(frozen=True)
class Setup:
    """What every repro of one bug shares."""

    # Statements for state that is not a setting with a name, such as the number of threads.
    setup: tuple[str, ...] = ()
    strict: bool = False
    repeats: int = 1


def script_text(
    draft: Draft, difference: Difference | None, setup: Setup, comments: tuple[str, ...] = ()
) -> tuple[str, InputsText]:
    """Return the text of repro.py for a draft, and its inputs. Raises Unprintable if it cannot be written.

    `difference` is how the draft fails, which decides what the repro asserts.
    """
    inputs = inputs_text(draft.program)
    options, assignments = _settings(draft)
    compiled = f"torch.compile({', '.join(['f', *options])})"
    sign = sign_of(difference)
    check = f"torch.testing.assert_close({{}}, {{}}{_tolerance(difference, setup.strict)})"
    needs_seed = inputs.draws or draft.program.draws or _draws_cotangents(draft)
    seed = [f"torch.manual_seed({formulas.SEED})"] if needs_seed else []
    call = _call(draft, difference, sign)
    arguments = ", ".join(input_names(draft.program))
    if sign in (Sign.ERROR, Sign.CRASH):
        check = "{}"
    if call == [f"return function({arguments})"] and not draft.program.draws:
        sections = [[*seed, *inputs.lines, check.format(f"{compiled}({arguments})", f"f({arguments})")]]
    else:
        body = [f"    {line}" for line in (*seed, *inputs.lines, *call)]
        sections = [["def run(function):", *body], [check.format(f"run({compiled})", "run(f)")]]
    if setup.repeats > 1:
        sections[-1][-1:] = [f"for _ in range({setup.repeats}):  # it comes and goes", f"    {sections[-1][-1]}"]
    sections = [each for each in (inputs.helper, function_text(draft.program), *sections) if each]
    code = "\n\n\n".join("\n".join(map(_wrapped, section)) for section in sections)
    if difference and any(each.is_a(Fault.REWRITTEN, *WRONG_KERNELS) for each in difference.reasons):
        comments = (*comments, _BELOW_ROUNDING)
    header = [f"# {line}" for comment in comments for line in textwrap.wrap(comment, _WIDTH - 2)]
    preamble = "\n\n".join(
        filter(None, ("\n".join([*header, *_imports(code, assignments)]), "\n".join([*setup.setup, *assignments])))
    )
    return f"{preamble}\n\n\n{code}\n", inputs


def _imports(code: str, assignments: list[str]) -> list[str]:
    standard = [f"import {name}" for name in ("math", "pathlib") if re.search(rf"(?<![\w.]){name}\.", code)]
    configs = sorted({f"import {line.partition('.config.')[0]}.config" for line in assignments if ".config." in line})
    functional = ["import torch.nn.functional as F"] if re.search(r"(?<![\w.])F\.", code) else []
    blank = [""] if standard else []
    return [*standard, *blank, "import torch", *configs, *functional]


def _settings(draft: Draft) -> tuple[list[str], list[str]]:
    candidate = draft.program.origin.candidate
    if not settings.is_stock_backend(candidate.name):
        raise Unprintable(f"the backend {candidate.name} is the program's own")
    options = candidate.keywords
    texts = {name: settings.as_literal(value) for name, value in draft.settings.items()}
    if unwritable := [name for name, text in texts.items() if text is None]:
        raise Unprintable(f"the setting {unwritable[0]} holds code")
    own = {name: str(text) for name, text in texts.items() if candidate.option_for(name)}
    if own:
        options.append(candidate.options_keyword(own))
    return options, [settings.statement(name, str(text)) for name, text in texts.items() if name not in own]


def _draws_cotangents(draft: Draft) -> bool:
    return draft.backward and not draft.from_sum


def _call(draft: Draft, difference: Difference | None, sign: Sign) -> list[str]:
    program, names = draft.program, input_names(draft.program)
    written = [any(facts_of(user).writes for user in node.users) for node in program.placeholders]
    copies = [
        f"{name}.clone()" if writes and value.requires_grad else name
        for name, writes, value in zip(names, written, program.inputs, strict=True)
    ]
    call = f"function({', '.join(copies)})"
    contexts = [] if program.modes.grad else ["torch.no_grad()"]
    casting = zip(devices.kinds(), program.modes.autocast, strict=True)
    contexts += [f'torch.autocast("{device}", {dtype})' for device, dtype in casting if dtype]
    writes = any(facts_of(node).writes for node in program.units)
    if not (contexts or draft.backward or writes or sign in (Sign.SHARING, Sign.DETACHED)):
        return [f"return {call}"]
    lines = [f"with {', '.join(contexts)}:", f"    result = {call}"] if contexts else [f"result = {call}"]
    if draft.backward:
        return lines + _backward(draft, names)
    if difference and sign in (Sign.SHARING, Sign.DETACHED):
        first = _named(difference.name, draft)
        if sign is Sign.DETACHED:
            return [*lines, f"return {first}.requires_grad"]
        other = _named(difference.fact("other"), draft)
        return [*lines, f"return {first}.untyped_storage().data_ptr() == {other}.untyped_storage().data_ptr()"]
    returned = ["result", *names] if writes else ["result"]
    return [*lines, f"return {', '.join(returned)}"]


def _named(name: str, draft: Draft) -> str:
    """Translate the trial's name for a result or an input into the repro's name for it."""
    if found := re.match(r"output\[(\d+)\]", name):
        return "result" if len(draft.program.outputs) == 1 else f"result[{found[1]}]"
    if found := re.search(r"args\[(\d+)\]", name):
        return input_names(draft.program)[int(found[1])]
    raise Unprintable(f"{name} cannot be named")


def _backward(draft: Draft, names: list[str]) -> list[str]:
    leaves = [name for name, value in zip(names, draft.program.inputs, strict=True) if value.requires_grad]
    gradients = f"return {', '.join(f'{name}.grad' for name in leaves)}"
    cotangent = "torch.ones_like({0})" if draft.from_sum else "torch.randn({0}.shape).to({0})"
    seed = [] if draft.from_sum else [f"torch.manual_seed({formulas.SEED})"]
    if len(draft.program.outputs) == 1:
        return [*seed, f"result.backward({cotangent.format('result')})", gradients]
    used = [f"result[{n}]" for n in range(len(draft.program.outputs)) if n not in draft.program.unused]
    results = f"[{', '.join(used)}]" if draft.program.unused else "result"
    outputs = f"outputs = [each for each in {results} if each.grad_fn]"
    backward = f"torch.autograd.backward(outputs, [{cotangent.format('each')} for each in outputs])"
    return [outputs, *seed, backward, gradients]


def _tolerance(difference: Difference | None, strict: bool) -> str:
    """Return the tolerance keywords for `assert_close`. Its defaults are kept wherever the bug fails them.

    Unless `strict`, the tolerance is never zero, since rounding would fail that too.
    """
    measured = difference.measurements if difference else None
    if measured is None:
        return ", rtol=0, atol=0, equal_nan=True" if strict else ", equal_nan=True"
    worst = (measured.largest_absolute, measured.largest_relative)
    keywords = ", equal_nan=True" if measured.eager_has_nan else ""
    if strict:
        return f", rtol=0, atol=0{keywords}"
    rtol, atol = DEFAULT_TOLERANCES.get(getattr(torch, measured.dtype).to_real(), (0.0, 0.0))
    if not rtol or any(not each.gap <= 2 * (atol + rtol * abs(each.eager)) for each in worst):
        return keywords
    relative = max(each.gap / abs(each.eager) if each.eager else math.inf for each in worst)
    return f", rtol={min(relative / 4, 1e-2):.0e}, atol=0{keywords}"


def _wrapped(line: str) -> str:
    if len(line) <= _WIDTH or "torch.tensor([" not in line:
        return line
    indentation = " " * (len(line) - len(line.lstrip()))
    head, numbers, tail = re.split(r"(?<=torch\.tensor\(\[)|(?=\])", line, maxsplit=2)
    inner = indentation + "    "
    return "\n".join(
        [head, *textwrap.wrap(numbers, _WIDTH, initial_indent=inner, subsequent_indent=inner), indentation + tail]
    )
