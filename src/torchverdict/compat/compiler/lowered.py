"""Notes how Inductor turns each graph into kernels, and where its wrapper has just run each of them.

It only listens: the code that is compiled, and that reaches the user's cache, is the same as without it.
"""

import ast
import bisect
import contextlib
import dataclasses
import functools
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor import scheduler as scheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from torchverdict.compat.capture import provenance
from torchverdict.compat.redirect import Call, Redirects

# The function that the tapped wrapper calls after a kernel, with that kernel's number and its own variables.
TAP = "_torchverdict_tap"
_TAP_LINE = re.compile(rf"^ *{TAP}\((\d+), locals\(\)\)\n", re.M)
# The function that the tapped wrapper calls with a buffer whose memory is about to get other contents.
REUSE = "_torchverdict_reuse"
_REUSE_LINE = re.compile(r"^( *)(\w+ = (?:reinterpret_tensor\()?(\w+).*# reuse)$", re.M)
_KERNEL_NAME = re.compile(r"\b(?:cpp|triton)_\w+(?=(?:\.run)?\()")
_BENCHMARK = ("get_args", "benchmark_compiled_module")
_BOOKKEEPING = re.compile(r"\s*(#|del |assert_|$)")


@dataclass(frozen=True)
class Operand:
    """A tensor that is passed to a library call."""

    # The name of its buffer, or None if it is a view of one.
    buffer: str | None
    # Its dimensions, from the outermost in memory to the innermost.
    order: tuple[int, ...]


