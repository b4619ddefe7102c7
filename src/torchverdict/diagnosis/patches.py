"""Turns remedies into changes to the user's source. Nothing here writes a file."""

import ast
import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torchverdict import redaction
from torchverdict.candidates.candidate import DEFAULT
from torchverdict.diagnosis.remedies import Remedy, RemedyKind
from torchverdict.results import Finding, Source
from torchverdict.source_file import Edit, Function, SourceFile, called_name, first_line, own_statements, value_of
from torchverdict.user_code import is_user_file

RUN_EAGERLY = """\
@torch.compiler.disable
def run_eagerly(function):
    return function()

"""
_LEAVE_TO_EAGER = """\
def leave_to_eager(model, name):
    module = model.get_submodule(name)
    module.forward = torch.compiler.disable(module.forward)
    return model

"""
_FALLBACK = """\
from torch._decomp import remove_decompositions
from torch._inductor import decomposition, lowering

left_to_eager = torch.ops.{op}
remove_decompositions(decomposition.decompositions, [left_to_eager])
decomposition.fast_random_decomps.cache_clear()
lowering.make_fallback(left_to_eager, warn=False, override_decomp=True)
torch.compiler.config.cache_key_tag += str(left_to_eager)  # or the old graph comes back
"""
_CACHE_TAG = 'torch.compiler.config.cache_key_tag += "{}"  # or graphs cached before this change come back\n\n'
_OPERATORS = {
    "add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "truediv": ast.Div, "floordiv": ast.FloorDiv, "mod": ast.Mod,
    "pow": ast.Pow, "matmul": ast.MatMult, "and_": ast.BitAnd, "or_": ast.BitOr, "xor": ast.BitXor, "neg": ast.USub,
    "lshift": ast.LShift, "rshift": ast.RShift, "invert": ast.Invert,
}  # fmt: skip
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass(frozen=True)
class Patch:
    """A change to the user's source, with its description."""

    description: str
    # What to type, for someone who would rather not apply the patch.
    code: str
    edits: tuple[Edit, ...]
    # The line on which it leaves something to eager mode.
    source: Source | None = None
    breaks_the_graph: bool = False


Expression = tuple[SourceFile, ast.expr]


