"""The lines that every run has: the verdict, what differed, and what was and was not checked."""

import math
import os

from torchverdict import sentences
from torchverdict.reasons import NOT_ABOUT_VALUES, Caveat, Detail, Doubt, Free, Refusal, Skipped
from torchverdict.reporters.page import Page, count
from torchverdict.results import Choices, Difference, Ending, Finding, Measurements, Region, Report, Repro, Stop
from torchverdict.verdict import Verdict

MEANINGS = {
    Verdict.IDENTICAL: "Harmless.",
    Verdict.ROUNDING: "Harmless: floating-point rounding explains every difference.",
    Verdict.UNSPECIFIED: "Harmless: PyTorch allows both results.",
    Verdict.INCONCLUSIVE: "Cannot tell.",
    Verdict.BUG: "The compiled program is wrong.",
}
_MOST_NAMED = 3
_ONLY_MONITORED = ", except for NaN and unusual sizes (see --check-every)"
_NOT_FINITE = "This leaves out the elements where the reference is NaN or infinite."
_ENDINGS = {
    Stop.RUNNING: "The program had not ended when this report was written",
    Stop.ASSERTION: "The program stopped at a failed assertion",
    Stop.EXCEPTION: "The program stopped with an exception",
    Stop.EXIT: "The program exited early",
    Stop.CRASH: "The program was killed",
    Stop.INTERRUPT: "The program was interrupted",
    Stop.TOOL_ERROR: "torchverdict stopped watching",
}
_NO_TOLERANCE = "No tolerance is safe."
_WHERE_IT_GROWS = " `analyze --rerun` shows where the difference grows."


def meaning_of(report: Report) -> str:
    is_candidates = report.verdict is Verdict.BUG and report.findings[0].reference
    return "The candidate is wrong." if is_candidates else MEANINGS[report.verdict]


def headline(report: Report, with_summary: bool = True) -> str:
    summary = f" {report.summary}" if with_summary else ""
    return f"{meaning_of(report)}{summary}{limit_of(report)}{calls_covered(report)}"


def limit_of(report: Report) -> str:
    """Return a sentence on the faults that a harmless verdict could miss, where no sharp check can exist."""
    reasons = (reason for finding in report.findings for each in finding.differences for reason in each.reasons)
    sizes = [
        size
        for each in reasons
        if each.is_a(Detail.RESOLUTION) and isinstance(size := each.facts.get("resolution"), float)
    ]
    if not (sizes and report.verdict.harmless):
        return ""
    return f" But a fault below about {max(sizes):.0e} of a result's size would not show."


def calls_covered(report: Report) -> str:
    checked, calls = report.total("calls_checked"), report.total("calls")
    has_effects = report.verdict.harmless and any(each.is_a(Skipped.EFFECT) for each in report.not_checked_reasons)
    but = f", but not all of {'its' if calls == 1 else 'their'} Python code" if has_effects else ""
    if _vouches_for_a_sample(report):
        return f" This covers {checked:,} of {calls:,} calls{but}."
    everything = f"all {calls:,} calls" if checked == calls > 1 else count(checked, "call")
    return f" This covers {everything}{but}." if report.verdict.harmless and not report.is_comparison else ""


def _vouches_for_a_sample(report: Report) -> bool:
    return report.verdict is not Verdict.BUG and report.total("calls_left_out") > 0


def add_finding(page: Page, finding: Finding, report: Report) -> None:
    source = report.region_of(finding).source
    if source and f"{os.sep}torch{os.sep}nn{os.sep}" in source.file:
        source = finding.compiled_at
    defined = f" ({page.place(source)})" if source else ""
    page.heading(finding.verdict, f"{finding.region}{defined}, {finding.phase}, {_which_call(page, finding)}")
    add_id(page, finding)
    page.rows("Tests", [_first_few(finding.tests)] if finding.tests else [])
    if finding.ranks:
        page.row("Rank" if len(finding.ranks) == 1 else "Ranks", ", ".join(map(str, finding.ranks)))
    elif finding.processes:
        page.row("Process", _first_few(finding.processes))
    if not finding.differences:
        page.row("Found", finding.summary)
    for n, difference in enumerate(finding.differences):
        page.rows("Found" if n == 0 else "Also", _evidence(finding, difference, in_full=n == 0))
    if finding.differences_omitted:
        page.row("Also", f"{count(finding.differences_omitted, 'more difference')}, none worse.")
    page.rows("Choices", [about_choices(page, finding.choices, finding.drew_other_numbers)] if finding.choices else [])
    add_tolerance(page, finding)
    if finding.kernels or (finding.verdict.harmless and finding.resolution):
        page.row("Resolution", _resolution(finding))
    if finding.torch_same is not None:
        page.row("PyTorch", f"torch._dynamo.utils.same, given the float64 reference, says {finding.torch_same}.")
    if finding.advice and (finding.reference or not finding.cause) and not any(map(is_random, finding.differences)):
        page.row("Next", finding.advice)


