"""Makes Inductor's generated code hand over its buffers after every kernel, on any device.

The taps are lines in the Python wrapper, written after scheduling, so fusion stays as it was.
"""

import contextlib
import copy
import re
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch._inductor import config, ir
from torch._inductor import scheduler as scheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from torchverdict.compat import dispatch, probes
from torchverdict.compat.redirect import Call, redirected
from torchverdict.context import pushed

# One fused kernel may otherwise write a result over another before either can be tapped.
SETTINGS = {"inplace_buffers": False, "triton.cudagraphs": False, "cpp_wrapper": False}

_TAP = f"__import__('sys').modules[{__name__!r}].tap"
_BOOKKEEPING = re.compile(r"\s*(#|del |assert_|$)")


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
    name: str = ""
    code: str = ""


@dataclass(eq=False)
class Lowered:
    """One forward or backward graph, as Inductor turned it into kernels."""

    # The graph of Dynamo's that it came from.
    owner: object
    is_backward: bool
    module: torch.fx.GraphModule
    # The same before the last passes, for when they leave something that eager mode cannot run.
    earlier: torch.fx.GraphModule
    # Its kernels compute in float32, and do not reorder arithmetic.
    computes_plainly: bool = False
    kernels: list[Kernel] = field(default_factory=list)
    # Each node with those of its inputs that it reads from a buffer. It computes the others again.
    loads: set[tuple[torch.fx.Node, torch.fx.Node]] = field(default_factory=set)
    # The nodes whose results it rounds to 16 bits on purpose, even where they stay in a register.
    rounded: set[torch.fx.Node] = field(default_factory=set)


def _computes_plainly() -> bool:
    is_usual = config.cpu_backend in ("cpp", "triton") and config.cuda_backend == "triton"
    return is_usual and config.triton.codegen_upcast_to_fp32 and not config.cpp.enable_unsafe_math_opt_flag


class Sink:
    """No dispatch mode sees what it does."""

    def start(self, lowered: Lowered, inputs: list[Any]) -> None:
        """A graph is about to run."""

    def take(self, kernel: Kernel, buffer: str, value: torch.Tensor) -> None:
        """`value` is live memory, which the next kernel may overwrite."""


# Not per thread: on a GPU, backward graphs run on a thread of the autograd engine's.
_sinks: list[Sink] = []
_running: list[Lowered] = []


def tap(number: int, variables: dict[str, Any]) -> None:
    if _sinks and _running:
        kernel = _running[-1].kernels[number]
        for name in kernel.buffers:
            if isinstance(value := variables.get(name), torch.Tensor):
                with dispatch.without_modes():
                    _sinks[-1].take(kernel, name, value.detach())


def collecting(sink: Sink) -> contextlib.AbstractContextManager[None]:
    return pushed(_sinks, sink)


