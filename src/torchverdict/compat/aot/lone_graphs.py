"""An FX graph that the program gives to Inductor itself, and whose compiled form it then calls.

Inductor returns a list where the graph has a tuple, and its callers take either. So both sides are seen as tuples.
"""

from typing import Any

from torch.fx import GraphModule

from torchverdict.candidates.candidate import DEFAULT
from torchverdict.compat.capture.dynamo import Compiled
from torchverdict.compat.compiler import inductor
from torchverdict.compat.compiler.taps import CannotRun
from torchverdict.compat.redirect import Call, Handler
from torchverdict.compat.training import autograd
from torchverdict.user_code import calling_line


def as_compiled(module: GraphModule, can_trace_anew: bool = False) -> Compiled:
    """Describe the graph as a `Compiled`, whose eager side runs the graph itself.

    Pass `can_trace_anew` if the compile was not seen: Dynamo then has to trace the graph again to tell what its kernels
    compute.
    """

    def eager(*args: Any, **kwargs: Any) -> Any:
        return _as_tuple(module(*args, **kwargs))

    return Compiled(
        eager,
        {"backend": DEFAULT.name},
        calling_line(),
        module,
        keywords={"fullgraph": True} if can_trace_anew else None,
    )


def handler(module: GraphModule, on_call: Handler) -> Handler:
    """Wrap `on_call` so that it sees the results as a tuple, while the program still gets its list."""
    # The compiled graph is bound to these same tensors, and would write to them for a twin too.
    held, written = [*module.parameters(), *module.buffers()], list[int]()

    def handle(real: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        were_lists = []

        def call(*args: Any, **kwargs: Any) -> Any:
            if written and inductor.is_rerun():
                raise CannotRun("it writes to tensors of its graph's own")
            versions = list(map(autograd.version_of, held))
            were_lists.append(type(results := real(*args, **kwargs)) is list)
            written[:] = written or [n for n, each in enumerate(held) if autograd.version_of(each) != versions[n]]
            return _as_tuple(results)

        results = on_call(call, args, kwargs)
        return list(results) if any(were_lists) else results

    return handle


def _as_tuple(results: Any) -> Any:
    return tuple(results) if type(results) is list else results
