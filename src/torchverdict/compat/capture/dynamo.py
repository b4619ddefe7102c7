"""Where torchverdict meets Dynamo: the functions that `torch.compile` returns and the graphs that they run."""

import contextlib
import functools
import gc
import inspect
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dynamo import eval_frame, exc
from torch._dynamo.utils import counters, get_torch_function_mode_stack, set_torch_function_mode_stack
from torch._inductor.exc import GPUTooOldForTriton, InvalidCxxCompiler, TritonMissing
from torch._numpy import random as traced_random
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from torch.utils import _device

from torchverdict.candidates.candidate import candidate_named
from torchverdict.compat.redirect import Call, Handler, Redirects, redirected
from torchverdict.compat.runtime import settings
from torchverdict.reasons import Reason
from torchverdict.results import Source
from torchverdict.user_code import calling_line

_GRAPH_MARK = "do not trace Dynamo-compiled graph"
_COMPILER_MODULES = ("torch._dynamo", "torch._functorch", "torch._inductor")
_OPERATOR_MODULES = ("torch._higher_order_ops.", "torch.nn.attention.")


@dataclass(frozen=True)
class Compiled:
    """The function or module that the user gave to `torch.compile`, and how it was compiled."""

    eager: Call
    options: dict[str, str]
    # The line that called `torch.compile`, if that happened while watching.
    made_at: Source | None
    # For an AOTInductor package: the module that `eager` calls, and why a call with these arguments cannot be checked.
    module: torch.nn.Module | None = None
    refusal: Callable[[tuple[Any, ...], dict[str, Any]], Reason | None] = lambda *_: None
    # The keyword arguments of `torch.compile`, if the backend is PyTorch's own.
    keywords: dict[str, Any] | None = None
    # False if the code that it was compiled from is unknown, so that `eager` cannot be called.
    has_source: bool = True

    @functools.cached_property
    def retraced(self) -> Call | None:
        """Return a separately compiled copy, which Dynamo traces at its first call, or None without `keywords`."""
        if self.keywords is None:
            return None
        compiled = functools.cache(functools.partial(compile_apart, self.eager, self.keywords))
        return lambda *args, **kwargs: compiled()(*args, **kwargs)

    @property
    def subject(self) -> Any:
        """Return the module or function, without the wrappers that torch put around it."""
        target: Any = self.eager if self.module is None else self.module
        while isinstance(target, types.FunctionType) and target.__code__.co_filename.endswith("external_utils.py"):
            target = inspect.getclosurevars(target).nonlocals["fn"]
        if getattr(target, "__name__", "") in ("_call_impl", "_wrapped_call_impl"):
            return getattr(target, "__self__", target)
        return target

    @property
    def is_operator(self) -> bool:
        """Tell whether this is a private function that torch.cond, flex_attention and the like compile to run."""
        module, name = getattr(self.subject, "__module__", None) or "", getattr(self.subject, "__name__", "")
        return module.startswith(_OPERATOR_MODULES) and name.startswith(("_", "run_flattened"))


