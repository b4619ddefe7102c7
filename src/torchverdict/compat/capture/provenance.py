"""What the nodes of Dynamo's and Inductor's graphs remember of the user's program."""

import math
import operator
import re
from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat.runtime import dispatch
from torchverdict.results import Source
from torchverdict.user_code import is_user_file

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.M)
# A decorated method has its module as the first of its `args`.
_MODULE_ROOT = re.compile(r"^[LG]\['(\w+)'\](?:(?<='args'\])\.0\b)?")
_MODULE_STEP = re.compile(r"\._modules\['([^']*)'\]|\[(\d+)\]")
# Checkpointing puts these around a random operator, which is their argument at this position.
_RANDOM_WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1, "graphsafe_run_with_rng_state": 0}


def frames_of(node: Node) -> list[Source]:
    """Return the node's stack trace, outermost frame first. Dynamo leaves out the frames of torch.nn."""
    return [Source(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def set_place(node: Node, frames: list[Source], module: str | None) -> None:
    """Set the node's stack trace and module, which Dynamo passes on when it traces the graph again."""
    node.meta["stack_trace"] = "".join(f'  File "{each.file}", line {each.line}, in forward\n' for each in frames)
    if module:
        node.meta["nn_module_stack"] = {module: (module, torch.nn.Module)}


def source_of(node: Node, otherwise: Source | None = None) -> Source | None:
    """Return the node's innermost line of user code, or else of a library's, with the module that was running."""
    frames = frames_of(node)
    own = [frame for frame in frames if is_user_file(frame.file)]
    outside_torch = [frame for frame in frames if not frame.file.startswith(torch.__path__[0])]
    frame = next(reversed(own or outside_torch), otherwise)
    return Source(frame.file, frame.line, module_of(node)) if frame else None


def module_of(node: Node) -> str | None:
    """Return the name of the node's module as `get_submodule` takes it, if the compiled region is a module."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    path = _MODULE_STEP.sub(lambda step: f".{step[1] or step[2]}", list(stack.values())[-1][0])
    path = _MODULE_ROOT.sub(lambda root: "" if root[1] in ("self", "fn") or root[0].endswith(".0") else root[1], path)
    return path.replace("._orig_mod", "").replace(".__self__", "").lstrip(".") or None


def origin_call_of(node: Node) -> tuple[str, str] | None:
    """Return a key that a Dynamo node shares with the forward and backward nodes that come from it."""
    stack = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack")
    return (str(stack[0][0]), str(frames_of(node)[-1:])) if stack else None


def original_op(node: Node) -> str | None:
    """Return the name of the operator that eager mode runs in this node's place, such as aten.gelu."""
    return op_name(node.meta.get("original_aten")) or op_name(node.target)


def op_of(node: Node) -> str:
    """Return `original_op`, or the name of the node's target if that is not an operator."""
    return original_op(node) or name_of(node)


def op_name(op: Any) -> str | None:
    packet = getattr(op, "overloadpacket", op)
    return str(packet) if isinstance(packet, torch._ops.OpOverloadPacket) else None


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def copy_example(source: Node, target: Node) -> None:
    if isinstance(example := example_of(source), torch.Tensor):
        target.meta["example_value"] = example


def forget_examples(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("example_value", None)


def name_of(node: Node) -> str:
    """Return the name of the function or method that the node calls."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", node.name)


def is_traced_through_python(name: str) -> bool:
    """Tell whether AOTAutograd runs a decomposition in this operator's place, whatever the backend asks for."""
    return any("Autograd" in str(key) for op in dispatch.overloads_of(name) for key in op.py_kernels)


def shape_of(node: Node) -> tuple[Any, ...]:
    """Return the node's shape as Dynamo traced it, with symbols for the sizes that may vary."""
    return tuple(getattr(example_of(node), "shape", ()))


def bytes_of(node: Node) -> int:
    """Return the bytes of the node's tensor in the call that was traced. Sizes that depend on data count as 1."""
    sizes = (size if isinstance(size, int) else size.node.hint or 1 for size in shape_of(node))
    return int(math.prod(sizes) * getattr(example_of(node), "itemsize", 0))


def varying_dims(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(shape_of(node)) if not str(size).isdigit()]


def as_eager_function(target: Any) -> Any:
    """Return the ordinary operator that one of Inductor's primitives wraps, or else `target` itself.

    The judge knows how the ordinary operators round.
    """
    return getattr(target, "impl_aten", target)


def first_result(node: Node) -> torch.Tensor | None:
    """Return the fake tensor for the first tensor result of a node in Inductor's graph, if it has one."""
    if isinstance(example := node.meta.get("val"), torch.Tensor):
        return example
    return next((each for each in dispatch.tree_leaves(example) if isinstance(each, torch.Tensor)), None)


def dtype_of(node: Node) -> torch.dtype | None:
    """Return the dtype of a node's tensor, in Dynamo's graph or in one of Inductor's."""
    return getattr(node.meta.get("val", example_of(node)), "dtype", None)


def is_wrapped_float(node: Node) -> bool:
    """Tell whether an input of Dynamo's graph is a Python float, which the graph takes out of a tensor again."""
    examples = [example_of(user) if user.target == "item" else None for user in node.users]
    return bool(examples) and all(isinstance(each, torch.SymFloat) and each.node.has_hint() for each in examples)


def is_view_example(node: Node) -> bool:
    """Tell whether a node of Dynamo's graph returns a view."""
    return getattr(example_of(node), "_base", None) is not None


def is_contiguous(example: torch.Tensor) -> bool:
    """Tell whether a fake tensor is contiguous at its size hints. Asking the tensor itself would add a guard."""
    sizes, strides = (
        [getattr(getattr(n, "node", None), "hint", n) or 0 for n in each] for each in (example.shape, example.stride())
    )
    return torch.empty_strided(sizes, strides, device="meta").is_contiguous()


def could_be_value_of(node: Node, value: torch.Tensor) -> bool:
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor) or (example.dtype, example.dim()) != (value.dtype, value.dim()):
        return False
    return all(size == real for size, real in zip(example.shape, value.shape, strict=True) if isinstance(size, int))


def symbols_of(inputs: list[Node], values: list[Any]) -> dict[Any, int]:
    """Return the sizes that the symbols of a graph's inputs stand for, given the values of those inputs."""
    found = {}
    for node, value in zip(inputs, values, strict=True):
        example = node.meta.get("val")
        are_tensors = isinstance(example, torch.Tensor) and isinstance(value, torch.Tensor)
        for size, real in zip(example.shape, value.shape, strict=False) if are_tensors else [(example, value)]:  # type: ignore[union-attr]
            if isinstance(size, torch.SymInt) and isinstance(real, int):
                found[size.node.expr] = real
    return found


def real_shape(node: Node, symbols: dict[Any, int]) -> tuple[int, ...] | None:
    """Return the shape of a node's first result in one run, or None if there is none or its shape depends on data."""
    return None if (example := first_result(node)) is None else _real_shape(example, symbols)


def real_sizes(node: Node, symbols: dict[Any, int]) -> set[int]:
    """Return the numbers of elements of all of a node's results in one run."""
    examples = (each for each in dispatch.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    return {math.prod(shape) for each in examples if (shape := _real_shape(each, symbols)) is not None}


def _real_shape(example: torch.Tensor, symbols: dict[Any, int]) -> tuple[int, ...] | None:
    try:
        return tuple(size if isinstance(size, int) else int(size.node.expr.xreplace(symbols)) for size in example.shape)
    except TypeError:
        return None


def origin_of(node: Node) -> tuple[Any, ...]:
    """Return a key that is shared by the nodes into which one call of an operator was decomposed."""
    sources = node.meta.get("from_node") or ()
    return op_name(node.meta.get("original_aten")), node.meta.get("stack_trace"), [each.name for each in sources[-1:]]


def seed_number(node: Any) -> int:
    """Return the position of a seed among those that a graph draws together, which is in the program's order."""
    return next((each for each in node.args[1:] if isinstance(each, int)), 0)


def constant_of(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def producer_of(node: Node) -> Node:
    """Return the node that computes this node's value: the node itself, or the source of a `getitem`."""
    return producer_of(node.all_input_nodes[0]) if node.target is operator.getitem else node


def operator_of(node: Node) -> Any:
    """Return the operator that computes the node's value, out of place for an in-place `_foreach_` call.

    Some of Inductor's passes leave out the overload, and mean the default one.
    """
    op = getattr(node.target, "default", node.target)
    return dispatch.out_of_place(op) if is_loop_in_place(node) else op


def is_loop_in_place(node: Node) -> bool:
    """Tell whether the node is a `_foreach_` call that writes to its first list.

    The graph treats that list as its result.
    """
    op = node.target
    return isinstance(op, dispatch.Operator) and dispatch.is_loop(op) and bool(dispatch.declared_writes(op))


def pick_written_items(graph: torch.fx.Graph) -> None:
    """Add a `getitem` node for each tensor that a `_foreach_` call writes to, to stand for that write."""
    for call in filter(is_loop_in_place, list(graph.nodes)):
        items: Any = call.args[0]
        for n in set(range(len(items))) - {user.args[1] for user in call.users if user.target is operator.getitem}:
            with graph.inserting_after(call):
                graph.call_function(operator.getitem, (call, n)).meta.update(call.meta, val=items[n].meta["val"])


def call_of(node: Node) -> Node:
    """Return the `_foreach_` call of which the node picks one result, or else the node itself."""
    target = (producer := producer_of(node)).target
    return producer if isinstance(target, dispatch.Operator) and dispatch.is_loop(target) else node


def operands_of(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `call_of(node)`, with each list of a `_foreach_` call cut down to the node's own item."""
    if (call := call_of(node)) is node:
        return node.args, node.kwargs
    item: Any = node.args[1]
    return tuple([each[item]] if isinstance(each, list | tuple) else each for each in call.args), call.kwargs


def sources_of(node: Node) -> list[Node]:
    """List the nodes among `operands_of(node)`, in order."""
    found: list[Node] = []
    torch.fx.node.map_arg(operands_of(node), found.append)
    return found


def picks_view(node: Node) -> bool:
    """Tell whether the node is a view, or picks one of several views."""
    return is_view(node) or (node.target is operator.getitem and is_view(node.all_input_nodes[0]))


def visible_outputs(graph: torch.fx.Graph) -> list[int]:
    """Return the positions of the outputs that the program gets. The others are saved for the backward pass."""
    return list(graph.output_node().meta.get("user_visible_output_idxs", ()))


def is_only_lowered(node: Node) -> bool:
    """Tell whether a pattern left this node for Inductor to lower, with no operator that eager mode could run."""
    return hasattr(node.target, "_inductor_lowering_function")


def is_flex_attention(node: Node) -> bool:
    return _higher_order_name(node).startswith("flex_attention")


def is_plain_python(node: Node) -> bool:
    """Tell whether the node only picks one of several results, or computes with sizes."""
    return node.target is operator.getitem or (first_result(node) is None and "val" in node.meta)


def works_on_floats(node: Node) -> bool:
    is_work = node.op == "call_function" and not (is_view(node) or is_plain_python(node))
    return is_work and (result := first_result(node)) is not None and result.is_floating_point()


def arguments_of(node: Node) -> dict[str, Any]:
    """Return the node's arguments, keyed by their names in its operator's schema."""
    assert isinstance(node.target, dispatch.Operator)
    return dispatch.by_name(node.target, node.args, node.kwargs)


def unwrapped(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return the operator that a node calls and its arguments, without checkpointing's RNG-state wrapper."""
    if (position := _RANDOM_WRAPPERS.get(_higher_order_name(node))) is None:
        return node.target, node.args, node.kwargs
    keywords = {name: value for name, value in node.kwargs.items() if name != "rng_state"}
    return node.args[position], node.args[position + 1 :], keywords


def is_random_wrapper(node: Node) -> bool:
    return _higher_order_name(node) in _RANDOM_WRAPPERS


def saves_random_state(node: Node) -> bool:
    """Tell whether the node returns a generator's state first, and then its operator's result."""
    return _higher_order_name(node) == "run_and_save_rng_state"


def random_state_of(node: Node) -> Any:
    """Return the node that gives a wrapped operator its generator or its state, if one does."""
    return node.args[0] if _higher_order_name(node) == "run_with_rng_state" else node.kwargs.get("rng_state")


def _higher_order_name(node: Node) -> str:
    return node.target.name() if isinstance(node.target, dispatch.HigherOrderOperator) else ""


def runs_graph(node: Node) -> bool:
    """Tell whether the node is given a nested graph, as `cond` is."""
    return any(each.op == "get_attr" and first_result(each) is None for each in node.all_input_nodes)


def written_by(node: Node) -> list[Node]:
    """Return the nodes whose tensors this node may write to.

    A higher-order operator that neither runs a nested graph nor wraps a random operator, such as a user's Triton
    kernel, may write to any input.
    """
    if isinstance(node.target, dispatch.HigherOrderOperator):
        return [] if runs_graph(node) or is_random_wrapper(node) else node.all_input_nodes
    if node.target is operator.getitem and is_loop_in_place(node.all_input_nodes[0]):
        return sources_of(node)[:1]
    if not isinstance(node.target, dispatch.Operator) or is_loop_in_place(node):
        return []
    written = dispatch.tree_leaves([arguments_of(node).get(name) for name in dispatch.declared_writes(node.target)])
    return [each for each in written if isinstance(each, Node)]


def aliased_by(node: Node) -> Node | None:
    """Return the operand whose storage the node views, or writes to and returns."""
    first = node.args[0] if node.args else None
    if not isinstance(first, Node):
        return None
    if node.target is operator.getitem and is_loop_in_place(first):
        return sources_of(node)[0]
    is_alias = isinstance(node.target, dispatch.Operator) and dispatch.declares_aliasing(node.target)
    return first if is_alias or picks_view(node) else None


def base_of(node: Node) -> Node:
    """Return the node that made the storage which this one views or writes to."""
    while (inner := aliased_by(node)) is not None:
        node = inner
    return node


def rounds_like_eager(node: Node) -> bool:
    """Tell whether emulate_precision_casts makes the node round its 16-bit operands and result."""
    return bool(node.meta.get("low_precision_pointwise_barrier"))
