"""Fails loudly when torch is too old, or has moved something private that this package relies on."""

from __future__ import annotations

import functools
import pkgutil

from packaging.version import Version

from torchverdict.errors import TorchVerdictError

OLDEST_TORCH = (2, 10)

PRIVATE_NAMES = (
    "torch._C:_current_graph_task_id",
    "torch._C:_data_address",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_get_fp32_precision_getter",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_will_engine_execute_node",
    "torch._C:_autograd._get_sequence_nr",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    "torch._C:_dynamo.eval_frame.set_eval_frame",
    "torch._C:_functorch.peek_interpreter_stack",
    "torch:_lazy_clone",
    "torch._dynamo.eval_frame:DisableContext",
    "torch._dynamo.eval_frame:OptimizeContext",
    "torch._dynamo.eval_frame:skip_code",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.utils:same",
    "torch._functorch.config:enable_autograd_cache",
    "torch._guards:TracingContext",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_return",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.make_buffer_free",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.make_free_by_names",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.config:fallback_random",
    "torch._inductor.config:fx_graph_cache",
    "torch._inductor.exc:InvalidCxxCompiler",
    "torch.autograd.graph:_engine_run_backward",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_leaves",
)


def verify_version(version: str) -> None:
    if Version(version).release[:2] < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise TorchVerdictError(f"torch {version} is too old: torchverdict needs torch {oldest} or newer.")


@functools.cache
def verify() -> None:
    try:
        import torch
    except ImportError as error:
        raise TorchVerdictError(f"torch cannot be imported ({error}). Install it in this environment.") from error
    verify_version(torch.__version__)
    for name in PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise TorchVerdictError(
                f"torch {torch.__version__} has no {name.replace(':', '.')}, which torchverdict needs. "
                "Upgrade torchverdict, or use an earlier torch."
            ) from error
