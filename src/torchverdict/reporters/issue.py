"""A draft of a PyTorch issue, with what the torch.compile bug template asks for. A person reads it and files it."""

import textwrap
from collections.abc import Iterator

from torchverdict.candidates.candidate import candidate_named
from torchverdict.reasons import Misdeclared
from torchverdict.reporters import evidence, explanation, files, markdown
from torchverdict.reporters.evidence import number
from torchverdict.reporters.page import Page, count
from torchverdict.reporters.privacy import Scrubber, what_a_repro_reveals
from torchverdict.reporters.text import lay_out
from torchverdict.results import Culprit, Effect, Finding, Report, Sign
from torchverdict.rundir.directory import REPRO, TORCH_TRACE, RunDirectory
from torchverdict.verdict import Verdict

# GitHub takes 65,536 characters in all.
_MOST_CHARACTERS = 20_000
# The experiments that stop the compiler early, in order, and the backends that do the same.
_STOPS = {
    "dynamo": "`eager`",
    "aot": "`aot_eager`",
    "decomposed": "`aot_eager_decomp_partition`",
    "passes": "Inductor's graph passes, with eager kernels",
}
_OUTCOMES = {Effect.CURES: "right", Effect.NONE: "**wrong**"}


def render(report: Report, directory: RunDirectory) -> str:
    bugs = [each for each in report.findings if each.verdict is Verdict.BUG and not _is_own_fault(each)]
    bugs = [each for each in bugs if not report.follows_from_forward(each)]
    draft = _Draft(report, directory)
    blocks = draft.about(min(bugs, key=lambda each: each.repro is None), len(bugs) - 1) if bugs else draft.refusal()
    return "\n\n".join(blocks)


def _is_own_fault(finding: Finding) -> bool:
    causes = [culprit.reasons for culprit in _culprits(finding)] or [finding.reasons]
    return all(any(reason.is_a(Misdeclared) for reason in reasons) for reasons in causes)


def _culprits(finding: Finding) -> list[Culprit]:
    return finding.analysis.culprits if finding.analysis else []


