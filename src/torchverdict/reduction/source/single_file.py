"""Gathers a program and the user's modules that it imports into one text."""

import ast
import os
import sysconfig

from torchverdict import redaction
from torchverdict.errors import TorchVerdictError
from torchverdict.reduction.source.passes import unparse
from torchverdict.results import Report
from torchverdict.source_file import SourceFile

# The attribute of a syntax node that holds the path of its file.
ORIGIN = "torchverdict_file"


def main_file(report: Report) -> str | None:
    """Return the real path of the program's main file, or None if the program is an installed one.

    An installed program, such as pytest, loads the user's code in its own way.
    """
    target = report.command[1].replace(".", os.sep) if report.command[0] == "-m" else report.command[0]
    stem = os.path.join(report.cwd, target)
    found = next(
        (path for path in (stem, f"{stem}.py", os.path.join(stem, "__main__.py")) if os.path.isfile(path)), None
    )
    if found is None or os.path.dirname(found) == sysconfig.get_path("scripts"):
        return None
    return os.path.realpath(found)


def gathered(report: Report, path: str) -> ast.Module:
    """Return the main file with the user's imported modules inlined. Nodes keep their line numbers and files."""
    root = report.cwd if report.command[0] == "-m" else os.path.dirname(path)
    body = _Gatherer(root).statements(path, is_main=True)
    futures = [each for each in body if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    if arguments := report.command[2 if report.command[0] == "-m" else 1 :]:
        body = ast.parse(_setting_arguments(arguments)).body + body
    imports: dict[str, ast.stmt] = {}
    for each in body:
        if isinstance(each, ast.Import | ast.ImportFrom):
            imports.setdefault(ast.dump(each), each)
    kept = [each for each in body if not isinstance(each, ast.Import | ast.ImportFrom) or each in imports.values()]
    return ast.Module(sorted(kept, key=lambda each: each not in futures), [])


def _setting_arguments(arguments: list[str]) -> str:
    """Return code that gives the program its arguments, and takes their secrets from the environment."""
    if not any(map(redaction.PLACEHOLDER.search, arguments)):
        return f"import sys\nsys.argv[1:] = {arguments!r}"
    words = (
        f"os.path.expandvars({each!r})" if redaction.PLACEHOLDER.search(each) else repr(each) for each in arguments
    )
    return f"import os\nimport sys\nsys.argv[1:] = [{', '.join(words)}]"


def as_text(report: Report) -> str | None:
    path = main_file(report)
    return unparse(gathered(report, path)) if path else None


class _Gatherer:
    def __init__(self, root: str) -> None:
        self._root = root
        self._seen: set[str] = set()

    def statements(self, path: str, is_main: bool = False) -> list[ast.stmt]:
        if path in self._seen:
            return []
        self._seen.add(path)
        try:
            tree = SourceFile(path).tree
        except (OSError, SyntaxError, ValueError) as error:
            raise TorchVerdictError(f"Cannot read {path} as Python: {error}.") from error
        for node in ast.walk(tree):
            setattr(node, ORIGIN, path)
        body, prefixes = [], set[str]()
        for statement in tree.body:
            if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
                body += statement.body if is_main else statement.orelse
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                body += self._imported(statement, path, prefixes)
            elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                body.append(statement)
        return [_WithoutPrefixes(prefixes).visit(statement) for statement in body]

    def _imported(self, statement: ast.Import | ast.ImportFrom, importer: str, prefixes: set[str]) -> list[ast.stmt]:
        level, package = getattr(statement, "level", 0), getattr(statement, "module", None) or ""
        folder = os.path.normpath(os.path.join(importer, *[os.pardir] * level)) if level else self._root
        body, foreign = [], []
        for alias in statement.names:
            if module := _file_of(folder, f"{package}.{alias.name}"):
                body += self.statements(module)
                prefixes.add(alias.asname or alias.name)
            elif isinstance(statement, ast.ImportFrom) and (module := _file_of(folder, package)):
                body += self.statements(module)
                body += ast.parse(f"{alias.asname} = {alias.name}").body if alias.asname else []
            else:
                foreign.append(alias)
        statement.names = foreign
        return [*body, statement] if foreign else body


def _file_of(folder: str, module: str) -> str | None:
    stem = os.path.join(folder, *filter(None, module.split(".")))
    paths = (f"{stem}.py", os.path.join(stem, "__init__.py"))
    return next((os.path.realpath(path) for path in paths if os.path.isfile(path)), None)


class _WithoutPrefixes(ast.NodeTransformer):
    def __init__(self, prefixes: set[str]) -> None:
        self._prefixes = prefixes

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if ast.unparse(node.value) in self._prefixes:
            return ast.copy_location(ast.Name(node.attr, node.ctx), node)
        return self.generic_visit(node)
