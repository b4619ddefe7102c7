"""Gives a program that asserts nothing a check: it runs twice, once in eager mode, and one value is compared."""

import ast
import copy
from collections.abc import Iterator

from torchverdict.reduction.source.passes import unparse
from torchverdict.reduction.source.single_file import ORIGIN
from torchverdict.results import Finding
from torchverdict.source_file import Function, own_statements, value_of

_CHECK = """\
actual = run()
with torch.compiler.set_stance("force_eager"):
    expected = run()
torch.testing.assert_close(actual, expected, equal_nan=True)
"""


def with_checks(tree: ast.Module, finding: Finding) -> Iterator[str]:
    """Yield one program for each value that might show the difference, the likeliest first."""
    place = finding.called_from
    nodes = list(ast.walk(tree))
    spanning = [
        node
        for node in nodes
        if isinstance(node, ast.stmt)
        and place
        and getattr(node, ORIGIN, "").endswith(place.file.rpartition("/")[2])
        and node.lineno <= place.line <= (node.end_lineno or 0)
    ]
    if not spanning:
        return
    statement = spanning[-1]
    scope = next((each for each in reversed(spanning) if isinstance(each, Function)), tree)
    results = [(statement, text) for text in _results_of(statement)]
    names = _variables(scope)
    last = [each for each in scope.body if not isinstance(each, ast.Return)][-1:]
    gradients = [(end, form.format(name)) for end in last for name in names for form in _GRADIENTS]
    variables = [(end, name) for end in last for name in names]
    for after, text in [*gradients, *variables] if finding.phase == "backward" else [*results, *variables]:
        copied = copy.deepcopy(tree)
        _observe(copied, list(ast.walk(copied))[nodes.index(after)], text)
        yield _twice(copied)


_GRADIENTS = ("{}.grad", "[each.grad for each in {}.parameters()]")


def _results_of(statement: ast.stmt) -> list[str]:
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return [ast.unparse(target) for target in targets[:1] if target]
    value = value_of(statement)
    return [ast.unparse(node) for node in ast.walk(value) if isinstance(node, ast.Call)] if value else []


def _variables(scope: Function | ast.Module) -> list[str]:
    stores = (node for each in own_statements(scope) for node in ast.walk(each) if isinstance(node, ast.Name))
    parameters = [each.arg for each in scope.args.args] if isinstance(scope, Function) else []
    return list(dict.fromkeys([*(node.id for node in stores if isinstance(node.ctx, ast.Store)), *parameters]))[::-1]


def _observe(tree: ast.Module, statement: ast.AST, text: str) -> None:
    """Insert code that records the value of `text`.

    A variable is recorded after the statement. A call within the statement is recorded before it, or in its place if
    the statement is only an expression.
    """
    blocks = (value for node in ast.walk(tree) for _, value in ast.iter_fields(node) if isinstance(value, list))
    block = next(each for each in blocks if statement in each)
    position, note = block.index(statement), ast.parse(f"seen.append({text})").body
    is_part = isinstance(ast.parse(text, mode="eval").body, ast.Call)
    replaces = is_part and isinstance(statement, ast.Expr)
    block[position + (not is_part) : position + (replaces or not is_part)] = note


def _twice(tree: ast.Module) -> str:
    top: list[ast.stmt] = ast.parse("import torch").body
    inside: list[ast.stmt] = []
    variables = {"seen"}
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            if ast.unparse(statement) != "import torch":
                top.append(statement)
        elif isinstance(statement, Function | ast.ClassDef) and not _needed_to_define(statement) & variables:
            top.append(statement)
        else:
            inside.append(statement)
            variables |= set(_variables(ast.Module([statement], []))) | {getattr(statement, "name", "seen")}
    top.sort(key=lambda each: getattr(each, "module", "") != "__future__")
    shared = variables & {node.id for each in top for node in ast.walk(each) if isinstance(node, ast.Name)}
    declaration = f"global {', '.join(sorted(shared))}\n    " if shared else ""
    (run,) = ast.parse(f"def run():\n    {declaration}torch.manual_seed(0)\n    seen = []\n    return seen").body
    assert isinstance(run, ast.FunctionDef)
    run.body[-1:-1] = inside
    taken = {getattr(each, "name", None) for each in top} | variables
    run.name = next(name for name in ("run", "run_program", "run_whole_program") if name not in taken)
    return unparse(ast.Module([*top, run, *ast.parse(_CHECK.replace("run()", f"{run.name}()")).body], []))


def _needed_to_define(definition: Function | ast.ClassDef) -> set[str]:
    """Return the names that are read when the definition runs, and not only when it is called."""
    parts: list[ast.AST] = [*definition.decorator_list]
    if isinstance(definition, ast.ClassDef):
        parts += [*definition.bases, *(each for each in definition.body if not isinstance(each, Function))]
    else:
        parts.append(definition.args)
    return {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}