class Patcher:
    """Makes patches for the user's files, and parses each file once."""

    def __init__(self, may_edit: Callable[[str], bool] = lambda _: True) -> None:
        # Edits are told apart by the identity of their file.
        self.file = functools.cache(lambda path: _user_file(path) if may_edit(path) else None)

    def patches_for(self, remedy: Remedy, finding: Finding, functions: list[Source]) -> list[Patch]:
        """Return alternative patches for a remedy, or [] if its place is not in a user file or is not as expected."""
        if remedy.kind is RemedyKind.SETTINGS:
            found = self._settings(remedy.settings, finding)
        elif remedy.kind is RemedyKind.FALLBACK:
            general = without_source(remedy)
            found = self._prelude(general.description, general.code, finding)
        elif remedy.kind is RemedyKind.EXPRESSION:
            found = (leave_to_eager([each]) for each in self._expressions(remedy))
        elif remedy.kind is RemedyKind.CONVERSION:
            found = self._conversion(remedy)
        elif remedy.kind is RemedyKind.MODULE:
            found = self._submodule(remedy.name, finding)
        elif remedy.kind is RemedyKind.FUNCTION:
            found = self._function(remedy.source, finding)
        else:
            found = self._declaration(remedy, [*filter(None, [finding.compiled_at]), *functions])
        return list(found)

    def sure_to_apply(self, remedy: Remedy, finding: Finding, options: dict[str, str]) -> list[Patch]:
        """Return patches that together do at least what the remedy does, for when no rerun can show that they do.

        `options` are those that the program gave to `torch.compile`.
        """
        if remedy.kind is RemedyKind.EXPRESSION:
            found = [leave_to_eager(every)] if (every := self._every_expression(remedy)) else []
        elif remedy.kind is RemedyKind.SETTINGS:
            # What the program sets itself would override a line at the top of its file.
            is_chosen = any(name in finding.settings or _key_of(name) in options for name in remedy.settings)
            found = list(self._settings(remedy.settings, finding, may_be_global=not is_chosen))[:1]
        else:
            found = self.patches_for(remedy, finding, [])[:1]
        allowed = self.allowing_breaks(found, finding)
        would_raise = "fullgraph" in options and allowed == found and any(each.breaks_the_graph for each in found)
        return [] if would_raise else allowed

    def statement_values(self, functions: list[Source]) -> list[Expression]:
        """Return the expression that does the work in each statement of these functions that computes something."""
        found: list[Expression] = []
        for source in functions:
            if file := self.file(os.path.realpath(source.file)):
                defined = (each for each in file.statements_at(source.line) if isinstance(each, Function))
                for function in (each for each in defined if first_line(each) == source.line):
                    values = filter(None, map(value_of, own_statements(function)))
                    found += [(file, value) for value in values if _can_be_deferred(value) and _computes(value)]
        return found

    def allowing_breaks(self, candidate: list[Patch], finding: Finding) -> list[Patch]:
        """Add a patch that turns fullgraph off if needed, since with it, leaving anything to eager mode raises."""
        site = self._compile_site(finding)
        if site and any(patch.breaks_the_graph for patch in candidate):
            for keyword in getattr(site[1], "keywords", ()):
                if keyword.arg == "fullgraph" and getattr(keyword.value, "value", True):
                    edit = site[0].replace(keyword.value, "False")
                    return [*candidate, Patch("Allow a graph break", _edited_text(*site, [edit]), (edit,))]
        return candidate

    def without_compiling(self, finding: Finding) -> list[Patch]:
        site = self._compile_site(finding)
        if site is None or (isinstance(site[1], ast.Call) and _has_keyword(site[1], "disable")):
            return []
        return [_with_keyword(*site, "disable=True", f"Do not compile {finding.region}")]

    def _at(self, source: Source | None) -> tuple[SourceFile, list[ast.stmt]] | None:
        file = source and self.file(os.path.realpath(source.file))
        statements = file.statements_at(source.line) if file and source else []
        return (file, statements) if file and statements else None

    def _compile_site(self, finding: Finding) -> Expression | None:
        if (place := self._at(finding.compiled_at)) is None:
            return None
        file, (*_, statement) = place
        parts = getattr(statement, "decorator_list", None) or [value_of(statement) or statement]
        calls = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]
        sites = [node for node in calls if called_name(node) == "compile"] or [
            part for part in parts if called_name(part) == "compile"
        ]
        return (file, sites[0]) if len(sites) == 1 else None

    def _settings(self, settings: dict[str, str], finding: Finding, may_be_global: bool = True) -> Iterator[Patch]:
        description, code = describe_settings(settings)
        own = [edit for name, value in settings.items() for edit in self._reassign(name, value, finding)]
        site = self._compile_site(finding)
        is_plain = site and not (isinstance(site[1], ast.Call) and _has_keyword(site[1], "mode", "options", None))
        if len(own) >= len(settings):
            yield Patch(description, code, tuple(own))
        if site and is_plain and all(map(DEFAULT.option_for, settings)):
            yield _with_keyword(*site, DEFAULT.options_keyword(settings), description)
            return
        modules = dict.fromkeys(name.partition(".config.")[0] for name in settings if ".config." in name)
        imports = [f"import {module}.config" for module in modules]
        if may_be_global:
            yield from self._prelude(f"{description} for the whole process", code, finding, imports)

    def _reassign(self, name: str, value: str, finding: Finding) -> Iterator[Edit]:
        """Yield an edit for each place where the program itself gives the setting a value."""
        key = _key_of(name)
        for file in {place[0] for place in map(self._at, (finding.compiled_at, finding.called_from)) if place}:
            for node in ast.walk(file.tree):
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith(f"config.{key}"):
                    yield file.replace(node.value, value)
                elif isinstance(node, ast.Dict):
                    entries = zip(node.keys, node.values, strict=True)
                    yield from (file.replace(old, value) for each, old in entries if getattr(each, "value", 0) == key)

    def _prelude(self, description: str, code: str, finding: Finding, imports: Iterable[str] = ()) -> Iterator[Patch]:
        if place := self._at(finding.compiled_at) or self._at(finding.called_from):
            file, (top, *_) = place
            binding = _torch_import_before(file, top)
            # Each import is a separate edit, so that two patches that need the same import add it only once.
            lines = [*([] if binding else ["import torch"]), *imports]
            edits = [file.insert_after(binding, line) if binding else file.insert_before(top, line) for line in lines]
            yield Patch(description, "\n".join([*imports, code.strip()]), (*edits, file.insert_before(top, code)))

    def _expressions(self, remedy: Remedy) -> list[Expression]:
        if (place := self._at(remedy.source)) is None or (value := value_of(place[1][-1])) is None:
            return []
        named = [node for node in ast.walk(value) if isinstance(node, ast.expr) and _is_called(node, remedy.words)]
        # An inner one first: it leaves less to eager mode.
        candidates = dict.fromkeys([*reversed(named[:2]), value])
        return [(place[0], node) for node in candidates if _can_be_deferred(node) and _computes(node)]

    def _every_expression(self, remedy: Remedy) -> list[Expression]:
        """Return expressions that together hold every use of the remedy's operator in its statement."""
        if (place := self._at(remedy.source)) is None or (value := value_of(statement := place[1][-1])) is None:
            return []
        named = [node for node in ast.walk(value) if isinstance(node, ast.expr) and _is_called(node, remedy.words)]
        inner = {part for node in named for part in ast.walk(node) if part is not node}
        # Otherwise the operator is in a function that the statement calls, or is the assignment itself.
        is_a_write = isinstance(statement, ast.AugAssign) or remedy.words[0] == "setitem"
        has_lambda = any(isinstance(node, ast.Lambda) for node in ast.walk(value))
        found = [node for node in named if node not in inner] or ([] if is_a_write or has_lambda else [value])
        return [(place[0], node) for node in found] if all(map(_can_be_deferred, found)) else []

    def _conversion(self, remedy: Remedy) -> Iterator[Patch]:
        if (place := self._at(remedy.source)) is None or (value := value_of(statement := place[1][-1])) is None:
            return
        file, conversion = place[0], remedy.conversion
        calls = [node for node in ast.walk(value) if isinstance(node, ast.expr) and _is_called(node, remedy.words[:1])]
        if conversion is None or len(calls) != 1:
            return
        given = _operands_of(calls[0], conversion.is_method)
        if given.keys() >= set(conversion.operands):
            calling = [(given[key], f"{conversion.method}()") for key in conversion.operands]
            edits = _method_call_edits(
                file, [*calling, (calls[0], f"to(torch.{conversion.result})")] if conversion.result else calling
            )
            line = _edited_text(file, statement if value is getattr(statement, "value", None) else calls[0], edits)
            yield Patch(_describe_conversion(remedy), line, (*_insert_helper(file, calls[0], ""), *edits))

    def _submodule(self, name: str, finding: Finding) -> Iterator[Patch]:
        site = self._compile_site(finding)
        if site is None or not isinstance(call := site[1], ast.Call):
            return
        file, model = site[0], call.args[0] if call.args else getattr(call.func, "value", None)
        if model is not None and ast.unparse(model) != "torch":
            edits = (*_insert_helper(file, call, _LEAVE_TO_EAGER), *file.wrap(model, "leave_to_eager(", f', "{name}")'))
            line = _edited_text(file, call, edits[-2:])
            yield Patch(f"Do not compile the submodule {name}", f"{_LEAVE_TO_EAGER}{line}", edits, None, True)

    def _function(self, source: Source | None, finding: Finding) -> Iterator[Patch]:
        if (place := self._at(source)) is None:
            return
        file, functions = place[0], [each for each in place[1] if isinstance(each, Function)]
        # torch.compile looks through this decorator on the function that it is given.
        if functions and not (finding.source and finding.source.line == first_line(functions[-1])):
            function = functions[-1]
            edits = (*_insert_helper(file, function, ""), file.insert_before(function, "@torch.compiler.disable"))
            code = f"@torch.compiler.disable\ndef {function.name}(...):"
            yield Patch(f"Do not compile the function {function.name}", code, edits, source, True)

    def _declaration(self, remedy: Remedy, sources: list[Source]) -> Iterator[Patch]:
        for file in dict.fromkeys(place[0] for place in map(self._at, sources) if place):
            for call in (node for node in ast.walk(file.tree) if isinstance(node, ast.Call)):
                if call.args and getattr(call.args[0], "value", None) == remedy.name:
                    for keyword in (each for each in call.keywords if each.arg == "mutates_args"):
                        edit = file.replace(keyword.value, repr(tuple(remedy.words)).replace("'", '"'))
                        tag = _CACHE_TAG.format(remedy.name)
                        edits = (*_insert_helper(file, call, tag), edit)
                        code = f"{tag}{_edited_text(file, call, [edit])}"
                        yield Patch(f"Declare what {remedy.name} writes to", code, edits)


