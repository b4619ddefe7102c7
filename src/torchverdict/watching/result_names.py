"""What the program calls the results of a compiled call: `logits` and `loss` in `logits, loss = model(x)`."""

import ast
import dis
import functools
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

from torchverdict.results import RESULT, Source
from torchverdict.user_code import GENERATED_FILE, is_user_file

# Frames in these files only pass a result on.
_WRAPPERS = (os.path.join("nn", "modules", "module.py"), "eval_frame.py")
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
Function = ast.FunctionDef | ast.Lambda


def result_names(definition: Source | None) -> dict[str, str]:
    """Return the program's names for the results of the compiled call that is under way.

    The names that the caller assigns to take precedence over those that the function returns.
    """
    function = _function_at(definition)
    caller = _caller()
    names = (caller and _assigned(caller.f_code, caller.f_lasti)) or (_returned(function) if function else {})
    # After `x = block(x)`, x would be two things. pytest's own variables are no identifiers.
    taken = {"_", *(each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg))} if function else {"_"}
    return {position: name for position, name in names.items() if name.isidentifier() and name not in taken}


def _caller() -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = itertools.dropwhile(lambda frame: frame.f_code.co_filename != GENERATED_FILE, frames)
    for frame in itertools.islice(outside, 1, None):
        if is_user_file(file := frame.f_code.co_filename):
            return frame
        if not file.endswith(_WRAPPERS):
            break
    return None


@functools.lru_cache(256)
def _assigned(code: CodeType, call: int) -> dict[str, str]:
    """Return the names that a call's results are assigned to, from bytecode, since a line may have several calls."""
    later = (each for each in dis.get_instructions(code) if each.offset > call and each.opname != "EXTENDED_ARG")
    if (first := next(later, None)) is None:
        return {}
    if first.opname == "UNPACK_SEQUENCE":
        return {f"{RESULT}[{n}]": name for n, name in zip(range(first.argval), _stored(later), strict=False)}
    return dict(zip([RESULT], _stored(iter([first])), strict=False))


def _stored(instructions: Iterator[dis.Instruction]) -> Iterator[str]:
    for each in itertools.takewhile(lambda each: each.opname.startswith(_STORES), instructions):
        # From Python 3.13 on, one instruction may do the work of two.
        yield from each.argval[: each.opname.count("STORE")] if isinstance(each.argval, tuple) else [each.argval]


def _function_at(source: Source | None) -> Function | None:
    return _functions_in("".join(linecache.getlines(source.file))).get(source.line) if source else None


@functools.lru_cache(16)
def _functions_in(text: str) -> dict[int, Function]:
    """Return the functions in a source text by their first line, which is that of their first decorator if any."""
    try:
        functions = [each for each in ast.walk(ast.parse(text)) if isinstance(each, Function)]
    except (SyntaxError, ValueError):  # a notebook's cell with magics, or a file that has changed
        return {}
    return {
        min([each.lineno, *(part.lineno for part in getattr(each, "decorator_list", ()))]): each for each in functions
    }


def _returned(function: Function) -> dict[str, str]:
    """Return the result names on which all of a function's `return` statements agree."""
    ways = [set(_names_in(each.value)) for each in ast.walk(function) if isinstance(each, ast.Return)]
    return dict(sorted(set.intersection(*ways))) if ways else {}


def _names_in(value: ast.expr | None) -> Iterator[tuple[str, str]]:
    if isinstance(value, ast.Name):
        yield RESULT, value.id
    elif isinstance(value, ast.Tuple):
        items = itertools.takewhile(lambda each: not isinstance(each, ast.Starred), value.elts)
        yield from ((f"{RESULT}[{n}]", each.id) for n, each in enumerate(items) if isinstance(each, ast.Name))
