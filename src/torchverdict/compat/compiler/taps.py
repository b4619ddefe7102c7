"""Runs a graph that Inductor has compiled so that it hands over its buffers after every kernel, on any device."""

import contextlib
import copy
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils.weak import WeakIdKeyDictionary

from torchverdict.compat import probes
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import cuda_graphs, generators, lowered
from torchverdict.compat.compiler.lowered import Kernel, LibraryCall, Lowered
from torchverdict.compat.redirect import Call, Handler, Redirects, redirected
from torchverdict.compat.runtime import dispatch
from torchverdict.context import holding

# The Inductor settings that a build needs in order to be tapped.
SETTINGS = {"triton.cudagraphs": False, "cpp_wrapper": False}
# One fused kernel may otherwise write a result over another before either can be tapped.
SETTINGS_APART = SETTINGS | {"inplace_buffers": False}
SETTINGS_UNFUSED = SETTINGS_APART | {"max_fusion_size": 1, "allow_buffer_reuse": False}


class CannotRun(Exception):
    """Compiled code cannot be run again in the way that is asked for."""

    def __init__(self, message: str, why: str = "not_rebuilt") -> None:
        """Store the message and `why`, which is one of the terms in `sentences`."""
        super().__init__(message)
        self.why = why


@dataclass
class Loaded:
    """A compiled graph, whose `call` launches its kernels one by one."""

    call: Call
    # None if it came from a cache, was compiled before the watching began, or has a wrapper in C++.
    graph: Lowered | None = None
    # Its generated Python, kept if there are no notes, so that those of a new build can be matched to it.
    source: str = ""
    is_backward: bool = False

    def recognise(self, rebuilt: Lowered) -> bool:
        """Adopt the notes on a new build for tapping this graph, if they fit.

        Return whether the two have the same code.
        """
        variables = getattr(self.call, "__globals__", {})
        if self.graph is None and self.source and _is_wrapper(self.call):
            self.graph = rebuilt.for_kernels_of(self.source, variables)
        return self.graph is not None and rebuilt.has_code(self.source)


def _is_wrapper(call: Call) -> bool:
    """Tell whether this is the `call` function of generated code, or the same method of another of its runners."""
    own = getattr(call, "__globals__", {}).get("call")
    return getattr(own, "__func__", own) is getattr(call, "__func__", call)


class Sink:
    """Receives the tensors of the graphs that a thread runs.

    They are live memory, which a later kernel may overwrite.
    """

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        """Receive a graph and its inputs just before it runs."""

    def take(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None = None) -> None:
        """Receive the buffers that a kernel has just written, by name, and its library call if that is known."""

    def reuse(self, buffer: torch.Tensor) -> None:
        """Receive a buffer or an input whose memory is about to be given to another buffer."""

    def finish(self, outputs: list[Any]) -> None:
        """Receive the outputs of the graph that has just run."""

    def run_unseen(self, loaded: Loaded, inputs: list[Any]) -> Any:
        """Run a graph that cannot be tapped."""
        return loaded.call(inputs)

    def run_replayed(self, loaded: Loaded, replay: Call, one_by_one: Call, inputs: list[Any]) -> Any:
        """Run a graph that the program runs as a CUDA graph.

        By default its kernels run one by one, since a second replay would overwrite the program's results.
        """
        return one_by_one(inputs)

    def run(self, graph: Lowered, inputs: list[Any]) -> Any:
        self.aside(self.start, graph, inputs)
        calls: list[LibraryCall] = []
        call = graph.tapped(
            functools.partial(self._tap, graph, calls),
            functools.partial(self.aside, self.reuse),
            calls,
            self.run_nested,
        )
        try:
            outputs = call(inputs)
        finally:
            # The wrapper and its globals form a cycle, which would keep this sink and its tensors alive.
            call.__globals__.clear()
        self.aside(self.finish, list(outputs))
        return outputs

    def run_nested(self, graph: Lowered, call: Call, inputs: list[Any]) -> Any:
        """Run a graph inside the one that has started. Its kernels are tapped too."""
        return call(inputs)

    def aside(self, work: Call, *args: Any) -> None:
        """Do some of the sink's own work, hidden from dispatch modes."""
        with dispatch.without_modes():
            work(*args)

    def _tap(self, graph: Lowered, calls: list[LibraryCall], number: int, variables: dict[str, Any]) -> None:
        kernel = graph.kernels[number]
        buffers = {name: value for name in kernel.buffers if isinstance(value := variables.get(name), torch.Tensor)}
        # Python keeps this dict with the frame, where it would keep freed buffers alive until the next tap.
        variables.clear()
        call = calls[0] if kernel.is_library_call and len(calls) == 1 else None
        if kernel.is_library_call:
            calls.clear()
        self.aside(self.take, kernel, buffers, call)


