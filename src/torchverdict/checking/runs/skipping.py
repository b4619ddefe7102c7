"""Makes eager twins skip the statements of the program that write, send or start something."""

import ast
import contextlib
import linecache
import traceback
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator

from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.user_code import is_user_file

_LAMBDA = "<lambda>"


class Skipping:
    """The statements that a call's twins skip, and the rewritten code of the functions that contain them."""

    def __init__(self) -> None:
        # By file, each skipped line, and whether it was a lambda's body that ran there.
        self._lines: dict[str, set[tuple[int, bool]]] = defaultdict(set)
        self._codes: dict[object, types.CodeType] = {}

    def __bool__(self) -> bool:
        return bool(self._codes)

    def add(self, error: BaseException) -> bool:
        """Skip the program's innermost statement that an error came through. Return whether that is a new one."""
        errors = filter(None, (error.__context__, error))
        frames = [each for it in errors for each in traceback.walk_tb(it.__traceback__)]
        own = [(frame.f_code, line) for frame, line in frames if is_user_file(frame.f_code.co_filename)]
        if not own:
            return False
        code, line = own[-1]
        lines, place = self._lines[code.co_filename], (line, code.co_name == _LAMBDA)
        if place in lines:
            return False
        lines.add(place)
        self._codes |= _codes_without(code.co_filename, lines)
        return True

    @contextlib.contextmanager
    def applied_to(self, snapshot: Snapshot) -> Iterator[None]:
        """Swap the rewritten code into the functions that a call reaches, for the duration of the block."""
        functions = (each for _, each in snapshot.objects.values() if type(each) is types.FunctionType)
        with contextlib.ExitStack() as stack:
            for function in functions:
                if code := self._codes.get(_key_of(function.__code__)):
                    stack.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = code
            yield


def _key_of(code: types.CodeType) -> object:
    """Return a key that matches a function's code with the same function compiled again from its source.

    Bytecode is left out because pytest rewrites assertions, except for lambdas: two on one line differ only in that.
    """
    body = (code.co_code, code.co_names) if code.co_name == _LAMBDA else None
    return code.co_filename, code.co_name, code.co_firstlineno, code.co_freevars, body


def _codes_without(file: str, lines: set[tuple[int, bool]]) -> dict[object, types.CodeType]:
    """Return new code for the functions of a file that have one of these lines. There is none without the source."""
    text = "".join(linecache.getlines(file))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trees = ast.parse(text), ast.parse(text)
            ast.fix_missing_locations(_Skipper(lines).visit(trees[1]))
            before, after = (_nested(compile(tree, file, "exec", dont_inherit=True)) for tree in trees)
    except SyntaxError:
        return {}
    return {_key_of(old): new for old, new in zip(before, after, strict=False) if old != new}


def _nested(code: types.CodeType) -> list[types.CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(found for each in inner for found in _nested(each))]


class _Skipper(ast.NodeTransformer):
    """Puts code under a condition that is never true. Deleting it could change a function's free variables."""

    def __init__(self, lines: set[tuple[int, bool]]) -> None:
        self._lines = lines

    def visit(self, node: ast.AST) -> ast.AST:
        node = self.generic_visit(node)
        if not isinstance(node, ast.stmt | ast.Lambda) or isinstance(node, ast.FunctionDef | ast.ClassDef):
            return node
        # Of a compound statement, only its first lines count.
        inner = node.body if isinstance(getattr(node, "body", None), list) else []  # type: ignore[union-attr]
        last = max(node.lineno, inner[0].lineno - 1) if inner else node.end_lineno or node.lineno  # type: ignore[index]
        if self._lines.isdisjoint((line, isinstance(node, ast.Lambda)) for line in range(node.lineno, last + 1)):
            return node
        never = ast.List([], ast.Load())
        if isinstance(node, ast.Lambda):
            node.body = ast.IfExp(never, node.body, ast.Constant(None))
            return node
        return ast.copy_location(ast.If(never, [node], []), node)
