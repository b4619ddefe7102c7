"""Makes the repro.py and minifier_launcher.py files that PyTorch writes into ordinary programs that compile once."""

from types import ModuleType
from typing import Any

from torchverdict.compat.first_use import after_import


def take_over() -> None:
    """Replace the `run_repro` that these files call, without importing torch.

    PyTorch's own would bypass Dynamo to compile, or start PyTorch's minifier.
    """
    for name, runner in (("after_aot", _run_aot_graph), ("after_dynamo", _run_dynamo_graph)):

        def replace(module: ModuleType, runner: Any = runner) -> None:
            original = module.run_repro
            module.run_repro = lambda *args, **kwargs: (  # type: ignore[attr-defined]
                original if kwargs.get("command") == "get_args" else runner
            )(*args, **kwargs)

        after_import(f"torch._dynamo.repro.{name}", replace)


def _run_aot_graph(module: Any, load_args: Any, save_dir: str | None = None, **options: Any) -> None:
    import torch

    dynamic = options.get("tracing_mode") == "symbolic"
    torch.compile(module, dynamic=dynamic)(*_arguments(load_args, save_dir))


def _run_dynamo_graph(module: Any, load_args: Any, save_dir: str | None = None, **options: Any) -> None:
    import torch

    arguments = _arguments(load_args, save_dir)
    device = next((each.device.type for each in arguments if isinstance(each, torch.Tensor)), "cpu")
    with torch.autocast(device, enabled=bool(options.get("autocast"))):
        results = torch.compile(module, backend=options.get("backend") or "inductor")(*arguments)
    outputs = [each for each in torch.utils._pytree.tree_leaves(results) if getattr(each, "grad_fn", None)]
    if outputs:
        torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])


def _arguments(load_args: Any, save_dir: str | None) -> list[Any]:
    import torch
    from torch._dynamo.debug_utils import InputReader

    torch.manual_seed(0)  # inputs that were not saved are made up
    reader = InputReader(save_dir=save_dir)
    load_args(reader)
    return list(reader.args)