def describe_settings(settings: dict[str, str]) -> tuple[str, str]:
    """Return the assignments of the settings in words, and as Python."""
    short = ", ".join(f"{name.rpartition('.config.')[2]}={value}" for name, value in settings.items())
    return f"Set {short}", "\n".join(f"{name} = {value}" for name, value in settings.items())


def _describe_conversion(remedy: Remedy) -> str:
    is_cast = remedy.conversion and remedy.conversion.dtype
    return f"Run {remedy.words[0]} {'in float32' if is_cast else 'on contiguous operands'}"


def _operands_of(call: ast.expr, is_method: bool) -> dict[int | str | None, ast.expr]:
    """Return a call's operands by their positions and keywords in a graph, or {} if those are not clear."""
    if isinstance(call, ast.BinOp):
        return {0: call.left, 1: call.right}
    if not isinstance(call, ast.Call) or any(isinstance(each, ast.Starred) for each in call.args):
        return {}
    receiver = [call.func.value] if is_method and isinstance(call.func, ast.Attribute) else []
    return {**dict(enumerate([*receiver, *call.args])), **{each.arg: each.value for each in call.keywords}}


def _method_call_edits(file: SourceFile, calls: list[tuple[ast.expr, str]]) -> list[Edit]:
    """Return edits that call a method on each expression. Of two that end together, pass the inner one first."""
    inserted: dict[int, str] = defaultdict(str)
    for tensor, method in calls:
        start, end = file.span(tensor)
        if not isinstance(tensor, ast.Name | ast.Call | ast.Attribute | ast.Subscript):
            inserted[start] += "("
            inserted[end] += ")"
        inserted[end] += f".{method}"
    return [Edit(file, position, position, text) for position, text in inserted.items()]


