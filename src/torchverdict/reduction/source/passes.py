"""The passes that shrink Python source. Each proposes shorter programs that use no new unbound name."""

import ast
import builtins
import copy
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from torchverdict.reduction.reducer import Pass, Proposal

Proposals = Iterator[Proposal[str]]
# Where a node is: the position of its parent in a walk of the tree, and the field that holds it.
Place = tuple[int, str]

_ALWAYS_BOUND = {*dir(builtins), "__file__"}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def fewer_statements(source: str) -> Proposals:
    for place, block in _lists(source, ast.stmt):
        size = max(1, len(block) // 2)
        while size:
            for start in reversed(range(0, len(block), size)):
                cut = block[start : start + size]
                rest = block[:start] + block[start + size :]
                yield from _proposing(source, place, rest or [ast.Pass()], f"delete {_text(cut)}")
            size //= 2


def unwrapped_blocks(source: str) -> Proposals:
    for place, block in _lists(source, ast.stmt):
        for n, statement in enumerate(block):
            bodies: list[list[ast.stmt]] = []
            if isinstance(statement, ast.If | ast.With | ast.Try | ast.While):
                bodies = [statement.body, getattr(statement, "orelse", [])]
            elif isinstance(statement, ast.For) and isinstance(statement.iter, ast.Tuple | ast.List):
                bodies = [[_assign(statement.target, each), *statement.body] for each in statement.iter.elts[-1:]]
            for body in filter(None, bodies):
                yield from _proposing(source, place, [*block[:n], *body, *block[n + 1 :]], f"unwrap {_text(body)}")


def simpler_expressions(source: str) -> Proposals:
    for position, parent in enumerate(ast.walk(ast.parse(source))):
        for field, value in ast.iter_fields(parent):
            for n, node in enumerate(value if isinstance(value, list) else [value]):
                if isinstance(node, ast.expr) and field != "func" and not isinstance(parent, ast.Expr):
                    for part in _parts(node):
                        new = [*value[:n], part, *value[n + 1 :]] if isinstance(value, list) else part
                        yield from _proposing(source, (position, field), new, f"{_text([node])} to {_text([part])}")


def fewer_items(source: str) -> Proposals:
    for position, node in enumerate(ast.walk(ast.parse(source))):
        for field in ("elts", "keywords", "names", "decorator_list"):
            items = getattr(node, field, [])
            for n, item in enumerate(items if len(items) > (field in ("elts", "names")) else ()):
                change = f"{_text([node])[:200]} without {item if isinstance(item, str) else _text([item])}"
                yield from _proposing(source, (position, field), items[:n] + items[n + 1 :], change)


def smaller_numbers(source: str) -> Proposals:
    """Propose smaller integers. Equal ones change together, as they usually stand for the same size."""
    tree = ast.parse(source)
    values = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and type(node.value) is int}
    for value in sorted((each for each in values if each > 8), reverse=True):
        for target in dict.fromkeys((2, 8, value // 2)):
            changed = copy.deepcopy(tree)
            for node in ast.walk(changed):
                if isinstance(node, ast.Constant) and type(node.value) is int and node.value == value:
                    node.value = min(target, value // 2)
            yield Proposal(unparse(changed), f"{value} to {target}")


PASSES: dict[str, Pass[str]] = {
    "statements": fewer_statements,
    "blocks": unwrapped_blocks,
    "items": fewer_items,
    "expressions": simpler_expressions,
    "numbers": smaller_numbers,
}


def unparse(tree: ast.Module) -> str:
    """Return the tree's source, with the blank lines and quotes that a person would use."""
    pieces = []
    for before, statement in zip([None, *tree.body], tree.body, strict=False):
        if before is None:
            gap = ""
        elif isinstance(before, _DEFINITIONS) or isinstance(statement, _DEFINITIONS):
            gap = "\n\n\n"
        else:
            gap = "\n\n" if _is_import(before) and not _is_import(statement) else "\n"
        pieces.append(gap + ast.unparse(ast.fix_missing_locations(statement)).replace(":\n\n", ":\n"))
    text = "".join(pieces) + "\n"
    quoted = text.replace("'", '"')
    return quoted if '"' not in text and _same_tree(quoted, text) else text


def fingerprint(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:32]


def _same_tree(first: str, second: str) -> bool:
    try:
        return ast.dump(ast.parse(first)) == ast.dump(ast.parse(second))
    except SyntaxError:
        return False


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _assign(target: ast.expr, value: ast.expr) -> ast.stmt:
    return ast.Assign([target], value, lineno=0)


def _text(nodes: list[Any]) -> str:
    return "; ".join(ast.unparse(ast.fix_missing_locations(node)) for node in nodes)


def _lists(source: str, kind: type) -> Iterator[tuple[Place, list[Any]]]:
    for position, node in enumerate(ast.walk(ast.parse(source))):
        for field, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], kind):
                yield (position, field), value


def _parts(node: ast.expr) -> list[ast.expr]:
    """Return the subexpressions that might stand in for the node."""
    if isinstance(node, ast.BinOp):
        return [part for part in (node.left, node.right) if not isinstance(part, ast.Constant)]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        receiver = [] if _root_name(node.func.value) in ("torch", "F", "nn") else [node.func.value]
        is_compile = node.func.attr == "compile"
        return [*receiver, *(each for each in node.args[:1] if not is_compile and not isinstance(each, ast.Constant))]
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return [node.operand] if isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant) else []


def _root_name(node: ast.expr) -> str | None:
    return _root_name(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _proposing(source: str, place: Place, value: Any, change: str) -> Proposals:
    tree = ast.parse(source)
    setattr(list(ast.walk(tree))[place[0]], place[1], value)
    try:
        text = unparse(tree)
        compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return
    # Without its seed, a program that draws random numbers could have the bug by luck.
    loses_seed = "seed(" in source and "seed(" not in text and re.search(r"rand\w*", text)
    if len(text) < len(source) and not loses_seed and _unbound(text) <= _unbound(source):
        yield Proposal(text, change)


def _unbound(source: str) -> set[str]:
    used, bound = set[str](), set(_ALWAYS_BOUND)
    binders: dict[type, Callable[[Any], str | None]] = {
        ast.arg: lambda node: node.arg,
        ast.alias: lambda node: (node.asname or node.name).partition(".")[0],
    }
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif name := binders.get(type(node), lambda node: getattr(node, "name", None))(node):
            bound.add(name)
    return used - bound
