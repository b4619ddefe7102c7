"""The program that runs a case: one compiled call that runs each of its graphs, and a backward pass if it needs one."""

import ast
import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from torchverdict.candidates.recipes import INDUCTOR, Recipe
from torchverdict.cases import graph_data, manifest
from torchverdict.cases.manifest import Change, SavedRun, SavedTensor
from torchverdict.checking.single_call import SingleCall
from torchverdict.checking.state.modes import Modes
from torchverdict.checking.state.private_copy import with_history
from torchverdict.compat.capture import dynamo, provenance
from torchverdict.compat.compiler import inductor
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import devices, settings, tensors
from torchverdict.graphs.conversions import convert
from torchverdict.graphs.program import outside_the_graph
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory


def main() -> None:
    _, folder, name, request = sys.argv
    part, fields = json.loads(request)
    change, saved = codec.typed(Change, fields, "change"), manifest.read(RunDirectory(folder), name)
    chosen = saved.case.runs if part is None else [saved.case.parts[part]]
    with contextlib.ExitStack() as stack:
        if change.fallbacks:
            stack.enter_context(inductor.building(Recipe(fallbacks=frozenset(change.fallbacks))))
        try:
            torch.set_num_threads(min(saved.case.threads, torch.get_num_threads()))
            for setting, value in _validated_settings(saved.case.settings | _changed_settings(change)).items():
                stack.enter_context(settings.assigned(setting, value))
            cotangent_names = [each for run in chosen for each in run.cotangents]
            needed = [*(each for run in chosen for each in run.inputs), *filter(None, cotangent_names)]
            values = _tensors({each: saved.tensors[each] for each in needed})
            runs = [_compiled(run, change) for run in chosen]
            inputs = [[values[each] for each in run.inputs] for run in chosen]
            cotangents = {position: values[each] for position, each in enumerate(cotangent_names) if each}
        except (ValueError, LookupError, TypeError, RuntimeError, RecursionError) as error:
            raise manifest.damaged(name, error) from error

        # Each graph is compiled separately, as it was in the user's program.
        each_graph = torch.compiler.disable(
            lambda inputs: [each for run, given in zip(runs, inputs, strict=True) for each in run(given)]
        )

        def case(inputs: list[list[torch.Tensor]]) -> Any:
            return each_graph(inputs)

        SingleCall(case, (inputs,), None, {}).run(saved.case.phase == "backward", cotangents=cotangents)


def _changed_settings(change: Change) -> dict[str, Any]:
    return {name: ast.literal_eval(text) for name, text in change.settings.items()}


def _validated_settings(chosen: dict[str, Any]) -> dict[str, Any]:
    if unfit := [name for name, value in chosen.items() if not settings.is_plain_choice(name, value)]:
        raise ValueError(f"it sets {unfit[0][:80]!r}, which a case may not, or which this torch lacks")
    return chosen


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name[:80]!r} is no dtype")
    return dtype


def _tensors(saved: dict[str, SavedTensor]) -> dict[str, torch.Tensor]:
    """Load the saved tensors. Those that share a storage become views of one base."""
    bases: dict[tuple[str, int, str], torch.Tensor] = {}
    storages: dict[tuple[str, int], torch.Tensor] = {}
    found, users = {}, Counter((each.file, each.storage) for each in saved.values())
    for name, each in saved.items():
        device = graph_data.device_from(each.device)
        if (key := (each.file, each.storage)) not in storages:
            size = Path(each.file).stat().st_size
            storages[key] = torch.from_file(each.file, size=size, dtype=torch.uint8).to(device, copy=True)
        if (*key, each.dtype) not in bases:
            flat = torch.empty(0, dtype=_dtype(each.dtype), device=device)
            bases[each.file, each.storage, each.dtype] = flat.set_(storages[key].untyped_storage())
        view = bases[each.file, each.storage, each.dtype].as_strided(each.shape, each.strides, each.offset)
        found[name] = (view if users[key] > 1 else tensors.on_storage(view, view)).requires_grad_(each.requires_grad)
    return found


def _key_of(node: torch.fx.Node) -> str:
    return manifest.call_key(source, provenance.name_of(node)) if (source := provenance.source_of(node)) else ""


def _is_left_to_eager(node: torch.fx.Node, change: Change) -> bool:
    module = f"{provenance.module_of(node)}."
    return _key_of(node) in change.eager_calls or any(module.startswith(f"{name}.") for name in change.eager_modules)


def _compiled(run: SavedRun, change: Change) -> Call:
    module = graph_data.module_from(run.nodes)
    if len(module.graph.find_nodes(op="placeholder")) != len(run.inputs) or len(run.varying) != len(run.inputs):
        raise ValueError("a graph has another number of inputs than it is given")
    if not settings.is_stock_backend(run.backend):
        raise ValueError(f"{run.backend[:80]!r} is none of PyTorch's backends")
    for node in [each for each in module.graph.nodes if each.op.startswith("call")]:
        if conversion := change.conversions.get(_key_of(node)):
            convert(node, conversion)
        elif _is_left_to_eager(node, change):
            node.op, node.target = "call_function", outside_the_graph(node.target)
    module.recompile()
    changed = _validated_settings(run.options).items()
    options = {name.removeprefix(INDUCTOR): value for name, value in changed if name not in change.settings}
    compiled = torch.compile(module, backend=run.backend, options=options or None)
    modes = Modes(run.grad, tuple(_dtype(run.autocast[k]) if k in run.autocast else None for k in devices.kinds()))

    def call(given: list[torch.Tensor]) -> Any:
        # The graph may mutate its inputs, which autograd forbids for a leaf that requires grad.
        inputs = [with_history(each) if each.requires_grad else each for each in given]
        for tensor, dims in zip(inputs, run.varying, strict=True):
            dynamo.mark_varying(tensor, dims)
        with modes.restored():
            return [each for n, each in enumerate(compiled(*inputs)) if n not in run.unused]

    return call


if __name__ == "__main__":
    main()
