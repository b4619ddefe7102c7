"""The shape of the source that docs/architecture.md promises."""

import ast
import graphlib
import re

import pytest
from support import ROOT

from torchverdict.operators import table

SOURCE = ROOT / "src" / "torchverdict"
FILES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
MODULES = {name: ast.parse(path.read_text()) for name, path in FILES.items() if not name.endswith("__")}
# Each may import only those before it.
LAYERS = """version context redaction policy reasons errors verdict sentences results identity changes config
user_code source_file candidates compat rundir reporters operators tape judge checking graphs locating cases watching
processes experiments diagnosis reduction api selftest cli plugin""".split()  # noqa: SIM905
JUDGING = ("tape", "judge", "checking")


def layer_of(module):
    return module.partition(".")[0]


def imports_of(tree):
    """Lazy ones count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def own_imports(module):
    names = (name.removeprefix("torchverdict.") for name in imports_of(MODULES[module]) if "torchverdict" in name)
    return set(names) & MODULES.keys()


def nodes(kind, outside=(), inside=LAYERS):
    """Each with its place."""
    for module, tree in MODULES.items():
        if layer_of(module) in inside and layer_of(module) not in outside:
            yield from ((f"{module}:{node.lineno}", node) for node in ast.walk(tree) if isinstance(node, kind))


def strings(**where):
    return ((place, node.value) for place, node in nodes(ast.Constant, **where) if isinstance(node.value, str))


def test_imports_go_one_way():
    rank = {module: LAYERS.index(layer_of(module)) for module in MODULES}
    assert [(module, used) for module in MODULES for used in own_imports(module) if rank[used] > rank[module]] == []


@pytest.mark.parametrize("depth", [2, 3])
def test_no_module_or_subpackage_imports_one_that_imports_it(depth):
    def part(module):
        return ".".join(module.split(".")[:depth])

    graph = {part(module): set() for module in MODULES}
    for module in MODULES:
        graph[part(module)] |= set(map(part, own_imports(module))) - {part(module)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_import_hides_in_a_string():
    named = re.compile(rf"torchverdict\.({'|'.join(LAYERS)})\b")
    assert [place for place, text in strings() if named.search(text)] == []


def test_only_compat_touches_private_parts_of_torch():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]")
    for module, tree in MODULES.items():
        names = [*imports_of(tree), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]
        assert layer_of(module) == "compat" or not list(filter(private.match, names)), module


def test_only_decide_gives_a_verdict():
    """Elsewhere one may only be compared with, looked up, or spelled out."""
    reading = [node for _, node in nodes(ast.Compare)]
    reading += [key for _, node in nodes(ast.Dict) for key in node.keys if key]
    reading += [node for _, node in nodes(ast.Attribute) if node.attr == "value"]
    allowed = {part for node in reading for part in ast.walk(node)}
    members = (each for each in nodes(ast.Attribute, outside=["verdict"]) if ast.unparse(each[1].value) == "Verdict")
    assert [place for place, node in members if node not in allowed] == []


def test_what_judges_writes_no_sentences():
    judging = [module for module in MODULES if layer_of(module) in JUDGING]
    assert [module for module in judging if "sentences" in own_imports(module)] == []


def test_no_threshold_stands_in_the_code_that_judges():
    """What is left are the coefficients of formulas. `measure` takes no part in a verdict."""
    functions = (each for each in nodes(ast.FunctionDef, inside=JUDGING) if not each[0].startswith("judge.measure"))
    numbers = ((place, node) for place, function in functions for node in ast.walk(function))
    found = {(place, node.value) for place, node in numbers if type(getattr(node, "value", None)) in (int, float)}
    assert [(place, value) for place, value in found if value not in (0, 0.5, 1, 2, 3, 6)] == []


def test_no_threshold_takes_the_name_of_another():
    names = [node.id for _, node in nodes(ast.Name, inside=["policy"]) if isinstance(node.ctx, ast.Store)]
    assert [name for name in names if names.count(name) > 1] == []


def test_only_the_table_names_operators():
    # Words that are also the names of arguments, of Python's operators, of collectives, or of fields.
    ordinary = """add sub mul pow neg eq ne ge gt le lt min max amin amax mean index threshold mode random ones equal
    gather scatter t slice""".split()  # noqa: SIM905
    names = {name for row in table.ROWS for name in row.split()} - set(ordinary)
    assert [
        (place, text) for place, text in strings(outside=["operators"]) if text.removeprefix("aten.") in names
    ] == []


def test_only_candidates_know_a_backend_by_name():
    compared = (part for _, node in nodes(ast.Compare, outside=["candidates"]) for part in ast.walk(node))
    assert [part.lineno for part in compared if getattr(part, "value", None) in ("inductor", "aot_eager")] == []


def test_whatever_drops_an_error_says_why():
    def is_explained(place):
        module, line = place.split(":")
        lines = FILES[module].read_text().splitlines()
        return any("#" in text for text in lines[int(line) - 2 : int(line)])

    dropping = [place for place, node in nodes(ast.Call) if ast.unparse(node.func).endswith("suppress")]
    for place, handler in nodes(ast.ExceptHandler):
        is_broad = handler.type is None or ast.unparse(handler.type) in ("Exception", "BaseException")
        dropping += [place] * (is_broad and handler.name is None)
    assert [place for place in dropping if not is_explained(place)] == []