def intercept(
    redirects: Redirects, for_function: Callable[[Compiled], Handler], for_graph: Callable[[bool], Handler]
) -> None:
    """Reroute every compiled function and every graph that Dynamo calls, those that already exist included.

    `for_graph` is told whether the graph is new.
    """

    def adopt(function: Any, context: Any, is_new: bool) -> None:
        if not isinstance(function, types.FunctionType):
            return
        if isinstance(context, eval_frame.OptimizeContext):
            eager = function._torchdynamo_orig_callable  # type: ignore[attr-defined]
            compiled = Compiled(
                eager, _options(context), calling_line() if is_new else None, keywords=_keywords(context)
            )
            redirects.add(function, for_function(compiled))
        elif getattr(function, "_torchdynamo_disable_msg", None) == _GRAPH_MARK:
            redirects.add(function, for_graph(is_new))

    def on_wrap(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = original(*args, **kwargs)
        adopt(function, args[0], is_new=True)
        return function

    for candidate in gc.get_referrers(vars(eval_frame)):
        if type(candidate) is types.FunctionType and candidate.__globals__ is vars(eval_frame):
            cells = dict(zip(candidate.__code__.co_freevars, candidate.__closure__ or (), strict=True))
            if "self" in cells and "_torchdynamo_orig_callable" in vars(candidate):
                adopt(candidate, cells["self"].cell_contents, is_new=False)
    redirects.add(eval_frame.OptimizeContext.__call__, on_wrap)
    redirects.add(eval_frame.DisableContext.__call__, on_wrap)


def as_one_graph(on_call: Handler, on_graph: Handler) -> Handler:
    """Return the handler for a compiled function that is a single graph, which Dynamo does not call."""

    def handle(real: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return on_call(lambda *args, **kwargs: on_graph(real, args, kwargs), args, kwargs)

    return handle


def _backend_of(context: Any) -> Any:
    backend = context.callback
    for _ in range(8):
        backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    return backend


def _keywords(context: Any) -> dict[str, Any] | None:
    backend = _backend_of(context)
    shared = {"dynamic": getattr(context, "_dynamic", None), "fullgraph": bool(getattr(context, "fullgraph", False))}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return shared | {"options": dict(backend.config)}
    name = getattr(backend, "compiler_name", "")
    return shared | {"backend": name} if candidate_named(name).is_pytorchs and settings.is_stock_backend(name) else None


def _options(context: Any) -> dict[str, str]:
    backend = _backend_of(context)
    options = {"backend": getattr(backend, "compiler_name", None) or getattr(backend, "__name__", "unknown")}
    for extra in (getattr(backend, "config", None), getattr(backend, "kwargs", None)):
        if isinstance(extra, dict):
            options.update({name: repr(value) for name, value in extra.items()})
    if (dynamic := getattr(context, "_dynamic", None)) is not None:
        options["dynamic"] = repr(dynamic)
    if getattr(context, "fullgraph", False):
        options["fullgraph"] = "True"
    return options


def compile_apart(model: Call, options: dict[str, Any]) -> Call:
    """Compile like `torch.compile`, but where torch allows it, without sharing the program's own cache of graphs."""
    already_compiled = isinstance(model, eval_frame.OptimizedModule) or hasattr(model, "get_compiler_config")
    if not options and (already_compiled or getattr(model, "_compiled_call_impl", None)):
        return model
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options = {"isolate_recompiles": True} | options
    with redirected({torch._TorchCompileInductorWrapper.__init__: _with_own_options}):
        compiled: Call = torch.compile(
            model._orig_mod if isinstance(model, eval_frame.OptimizedModule) else model, **options
        )
    return compiled


class _OwnOptions(dict[str, Any]):
    """Inductor options that never equal the program's.

    Dynamo reuses any graph whose backend has equal options, and a graph from before the check could not be inspected.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OwnOptions) and super().__eq__(other)


def _with_own_options(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    original(*args, **kwargs)
    args[0].config = _OwnOptions(args[0].config)


def wrapped_by(value: Any) -> Any:
    """Return what was given to `torch.compile` or `torch.compiler.disable`, if `value` is a function from those."""
    return vars(value).get("_torchdynamo_orig_callable") if type(value) is types.FunctionType else None


def uncompiled(value: Any) -> Any:
    """Return the function or module that was given to `torch.compile`, or else `value` itself."""
    return value._orig_mod if isinstance(value, eval_frame.OptimizedModule) else wrapped_by(value) or value


def without_wrappers(name: str) -> str:
    """Return the name that a parameter had before its module was compiled."""
    return name.replace("_orig_mod.", "")


def mark_varying(tensor: torch.Tensor, dims: list[int]) -> None:
    """Ask for dynamic shapes in these dimensions, but let Dynamo specialise them where it must."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def is_tied_to_graphs(tensor: Any) -> bool:
    """Tell whether Dynamo guards on this tensor's identity, as it does on an optimizer's, so that no copy passes."""
    return getattr(tensor, "_dynamo_static_input_type", None) == "guarded"


def without_recompile_limit() -> Any:
    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)


def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def untraceable_context() -> str | None:
    """Name the tracer, transform or mode around the current call that would also see, or break, an eager twin."""
    if is_tracing() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "a tracer"
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "a torch.func transform"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    return None


def is_missing_compiler(error: BaseException) -> bool:
    return isinstance(getattr(error, "inner_exception", error), InvalidCxxCompiler)


def cannot_use_triton(error: BaseException) -> bool:
    """Tell whether the error says that Triton is missing, cannot build its launcher, or finds the GPU too old.

    The message is searched too, because a compile worker passes on only text.
    """
    cause = underlying_error(error)
    signs = "Failed to find C compiler", "libcuda.so cannot found", "cuda_utils.c'"
    return isinstance(cause, TritonMissing | GPUTooOldForTriton) or any(each in str(cause) for each in signs)


def is_refusal(error: BaseException) -> bool:
    """Tell whether the compiler declined the program, as it is documented to do, rather than got it wrong."""
    names = ("Unsupported", "UserError", "UncapturedHigherOrderOpError", "FailOnRecompileLimitHit")
    kinds = ConstraintViolationError, *(getattr(exc, name) for name in names if hasattr(exc, name))
    return isinstance(error, kinds) or "torch.compile stance is 'fail_on_recompile'" in str(error)


def is_from_tracing(error: BaseException) -> bool:
    """Tell whether Dynamo found the program invalid while it traced it, and so before any of that part ran."""
    return isinstance(error, exc.TorchRuntimeError)


def is_crash(error: BaseException) -> bool:
    """Tell whether the compiler itself failed."""
    return isinstance(error, exc.BackendCompilerFailed | exc.InternalTorchDynamoError)


def is_compilers_own(container: object) -> bool:
    """Tell whether a container holds the compiler's own global state, as Dynamo's counters do."""
    return id(container) in _compilers_containers(len(sys.modules), sum(map(len, counters.values())))


@functools.lru_cache(maxsize=1)
def _compilers_containers(*_: int) -> dict[int, object]:
    """Return the compiler's global containers by id.

    The arguments are a cache key that changes when there may be more.
    """
    modules = (module for name, module in list(sys.modules.items()) if name.startswith(_COMPILER_MODULES))
    held = [each for module in modules for each in getattr(module, "__dict__", {}).values() if _is_container(each)]
    held += [counters[name] for name in counters]
    return {id(each): each for each in held}


def _is_container(value: object) -> bool:
    return issubclass(type(value), dict | list | set | deque)


@contextlib.contextmanager
def asked_whether_compiling(pretend: bool) -> Iterator[list[Source]]:
    """Yield a list that gets the first line outside torch that asks whether it is being compiled.

    With `pretend`, code outside torch is told that it is.
    """
    askers: list[Source] = []
    thread = threading.get_ident()

    def answer(original: Call, *_: Any) -> bool:
        frames = ((frame.f_code, frame.f_globals.get("__name__", ""), line) for frame, line in walk_stack(None))
        # Skip our own frames, and the aliases that only forward the call.
        code, module, line = next(
            each
            for each in frames
            if not (each[1].startswith("torchverdict.") or each[0].co_name in ("redirected", "is_compiling"))
        )
        if threading.get_ident() != thread or module.partition(".")[0] == "torch":
            return bool(original())
        askers[:] = askers or [Source(code.co_filename, line)]
        return pretend or bool(original())

    with redirected(dict.fromkeys((torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling), answer)):
        yield askers


def underlying_error(error: BaseException) -> BaseException:
    return getattr(error, "inner_exception", error)


# The default tolerance of PyTorch's `same`. Tensors this close elementwise pass without the reference being used.
SAME_TOLERANCE = 1e-4


def same(eager: torch.Tensor, compiled: torch.Tensor, reference: torch.Tensor, tol: float = SAME_TOLERANCE) -> bool:
    """Run PyTorch's own accuracy check, whose result maintainers ask about."""
    from torch._dynamo.utils import same as torch_same

    return bool(torch_same(eager, compiled, reference, tol=tol, equal_nan=True))


class FunctionModes:
    """A snapshot of the torch function modes, such as a default device. Dynamo guards on them.

    In a backward pass they are off, because `backward` itself went through them.
    """

    def __init__(self) -> None:
        self._stack, self._device = get_torch_function_mode_stack(), _device.CURRENT_DEVICE

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        outside = FunctionModes()
        self._install()
        try:
            yield
        finally:
            outside._install()

    def _install(self) -> None:
        set_torch_function_mode_stack(self._stack)
        _device.CURRENT_DEVICE = self._device


def numpy_drawing_from_torch() -> contextlib.AbstractContextManager[Any]:
    """Make `numpy.random` draw from torch's generator, as it does in compiled code."""

    def draw(name: str, *args: Any, **kwargs: Any) -> Any:
        drawn = getattr(traced_random, name)(*args, **kwargs)
        return drawn.tensor.numpy() if hasattr(drawn, "tensor") else drawn

    names = set(traced_random.__all__) - {"shuffle"}  # it works only on torch's own arrays
    drawing: dict[str, Any] = {name: functools.partial(draw, name) for name in names}
    patch: contextlib.AbstractContextManager[Any] = mock.patch.multiple(np.random, **drawing)
    return patch
