"""Tells whether a custom operator does what its declaration says. If not, the fault is the user's to fix."""

import os
from typing import Any

import torch
from torch.fx import Interpreter, Node

from torchverdict.checking.state.quiet import quiet
from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import dispatch
from torchverdict.graphs.program import Program
from torchverdict.processes import forks
from torchverdict.reasons import Misdeclared, Reason
from torchverdict.tape.model import Tape
from torchverdict.user_code import describe_error

_CHECKS = {"test_schema": Misdeclared.SCHEMA, "test_faketensor": Misdeclared.FAKE}


def misdeclared(program: Program, unanswered: list[str]) -> tuple[Node, str, Reason] | None:
    """Return the first node whose operator fails `torch.library.opcheck`, the operator's name, and its fault."""
    if not any(map(_custom_op_of, program.units)):
        return None
    found = forks.run(lambda: _first_fault(program))
    unanswered += [found.reason] if isinstance(found, forks.Lost) else []
    if not isinstance(found, tuple):
        return None
    node = next(node for node in program.units if node.name == found[0])
    return node, str(_custom_op_of(node)), found[1]


def written_arguments(tape: Tape, op: str) -> list[str]:
    """Return the names of the arguments that the operator was seen to write to, declared or not."""
    steps = (step for step in tape.steps if step.op is not None and provenance.op_name(step.op) == op)
    return list(dict.fromkeys(name for step in steps for name in step.written))


def _custom_op_of(node: Node) -> str | None:
    name = provenance.op_name(node.target)
    return name if name and not dispatch.is_builtin_name(name) else None


def _described(check: str, error: Any, op: Any) -> Reason:
    fake = dispatch.fake_implementation(op) if check == "test_faketensor" else None
    where = f" at {os.path.basename(fake.co_filename)}:{fake.co_firstlineno}" if fake else ""
    name = str(provenance.op_name(op)).replace(".", "::")
    return _CHECKS[check](op=name, where=where, error=describe_error(error.__cause__ or error))


def _first_fault(program: Program) -> tuple[str, Reason] | None:
    faults: list[tuple[str, Reason]] = []

    class Checker(Interpreter):
        def run_node(self, node: Node) -> Any:
            if _custom_op_of(node) and not faults:
                args, kwargs = self.fetch_args_kwargs_from_env(node)
                op: Any = node.target
                results = torch.library.opcheck(op, args, kwargs, test_utils=list(_CHECKS), raise_exception=False)
                faults.extend(
                    (node.name, _described(name, result, op)) for name, result in results.items() if result != "SUCCESS"
                )
            return super().run_node(node)

    with quiet(), program.modes.restored():
        Checker(program.module).run(*program.arguments())
    return faults[0] if faults else None