def interpreted(module: torch.fx.GraphModule, interpreter: Call = torch.fx.Interpreter) -> Call:
    if any(map(provenance.is_only_lowered, module.graph.nodes)):
        raise CannotRun("a pattern left a node that has no eager implementation", "no_eager_form")

    def run(inputs: list[Any]) -> Any:
        return interpreter(module).boxed_run(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


# Keyed by thread id, because context variables do not reach the autograd engine's threads.
_sinks: dict[int, Sink] = {}
_listeners: list[Callable[[], None]] = []
_lowered_for: Any = WeakIdKeyDictionary()
_loading: ContextVar[list[Loaded] | None] = ContextVar("loading", default=None)


@contextlib.contextmanager
def noting_loads() -> Iterator[list[Loaded]]:
    """Yield a list that collects each graph that is compiled or loaded from a cache inside the block."""
    found: list[Loaded] = []
    with holding(_loading, found):
        yield found


@contextlib.contextmanager
def collecting(sink: Sink | None) -> Iterator[None]:
    """Send the graphs that this thread runs to `sink`. Another thread may exit the context."""
    thread = threading.get_ident()
    before = _sinks.pop(thread, None)
    if sink:
        _sinks[thread] = sink
    try:
        yield
    finally:
        _sinks.pop(thread, None)
        if before:
            _sinks[thread] = before


@contextlib.contextmanager
def hearing_runs(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` before each run of a forward graph that does not go to a sink."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _announce(loaded: Loaded) -> None:
    for listener in () if loaded.is_backward else _listeners:
        listener()


def prepare(redirects: Redirects) -> None:
    """Make graphs that are compiled from now on tappable, and route the runs of existing ones to the sink."""
    if not probes.missing("taps"):
        lowered.listen(redirects)
        redirects.add(CompiledFxGraph.__init__, _on_compiled)
        redirects.add(CompiledFxGraph.post_compile, _on_loaded)
        for compiled in (each for each in gc.get_referrers(CompiledFxGraph) if type(each) is CompiledFxGraph):
            _adopt(compiled)


def _adopt(compiled: CompiledFxGraph) -> None:
    call = compiled.current_callable
    if call is None or getattr(call, "__module__", "") == __name__:
        return
    is_backward = bool(compiled.fx_kwargs.get("is_backward"))
    as_loaded = functools.partial(Loaded, source=compiled.source_code, is_backward=is_backward)
    if cuda_graphs.is_replayed(compiled):
        loaded = as_loaded(cuda_graphs.without_replays(compiled) or _cannot_run)
        compiled.current_callable = _replay_routed_to_sink(compiled, loaded)
        return
    # On a GPU, the wrapper is inside a function that aligns its inputs.
    cells = (
        dict(zip(call.__code__.co_freevars, call.__closure__ or (), strict=True)) if inspect.isfunction(call) else {}
    )
    if "inputs_to_check" not in cells or "model" not in cells:
        compiled.current_callable = _routed_to_sink(as_loaded(call))
    elif getattr(inner := cells["model"].cell_contents, "__module__", "") != __name__:
        cells["model"].cell_contents = _routed_to_sink(as_loaded(inner))


def _on_compiled(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    compiled, call, lowering, *_ = args
    if (graph := lowered.lowered_by(lowering)) and hasattr(call, "__globals__"):
        graph.variables, _lowered_for[compiled] = call.__globals__, graph
    return original(*args, **kwargs)


def _on_loaded(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Route a graph that was just compiled or loaded from a cache to the sink.

    This wraps `post_compile`, where the graph gets its CUDA graph and the alignment of its inputs.
    """
    compiled, _, _, options = *args, *kwargs.values()
    graph, is_replayed = _lowered_for.get(compiled), options["cudagraphs"] and cuda_graphs.is_replayed(compiled)
    call = (is_replayed and cuda_graphs.without_replays(compiled)) or compiled.current_callable
    loaded = Loaded(call, graph, "" if graph else compiled.source_code, bool(options.get("is_backward")))
    if (found := _loading.get()) is not None:
        found.append(loaded)
    if not is_replayed:
        compiled.current_callable = _routed_to_sink(loaded)
    result = original(*args, **kwargs)
    if is_replayed:
        compiled.current_callable = _replay_routed_to_sink(compiled, loaded)
    return result


def _cannot_run(_: list[Any]) -> Any:
    raise CannotRun("it was made a CUDA graph before the watching began")


def unseen(call: Call) -> Call:
    """Wrap `call` so that the sink is told when it runs, although its kernels cannot be tapped."""
    return _routed_to_sink(Loaded(call))


def _routed_to_sink(loaded: Loaded) -> Call:
    def run(inputs: list[Any]) -> Any:
        generators.before_graph(inputs, loaded.is_backward)
        if not _sinks or (sink := _sinks.get(threading.get_ident())) is None:
            _announce(loaded)
            return loaded.call(inputs)
        # A graph that runs inside this one is part of a custom operator.
        with collecting(None):
            return sink.run(loaded.graph, inputs) if loaded.graph else sink.run_unseen(loaded, inputs)

    return run


def _replay_routed_to_sink(compiled: Any, loaded: Loaded) -> Call:
    call, one_by_one = compiled.current_callable, cuda_graphs.with_aligned_inputs(_routed_to_sink(loaded), compiled)

    def replay(inputs: list[Any]) -> Any:
        generators.before_graph(inputs, loaded.is_backward)
        with collecting(None):
            return call(inputs)

    def run(inputs: list[Any]) -> Any:
        if sink := _sinks.get(threading.get_ident()):
            return sink.run_replayed(loaded, replay, one_by_one, inputs)
        _announce(loaded)
        return replay(inputs)

    return run


def with_kernels_apart(compile_graph: Call) -> Call:
    """Wrap the function that compiles one forward or backward graph, so that every buffer reaches a tap.

    That happens after scheduling, so fusion stays as it was.
    """
    probes.require("taps")

    def compile_apart(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        earlier = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        means: set[str] = set()
        hooks: dict[Any, Handler] = {
            GraphLowering.run_node: functools.partial(_storing_means, means),
            Scheduler.enter_context: _in_own_function,
            Scheduler.can_buffer_be_removed_through_fusion: functools.partial(_keeping_sums, means),
        }
        with redirected(hooks):
            compiled = compile_graph(module, *args, **kwargs)
        if isinstance(compiled, CompiledFxGraph) and (graph := _lowered_for.get(compiled)):
            graph.earlier = earlier
        return compiled

    return compile_apart


def storing_every_node() -> contextlib.AbstractContextManager[Any]:
    """Make graphs that are compiled with SETTINGS_UNFUSED get a buffer for each node that computes something."""

    def store(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, ir.TensorBox) and not provenance.is_view(args[1]):
            result.realize()
        return result

    return redirected({GraphLowering.run_node: store})


def _in_own_function(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args[0].flush()
    return original(*args, **kwargs)


def _storing_means(means: set[str], original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lower a node, and force a buffer for its result if it contains a reduction.

    Inductor otherwise stores only the sum behind a mean, which is no node's value.
    """
    known = len(args[0].operations)
    result = original(*args, **kwargs)
    own = [each for each in args[0].operations[known:] if args[1] in each.get_origins()]
    if isinstance(result, ir.TensorBox) and any(map(_is_sum, own)):
        result.realize()
        means.update(each.get_name() for each in args[0].buffers[-1:] if not _is_sum(each))
    return result


def _is_sum(buffer: object) -> bool:
    return isinstance(buffer, ir.ComputedBuffer) and buffer.get_reduction_type() is not None


def _keeping_sums(means: set[str], original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stop fusion from removing the buffer of a mean, or of a reduction in Triton.

    A Triton kernel keeps a sum in its registers, while C++ code stores each one, where it can be tapped.
    """
    buffer = V.graph.try_get_buffer(args[1])
    return not (args[1] in means or (_is_sum(buffer) and ir.is_triton(buffer))) and original(*args, **kwargs)
