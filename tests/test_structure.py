"""The shape of the source that docs/architecture.md promises."""

import ast
import graphlib
import re

from support import ROOT

SOURCE = ROOT / "src"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
    if path.name != "__init__.py"
}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def package_of(module):
    return module.split(".")[1]


def test_imports_go_one_way():
    """Lazy ones count too."""
    graph = {package_of(module): set() for module in MODULES}
    for module, tree in MODULES.items():
        graph[package_of(module)] |= {package_of(each) for each in imports_of(tree) if each in MODULES}
    order = list(graphlib.TopologicalSorter({name: used - {name} for name, used in graph.items()}).static_order())
    assert order.index("tape") < order.index("judge") < order.index("capture") < order.index("lab")


def test_no_module_imports_one_that_imports_it():
    graph = {module: set(imports_of(tree)) & MODULES.keys() for module, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_internals_touches_private_parts_of_torch():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]")
    for module, tree in MODULES.items():
        names = [*imports_of(tree), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]
        assert package_of(module) == "internals" or not list(filter(private.match, names)), module
