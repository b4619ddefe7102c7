"""Detects a torch that is too old or has moved a private name, which disables either torchverdict or one feature."""

import functools
import pkgutil
import re

from torchverdict.errors import TorchVerdictError

OLDEST_TORCH = (2, 10)

# For each module, the private names that torchverdict cannot work without.
PRIVATE_NAMES = {
    "torch": "_TorchCompileWrapper _lazy_clone",
    "torch._C": """_current_graph_task_id _data_address _dispatch_has_kernel_for_dispatch_key _get_fp32_precision_getter
        _len_torch_dispatch_stack _will_engine_execute_node _autograd._get_sequence_nr _dynamo.eval_frame.set_eval_frame
        _autograd._top_saved_tensors_default_hooks _functorch.peek_interpreter_stack _dispatch_get_all_op_names
        _get_torch_function_state _set_torch_function_state""",
    "torch._dynamo.compiled_autograd": "_disable compiled_autograd_enabled in_compiled_autograd_region",
    "torch._dynamo.eval_frame": "DisableContext OptimizeContext skip_code",
    "torch._dynamo.exc": "Unsupported",
    "torch._dynamo.utils": "get_torch_function_mode_stack set_torch_function_mode_stack same",
    "torch._functorch._aot_autograd.autograd_cache": "AOTAutogradCache._get_tmp_dir",
    "torch._functorch.config": "enable_autograd_cache",
    "torch._guards": "TracingContext",
    "torch._inductor.async_compile": "AsyncCompile.pool",
    "torch._inductor.codecache": "FxGraphCache._get_tmp_dir",
    "torch._inductor.compile_fx": "compile_fx",
    "torch._inductor.config": "fallback_random fx_graph_cache",
    "torch._inductor.exc": "GPUTooOldForTriton InvalidCxxCompiler TritonMissing",
    "torch._numpy.random": "random_sample",
    "torch.autograd.graph": "_engine_run_backward",
    "torch.utils._device": "CURRENT_DEVICE",
    "torch.utils._python_dispatch": "TorchDispatchMode _get_current_dispatch_mode_stack",
    "torch.utils._pytree": "tree_leaves",
}


class MissingHook(Exception):
    """This torch lacks a private name that an optional feature needs."""


# Without one of these, torchverdict still works, and says what it cannot do.
FEATURES = {
    "taps": {
        "torch._inductor.scheduler": """Scheduler.flush Scheduler.enter_context Scheduler.free_buffers
            Scheduler.can_buffer_be_removed_through_fusion""",
        "torch._inductor.graph": "GraphLowering.run_node GraphLowering.codegen",
        "torch._inductor.output_code": "CompiledFxGraph.post_compile",
    },
    "named_passes": {
        "torch._inductor.pattern_matcher": """GraphPatternEntry.apply LoweringPatternEntry.apply
            ReplacementPatternEntry.apply""",
        "torch.fx.passes.graph_transform_observer": "GraphTransformObserver.apply_graph_pass",
    },
    "lowering": {"torch._inductor.graph": "GraphLowering.run", "torch._inductor.lowering": "make_fallback"},
    "artifacts": {"torch._inductor.standalone_compile": "AOTCompiledArtifact.save CacheCompiledArtifact.save"},
    "packages": {
        "torch._export.utils": "_check_input_constraints_for_graph",
        "torch._inductor.package.package": "load_package",
        "torch.export._tree_utils": "reorder_kwargs",
        "torch.export.pt2_archive._package": "AOTICompiledModel.load_constants",
    },
    "aot_compile": {
        "torch._dynamo.aot_compile": "aot_compile_fullgraph AOTCompiledFunction",
        "torch._dynamo.convert_frame": "get_traced_fn GraphRuntimeEnv",
    },
    "ddp": {
        "torch.nn.parallel": """DistributedDataParallel._run_ddp_forward DistributedDataParallel._pre_forward
            DistributedDataParallel._post_forward DistributedDataParallel._default_broadcast_coalesced"""
    },
    "fsdp": {"torch.distributed.fsdp": "_fully_shard._fsdp_param.unsafe_setattr_param FSDPModule._get_fsdp_state"},
}


@functools.cache
def missing(feature: str) -> str | None:
    """Return the first name that the feature needs and this torch lacks, or None if it has them all."""
    return _first_missing(FEATURES[feature])


def require(feature: str) -> None:
    if name := missing(feature):
        raise MissingHook(f"This torch has no {name}. Upgrade torchverdict.")


def _first_missing(names: dict[str, str]) -> str | None:
    for name in (f"{module}:{each}" for module, listed in names.items() for each in listed.split()):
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
