"""The `torchverdict` command. Only the process that runs the user's program imports torch."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from torchverdict.errors import TorchVerdictError
from torchverdict.report.text import print_report
from torchverdict.results import Report, Stop, Verdict
from torchverdict.rundir.directory import DEFAULT_PARENT, RunDirectory, report_json
from torchverdict.runner.launch import launch

USAGE_ERROR, INTERRUPTED = 2, 130
_EXIT_STATUS = {Verdict.BUG: 1, Verdict.INCONCLUSIVE: 3}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again when it flushes at exit.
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
    parser.add_argument("--version", action="version", version=importlib.metadata.version("torchverdict"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a program and judge every compiled call",
        usage="%(prog)s [--out DIR] (SCRIPT | -m MODULE) [ARGS...]",
        description="Runs a program as python would, and checks each compiled call against eager mode and float64.",
        allow_abbrev=False,
    )
    run.add_argument("--out", metavar="DIR", help=f"a new or empty folder (default: a new one in {DEFAULT_PARENT})")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, then its own arguments")
    run.set_defaults(command=_run)

    report = commands.add_parser("report", help="show a finished run again; runs none of the program")
    report.add_argument("directory", metavar="DIR", help="a folder that `torchverdict run` wrote")
    report.add_argument("--json", action="store_true", help="print the report as JSON")
    report.set_defaults(command=_report)
    return parser


def _run(options: argparse.Namespace) -> int:
    command = options.script if options.module is None else ["-m", *options.module, *options.script]
    command = command[1:] if command[:1] == ["--"] else command
    if command in ([], ["-m"]):
        raise TorchVerdictError("Name the program to run: torchverdict run SCRIPT, or torchverdict run -m MODULE.")
    directory, report = launch(command, options.out)
    if report.ending.kind is Stop.TOOL_ERROR:
        if report.findings:
            print_report(report, directory.given)
        raise TorchVerdictError(report.ending.detail)
    print_report(report, directory.given)
    return INTERRUPTED if report.ending.kind is Stop.INTERRUPT else _exit_status(report)


def _report(options: argparse.Namespace) -> int:
    directory = RunDirectory(options.directory)
    report = directory.read_report()
    if options.json:
        sys.stdout.write(report_json(report))
    else:
        print_report(report, directory.given)
    return _exit_status(report)


def _exit_status(report: Report) -> int:
    return _EXIT_STATUS.get(report.verdict, 0)