@dataclass(frozen=True)
class LibraryCall:
    """A call of a function of torch's, as the wrapper made it."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _NotingCalls:
    """A stand-in for the wrapper's `extern_kernels` that logs each call of one of torch's own functions."""

    def __init__(self, library: Any, calls: list[LibraryCall]) -> None:
        self._library, self._calls = library, calls

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._calls.append(LibraryCall(name, args, kwargs))
            return function(*args, **kwargs)

        return call if function is getattr(torch._C._VariableFunctions, name, None) else function


@dataclass(eq=False)
class Kernel:
    """One fused loop nest, or one call of a library."""

    is_library_call: bool
    # The nodes that it computes, in the graph's order.
    origins: list[torch.fx.Node]
    # Each buffer that it writes, with the name of the node whose value that is, if it is any node's.
    buffers: dict[str, str | None]
    # Its origins by inner loop. Several loops over one row can share a C++ kernel.
    loops: list[set[torch.fx.Node]] = field(default_factory=list)
    # The tensors that a library call is given.
    operands: list[Operand] = field(default_factory=list)
    # The name of the nested graph that it belongs to, if it does.
    graph: str = ""
    name: str = ""
    code: str = ""


@dataclass(eq=False)
class Lowered:
    """One forward or backward graph, as Inductor turned it into kernels."""

    is_backward: bool
    module: torch.fx.GraphModule
    # Whether its kernels compute in float32 and do not reorder arithmetic.
    computes_plainly: bool = False
    # Includes the kernels of nested graphs, which share this field and the next three with their parent.
    kernels: list[Kernel] = field(default_factory=list)
    # The (node, input) pairs in which the input is read from a buffer. A node recomputes its other inputs.
    loads: set[tuple[torch.fx.Node, torch.fx.Node]] = field(default_factory=set)
    # The nodes whose results it rounds to 16 bits on purpose, even where they stay in a register.
    rounded: set[torch.fx.Node] = field(default_factory=set)
    # The value of each `get_attr` node, since a template may remove a weight from the module once it has packed it.
    constants: dict[torch.fx.Node, Any] = field(default_factory=dict)
    # Graphs inside it, such as the branches of a `cond`. The key names the wrapper's function for each.
    nested: dict[str, "Lowered"] = field(default_factory=dict)
    name: str = ""
    # The generated Python with taps, and the variables of the module that was made from it without them.
    source: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    # The graph before the last passes, which may leave nodes that eager mode cannot run. It is set only if the kernels
    # were built apart.
    earlier: torch.fx.GraphModule | None = None

    def tapped(self, tap: Call, reuse: Call, calls: list[LibraryCall], around_nested: Call) -> Call:
        """Return the wrapper with its taps. It calls the same kernels as the real one.

        Each call of one of torch's own functions is added to `calls`. A nested graph is run by `around_nested`, which
        gets that graph, its function and its inputs.
        """
        variables = self.variables | {TAP: tap, REUSE: reuse}
        if library := variables.get("extern_kernels"):
            variables["extern_kernels"] = _NotingCalls(library, calls)
        exec(self._wrapper, variables)
        for name in self.nested.keys() & variables.keys():
            variables[name] = functools.partial(around_nested, self.nested[name], variables[name])
        call: Call = variables["call"]
        return call

    @property
    def own_kernels(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.graph == self.name]

    @property
    def calls_nested_graphs(self) -> bool:
        """Tell whether all the nested graphs are functions, so that a sink can see each of them start and finish."""
        return bool(self.name) or all(f"def {name}(" in self.source for name in self.nested)

    def has_code(self, source: str) -> bool:
        """Tell whether `source` is this graph's generated code.

        Comments are ignored, since they count the compiles of a process.
        """
        return _without_comments(_TAP_LINE.sub("", self.source)) == _without_comments(source)

    def for_kernels_of(self, source: str, variables: dict[str, Any]) -> "Lowered | None":
        """Return notes that tap another build's kernels, if its wrapper passes the same buffers to as many of them."""
        mine, theirs = _wrapper_text(_TAP_LINE.sub("", self.source)), _wrapper_text(source)
        if _KERNEL_NAME.sub("", mine) != _KERNEL_NAME.sub("", theirs):
            return None
        names = dict(zip(_KERNEL_NAME.findall(mine), _KERNEL_NAME.findall(theirs), strict=True))
        renamed = _KERNEL_NAME.sub(lambda name: names.get(name[0], name[0]), self.source)
        return dataclasses.replace(self, source=renamed, variables=variables)

    def generator_at(self, node: torch.fx.Node) -> str | None:
        """Name the code that draws the node's random numbers: "cpp", "triton", "triton4x", or None if unknown."""
        signs = {"cpp": r"rand\w*_cpu\(", "triton": r"tl\.randn?\(|randint64\(", "triton4x": r"randn?4x\("}

        def found_in(code: str) -> list[str]:
            return [name for name, sign in signs.items() if re.search(sign, code)] if "rand_eager" not in code else []

        if len(found := found_in(self.source)) > 1:
            self.add_code()
            found = found_in("\n".join(kernel.code for kernel in self.kernels if node in kernel.origins))
        return found[0] if len(found) == 1 else None

    @functools.cached_property
    def _wrapper(self) -> CodeType:
        tree, taps = ast.parse(_REUSE_LINE.sub(rf"\1{REUSE}(\3); \2", self.source)), _tap_lines(self.source)
        tree.body = list(filter(_defines_wrapper, tree.body))
        # Tracebacks show the lines of the real file.
        for node in ast.walk(tree):
            for name in filter(functools.partial(hasattr, node), ("lineno", "end_lineno")):
                setattr(node, name, getattr(node, name) - bisect.bisect_left(taps, getattr(node, name)))
        return compile(tree, self.variables["__file__"], "exec")

    def add_code(self) -> None:
        """Give each kernel its name and its code. The taps cut the wrapper into one stretch for each kernel."""
        pieces = _TAP_LINE.split(self.source)
        for stretch, number in zip(pieces[::2], pieces[1::2], strict=False):
            body = re.split(r"^\s*def (?:call|partition_\d+)\(.*$", stretch, flags=re.M)[-1]
            lines = [line.strip() for line in body.splitlines() if not _BOOKKEEPING.match(line)]
            calls = r"((?:extern_kernels|torch\.ops|aten)\.[\w.]+|\w*fused\w*?)(?:\.run)?\("
            kernel = self.kernels[int(number)]
            kernel.name = next(reversed(re.findall(calls, "\n".join(lines))), "")
            definition = rf"^{re.escape(kernel.name)} = async_compile\..*?'''(.*?)'''"
            defined = re.search(definition, self.source, flags=re.M | re.S)
            kernel.code = "\n".join([*([defined[1].strip(), ""] if defined else []), *lines[-6:]])


