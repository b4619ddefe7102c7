"""What an AOTInductor package was made from: the module as it was then, and the exported graph."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch._inductor import compile_fx
from torch.export import ExportedProgram
from torch.export._tree_utils import reorder_kwargs
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from torchverdict.candidates.recipes import Variant
from torchverdict.compat.compiler import inductor, taps
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import devices
from torchverdict.compat.training import autograd
from torchverdict.context import holding
from torchverdict.errors import CannotRepeat
from torchverdict.reasons import Reason, Refusal
from torchverdict.user_code import describe_error

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER)
# Each set of input shapes costs another compile.
_MOST_SHAPES_REBUILT = 2
_package_call: ContextVar[Call] = ContextVar("package_call")


def with_own_containers(module: torch.nn.Module) -> torch.nn.Module:
    """Return a deep copy of the module that shares its tensors."""
    held = itertools.chain.from_iterable(vars(each).values() for each in module.modules())
    shared = (*module.parameters(), *module.buffers(), *(each for each in held if isinstance(each, torch.Tensor)))
    return copy.deepcopy(module, {id(each): each for each in shared})


class Exported:
    """A copy of the module and its exported graph, taken as the program is packaged.

    The constructor raises CannotRepeat if the package cannot be checked.
    """

    def __init__(self, program: ExportedProgram, module: torch.nn.Module, options: dict[str, Any]) -> None:
        signature = program.graph_signature
        known = {*_WEIGHTS, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT}
        has_effects = any(each.kind is not OutputKind.USER_OUTPUT for each in signature.output_specs)
        if has_effects or any(each.kind not in known for each in signature.input_specs):
            raise CannotRepeat(Refusal.PACKAGE_STATE())
        with torch.inference_mode(False):
            # Copy the weights too, since the program may go on to train the module.
            self.module = copy.deepcopy(module).requires_grad_(False)
        casting = (kind for kind in devices.kinds() if torch.is_autocast_enabled(kind))
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in casting}
        self._calls, self._ranges, self._constants = program.call_spec, program.range_constraints, program.constants
        self._specs = signature.input_specs
        self._placeholders = list(program.graph.find_nodes(op="placeholder"))
        self._graph = _PackageGraph(program.graph_module, options)

    def in_eager_mode(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module in eager mode, with the behaviour of a package.

        A package repeats nothing that the module's Python does to its attributes, and never returns an alias of a
        weight.
        """
        versions = list(map(autograd.version_of, self.module.buffers()))
        with self._modes():
            results = with_own_containers(self.module)(*args, **kwargs)
        if versions != list(map(autograd.version_of, self.module.buffers())):
            raise CannotRepeat(Refusal.PACKAGE_STATE())
        weights = {id(each.untyped_storage()) for each in self.module.state_dict().values() if not each.is_sparse}
        is_weight = lambda each: isinstance(each, torch.Tensor) and id(each.untyped_storage()) in weights  # noqa: E731
        return pytree.tree_map_only(is_weight, torch.clone, results)

    def run(self, package: Call, *args: Any, **kwargs: Any) -> Any:
        """Run the package itself, unless a rerun asks for another build of its graph."""
        if not inductor.is_followed():
            return package(*args, **kwargs)
        results = []

        def run_package(_: list[Any]) -> list[Any]:
            results.append(package(*args, **kwargs))
            return pytree.tree_leaves(results[0])

        given = iter(value for _, value in self._flat(args, kwargs))
        inputs = [self._input_for(each, given) for each in self._specs]
        with holding(_package_call, run_package), self._modes() if inductor.is_rerun() else contextlib.nullcontext():
            leaves = self._graph.run(*(each for each in inputs if isinstance(each, torch.Tensor)))
        return results[0] if results else pytree.tree_unflatten(leaves, self._calls.out_spec)

    def refusal(self, args: Args, kwargs: Kwargs) -> Reason | None:
        """Return why a call with these arguments cannot be checked, or None if it can.

        A package does not check its inputs, and may do anything with those that it was not exported for.
        """
        nodes = [node for node, spec in zip(self._placeholders, self._specs, strict=True) if _is_user_input(spec)]
        try:
            _check_input_constraints_for_graph(nodes, given := self._flat(args, kwargs), self._ranges)
        except (RuntimeError, ValueError) as error:
            return Refusal.OTHER_INPUTS(why=describe_error(error))
        for node, (_, value) in zip(nodes, given, strict=True):
            if isinstance(value, torch.Tensor) and _dtype_device_contiguity(value) != _dtype_device_contiguity(
                node.meta["val"]
            ):
                return Refusal.OTHER_INPUTS(why=f"`{node.name}` has another dtype, device or order in memory")
        return None

    def _flat(self, args: Args, kwargs: Kwargs) -> list[tuple[Any, Any]]:
        return pytree.tree_flatten_with_path((args, reorder_kwargs(kwargs, self._calls.in_spec)))[0]

    def _input_for(self, spec: Any, given: Iterator[Any]) -> Any:
        if spec.kind in _WEIGHTS:
            return operator.attrgetter(spec.target)(self.module)
        return next(given, None) if _is_user_input(spec) else self._constants[spec.target]

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for kind in devices.kinds():
                if kind in self._autocast or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, self._autocast.get(kind), enabled=kind in self._autocast))
            yield


def _is_user_input(spec: Any) -> bool:
    return spec.kind is InputKind.USER_INPUT


def _dtype_device_contiguity(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.device.type, tensor.is_contiguous()


class _PackageGraph(inductor.Graph):
    """The graph of a package. Its other builds are those of `torch.compile`, which has the same passes and kernels."""

    def __init__(self, module: torch.fx.GraphModule, options: dict[str, Any]) -> None:
        module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        for node in module.graph.find_nodes(op="placeholder"):
            if not isinstance(node.meta.get("val"), torch.Tensor):
                if node.users:
                    raise CannotRepeat(Refusal.OTHER_INPUTS(why=f"`{node.name}` is a number that may vary"))
                module.graph.erase_node(node)
        module.recompile()
        unseen = taps.unseen(lambda inputs: _package_call.get()(inputs))
        shared = {name: value for name, value in options.items() if not name.startswith("aot_inductor")}
        super().__init__(lambda *_, **__: lambda *inputs: unseen(list(inputs)), module, [], config_patches=shared)
        self._compile = compile_fx.compile_fx
        self._by_shapes: dict[object, dict[Variant, Call]] = {}

    def _run(self, args: Args) -> Any:
        shapes = tuple(each.shape for each in args)
        own: dict[Variant, Call] = {Variant(): self.real}
        has_room = len(self._by_shapes) < _MOST_SHAPES_REBUILT
        self._variants = self._by_shapes.setdefault(shapes, own) if has_room else self._by_shapes.get(shapes, own)
        self._may_compile = shapes in self._by_shapes
        return super()._run(args)

    def _rebuild(self, inputs: list[Any], variant: Variant, part: torch.fx.GraphModule | None = None) -> Call:
        if not (self._may_compile or variant.recipe):
            raise taps.CannotRun("a package is built again only for its first shapes")
        return super()._rebuild(inputs, variant, part)