def with_taps(compile_graph: Call, owner: object) -> Call:
    """Wraps the function that compiles one forward or backward graph."""
    probes.require("taps")

    def compile_with_taps(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        earlier = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        lowered = Lowered(owner, bool(kwargs.get("is_backward")), module, earlier, _computes_plainly())
        with _writing_taps(lowered):
            compiled = compile_graph(module, *args, **kwargs)
        _add_code(lowered, getattr(compiled, "source_code", ""))

        def run(inputs: list[Any]) -> Any:
            if _sinks:
                with dispatch.without_modes():
                    _sinks[-1].start(lowered, inputs)
            with pushed(_running, lowered):
                return compiled(inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_with_taps


def _writing_taps(lowered: Lowered) -> contextlib.AbstractContextManager[Any]:
    pending: list[Any] = []

    def finish_pending(scheduler: Any) -> None:
        # C++ loop nests are gathered into one function until they are flushed, and overwrite each other's buffers.
        scheduler.flush()
        if (node := pending.pop() if pending else None) is not None:
            lowered.kernels.append(_describe(scheduler, node))
            V.graph.wrapper_code.writeline(f"{_TAP}({len(lowered.kernels) - 1}, locals())")
        scheduler.free_buffers()

    def not_before_the_tap(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if pending else original(*args, **kwargs)

    def before_node(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scheduler, node = args
        finish_pending(scheduler)
        pending.append(None if isinstance(node, scheduling.NopKernelSchedulerNode) else node)
        return original(*args, **kwargs)

    def around_nodes(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A nested graph is generated in the middle of its parent's node.
        outer, pending[:] = list(pending), []
        if not outer:
            lowered.module = cast(torch.fx.GraphModule, V.graph.module)
        result = original(*args, **kwargs)
        finish_pending(args[0])
        pending[:] = outer
        return result

    def keeping_reductions(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A Triton kernel goes on from a sum in its registers. C++ code stores each one, where it can be tapped.
        buffer = V.graph.try_get_buffer(args[1])
        is_sum = isinstance(buffer, ir.ComputedBuffer) and buffer.get_reduction_type() is not None
        return not (is_sum and ir.is_triton(buffer)) and original(*args, **kwargs)

    def noting_roundings(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, (graph, node) = original(*args, **kwargs), args
        lowered.loads |= {(node, each) for each in node.all_input_nodes if _is_in_memory(graph.env.get(each))}
        if _ends_by_rounding(result):
            lowered.rounded.add(node)
        return result

    hooks = {"enter_context": before_node, "free_buffers": not_before_the_tap, "_codegen": around_nodes}
    hooks["can_buffer_be_removed_through_fusion"] = keeping_reductions
    handlers = {getattr(scheduling.Scheduler, name): handler for name, handler in hooks.items()}
    return redirected(handlers | {GraphLowering.run_node: noting_roundings})


def _ends_by_rounding(value: Any) -> bool:
    while isinstance(value, ir.MutableBox | ir.ComputedBuffer):
        value = value.data
    is_narrow = isinstance(value, ir.Pointwise) and value.dtype.itemsize == 2
    return is_narrow and "use_compute_types=False" in "".join(value.inner_fn_str().strip().splitlines()[-3:])


def _is_in_memory(value: Any) -> bool:
    while isinstance(value, ir.MutableBox | ir.BaseView):
        value = value.data
    is_constant = isinstance(value, ir.ComputedBuffer) and not value.get_reduction_type() and not value.num_reads()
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
        if isinstance(buffer, ir.Buffer) and name not in V.graph.graph_inputs:
            origin = buffer.get_origin_node()
            buffers[name] = origin.name if origin is not None and not V.graph.name else None
    # A library call also counts among its origins whatever it had to have computed first.
    return Kernel(node.is_extern(), sorted(set().union(*loops))[-1 if node.is_extern() else 0 :], buffers, loops)


def _add_code(lowered: Lowered, source: str) -> None:
    """The taps cut the wrapper into one stretch for each kernel."""
    pieces = re.split(rf"^\s*{re.escape(_TAP)}\((\d+), locals\(\)\)$", source, flags=re.M)
    for stretch, number in zip(pieces[::2], pieces[1::2], strict=False):
        body = re.split(r"^\s*def (?:call|partition_\d+)\(.*$", stretch, flags=re.M)[-1]
        lines = [line.strip() for line in body.splitlines() if not _BOOKKEEPING.match(line)]
        called = re.findall(r"((?:extern_kernels|torch\.ops|aten)\.[\w.]+|\w*fused\w*?)(?:\.run)?\(", "\n".join(lines))
        kernel = lowered.kernels[int(number)]
        kernel.name = called[-1] if called else ""
        defined = re.search(rf"^{re.escape(kernel.name)} = async_compile\..*?'''(.*?)'''", source, flags=re.M | re.S)
        kernel.code = "\n".join([*([defined[1].strip(), ""] if defined else []), *lines[-6:]])
