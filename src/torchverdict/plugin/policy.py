"""The torchverdict settings of one test, from the options, pyproject.toml and the test's markers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import pytest

from torchverdict.config import checked_ids
from torchverdict.errors import TorchVerdictError
from torchverdict.verdict import Verdict

MARKER = "torchverdict(enabled=True, *, strict=None, known=())"


@dataclass(frozen=True)
class Policy:
    enabled: bool
    strict: bool
    # The ids of the findings that do not fail a test: those of the project, and those of its markers.
    known: tuple[str, ...]
    marked: tuple[str, ...] = ()

    def for_test(self, item: pytest.Item) -> Policy:
        """Return this policy with the closest marker applied, and the known ids of all markers.

        Raise TorchVerdictError if a marker is invalid.
        """
        if not (markers := list(item.iter_markers("torchverdict"))):
            return self
        marked = tuple(
            it for each in markers for it in checked_ids(each.kwargs.get("known", ()), "The marker's `known`")
        )
        given = dict(zip(["enabled"], markers[0].args, strict=False)) | dict(markers[0].kwargs)
        enabled, strict, _ = given.pop("enabled", True), given.pop("strict", None), given.pop("known", ())
        if given:
            raise TorchVerdictError(f"The marker is {MARKER}, and has no keyword `{next(iter(given))}`.")
        if len(markers[0].args) > 1 or not (isinstance(enabled, bool) and isinstance(strict, bool | None)):
            raise TorchVerdictError(f"The marker is {MARKER}, and takes only True and False, and ids for `known`.")
        return dataclasses.replace(
            self, enabled=enabled, strict=self.strict if strict is None else strict, marked=marked
        )

    def fails_on(self, verdict: Verdict) -> bool:
        return verdict is Verdict.BUG or (self.strict and verdict is Verdict.INCONCLUSIVE)