class _Draft:
    """The Markdown of one issue. All text from the run goes through `_span`, `_block` or `_rows`, which scrub it."""

    def __init__(self, report: Report, directory: RunDirectory) -> None:
        self._report, self._directory = report, directory
        self._scrubber = Scrubber(report.cwd)

    def _span(self, text: str) -> str:
        return markdown.span(self._scrubber.text(text))

    def _block(self, text: str, language: str = "text") -> str:
        return markdown.block(self._scrubber.text(text), language)

    def _page(self) -> Page:
        return Page(self._report, self._scrubber.text)

    def _rows(self, page: Page) -> list[str]:
        return [markdown.block(text)] if (text := lay_out(page)) else []

    def refusal(self) -> Iterator[str]:
        report, page = self._report, self._page()
        page.heading(report.verdict, evidence.headline(report))
        if report.verdict is Verdict.IDENTICAL:
            yield "There is nothing to file."
        elif report.verdict.harmless:
            yield "There is nothing to file. PyTorch does not promise that compiled and eager agree bit for bit."
        elif report.verdict is Verdict.BUG:
            yield "There is nothing to file with PyTorch: the fault is in a custom operator's declaration."
        else:
            yield "There is nothing to file yet: no bug was shown, and none was ruled out."
        for finding in report.findings[:1]:
            explanation.add_causes(page, finding, with_experiments=False)
            page.rows("Next", [finding.advice] if finding.advice and not finding.cause else [])
        evidence.add_coverage(page, report)
        yield from self._rows(page)

    def about(self, finding: Finding, others: int) -> Iterator[str]:
        original = files.repro_text(self._directory) if finding.repro else None
        text = self._scrubber.python(original) if original and len(original) <= _MOST_CHARACTERS else None
        steps = "".join(f"\n> - {step}" for step in self._before_filing(finding, others, original, text))
        yield f"> **This is a draft, and nothing has been sent.** Before you file it, and delete this note:{steps}"
        yield f"# {self._title(finding)}"
        yield "### 🐛 Describe the bug"
        page = self._page()
        evidence.add_finding(page, finding, self._report)
        explanation.add_causes(page, finding, with_experiments=False)
        yield from self._rows(page)
        yield from self._repro(finding, text)
        yield from self._ablation(finding)
        yield from self._against_float64(finding)
        yield from self._workaround(finding)
        yield from self._versions(finding)
        yield "*Drafted by torchverdict from a run of the program.*"

    def _backend(self, finding: Finding) -> str:
        return self._report.region_of(finding).options.get("backend", "unknown")

    def _before_filing(self, finding: Finding, others: int, original: str | None, text: str | None) -> Iterator[str]:
        if finding.repro:
            yield from (
                f"**{each}** Share it only if you may." for each in what_a_repro_reveals(finding.repro, original)
            )
            if original is None:
                yield files.NO_REPRO_TEXT
            elif text is None:
                yield f"Attach `{REPRO}`, which is too long to quote. Paths and host names are still in it."
            elif text != original:
                yield "Paths or host names were taken out of the repro. See that it still fails."
            if finding.repro.data:
                yield f"Attach {', '.join(map(self._span, finding.repro.data))}, or see that it fails without."
            if not finding.repro.replayed:
                yield "The repro has not been seen to fail in a fresh process. Run it."
            elif (self._directory.path / TORCH_TRACE).is_file():
                yield f"Attach `{TORCH_TRACE}`, the repro's `TORCH_TRACE` log. Paths are still in it."
        if not (finding.repro and finding.analysis):
            gains = (("analyze", "the ablation", finding.analysis), ("minify", "a repro", finding.repro))
            missing = [(name, gain) for name, gain, done in gains if not done]
            if self._report.command or finding.case:
                yield from (f"Run `torchverdict {name} DIR` for {gain}, and draft again." for name, gain in missing)
            else:
                yield "Add a repro and an ablation. With `torchverdict run --analyze --minify`, the draft has both."
        if not candidate_named(self._backend(finding)).is_pytorchs and finding.stage is None:
            yield f"The backend {self._span(self._backend(finding))} may be at fault. If so, tell its authors instead."
        if others:
            yield f"The run has {count(others, 'more finding')} of a bug, which this draft leaves out."
        if not finding.other_torches:
            yield "Search PyTorch's issues, and try a nightly: `torchverdict analyze DIR --python OTHER`."
        yield "Add the output of `python -m torch.utils.collect_env`, and say in your own words what you were doing."
        yield "Read it all. It quotes names, lines and a few values from your program."

    def _title(self, finding: Finding) -> str:
        subject = ", ".join(map(self._span, finding.ops[:3] or [finding.region]))
        stage = f" ({self._span(finding.stage)})" if finding.stage else ""
        fails = finding.repro is not None and finding.repro.sign in (Sign.ERROR, Sign.CRASH)
        what = "fails where eager mode does not" if fails else "disagrees with eager mode"
        is_gradient = finding.phase == "backward" and not any("backward" in op for op in finding.ops)
        return f"torch.compile {what} on {'the gradient of ' if is_gradient else ''}{subject}{stage}"

    def _repro(self, finding: Finding, text: str | None) -> Iterator[str]:
        yield "#### Repro"
        yield markdown.block(text, "python") if text else "*To be added.*"
        if finding.repro:
            explanation.add_repro_facts(page := self._page(), finding.repro, "Size")
            yield from self._rows(page)
            if text and 0 < len(passing := finding.repro.nearest_passing or "") <= _MOST_CHARACTERS:
                yield markdown.folded("A variant that passes", markdown.block(self._scrubber.python(passing), "python"))
            if text and finding.repro.ops is not None and not finding.repro.data:
                test = f"def test_compiled_agrees_with_eager():\n{textwrap.indent(text, '    ')}"
                yield markdown.folded("As a regression test", markdown.block(test, "python"))

    def _ablation(self, finding: Finding) -> Iterator[str]:
        yield "#### Ablation"
        if not _culprits(finding):
            yield f"*Not made.* The backend was {self._span(self._backend(finding))}."
        for culprit in _culprits(finding):
            as_run = [f"{self._span(self._backend(finding))}, as the program ran", _OUTCOMES[Effect.NONE]]
            yield markdown.table(["Backend", "Result"], [*_stops(culprit), as_run])
            explanation.add_experiments(page := self._page(), finding, culprit)
            yield from self._rows(page)
            if 0 < len(culprit.generated_code) <= _MOST_CHARACTERS:
                yield markdown.folded("Code generated for the original program", self._block(culprit.generated_code))

    def _against_float64(self, finding: Finding) -> Iterator[str]:
        yield "#### The original program against float64"
        rows = [
            [self._span(each.name), self._span(f"{measured.dtype}{measured.shape}")]
            + [
                f"{number(side.rms)}, {number(side.largest)}"
                for side in (measured.eager_error, measured.compiled_error)
            ]
            for each in finding.differences
            if each.verdict is Verdict.BUG and (measured := each.measurements)
        ]
        if not rows:
            yield "No float64 comparison bears on this bug."
            return
        yield markdown.table(["Value", "Type", "Eager's error (RMS, largest)", "Compiled's error (RMS, largest)"], rows)
        if finding.torch_same is not None:
            yield f"`torch._dynamo.utils.same` with `fp64_ref` returns `{finding.torch_same}`."

    def _workaround(self, finding: Finding) -> Iterator[str]:
        if finding.workaround:
            yield "#### Workaround"
            explanation.add_workaround(page := self._page(), finding, None)
            yield from self._rows(page)

    def _versions(self, finding: Finding) -> Iterator[str]:
        yield "### Versions"
        options = self._report.region_of(finding).options
        lines = [f"{name}: {value}" for name, value in self._report.environment.items()]
        lines.append(f"torch.compile options: {', '.join(f'{name}={value}' for name, value in options.items())}")
        lines += [f"{name} = {value}" for name, value in finding.settings.items()]
        if self._report.variables_set:
            lines.append(f"environment variables that the program sets: {', '.join(self._report.variables_set)}")
        if self._report.ranks > 1:
            lines.append(f"ranks: {self._report.ranks}")
        yield self._block("\n".join(lines))
        explanation.add_other_torches(page := self._page(), finding)
        yield from self._rows(page)


def _stops(culprit: Culprit) -> list[list[str]]:
    """Return a table row for each stage at which the compiler was stopped, with its result.

    The stages are tried in order, and only the last before the fault may have been kept as an experiment.
    """
    effects = {each.stopped_after: each.effect for each in culprit.experiments}
    rows: list[list[str]] = []
    for stop, backend in reversed(_STOPS.items()):
        if stop in effects:
            rows.insert(0, [backend, _OUTCOMES.get(effects[stop], "not settled")])
        elif rows:
            rows.insert(0, [backend, "did not have the bug"])
    return rows