def add_id(page: Page, finding: Finding) -> None:
    if finding.id:
        page.row("Id", f"{finding.id} (known)" if finding.known else finding.id)


def add_gone(page: Page, report: Report) -> None:
    if ids := report.known_but_gone:
        page.row("Gone", f"Listed as known, and not found in this run: {', '.join(ids)}. Remove what is fixed.")


def _first_few(names: list[str]) -> str:
    return "; ".join([*names[:_MOST_NAMED], "..."] if names[_MOST_NAMED:] else names)


def about_call(page: Page, finding: Finding) -> str:
    return f"The {finding.phase} pass of {_which_call(page, finding)}."


def _which_call(page: Page, finding: Finding) -> str:
    called = f" from {page.place(finding.called_from)}" if finding.called_from else ""
    others = f" and {count(finding.calls - 1, 'other call')}" if finding.calls > 1 else ""
    return f"call {finding.call:,}{called}{others}"


def about_choices(page: Page, choices: Choices, has_other_draws: bool) -> str:
    where = f" ({page.place(choices.source)})" if choices.source else ""
    top = f"the top {'token' if choices.are_tokens else 'choice'} changes"
    text = (
        f"{choices.way.capitalize()} of {choices.name}{where}: {top} in {choices.changed:,} of {choices.total:,} rows"
    )
    text = f"With the same random numbers, {text[0].lower()}{text[1:]}" if has_other_draws else text
    if choices.changed and choices.way != "cross-entropy":
        text += f", first at {'step' if choices.are_tokens else 'call'} {choices.first_changed_call}"
    if choices.changed:
        text += f", all within {number(choices.widest_lead)} of a tie" if choices.widest_lead else ", all exact ties"
    return f"{text}. Log-probabilities differ by at most {number(choices.largest_gap)}."


def add_tolerance(page: Page, finding: Finding, gradients: Finding | None = None) -> None:
    """Add advice on the tolerance for the user's test. `gradients` is a backward finding that is not itself shown."""
    if finding.tolerance:
        rtol, atol = finding.tolerance.rtol, finding.tolerance.atol
        sides = "candidate, reference" if finding.reference else "compiled, eager"
        test = f"torch.testing.assert_close({sides}, rtol={rtol:g}, atol={atol:g})"
        if gradients and (gradients.tolerance is None or gradients.tolerance.atol > atol):
            test += f"  # gradients: {gradients.tolerance.atol:g}" if gradients.tolerance else "  # not for gradients"
        page.row("Your test", test, is_code=True)
    elif finding.verdict is Verdict.ROUNDING:
        flips = next((sentences.of_stored(each) for each in finding.reasons if each.is_a(Detail.FLIPS)), "")
        hint = "" if finding.reference else _WHERE_IT_GROWS
        page.row(
            "Your test",
            f"No tolerance is safe: {flips}." if flips else _NO_TOLERANCE + hint,
        )
    elif finding.verdict.harmless and any(map(is_random, finding.differences)):
        page.row("Your test", "torch._inductor.config.fallback_random = True  # draws as eager mode does", is_code=True)
    elif finding.verdict.harmless and not all(map(has_equal_values, finding.differences)):
        page.row("Your test", "Do not compare these values: either side's are right.")


def has_equal_values(difference: Difference) -> bool:
    return bool(difference.reasons) and all(each.is_a(*NOT_ABOUT_VALUES) for each in difference.reasons)


def is_random(difference: Difference) -> bool:
    return any(each.is_a(Free.RANDOM) for each in difference.reasons)


def _resolution(finding: Finding) -> str:
    if finding.reference:
        return f"A fault of any kind that moves a result by about {finding.resolution:.0e} of its size would show."
    text = "No kernel was checked by itself."
    if kernels := finding.kernels:
        share = f"{kernels.checked:,} of the compiled graph's {count(kernels.operators, 'operator')}"
        text = f"Kernel by kernel: {share}, in which a relative fault of about {kernels.resolution:.0e} would show."
    if finding.resolution:
        text += f" Anywhere else, one that moves a result by about {finding.resolution:.0e} of its size would show."
    return text


