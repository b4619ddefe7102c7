"""The entry point: the options, the marker, and what a verdict does to a test's outcome."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pytest

from torchverdict.api import watch
from torchverdict.errors import TorchVerdictError
from torchverdict.plugin.summary import TOOL_ERROR, Summary, attach
from torchverdict.reporters.page import printable
from torchverdict.reporters.shown import Report, saved
from torchverdict.results import Ending, Stop
from torchverdict.verdict import Verdict
from torchverdict.watching.session import Session


class Watching:
    """Installing the hooks looks at every object in the process, so they are kept from test to test."""

    def __init__(self) -> None:
        self.is_hooked = False
        self._hooks = contextlib.ExitStack()
        self._session: Session | None = None

    def begin(self) -> None:
        self._session = self._session or watch(check_every=1).__enter__()
        if not self.is_hooked:
            from torchverdict.watching.watcher import watcher

            watcher.open()
            self._hooks.callback(watcher.close)
            self.is_hooked = True

    def end(self, error: BaseException | None) -> Report | None:
        session, self._session = self._session, None
        if session is not None:
            session.__exit__(None, error, None)
        return session.report if session else None

    def unhook(self) -> None:
        self.end(None)
        self._hooks.close()
        self.is_hooked = False


def made_compiled_calls(report: Report) -> bool:
    """A call that raises as it does in eager mode is none, and one that Dynamo left to eager mode is."""
    counts = ((each.calls_checked, each.calls_not_compiled, each.calls_left_out) for each in report.regions)
    return bool(report.findings or report.doubts) or any(map(any, counts))


# The older kind of wrapper, because the newer would stop an old pytest from starting at all.
Wrapper = Generator[None, Any, None]

_MARKER = "torchverdict(enabled=True, *, strict=None)"
# torch logs dozens of these in each compile, and they would bury the report.
_EMPTY_TRACE_RECORD = re.compile(r"^\S*DEBUG\S* *\S* +torch\.__trace:\S+ *$\n?", re.M)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchverdict")
    group.addoption("--torchverdict", action="store_true", help="judge every compiled call, and fail a test on a bug")
    group.addoption("--torchverdict-strict", action="store_true", help="the same, and fail it on inconclusive too")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARKER}: judge this test's compiled calls, or with False do not")
    strict = config.getoption("torchverdict_strict")
    default = Policy(strict or config.getoption("torchverdict"), strict)
    config.pluginmanager.register(Outcomes(default), "torchverdict-outcomes")
    config.pluginmanager.register(Summary(default.enabled), "torchverdict-summary")


@dataclass(frozen=True)
class Policy:
    enabled: bool
    strict: bool

    def for_test(self, item: pytest.Item) -> Policy:
        if (marker := item.get_closest_marker("torchverdict")) is None:
            return self
        given = dict(zip(["enabled"], marker.args, strict=False)) | dict(marker.kwargs)
        enabled, strict = given.pop("enabled", True), given.pop("strict", None)
        if given or len(marker.args) > 1 or not (isinstance(enabled, bool) and isinstance(strict, bool | None)):
            raise TorchVerdictError(f"The marker is {_MARKER}, and takes only True and False.")
        return Policy(enabled, self.strict if strict is None else strict)

    def fails_on(self, verdict: Verdict) -> bool:
        return verdict is Verdict.BUG or (self.strict and verdict is Verdict.INCONCLUSIVE)


class Outcomes:
    """A test's setup and its body are one session, since a fixture may run the forward pass. Teardown is another."""

    def __init__(self, default: Policy) -> None:
        self._default = self._policy = default
        self._watching = Watching()
        # Of the phase that has just ended.
        self._found: Report | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._begin(item)
        outcome = yield
        if outcome.excinfo:
            self._end(outcome)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Wrapper:
        self._end((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        # What kept the setup from being watched has been reported already.
        if self._policy.enabled and self._watching.is_hooked:
            self._watching.begin()
        self._end((yield))

    def pytest_sessionfinish(self) -> None:
        self._watching.unhook()

    def _begin(self, item: pytest.Item) -> None:
        try:
            self._policy = self._default.for_test(item)
            if self._policy.enabled:
                self._watching.begin()
            else:
                self._watching.unhook()
        except TorchVerdictError as error:
            self._watching.unhook()
            self._found = Report(ending=Ending(Stop.TOOL_ERROR, str(error)))

    def _end(self, outcome: Any) -> None:
        error = outcome.excinfo[1] if outcome.excinfo else None
        self._found = self._watching.end(None if isinstance(error, pytest.skip.Exception) else error) or self._found

    # Outermost: a bug is raised before xfail looks at the outcome, and a tool error overrides what xfail made of it.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Wrapper:
        found, self._found = self._found, None
        if found is None:
            yield
        elif found.ending.kind is Stop.TOOL_ERROR:
            _fail_regardless((yield).get_result(), found)
        elif made_compiled_calls(found):
            text = _with_next_step(found)
            if call.excinfo is None and self._policy.fails_on(found.verdict):
                call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when).excinfo
            result = (yield).get_result()
            attach(result, found.verdict.value, found.summary)
            cleaned = ((title, _EMPTY_TRACE_RECORD.sub("", content)) for title, content in result.sections)
            result.sections = [(title, content) for title, content in cleaned if content.strip()]
            if not (call.excinfo and _quotes(call.excinfo.value, found)):
                _add_section(result, text)
            elif found.directory and text not in str(call.excinfo.value):
                _add_section(result, f"torchverdict analyze {shlex.quote(str(found.directory))}")
        else:
            attach((yield).get_result(), None, "")


def _with_next_step(found: Report) -> str:
    """A bug is saved, so that `analyze` can go on from it. The test's outcome does not depend on that."""
    try:
        if found._unsaved:
            saved(found)
    except TorchVerdictError as error:
        return f"{found}\n{error}"
    return str(found)


def _quotes(error: BaseException, found: Report) -> bool:
    """It is this plugin's own failure, or that of `assert_compiles_correctly`."""
    messages = (" ".join(each.split()) for each in error.args if isinstance(each, str))
    return any(" ".join(printable(found.summary).split()) in message for message in messages)


def _fail_regardless(result: pytest.TestReport, found: Report) -> None:
    text = f"torchverdict could not judge this test: {printable(found.ending.detail)}"
    if result.failed:
        _add_section(result, text)
    else:
        result.outcome, result.longrepr = "failed", text
        vars(result).pop("wasxfail", None)
    if found.findings:
        _add_section(result, str(found))
    attach(result, TOOL_ERROR, found.ending.detail)


def _add_section(result: pytest.TestReport, text: str) -> None:
    """As part of the traceback where there is one, which --show-capture does not hide."""
    if add := getattr(result.longrepr, "addsection", None):
        add("torchverdict", text)
    else:
        result.sections.append(("torchverdict", text))