def _without_comments(source: str) -> list[str]:
    return [line for line in source.splitlines() if not line.lstrip().startswith("# ")]


def _wrapper_text(source: str) -> str:
    return "\n".join(map(ast.unparse, filter(_runs_kernels, ast.parse(source).body)))


def _runs_kernels(statement: ast.stmt) -> bool:
    return _defines_wrapper(statement) and getattr(statement, "name", "") not in _BENCHMARK


def _defines_wrapper(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0]) in ("runner", "call")
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _tap_lines(source: str) -> list[int]:
    return [number for number, line in enumerate(source.split("\n"), 1) if _TAP_LINE.match(line + "\n")]


@dataclass
class _Notes:
    lowered: Lowered
    is_whole: bool = True
    # The nodes with no tap yet, for each scheduler: a nested graph is generated in the middle of its parent's node.
    untapped: dict[int, list[Any]] = field(default_factory=dict)
    entered: dict[int, Any] = field(default_factory=dict)


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


def lowered_by(graph: GraphLowering) -> Lowered | None:
    notes = _notes.pop(graph, None)
    return notes.lowered if notes and notes.is_whole and notes.lowered.source else None


def listen(redirects: Redirects) -> None:
    redirects.add(GraphLowering.run_node, _on_node)
    redirects.add(scheduling.Scheduler.enter_context, _before_kernel)
    redirects.add(scheduling.Scheduler.free_buffers, _after_kernels)
    redirects.add(GraphLowering.codegen, _on_wrapper)


def _notes_of(graph: Any) -> _Notes:
    while getattr(graph, "parent", None) is not None:
        graph = graph.parent
    if graph not in _notes:
        is_python = not (graph.cpp_wrapper or getattr(graph, "fx_wrapper", False))
        _notes[graph] = _Notes(Lowered(graph.is_backward, graph.module, _computes_plainly()), is_python)
    return _notes[graph]


@contextlib.contextmanager
def _never_failing(notes: _Notes) -> Iterator[None]:
    try:
        yield
    except Exception:  # the user's compile goes on, and its kernels count as not checked
        notes.is_whole = False


def _computes_plainly() -> bool:
    is_usual = config.cpu_backend in ("cpp", "triton") and config.cuda_backend == "triton"
    is_wide = config.triton.codegen_upcast_to_fp32 and not torch.backends.cuda.matmul.allow_fp16_accumulation
    return is_usual and is_wide and not config.cpp.enable_unsafe_math_opt_flag


