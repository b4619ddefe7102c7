"""The report as one page that needs no network and runs no script, or as a part of a notebook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jinja2

from torchverdict.reporters import evidence, explanation, files, misfits
from torchverdict.reporters.page import Heading, Page, Row, Table, printable, printable_code
from torchverdict.reporters.plots.charts import Chart
from torchverdict.reporters.plots.drift import plot_drift
from torchverdict.reporters.plots.misfits import plot_misfits
from torchverdict.reporters.plots.tensor import Map, plot_histogram, plot_map
from torchverdict.reporters.plots.trace import plot_trace
from torchverdict.reporters.privacy import what_a_repro_reveals
from torchverdict.results import Analysis, Finding, Report
from torchverdict.rundir.directory import RunDirectory

_MOST_FINDINGS, _FEW_ROWS = 20, 16


@dataclass
class Listing:
    caption: str
    lines: list[str]
    first_line: int = 1
    marked: int | None = None


@dataclass
class Folded:
    summary: str
    parts: list[Part]
    is_open: bool = False


Part = Page | Chart | Map | Listing | Folded


@dataclass
class Section:
    title: str
    parts: list[Part] = field(default_factory=list)


def render(report: Report, directory: RunDirectory) -> str:
    # Pure ASCII reads correctly whatever the encoding of the output stream.
    return _Document(report, directory).fill("page.html").encode("ascii", "xmlcharrefreplace").decode()


def render_fragment(report: Report) -> str:
    return _Document(report, None).fill("report.html")


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    for kind in (Page, Chart, Map, Listing, Folded, Heading, Row, Table):
        environment.tests[kind.__name__] = lambda value, kind=kind: isinstance(value, kind)
    return environment


class _Document:
    def __init__(self, report: Report, directory: RunDirectory | None) -> None:
        self._report, self._directory = report, directory

    def fill(self, template: str) -> str:
        report = self._report
        findings = [(each.verdict, _not_empty(self._about(each))) for each in report.findings[:_MOST_FINDINGS]]
        facts = {"report": report, "meaning": evidence.headline(report, with_summary=False), "findings": findings}
        return _templates().get_template(template).render(facts, closing=self._closing())

    def _page(self, add: Callable[..., None], *arguments: Any) -> Page:
        add(page := Page(self._report), *arguments)
        return page

    def _about(self, finding: Finding) -> list[Section]:
        analysis = finding.analysis or Analysis()
        opening = self._page(evidence.add_finding, finding, self._report)
        explanation.add_causes(opening, finding, with_experiments=False)
        opening.rows("Note", analysis.notes)
        kernels = (Listing("", _lines(each.generated_code)) for each in finding.culprits if each.generated_code)
        experiments = (self._page(explanation.add_experiments, finding, each) for each in analysis.culprits)
        patch_command = files.patch_command(self._report, self._directory)
        return [
            Section("", [opening]),
            self._evidence(finding),
            self._along_the_model(finding, analysis),
            self._tensors(finding),
            self._source(finding),
            Section("Generated code", [*kernels]),
            Section("Experiments", [*experiments, self._page(explanation.add_other_torches, finding)]),
            Section("Workaround", [self._page(explanation.add_workaround, finding, patch_command)]),
            self._repro(finding),
        ]

    def _evidence(self, finding: Finding) -> Section:
        section = Section("The evidence")
        if rows := finding.misfits:
            page = self._page(Page.rows, "Evidence", misfits.summary(rows))
            table = Folded("Every kernel and pass", [self._page(misfits.add_table, rows)], len(rows) <= _FEW_ROWS)
            section.parts += [*filter(None, [plot_misfits(page, rows)]), page, table]
        return section

    def _along_the_model(self, finding: Finding, analysis: Analysis) -> Section:
        page = self._page(explanation.add_trace, analysis)
        chart = plot_trace(page, finding, analysis)
        section = Section("Along the model", [chart, page] if chart else [page])
        if analysis.trace and analysis.trace.intermediates:
            section.parts.append(Folded("Every intermediate", [self._page(explanation.add_table, analysis.trace)]))
        return section

    def _tensors(self, finding: Finding) -> Section:
        """Return the section with the plots of each differing tensor.

        Only the worst difference is unfolded: a lesser one may be mere rounding beside a bug that is not in a value.
        """
        section = Section("Inside the tensors")
        for n, difference in enumerate(finding.differences):
            measured = difference.measurements
            plots: list[Part] = list(filter(None, (plot_map(measured), plot_histogram(measured)))) if measured else []
            if measured and plots:
                name = f"{finding.known_as(difference.name)} ({measured.dtype}{measured.shape}): {difference.verdict}"
                section.parts.append(Folded(name, plots, is_open=n == 0))
        return section

    def _source(self, finding: Finding) -> Section:
        if not (finding.source and finding.excerpt):
            return Section("Source")
        place = Page(self._report).place_in_module(finding.source)
        is_placed = any(each.source for each in finding.culprits[:1])
        caption = place if is_placed else f"{place}, where {finding.region} is defined"
        lines = [printable(line.expandtabs()) for line in finding.excerpt.lines]
        return Section("Source", [Listing(caption, lines, finding.excerpt.first_line, finding.source.line)])

    def _repro(self, finding: Finding) -> Section:
        if (repro := finding.repro) is None:
            return Section("Repro")
        text = files.repro_text(self._directory)
        page = self._page(explanation.add_repro, repro, self._directory.given if self._directory else "")
        page.rows("To share", what_a_repro_reveals(repro, text))
        page.rows("Note", [files.NO_REPRO_TEXT] if self._directory and text is None else [])
        section = Section("Repro", [page, Listing("", _lines(text))] if text else [page])
        if repro.nearest_passing:
            section.parts.append(Folded("A variant that passes", [Listing("", _lines(repro.nearest_passing))]))
        return section

    def _closing(self) -> list[Section]:
        report = self._report
        drift = Section("Whole runs")
        if report.drift:
            drift.parts += [self._page(Page.row, "Drift", report.drift.summary), *plot_drift(report.drift)]
        page = self._page(evidence.add_omitted, report, _MOST_FINDINGS)
        explanation.add_new_with_other_torch(page, report)
        evidence.add_coverage(page, report)
        if self._directory:
            explanation.add_next_commands(page, report, self._directory.given)
        if report.environment:
            page.row("Environment", ", ".join(f"{name} {value}" for name, value in report.environment.items()))
        return _not_empty([drift, Section("What the verdict covers", [page])])


def _lines(code: str) -> list[str]:
    return printable_code(code).split("\n")


def _not_empty(sections: list[Section]) -> list[Section]:
    for section in sections:
        section.parts = [part for part in section.parts if not isinstance(part, Page) or part.entries]
    return [section for section in sections if section.parts]