def add_omitted(page: Page, report: Report, shown: int) -> None:
    if (more := len(report.findings) - shown) > 0:
        page.row("More", f"{count(more, 'finding')}, none worse than these. The JSON report has them all.")
        page.gap()


def add_coverage(page: Page, report: Report) -> None:
    page.rows("Checked", [_coverage(region) for region in report.regions if region.calls_checked])
    if report.ranks > 1:
        page.row("Job", f"It had {report.ranks} ranks, and all counts are their totals.")
    elif report.processes > 1:
        page.row("Job", f"{report.processes} processes compiled something, and all counts are their totals.")
    add_gone(page, report)
    page.rows("Note", report.remarks)
    notes = [early_stop(page, report.ending)] if report.ending.kind is not Stop.FINISHED else []
    doubts = [doubt for doubt in report.doubts if doubt != report.summary]
    page.rows("Not checked", [*notes, *calls_not_checked(report), *doubts, *report.not_checked])
    page.rows("Try", advice_on(report))
    if report.ending.exit_status is not None:
        page.row("Program", f"Exit status {report.ending.exit_status}.")


def _evidence(finding: Finding, difference: Difference, in_full: bool) -> list[str]:
    measured, name = difference.measurements, finding.known_as(difference.name)
    if measured is None or not in_full:
        return [f"{name} {difference.reason}."]
    return [
        f"{name} ({measured.dtype}{measured.shape}) {difference.reason}.",
        largest_difference(measured),
        distances(measured),
        *reassurances(difference),
    ]


def _coverage(region: Region) -> str:
    gradients = f", and the gradients of {region.gradients_checked}" if region.gradients_checked else ""
    return f"{region.name}: {region.calls_checked} of {count(region.calls, 'call')}{gradients}."


def calls_not_checked(report: Report) -> list[str]:
    notes = []
    for region in report.regions:
        if region.calls_not_compiled:
            notes.append(
                f"{count(region.calls_not_compiled, 'call')} of {region.name} ran no compiled graph (recompile limit, "
                "suppressed errors, compilation switched off, or no tensor work)."
            )
        if region.calls_left_out:
            were_put_off = any(reason.is_a(Skipped.PUT_OFF) for reason in report.not_checked_reasons)
            how = ", left out" if were_put_off else _ONLY_MONITORED
            is_long_ago = region.calls / 10 < region.calls_since_check < region.calls_left_out
            end = f" (among them the last {region.calls_since_check:,})" if is_long_ago else ""
            notes.append(f"{count(region.calls_left_out, 'call')} of {region.name}{end}{how}.")
        if missed := region.calls_with_gradients - region.gradients_checked:
            notes.append(f"The gradients of {count(missed, 'call')} of {region.name}: no backward pass was judged.")
    return notes


def early_stop(page: Page, ending: Ending) -> str:
    where = f" at {page.place(ending.source)}" if ending.source else ""
    detail = f" ({ending.detail.rstrip('.')})" if ending.detail else ""
    return f"{_ENDINGS[ending.kind]}{where}{detail}. Later code was not checked."


