"""The entry point: the options, the marker, and what a verdict does to a test's outcome."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Generator
from typing import Any

import pytest

from torchverdict.api import watch
from torchverdict.config import Config, known_in_test
from torchverdict.errors import TorchVerdictError
from torchverdict.plugin.policy import MARKER, Policy
from torchverdict.plugin.summary import TOOL_ERROR, Judged, Summary, attach
from torchverdict.plugin.whole_run import WholeRun
from torchverdict.reporters.page import printable
from torchverdict.reporters.shown import Report, saved
from torchverdict.results import Ending, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict
from torchverdict.watching.session import Session


class Watching:
    """The running test's session, and the hooks, which stay between tests since installing them scans every object."""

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
    """Tell whether a test made compiled calls.

    A call that raises as it does in eager mode does not count. One that Dynamo left to eager mode does.
    """
    counts = ((each.calls_checked, each.calls_not_compiled, each.calls_left_out) for each in report.regions)
    return bool(report.findings or report.doubts) or any(map(any, counts))


# An old-style hook wrapper. The new style would stop an old pytest from starting at all.
Wrapper = Generator[None, Any, None]

# torch logs dozens of these in each compile, and they would bury the report.
_EMPTY_TRACE_RECORD = re.compile(r"^\S*DEBUG\S* *\S* +torch\.__trace:\S+ *$\n?", re.M)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchverdict")
    group.addoption("--torchverdict", action="store_true", help="judge every compiled call, and fail a test on a bug")
    group.addoption("--torchverdict-strict", action="store_true", help="the same, and fail it on inconclusive too")
    group.addoption("--torchverdict-out", metavar="DIR", help="the same, and write one run directory for all tests")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: judge this test's compiled calls, or with False do not")
    is_worker, directory = hasattr(config, "workerinput"), None
    try:
        project = Config.find(config.rootpath)
        out = config.getoption("torchverdict_out")
        strict = config.getoption("torchverdict_strict")
        enabled = bool(strict or out or config.getoption("torchverdict") or project.pytest)
        if out and not config.getoption("collectonly"):
            directory = RunDirectory(out) if is_worker else RunDirectory.create(out)
            if not is_worker:
                config.pluginmanager.register(WholeRun(directory, project.known), "torchverdict-whole-run")
    except TorchVerdictError as error:
        raise pytest.UsageError(f"torchverdict: {error}") from None
    default = Policy(enabled, strict or project.strict, project.known)
    config.pluginmanager.register(Outcomes(default, directory), "torchverdict-outcomes")
    config.pluginmanager.register(Summary(enabled, project.known), "torchverdict-summary")


class Outcomes:
    """The plugin that watches each test and applies the verdict to its outcome.

    A test's setup and its body are one session, since a fixture may run the forward pass. Teardown is another.
    """

    def __init__(self, default: Policy, directory: RunDirectory | None) -> None:
        self._default = self._policy = default
        self._directory = directory
        # The results of the running test's phases so far.
        self._judged: list[Judged] = []
        self._watching = Watching()
        # The report of the phase that has just ended.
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
        # If the setup could not be watched, the reason has been reported already.
        if self._policy.enabled and self._watching.is_hooked:
            self._watching.begin()
        self._end((yield))

    def pytest_sessionfinish(self) -> None:
        self._watching.unhook()
        known_in_test.set(None)

    def _begin(self, item: pytest.Item) -> None:
        try:
            self._policy, self._judged = self._default.for_test(item), []
            known_in_test.set(self._policy.known + self._policy.marked)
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
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        found, self._found = self._found, None
        judged, text = self._judge(found) if found else (None, "")
        self._judged += [judged] if judged else []
        if call.when == "teardown":
            item.user_properties += _junit_properties(self._judged)
        is_judged = found is not None and judged is not None and judged.verdict not in (None, TOOL_ERROR)
        if found and is_judged and call.excinfo is None and self._policy.fails_on(found.verdict_apart_from_known):
            call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when).excinfo
        result = (yield).get_result()
        if found is None or judged is None:
            return
        attach(result, judged)
        if judged.verdict == TOOL_ERROR:
            _fail_regardless(result, found)
        elif is_judged:
            _add_report(result, call, found, text)

    def _judge(self, found: Report) -> tuple[Judged, str]:
        """Return the result of one phase of a test, and the text of its report."""
        if found.ending.kind is Stop.TOOL_ERROR:
            return Judged(TOOL_ERROR, [[TOOL_ERROR, found.ending.detail]], stopped_early=True), ""
        if not made_compiled_calls(found):
            return Judged(None, marked=list(self._policy.marked)), ""
        found.mark_known(self._policy.known + self._policy.marked)
        # The terminal summary lists the known ids that no test had.
        found.known_but_gone = []
        judged, problem = Judged.of(found), ""
        judged.marked = list(self._policy.marked)
        try:
            if self._directory:
                judged.folder = saved(found, self._directory).path.name
            elif found._unsaved and found.verdict_apart_from_known is Verdict.BUG:
                saved(found)
        except TorchVerdictError as error:
            # A failed save does not change the test's outcome, but it leaves the run directory incomplete.
            problem, judged.stopped_early = f"\n{error}", True
        return judged, f"{found}{problem}"


def _junit_properties(phases: list[Judged]) -> list[tuple[str, object]]:
    worst = min(phases, key=lambda each: each.rank, default=None)
    if worst is None or worst.verdict is None:
        return []
    findings = [("torchverdict.finding", f"{label}: {text}") for each in phases for label, text in each.lines]
    return [("torchverdict", worst.verdict), *((name, printable(text)) for name, text in findings)]


def _add_report(result: pytest.TestReport, call: pytest.CallInfo[None], found: Report, text: str) -> None:
    cleaned = ((title, _EMPTY_TRACE_RECORD.sub("", content)) for title, content in result.sections)
    result.sections = [(title, content) for title, content in cleaned if content.strip()]
    if not (call.excinfo and _quotes(call.excinfo.value, found)):
        _add_section(result, text)
    elif found.directory and text not in str(call.excinfo.value):
        _add_section(result, f"torchverdict analyze {shlex.quote(str(found.directory))}")


def _quotes(error: BaseException, found: Report) -> bool:
    """Tell whether the error quotes the report's summary, as this plugin's and `assert_compiles_correctly`'s do."""
    messages = (" ".join(each.split()) for each in error.args if isinstance(each, str))
    return any(" ".join(printable(found.apart_from_known().summary).split()) in message for message in messages)


def _fail_regardless(result: pytest.TestReport, found: Report) -> None:
    text = f"torchverdict could not judge this test: {printable(found.ending.detail)}"
    if result.failed:
        _add_section(result, text)
    else:
        result.outcome, result.longrepr = "failed", text
        vars(result).pop("wasxfail", None)
    if found.findings:
        _add_section(result, str(found))


def _add_section(result: pytest.TestReport, text: str) -> None:
    """Add text to a test's report: to its traceback if it has one, because --show-capture does not hide that."""
    if add := getattr(result.longrepr, "addsection", None):
        add("torchverdict", text)
    else:
        result.sections.append(("torchverdict", text))