def without_source(remedy: Remedy) -> Patch:
    """Return what to type for a remedy, with dots in place of the user's own code."""
    if remedy.kind is RemedyKind.SETTINGS:
        description, code = describe_settings(remedy.settings)
        if all(map(DEFAULT.option_for, remedy.settings)):
            code = f"torch.compile(..., {DEFAULT.options_keyword(remedy.settings)})"
    elif remedy.kind is RemedyKind.FALLBACK:
        description, code = f"Let Inductor run eager mode's kernel for {remedy.name}", _FALLBACK.format(op=remedy.name)
    elif remedy.conversion and remedy.source:
        description = f"{_describe_conversion(remedy)} on line {remedy.source.line}"
        code = f"{remedy.words[0]}(x.{remedy.conversion.method}(), ...)" + (
            ".to(x.dtype)" if remedy.conversion.result else ""
        )
    elif remedy.kind is RemedyKind.MODULE:
        description = f"Do not compile the submodule {remedy.name}"
        code = f'{_LEAVE_TO_EAGER}torch.compile(leave_to_eager(..., "{remedy.name}"))'
    else:
        line = f" on line {remedy.source.line}" if remedy.source else ""
        description, code = (
            f"Leave {remedy.words[0]}{line} to eager mode",
            f"{RUN_EAGERLY}... = run_eagerly(lambda: ...)",
        )
    return Patch(description, code, ())


def as_text(patches: list[Patch]) -> tuple[str, str]:
    """Return the code of several patches, and their description."""
    return "\n\n".join(each.code for each in patches), " ".join(dict.fromkeys(f"{p.description}." for p in patches))


def leave_to_eager(expressions: list[Expression]) -> Patch:
    edits: list[Edit] = []
    for file, node in expressions:
        is_bare_tuple = isinstance(node, ast.Tuple) and not file.text_of(node).startswith("(")
        edits += _insert_helper(file, node, RUN_EAGERLY)
        opening, closing = ("(", ")") if is_bare_tuple else ("", "")
        edits += file.wrap(node, "run_eagerly(lambda: " + opening, ")" + closing)
    file, node = expressions[0]
    statement = file.statements_at(node.lineno)[-1]
    shown = statement if value_of(statement) is getattr(statement, "value", None) else node
    line = _edited_text(file, shown, [edit for edit in edits if "run_eagerly(function)" not in edit.text])
    return Patch(
        "Leave one expression to eager mode", RUN_EAGERLY + line, tuple(edits), Source(file.path, node.lineno), True
    )


def inner_calls(expression: Expression) -> list[Expression]:
    """Return the calls inside an expression, the innermost first."""
    file, whole = expression
    calls = [node for node in ast.walk(whole) if isinstance(node, ast.Call) and node is not whole]
    return [(file, node) for node in reversed(calls)]


def edited_texts(patches: Iterable[Patch]) -> dict[str, str]:
    edits = [edit for patch in patches for edit in patch.edits]
    return {file.path: file.edited(edits) for file in dict.fromkeys(edit.file for edit in edits)}


