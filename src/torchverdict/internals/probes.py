"""Fails loudly when torch is too old, or has moved something private that this package relies on."""

from __future__ import annotations

import functools
import pkgutil
import re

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
    "torch:_TorchCompileWrapper",
    "torch:_lazy_clone",
    "torch._dynamo.eval_frame:DisableContext",
    "torch._dynamo.eval_frame:OptimizeContext",
    "torch._dynamo.eval_frame:skip_code",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.utils:same",
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._get_tmp_dir",
    "torch._functorch.config:enable_autograd_cache",
    "torch._guards:TracingContext",
    "torch._inductor.async_compile:AsyncCompile.pool",
    "torch._inductor.codecache:FxGraphCache._get_tmp_dir",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.config:fallback_random",
    "torch._inductor.config:fx_graph_cache",
    "torch._inductor.exc:InvalidCxxCompiler",
    "torch._inductor.graph:GraphLowering.run",
    "torch._inductor.lowering:make_fallback",
    "torch._inductor.pattern_matcher:GraphPatternEntry.apply",
    "torch._inductor.pattern_matcher:LoweringPatternEntry.apply",
    "torch._inductor.pattern_matcher:ReplacementPatternEntry.apply",
    "torch._inductor.scheduler:Scheduler._codegen",
    "torch._inductor.scheduler:Scheduler.enter_context",
    "torch._inductor.scheduler:Scheduler.free_buffers",
    "torch.autograd.graph:_engine_run_backward",
    "torch.fx.passes.graph_transform_observer:GraphTransformObserver.apply_graph_pass",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_leaves",
)


def verify_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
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
