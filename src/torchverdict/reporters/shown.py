"""The report that programs get: the data, which also knows how to show itself."""

from torchverdict import results
from torchverdict.reporters.text import render


class Report(results.Report):
    """The result of watching a program. `str(report)` is the text that the command prints."""

    def __str__(self) -> str:
        return render(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """What a notebook shows."""
        from torchverdict.reporters.html import render_fragment

        return {"text/plain": str(self), "text/html": render_fragment(self)}


def shown(report: results.Report) -> Report:
    return report if isinstance(report, Report) else Report(**vars(report))
