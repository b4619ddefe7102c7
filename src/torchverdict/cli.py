"""The `torchverdict` command. Only the process that runs the user's program imports torch."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torchverdict.changes import Changes
from torchverdict.config import Config
from torchverdict.diagnosis.command import analyze
from torchverdict.errors import TorchVerdictError
from torchverdict.processes.consent import Consent, NeedsRerun, require_fork
from torchverdict.processes.job import latest_report, read_whole_report, save
from torchverdict.processes.launch import launch
from torchverdict.processes.ranks import Rank, launch_rank
from torchverdict.reduction.checkpoints import Options
from torchverdict.reduction.command import finding_to_minify, minify
from torchverdict.reporters.changes import page_of
from torchverdict.reporters.command import FORMS, show
from torchverdict.reporters.text import print_page, print_report, print_safely
from torchverdict.results import Report, Schedule, Stop
from torchverdict.rundir.directory import DEFAULT_PARENT, RunDirectory
from torchverdict.selftest.command import selftest
from torchverdict.selftest.results import render
from torchverdict.verdict import Verdict, decide
from torchverdict.version import VERSION
from torchverdict.watching.progress import tell

Command = Callable[[argparse.Namespace], int]

USAGE_ERROR, INTERRUPTED = 2, 130
_EXIT_STATUS = {Verdict.BUG: 1, Verdict.INCONCLUSIVE: 3}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has closed the pipe. Redirect stdout, or Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return USAGE_ERROR
    except TorchVerdictError as error:
        print(f"torchverdict: {error}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchverdict",
        description="Tells whether a torch.compile mismatch is harmless or a bug.",
        epilog="Exit status: 0 harmless, 1 bug, 2 usage or tool error, 3 inconclusive, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a program and judge its compiled calls",
        usage="%(prog)s [--out DIR] [--analyze] [OPTIONS] [--] (SCRIPT | -m MODULE | COMMAND) [ARGS...]",
        description="Runs a Python script, a module or any command, such as bash, torchrun or accelerate. It checks "
        "the compiled calls of every Python process that this starts against eager mode and float64.",
        allow_abbrev=False,
    )
    run.add_argument("--out", metavar="DIR", help=f"a new or empty folder (default: a new one in {DEFAULT_PARENT})")
    switch = argparse.BooleanOptionalAction
    run.add_argument("--analyze", action=switch, help="then do what `analyze` does")
    run.add_argument("--minify", action=switch, help="then do what `minify` does, if there is a bug")
    run.add_argument("--strict-accuracy", action=switch, help="with --minify: reduce any difference")
    run.add_argument("--check-first", metavar="N", type=int, help="check the first N calls of each compiled function")
    run.add_argument("--check-every", metavar="N", type=int, help="then every Nth; 1 checks all (default: ever fewer)")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="or any command, then its arguments")
    run.set_defaults(command=_run)

    def on_a_run(name: str, command: Command, brief: str, description: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=brief, description=description)
        added.add_argument("directory", metavar="DIR", type=RunDirectory, help="a run directory")
        added.set_defaults(command=command)
        return added

    explain = on_a_run(
        "analyze",
        _analyze,
        "find the line, the cause and a tested workaround",
        "Finds where and why compiled calls differ, from their saved cases. With --rerun it also runs the program "
        "again, to verify the patch and for what no case holds.",
    )
    explain.add_argument(
        "--python",
        metavar="OTHER",
        action="append",
        default=[],
        help="also run the program with this interpreter's torch, to see what is new or gone; may be repeated",
    )
    explain.add_argument(
        "--drift",
        action="store_true",
        help="instead, run the program six times to see whether rounding explains its loss curve",
    )

    reduce = on_a_run(
        "minify",
        _minify,
        "reduce a bug to a few lines of plain PyTorch",
        "Writes DIR/repro/repro.py, from the saved case, or with --rerun from the program. Once stopped, it resumes.",
    )
    reduce.add_argument("--strict-accuracy", action="store_true", help="reduce any difference, harmless ones too")
    reduce.add_argument("--no-isolate", action="store_true", help="run a graph's trials in one process")
    reduce.add_argument("--offload-to-disk", action="store_true", help="keep intermediates on disk even if they fit")
    reduce.add_argument("--budget", metavar="SECONDS", type=float, help="stop after this long, with the best so far")

    for each in (run, explain, reduce):
        each.add_argument(
            "--rerun",
            action=argparse.BooleanOptionalAction,
            help="start the program again, with all that it writes or sends (default: only after a yes at a terminal)",
        )

    report = on_a_run("report", _report, "show a finished run again", "Shows a saved run. It runs none of the program.")
    form = report.add_mutually_exclusive_group()
    for name, shape in FORMS.items():
        form.add_argument(f"--{name}", dest="form", action="store_const", const=name, help=shape.help)
    report.add_argument("-o", "--output", metavar="FILE", help="write it to this file; - is standard output")

    diff = commands.add_parser(
        "diff",
        help="list what is new, fixed and unchanged between two runs",
        description="Compares the findings of two runs, as before and after an upgrade of torch. Exits 1 for a new "
        "bug, and 3 if the new run could hide one.",
    )
    for name in "old", "new":
        diff.add_argument(name, metavar=name.upper(), type=RunDirectory, help=f"the {name} run directory")
    diff.set_defaults(command=_diff)

    test = commands.add_parser(
        "selftest",
        help="see whether verdicts can be trusted on this machine",
        description="Judges correct programs and planted faults. Exits 0 if all is right, 1 if not, and 3 if some "
        "programs cannot run here.",
    )
    test.add_argument("--device", default="cpu", help="such as cuda or cuda:1 (default: cpu)")
    test.set_defaults(command=_selftest)
    return parser


def _run(options: argparse.Namespace) -> int:
    command = options.script if options.module is None else ["-m", *options.module, *options.script]
    command = command[1:] if command[:1] == ["--"] else command
    if command in ([], ["-m"]):
        raise TorchVerdictError("Name the program to run: torchverdict run SCRIPT, or torchverdict run -m MODULE.")
    given, config = argparse.Namespace(**vars(options)), Config.find(Path.cwd())
    for name in ("out", "analyze", "minify", "strict_accuracy", "check_first", "check_every", "rerun"):
        if getattr(options, name) is None:
            setattr(options, name, getattr(config, name))
    if given.strict_accuracy and not options.minify:
        raise TorchVerdictError("--strict-accuracy changes only what --minify reduces. Add --minify.")
    if given.rerun and not (options.analyze or options.minify):
        raise TorchVerdictError("--rerun changes only what --analyze and --minify do. Add one of those.")
    if options.analyze or options.minify:
        require_fork()
    schedule = Schedule.from_options(options.check_first, options.check_every)
    job, rank = (command, options.out, schedule), Rank.current()
    if (finished := launch_rank(rank, *job) if rank else launch(*job)) is None:
        return 0
    directory, report = finished
    if config.known and report.environment:
        report.mark_known(config.known)
        save(directory, report, tidy=False)
    if report.ending.kind is Stop.TOOL_ERROR:
        # A report has no environment if watching never began.
        if report.environment:
            # Without a run directory there will be no later chance to see the details.
            is_saved = (saved := latest_report(directory, {})) is not None and saved.ending.kind is Stop.TOOL_ERROR
            print_report(report, directory if is_saved else None, details=not is_saved)
        raise TorchVerdictError(report.ending.detail)
    if report.ending.kind is Stop.INTERRUPT:
        print_report(report, directory)
        return INTERRUPTED
    consent = Consent(options.rerun, may_ask=True)
    try:
        if options.analyze:
            with _going_on_without_rerun():
                analyze(directory, [], tell, consent)
        if options.minify and finding_to_minify(report, options.strict_accuracy):
            with _going_on_without_rerun():
                minify(directory, Options(options.strict_accuracy), tell, consent)
        elif options.minify:
            tell("there is no bug to minify; --strict-accuracy reduces a harmless difference")
    finally:
        # The verdict is shown even if what follows it fails or is interrupted.
        print_report(latest_report(directory, {}) or report, directory)
    return _status_of(report.verdict_apart_from_known)


@contextlib.contextmanager
def _going_on_without_rerun() -> Iterator[None]:
    """Print NeedsRerun as a hint, not an error: `run` already has a verdict, which decides its exit status."""
    try:
        yield
    except NeedsRerun as how:
        tell(str(how))


def _analyze(options: argparse.Namespace) -> int:
    directory, consent = options.directory, Consent(options.rerun, may_ask=True)
    if not (read_whole_report(directory).findings or options.drift or options.python):
        tell("there are no findings, so there is nothing to analyze")
    report = _then_report(directory, lambda: analyze(directory, options.python, tell, consent, options.drift))
    new = (each.verdict for each in report.new_with_other_torch if each.python in options.python and not each.known)
    return _status_of(report.verdict_apart_from_known, *new)


def _minify(options: argparse.Namespace) -> int:
    directory, consent = options.directory, Consent(options.rerun, may_ask=True)
    chosen = Options(options.strict_accuracy, not options.no_isolate, options.offload_to_disk, options.budget)
    return _status_of(
        _then_report(directory, lambda: minify(directory, chosen, tell, consent)).verdict_apart_from_known
    )


def _then_report(directory: RunDirectory, work: Callable[[], Report]) -> Report:
    config = Config.find(Path.cwd())
    # Treat SIGTERM like Ctrl-C: the worker is ended and the results so far are kept.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = _with_known(work(), config)
    except KeyboardInterrupt:
        print_report(directory.read_report(), directory)
        raise
    print_report(report, directory)
    return report


def _with_known(report: Report, config: Config) -> Report:
    """Mark the findings that the project now lists as known. Outside a project, keep the marks saved with the run."""
    if config.file:
        # A test's markers cannot be read again here, so the known findings of tests stay known.
        marked = (each.id for each in report.findings if each.known and each.tests)
        report.mark_known([*config.known, *marked])
    return report


def _status_of(*verdicts: Verdict) -> int:
    return _EXIT_STATUS.get(decide((), verdicts), 0)


def _diff(options: argparse.Namespace) -> int:
    config = Config.find(Path.cwd())
    old, new = (_with_known(read_whole_report(each), config) for each in (options.old, options.new))
    changes = Changes.between(old, new)
    print_page(page_of(changes, old, new))
    return _status_of(changes.verdict)


def _selftest(options: argparse.Namespace) -> int:
    results, environment = selftest(options.device, tell)
    print_safely(render(results, {"torchverdict": VERSION} | environment))
    failed = [each for each in results if each.problem]
    return 0 if not failed else 3 if all(each.is_unavailable for each in failed) else 1


def _report(options: argparse.Namespace) -> int:
    report = _with_known(read_whole_report(options.directory), Config.find(Path.cwd()))
    show(report, options.directory, options.form, options.output)
    return _status_of(report.verdict_apart_from_known)