def advice_on(report: Report) -> list[str]:
    if report.ending.kind is Stop.ASSERTION and _vouches_for_a_sample(report):
        return ["Your assertion may be about a call that was left out. Run again with --check-every 1."]
    if report.verdict is not Verdict.INCONCLUSIVE:
        return []
    if report.ending.kind is Stop.TOOL_ERROR:
        return ["Put right what stopped torchverdict, and run it again."]
    if not report.ending.is_regular:
        return ["Get the program to run to its end, or to its own comparison, and run it again."]
    if any(reason.is_a(Caveat.SIGNAL) for reason in report.grounds()[0]):
        return ["Run it again, so that no signal arrives during that call."]
    if any(reason.is_a(Doubt.NOT_WATCHED) for reason in report.grounds()[0]):
        return ["Let that process keep its environment, or give its own command to torchverdict run."]
    if any(reason.is_a(Doubt.PROCESS_STOPPED, Doubt.PROCESS_GOES_ON) for reason in report.grounds()[0]):
        return ["Get that process to run to its end, and have the command wait for it."]
    if any(reason.is_a(Doubt.PUT_OFF, Doubt.GRADIENTS_PUT_OFF) for reason in report.grounds()[0]):
        return ["Make one more call, once that is over."]
    if report.summary in report.doubts and report.total("calls_left_out"):
        return ["Run again with --check-every 1."]
    if any(reason.is_a(Refusal.UNKNOWN_PACKAGE) for reason in report.grounds()[0]):
        return ["Export and compile the package in the same process, while it is watched, or use torchverdict.compare."]
    if any(reason.is_a(Doubt.OWN_BRANCH) for reason in report.grounds()[0]):
        return []
    if report.findings and not report.findings[0].verdict.harmless:
        if report.findings[0].advice:
            return []
        return [
            "Compare smaller parts."
            if report.is_comparison
            else "Check smaller parts of the model with torchverdict.check."
        ]
    if report.regions and not report.total("calls_checked"):
        return ["Dynamo left everything to eager mode. TORCH_LOGS=graph_breaks,recompiles shows why."]
    if any(reason.is_a(Skipped.NEVER_CALLED) for reason in report.not_checked_reasons) and not report.regions:
        return ["A method such as `generate` bypasses what torch.compile returns. Use model.compile(), or compile it."]
    if not report.total("calls_checked"):
        return ["Make sure that the program calls what torch.compile returns."]
    return ["See whether the assertion compares runs from different inputs, weights or random states."]


_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


def number(value: float, digits: int = 2) -> str:
    return f"{value:.{digits}g}"


def distances(measured: Measurements) -> str:
    eager, compiled = measured.eager_error, measured.compiled_error
    is_finite = math.isfinite(measured.largest_absolute.reference)
    closer = which_is_closer(measured) if is_finite else _NOT_FINITE
    return (
        f"Distance from float64 (RMS, largest): {measured.sides[0]} {number(eager.rms)}, {number(eager.largest)}; "
        f"{measured.sides[-1]} {number(compiled.rms)}, {number(compiled.largest)}. {closer}"
    )


def which_is_closer(measured: Measurements) -> str:
    eager, compiled = measured.eager_error.rms, measured.compiled_error.rms
    if math.isclose(eager, compiled, rel_tol=0.1):
        return "Both are equally close to float64."
    side = measured.sides[0 if eager < compiled else -1]
    return f"{f'The {side}' if measured.from_compare else side.capitalize()} is closer to float64."


def digits_of(measured: Measurements) -> int:
    """Return the number of digits that tell any two values of the tensor's dtype apart."""
    return 17 if measured.dtype in ("float64", "complex128") or "int" in measured.dtype else 9


def largest_difference(measured: Measurements) -> str:
    element = measured.largest_absolute
    where = f" at {element.index}" if element.index else ""
    values = (number(value, digits_of(measured)) for value in (element.eager, element.compiled, element.reference))
    named = zip((*measured.sides, "float64"), values, strict=False)
    return f"Largest difference{where}: {', '.join(map(' '.join, named))}."


def reassurances(difference: Difference) -> list[str]:
    """Return sentences on why the figures that `assert_close` prints look worse than they are."""
    measured = difference.measurements
    if measured is None or difference.verdict is not Verdict.ROUNDING or not measured.typical_size:
        return []
    epsilon = _EPSILON.get(measured.dtype, 0.0)
    sentences = []
    element, gap = measured.largest_relative, measured.largest_relative.gap
    relative = gap / abs(element.eager) if element.eager else math.inf
    if gap and relative > max(1e-4, 4 * epsilon) and max(abs(element.eager), gap) < measured.typical_size / 20:
        sentences.append(
            f"The largest relative difference, {number(relative)}, is on an element near zero ({number(element.eager)} "
            f"among values of about {number(measured.typical_size)}), where a difference of {number(gap)} looks huge."
        )
    size = max(abs(measured.largest_absolute.eager), measured.typical_size)
    gap = measured.largest_absolute.gap
    if 1e-5 < gap <= size * max(1e-4, 8 * epsilon) and size > 1:
        sentences.append(
            f"The largest absolute difference, {number(gap)}, comes with large values (about {number(size)}): "
            f"it is 1 part in {size / gap:,.0f}."
        )
    return sentences


def describe_size(repro: Repro) -> str:
    graph = (
        "" if repro.ops is None else f", {count(repro.ops, 'op')} on up to {count(repro.largest_input or 0, 'element')}"
    )
    return f"{repro.lines} lines{graph}"