class NoDiff(Exception):
    """The patches cannot be written as a diff. The message says why."""


def unified_diff(patches: Iterable[Patch], folder: str) -> bytes:
    """Return the patches as a diff for `git apply` in `folder`. Raises NoDiff if there can be none."""
    edits = [edit for patch in patches for edit in patch.edits]
    names = {edit.file: os.path.relpath(edit.file.path, os.path.realpath(folder)) for edit in edits}
    if any(name.split(os.sep)[0] == os.pardir for name in names.values()):
        raise NoDiff("a file lies outside the folder of the run")
    # A diff must quote the lines around each change as they are, and git needs at least one.
    for context in (3, 1):
        diff = b"".join(file.diff(edits, name, context) for file, name in names.items())
        if redaction.redacted(text := diff.decode(errors="replace")) == text:
            return diff
    raise NoDiff("it would have to quote a line that holds a secret")


def _key_of(setting: str) -> str:
    return setting.partition(".config.")[2]


def _user_file(path: str) -> SourceFile | None:
    if is_user_file(path):
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # no patch is offered for such a file
            return SourceFile(path)
    return None


def _insert_helper(file: SourceFile, user: ast.expr | ast.stmt, code: str) -> list[Edit]:
    """Return an edit that puts `code` above the file's first definition, or above `user` if that is earlier.

    The code goes below the import of torch, which the edit adds if it is missing.
    """
    top = file.statements_at(user.lineno)[0]
    binding = _torch_import_before(file, top)
    definitions = (each for each in file.tree.body if isinstance(each, Function | ast.ClassDef))
    after = binding.lineno if binding else 0
    place = next((each for each in definitions if after < each.lineno < top.lineno), top)
    text = ("" if binding else "import torch\n\n\n") + code
    return [file.insert_before(place, text.removesuffix("\n") + "\n")] if text else []


def _torch_import_before(file: SourceFile, statement: ast.stmt) -> ast.Import | None:
    imports = (each for each in file.tree.body if isinstance(each, ast.Import) and each.lineno < statement.lineno)
    return next((each for each in imports if any(_binds_torch(alias) for alias in each.names)), None)


def _binds_torch(alias: ast.alias) -> bool:
    return alias.name.split(".")[0] == "torch" and not alias.asname


def _edited_text(file: SourceFile, node: ast.expr | ast.stmt, edits: Iterable[Edit]) -> str:
    start, end = file.span(node)
    inside = [edit for edit in edits if edit.file is file and start <= edit.start <= end]
    text = file.edited(inside)
    return text[start : len(text) - (len(file.text) - end)].replace("\r\n", "\n")


def _with_keyword(file: SourceFile, site: ast.expr, keyword: str, description: str) -> Patch:
    end = file.span(site)[1]
    if not isinstance(site, ast.Call):
        edit = Edit(file, end, end, f"({keyword})")
    elif site.keywords:
        start = min(file.span(each)[0] for each in site.keywords)
        edit = Edit(file, start, start, f"{keyword}, ")
    else:
        inside = file.text[file.span(site.args[-1])[1] : end - 1] if site.args else ","
        edit = Edit(file, end - 1, end - 1, keyword if "," in inside.partition("#")[0] else f", {keyword}")
    return Patch(description, _edited_text(file, site, [edit]), (edit,))


def _has_keyword(call: ast.Call, *names: str | None) -> bool:
    return any(keyword.arg in names for keyword in call.keywords)


def _is_called(node: ast.expr, words: list[str]) -> bool:
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return type(node.op) is _OPERATORS.get(words[0])
    if isinstance(node, ast.Compare | ast.Subscript):
        return words[0] in (_COMPARISONS if isinstance(node, ast.Compare) else ("getitem",))
    name = called_name(node) if isinstance(node, ast.Call) else None
    # F.adaptive_max_pool2d may appear in a graph as adaptive_max_pool2d_with_indices.
    return name is not None and any(word == name or word.startswith(f"{name}_with") for word in words)


def _computes(value: ast.expr) -> bool:
    kinds = ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript | ast.Attribute
    return any(isinstance(node, kinds) for node in ast.walk(value))


def _can_be_deferred(value: ast.expr) -> bool:
    """Return whether the expression can go in a lambda, where yield, await, := and super() mean something else."""
    kinds = ast.Yield | ast.YieldFrom | ast.Await | ast.NamedExpr
    return not any(isinstance(node, kinds) or getattr(node, "id", "") == "super" for node in ast.walk(value))