def _on_node(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result, (graph, node) = original(*args, **kwargs), args
    with _never_failing(notes := _notes_of(graph)):
        notes.lowered.loads |= {(node, each) for each in node.all_input_nodes if _is_in_memory(graph.env.get(each))}
        if getattr(graph, "parent", None) is not None and graph.name not in notes.lowered.nested:
            nested = dataclasses.replace(notes.lowered, module=graph.module, nested={}, name=graph.name)
            notes.lowered.nested[graph.name] = nested
        if node.op == "get_attr":
            notes.lowered.constants[node] = provenance.constant_of(node)
        if _ends_by_rounding(result):
            notes.lowered.rounded.add(node)
    return result


def _before_kernel(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (scheduler, node), notes = args, _notes_of(V.graph)
    notes.entered[id(scheduler)] = node
    if not isinstance(node, scheduling.NopKernelSchedulerNode):
        notes.untapped.setdefault(id(scheduler), []).append(node)
    return original(*args, **kwargs)


def _after_kernels(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Write a tap into the wrapper for each kernel whose call has been written since the last tap.

    Inductor frees buffers once the calls that use them are written, and gathers C++ loop nests until then.
    """
    (scheduler,), notes = args, _notes_of(V.graph)
    nodes, entered = notes.untapped.get(id(scheduler), []), notes.entered.get(id(scheduler))
    with _never_failing(notes):
        while notes.is_whole and nodes and (nodes[0] is not entered or scheduler.current_node is entered):
            notes.lowered.kernels.append(_describe(scheduler, nodes.pop(0)))
            V.graph.wrapper_code.writeline(f"{TAP}({len(notes.lowered.kernels) - 1}, locals())")
    return original(*args, **kwargs)


def _on_wrapper(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result, (graph,) = original(*args, **kwargs), args
    if graph in _notes and isinstance(source := getattr(result[0], "value", None), str):
        notes, taps = _notes[graph], _tap_lines(source)
        # The scheduler's nodes would keep the graph alive, and with it this entry of `_notes`.
        notes.untapped, notes.entered = {}, {}
        notes.lowered.source, result[0].value = source, _TAP_LINE.sub("", source)
        result[0].line_map = [(line - bisect.bisect_left(taps, line), node) for line, node in result[0].line_map]
    return result


def _ends_by_rounding(value: Any) -> bool:
    while isinstance(value, ir.MutableBox | ir.ComputedBuffer):
        value = value.data
    is_narrow = isinstance(value, ir.Pointwise) and value.dtype.itemsize == 2
    return is_narrow and "use_compute_types=False" in "".join(value.inner_fn_str().strip().splitlines()[-3:])


def _is_in_memory(value: Any) -> bool:
    while isinstance(value, ir.MutableBox | ir.BaseView):
        value = value.data
    is_constant = isinstance(value, ir.ComputedBuffer) and not value.get_reduction_type() and not value.num_reads()
    is_constant = is_constant and value.get_name() not in V.graph.mutated_buffers
    return not (is_constant or isinstance(value, ir.Loops | ir.BaseConstant))


def _describe(scheduler: Any, node: Any) -> Kernel:
    loops = [
        {origin for part in loop.get_nodes() if part.node is not None for origin in part.node.get_origins()}
        for loop in (node.get_outer_nodes() if hasattr(node, "get_outer_nodes") else [node])
    ]
    names = []
    for output in node.get_outputs():
        names += [output.get_name(), *(scheduler.mutation_real_name.get(name, name) for name in output.get_mutations())]
    buffers = {}
    for name in names:
        buffer = V.graph.try_get_buffer(name)
        # A buffer that was to reuse another's memory keeps its variable, even if its value never leaves a register.
        is_stored = name not in V.graph.graph_inputs and name not in V.graph.inplaced_to_remove
        if isinstance(buffer, ir.Buffer) and is_stored:
            origin = buffer.get_origin_node()
            buffers[name] = origin.name if origin is not None else None
    # A library call also counts among its origins whatever it had to have computed first.
    origins = sorted(set().union(*loops))[-1 if node.is_extern() else 0 :]
    operands = list(map(_operand, node.node.inputs if node.is_extern() else ()))
    nested = V.graph.name if getattr(V.graph, "parent", None) is not None else ""
    return Kernel(node.is_extern(), origins, buffers, loops, operands, nested)


def _operand(value: Any) -> Operand:
    while isinstance(value, ir.MutableBox):
        value = value.data
    has_strides = isinstance(value, ir.Buffer | ir.ReinterpretView) and value.has_tensor_output()
    order = ir.get_fill_order(value.get_stride(), V.graph.sizevars.shape_env) if has_strides else []
    return Operand(value.get_name() if isinstance(value, ir.Buffer) else None, tuple(reversed(order)))
