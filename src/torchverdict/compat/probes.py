"""Notices when torch is too old, or has moved something private: either nothing can be judged, or less."""

from __future__ import annotations

import functools
import pkgutil
import re
from dataclasses import dataclass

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
    "torch._dynamo.compiled_autograd:_disable",
    "torch._dynamo.compiled_autograd:compiled_autograd_enabled",
    "torch._dynamo.compiled_autograd:in_compiled_autograd_region",
    "torch._dynamo.eval_frame:DisableContext",
    "torch._dynamo.eval_frame:OptimizeContext",
    "torch._dynamo.eval_frame:skip_code",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.utils:get_torch_function_mode_stack",
    "torch._dynamo.utils:same",
    "torch._dynamo.utils:set_torch_function_mode_stack",
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._get_tmp_dir",
    "torch._functorch.config:enable_autograd_cache",
    "torch._guards:TracingContext",
    "torch._inductor.async_compile:AsyncCompile.pool",
    "torch._inductor.codecache:FxGraphCache._get_tmp_dir",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.config:fallback_random",
    "torch._inductor.config:fx_graph_cache",
    "torch._inductor.exc:InvalidCxxCompiler",
    "torch.autograd.graph:_engine_run_backward",
    "torch.utils._device:CURRENT_DEVICE",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_leaves",
)


class MissingHook(Exception):
    pass


@dataclass(frozen=True)
class Feature:
    """Without one of its names, torchverdict still works, and says what it cannot do."""

    term: str
    names: tuple[str, ...]


TAPS = Feature(
    "taps",
    tuple(
        f"torch._inductor.scheduler:Scheduler.{name}"
        for name in ("_codegen", "can_buffer_be_removed_through_fusion", "enter_context", "free_buffers")
    ),
)
PASSES = Feature(
    "named_passes",
    (
        *(f"torch._inductor.pattern_matcher:{kind}PatternEntry.apply" for kind in ("Graph", "Lowering", "Replacement")),
        "torch.fx.passes.graph_transform_observer:GraphTransformObserver.apply_graph_pass",
    ),
)
LOWERING = Feature(
    "lowering",
    ("torch._inductor.graph:GraphLowering.run", "torch._inductor.lowering:make_fallback"),
)
DDP = Feature(
    "ddp",
    ("torch.nn.parallel:DistributedDataParallel._run_ddp_forward",),
)
FSDP = Feature(
    "fsdp",
    (
        "torch.distributed.fsdp._fully_shard._fsdp_param:unsafe_setattr_param",
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    ),
)


@functools.cache
def missing(feature: Feature) -> str | None:
    """The first of its names that this torch lacks."""
    return _first_missing(feature.names)


def require(feature: Feature) -> None:
    if name := missing(feature):
        raise MissingHook(f"This torch has no {name}. Upgrade torchverdict.")


def _first_missing(names: tuple[str, ...]) -> str | None:
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return name.replace(":", ".")
    return None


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
    if name := _first_missing(PRIVATE_NAMES):
        raise TorchVerdictError(
            f"torch {torch.__version__} has no {name}, which torchverdict needs. "
            "Upgrade torchverdict, or use an earlier torch."
        )
