"""Writes a tape while eager code runs."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from torchverdict.compat import subclasses
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import devices, dispatch, launches, settings, tensors
from torchverdict.compat.training import collectives
from torchverdict.errors import CannotRepeat
from torchverdict.operators import attention
from torchverdict.operators.rule import PRODUCTS, Arguments, Freedom, Kind
from torchverdict.operators.table import rule_of
from torchverdict.reasons import Gap, Misdeclared, Refusal
from torchverdict.tape import draws, free_memory
from torchverdict.tape.model import Ref, Step, Storage, Tape, map_nested, refs_in
from torchverdict.tape.raw_writes import Allocations, Launch
from torchverdict.tape.sparse import SparseCall, dense_parts

_COPY = torch.ops.aten.copy_.default
_PYTHON_READS = ("tolist", "numpy", "__dlpack__")


class Recorder(dispatch.TorchDispatchMode):
    """A dispatch mode that writes each operator call to a tape."""

    supports_higher_order_operators = True

    def __init__(self, forced_read: tuple[int, int] | None = None) -> None:
        """Start an empty tape.

        With `forced_read` (n, value), Python's n-th read of a tensor gives that value instead.
        """
        super().__init__()
        self._forced_read, self._reads = forced_read, 0
        self.tape = Tape()
        self._numbers: dict[tensors.StorageKey, int] = {}
        # Once this is set, the run may compute on numbers outside of torch, where no tape can follow.
        self.python_has_read = False
        # Set when the program's call is over, so that running out of a GPU's memory only ends the check.
        self.may_fill_gpu = False
        self._live_results: list[tuple[tensors.StorageKey, int, torch.device]] = []
        self._bytes_since_check = 0
        self._allocations = Allocations()
        # Storages of integers that rounding can change.
        self._rounding_dependent: set[int] = set()
        # The dropout mask of each fused attention, keyed by the storage that it saves for its backward pass.
        self._dropout_masks: dict[int, Ref] = {}
        # Set when only the steps are wanted, so any legal values will do.
        self.values_are_unread = False
        # The live bytes and the initial bytes of each storage that existed before the run but was not declared.
        self.untracked: list[tuple[torch.Tensor, torch.Tensor]] = []

    def declare(self, tensor: torch.Tensor, initial: torch.Tensor) -> None:
        """Say what the storage of `tensor` holds at the start, which saves copying it."""
        self._add_storage(tensor, initial)

    def ref(self, tensor: torch.Tensor) -> Ref:
        if tensors.is_zero_placeholder(tensor):
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        number = self._numbers.get(tensors.storage_key(tensor))
        if number is None:
            number = self._add_storage(tensor, tensors.storage_bytes(tensor).clone())
            self.tape.storages[number].derived = self.python_has_read
        storage = self.tape.storages[number]
        storage.size_in_bytes = max(storage.size_in_bytes, tensor.untyped_storage().nbytes())
        if (contents := self._allocations.new_contents(number, tensor)) is not None:
            self._take_as_given(number, contents)
        offset = int(tensor.storage_offset())
        return Ref(
            number, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()
        )

    def number_of(self, tensor: torch.Tensor) -> int | None:
        """Return the number of the tensor's storage, or None if the tape does not know it."""
        return self._numbers.get(tensors.storage_key(tensor))

    def _whole_storage_ref(self, number: int) -> Ref:
        storage = self.tape.storages[number]
        return Ref(number, storage.dtype, (storage.size_in_bytes // storage.dtype.itemsize,), (1,), 0)

    def _take_as_given(self, number: int, contents: torch.Tensor) -> None:
        """Add a step that copies `contents` into a storage.

        Nothing is known about how they were computed, or from what.
        """
        self.tape.storages.append(dataclasses.replace(self.tape.storages[number], initial=contents, derived=True))
        arguments = {
            "self": self._whole_storage_ref(number),
            "src": self._whole_storage_ref(len(self.tape.storages) - 1),
        }
        self.tape.steps.append(Step(_COPY, arguments, written=("self",), results=(None,), reads_unseen=True))

    def given(self, tensor: torch.Tensor) -> None:
        """Note that `tensor` comes from outside the run, so that both sides get exactly the same values."""
        for part in filter(tensors.is_dense, dense_parts(list(subclasses.innermost(tensor).values()))):
            self.tape.storages[self.ref(part).storage].derived = False

    def drawn(self, tensor: torch.Tensor, may_be_unrounded: bool = False) -> torch.Tensor:
        """Note that `tensor` holds numbers that the compiled code drew, and return it.

        A generated kernel draws in float32 and may go on with that, and its logarithm may be off in the last bit.
        """
        with dispatch.without_modes():
            if not self._knows(tensor):
                storage = self.tape.storages[self._add_storage(tensor, tensors.storage_bytes(tensor))]
                storage.is_drawn = True
                storage.approximate = may_be_unrounded and tensor.is_floating_point()
        return tensor

    def built_in(self, tensor: torch.Tensor) -> None:
        """Note that `tensor` is a constant of a compiled graph."""
        with dispatch.without_modes():
            if tensors.is_dense(tensor) and not self._knows(tensor):
                self.tape.storages[self.ref(tensor).storage].is_literal = True

    def derived(self, tensor: torch.Tensor) -> None:
        """Note that `tensor` holds numbers that Python or NumPy computed."""
        self.tape.storages[self.ref(tensor).storage].derived = True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # These three hand values to Python without going through the dispatcher.
        reads = {name: self._noting_read(getattr(torch.Tensor, name)) for name in _PYTHON_READS}
        with mock.patch.multiple(torch.Tensor, **reads), launches.intercepting(self._on_launch), self:
            yield

    def _on_launch(self, kernel: Call, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if not (dispatch.is_active(self) and all(map(tensors.is_dense, given))):
            return kernel(*args, **kwargs)
        with dispatch.without_modes():
            self._register_operands(given, is_new=False)
            before = {self.ref(each).storage: (each, tensors.storage_bytes(each).clone()) for each in given}
            keywords = {keyword: self._as_refs(each) for keyword, each in kwargs.items()}
            launch = Launch(kernel, name, self._as_refs(args), keywords, [])
            returned = kernel(*args, **kwargs)
            written = [number for number, sides in before.items() if not tensors.still_equals(*sides)]
        read = [number for number in before if number not in written]
        launch.storages = read + written
        arguments = {
            "read": list(map(self._whole_storage_ref, read)),
            "written": list(map(self._whole_storage_ref, written)),
        }
        for number in written:
            self._allocations.forget(number)
        if written:
            step = Step(launches.OPERATOR, arguments, ("written",), (None,), run=launch)
            self._append(step, [before[number][0] for number in written])
        return returned

    def _append(self, step: Step, values: list[torch.Tensor]) -> None:
        """Add a step to the tape. `values` has what it has just computed."""
        self.tape.steps.append(step)
        integers = {ref.storage for ref in step.outputs if not ref.inexact and ref.dtype is not torch.bool}
        reads_rounding_dependent = not self._rounding_dependent.isdisjoint(ref.storage for ref in step.sources)
        if reads_rounding_dependent or step.rule.leaves_unwritten or (step.decides and step.rule.kind is Kind.CAST):
            self._rounding_dependent |= integers
        inputs_may_change = (
            step.op and dispatch.is_builtin(step.op) and step.random_state is None and not step.rule.plain
        )
        step.may_assert = bool(
            step.on_gpu and inputs_may_change and (reads_rounding_dependent or step.rule.asserts_range)
        )

    def _noting_read(self, method: Any) -> Any:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            # What a custom operator reads is part of its own step.
            is_the_programs = dispatch.is_active(self)
            with dispatch.without_modes():
                if is_the_programs and tensors.is_dense(tensor):
                    self._note_read(tensor)
            return method(tensor, *args, **kwargs)

        return read

    def _note_read(self, tensor: torch.Tensor) -> None:
        self.tape.steps.append(Step(None, {"self": self.ref(tensor)}, eager_results=[tensor.detach().clone()]))
        self._reads += 1
        self.python_has_read |= tensor.is_floating_point() or tensor.is_complex()

    def _add_storage(self, tensor: torch.Tensor, initial: torch.Tensor | None) -> int:
        number = self._numbers[tensors.storage_key(tensor)] = len(self.tape.storages)
        self.tape.storages.append(Storage(tensor.untyped_storage().nbytes(), tensor.dtype, tensor.device, initial))
        return number

    def _knows(self, tensor: torch.Tensor) -> bool:
        return tensors.storage_key(tensor) in self._numbers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        if not (
            isinstance(profiler, FunctionType) and isinstance(func, dispatch.Operator) and dispatch.is_builtin(func)
        ):
            return self._dispatch(func, types, args, kwargs or {})
        # A profile hook watches a twin for effects. Built-in operators have none, and recording one makes hundreds of
        # Python calls, so the hook is suspended.
        sys.setprofile(None)
        try:
            return self._dispatch(func, types, args, kwargs or {})
        finally:
            sys.setprofile(profiler)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(func, dispatch.HigherOrderOperator):
            return self._higher_order(func, args, kwargs)
        if dispatch.is_faking(types):
            return func(*args, **kwargs)  # as DTensor and flex attention do
        if types and any(map(subclasses.unwraps_itself, dispatch.tree_leaves((args, kwargs)))):
            return NotImplemented  # the subclass then dispatches again on its inner tensors
        if dispatch.bypasses_collectives(func):
            raise CannotRepeat(Refusal.OWN_CHANNEL(op=str(func)))
        if dispatch.is_collective(func):
            with self:
                return collectives.run_in_pieces(func, args, kwargs)
        if dispatch.is_composite(func):
            with self:
                return dispatch.unpack_composite(func, args, kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        operands = _tensors_in((args, kwargs))
        if not all(map(tensors.is_dense, operands)):
            self._register_operands(list(filter(tensors.is_dense, dense_parts((args, kwargs)))), is_new=False)
            return self._record_not_dense(func, args, kwargs, func(*args, **kwargs))
        self._register_operands(operands, is_new=rule_of(func).is_constant)
        return self._record(func, args, kwargs)

    def _register_operands(self, operands: list[torch.Tensor], is_new: bool) -> None:
        for tensor in operands:
            if not self._knows(tensor) and not tensors.is_zero_placeholder(tensor):
                storage = self.tape.storages[self.ref(tensor).storage]
                assert storage.initial is not None
                storage.is_literal = is_new
                if not is_new:
                    self.untracked.append((tensors.storage_bytes(tensor), storage.initial))

    def _record_not_dense(
        self, op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any
    ) -> Any:
        # Meta tensors have no values to miss. Forward-mode autograd works out shapes with them.
        if {result.is_meta for result in _tensors_in(returned)} == {True}:
            return returned
        arguments, results = dispatch.by_name(op, args, kwargs), dense_parts(returned)
        written = _tensors_in([arguments.get(name) for name in dispatch.declared_writes(op)])
        if not all(map(tensors.is_dense, [*dense_parts(arguments), *results, *written])) or draws.may_draw(op):
            self.tape.gap = self.tape.gap or Gap.LAYOUT(op=str(op))
            return returned
        read = dense_parts([value for name, value in arguments.items() if name not in dispatch.declared_writes(op)])
        refs = {"read": list(map(self.ref, read)), "written": list(map(self.ref, written))}
        step = Step(launches.SPARSE_OPERATOR, refs, ("written",), run=SparseCall(op, arguments))
        first_new = len(self.tape.storages)
        step.results = tuple(self._as_new_result(each, first_new) for each in results)
        step.after_python_read, step.on_gpu = self.python_has_read, draws.device_of(arguments).type != "cpu"
        if step.outputs:
            self._append(step, [*results, *written])
        return returned

    def _record(self, op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dispatch.by_name(op, args, kwargs)
        step = Step(op, {name: self._as_refs(value) for name, value in arguments.items()})
        step.written = tuple(name for name in dispatch.declared_writes(op) if name in arguments)
        if step.rule.updates_statistics and arguments["training"]:
            step.written = ("running_mean", "running_var")
        step.after_python_read = self.python_has_read
        device = draws.device_of(arguments)
        step.on_gpu = device.type != "cpu"
        generator = draws.generator_for(arguments, device) if draws.may_draw(op) else None
        state_before = generator.get_state() if generator else None
        before = {} if dispatch.is_builtin(op) else _copy_unwritten(arguments, step.written)

        may_widen = self._may_widen() and step.rule.kind in PRODUCTS and not step.written
        returned = _run_product_quickly(op, args, kwargs, device) if may_widen else op(*args, **kwargs)

        leaves = dispatch.tree_leaves(returned)
        results = _tensors_in(leaves)
        if not (all_dense := all(map(tensors.is_dense, results))) or torch.Tag.inplace_view in op.tags:
            for result in filter(tensors.is_dense, results):
                self._allocations.forget(self._numbers.get(tensors.storage_key(result), -1))
                self.ref(result)  # resize_ may have grown the storage
            return returned if all_dense else self._record_not_dense(op, args, kwargs, returned)
        if not dispatch.is_builtin(op):
            self._check_declaration(step, arguments, before, results)
        if generator and state_before is not None and not torch.equal(state_before, generator.get_state()):
            step.random_state = state_before
        for ref in refs_in(step.arguments[name] for name in step.written):
            self._allocations.forget(ref.storage)
        for name in dispatch.output_arguments(op):
            step.arguments[name] = self._as_refs(arguments[name])
        first_new = len(self.tape.storages)
        step.results = tuple(self._as_new_result(leaf, first_new) for leaf in leaves)
        if step.rule.leaves_unwritten and step.results[0] and _fills_new_tensors():
            self.tape.storages[step.results[0].storage].initial = tensors.storage_bytes(returned).clone()
            return returned
        if step.rule.leaves_unwritten and step.results[0]:
            self._allocations.add(step.results[0].storage, returned)
        if step.rule.plain and arguments.get("dropout_p"):
            self._note_kept_weights(step, arguments)
        if step.outputs:
            _note_precision(step, device)
            if _needs_eager_results(step, op):
                step.eager_results = [value.detach().clone() for value in results]
            self._append(step, results or _tensors_in([arguments[name] for name in step.written]))
        elif torch.Tag.data_dependent_output in op.tags:
            with self:
                python_value = step.rule.tells_python(arguments) if step.rule.tells_python else None
            if python_value is not None:
                self._note_read(python_value)
            if self._forced_read and self._forced_read[0] == self._reads - 1:
                return type(returned)(self._forced_read[1])
        return returned

    def _may_widen(self) -> bool:
        return self.values_are_unread

    def _as_refs(self, value: Any) -> Any:
        return map_nested(lambda item: self.ref(item) if isinstance(item, torch.Tensor) else item, value)

    def _as_new_result(self, leaf: Any, first_new: int) -> Ref | None:
        """Return a Ref for a result on a storage that this call created, or else None. Results may share a storage."""
        if not isinstance(leaf, torch.Tensor) or tensors.is_zero_placeholder(leaf):
            return None
        if not self._knows(leaf):
            self._add_storage(leaf, None)
            self._make_room_for(leaf)
        return self.ref(leaf) if self._numbers[tensors.storage_key(leaf)] >= first_new else None

    def _note_kept_weights(self, step: Step, arguments: Arguments) -> None:
        def kernel(given: Arguments) -> Any:
            assert step.op is not None and step.random_state is not None
            with draws.drawing_from(given, step.random_state):
                return dispatch.call(step.op, given)[0]

        if step.random_state is not None and (totals := step.results[1] or step.results[0]):
            mask = attention.kept_weights(arguments, kernel)
            self._add_storage(mask, tensors.storage_bytes(mask))
            step.arguments[attention.KEPT] = self._dropout_masks[totals.storage] = self.ref(mask)
        elif step.rule.is_backward and (kept := self._dropout_masks.get(step.arguments["logsumexp"].storage)):
            step.arguments[attention.KEPT] = kept

    def _make_room_for(self, result: torch.Tensor) -> None:
        """Count a new result, and refuse the check if twice the memory of the live results is not free.

        The other twin and the real call will each need as much as this run holds on to.
        """
        if self.may_fill_gpu and not result.is_cpu:
            return
        size = result.untyped_storage().nbytes()
        self._live_results.append((tensors.storage_key(result), size, result.device))
        self._bytes_since_check += size
        if self._bytes_since_check >= free_memory.NEGLIGIBLE:
            self._live_results, self._bytes_since_check = (
                [each for each in self._live_results if not each[0].expired()],
                0,
            )
            free_memory.require(
                2 * sum(size for _, size, on in self._live_results if on == result.device), result.device
            )

    def _check_declaration(
        self, step: Step, arguments: dict[str, Any], before: dict[str, list[torch.Tensor]], results: list[torch.Tensor]
    ) -> None:
        assert step.op is not None
        op = step.op.name().partition(".")[0]
        for name, copies in before.items():
            written = set(map(tensors.storage_key, _tensors_in([arguments[other] for other in step.written])))
            now = map(tensors.storage_bytes, _tensors_in(arguments[name]))
            shares_with_written = not written.isdisjoint(map(tensors.storage_key, _tensors_in(arguments[name])))
            if not shares_with_written and not all(map(tensors.same_bytes, now, copies)):
                step.written += (name,)
                self.tape.misdeclared[op] = Misdeclared.WRITE(op=op, argument=name)
        if not dispatch.declares_aliasing(step.op) and any(map(self._knows, results)):
            self.tape.misdeclared[op] = Misdeclared.VIEW(op=op)

    def _higher_order(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name() == "cond":
            predicate, if_true, if_false, operands = args
            with self:
                return (if_true if predicate else if_false)(*operands)
        if op.name() == "while_loop":
            condition, body, carried, extra = args
            with self:
                while condition(*carried, *extra):
                    carried = body(*carried, *extra)
            return tuple(carried)
        if op.name() == "invoke_subgraph":
            subgraph, _, *operands = args
            with self:
                return subgraph(*operands)
        if implementation := dispatch.dense_implementation(op):
            # Some refuse to run under any mode. They leave the gap below.
            with contextlib.suppress(AssertionError), self:
                return implementation(*args, **kwargs)
        self.tape.gap = self.tape.gap or Gap.OPERATOR(op=op.name())
        return op(*args, **kwargs)


class CompiledRecorder(Recorder):
    """A recorder for compiled code whose graphs run eager mode's operators, and for the code between the graphs."""

    def __init__(self) -> None:
        super().__init__()
        self.values_are_unread = self.may_fill_gpu = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, because Dynamo otherwise falls back to eager mode under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A backward graph is compiled when it is first needed.
        return (
            func(*args, **kwargs or {})
            if dynamo.is_tracing()
            else super().__torch_dispatch__(func, types, args, kwargs)
        )


def _run_product_quickly(
    op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> Any:
    """Run a matmul or convolution, in float32 if the device is slow in the operands' own dtype."""
    dtype, *others = {tensor.dtype for tensor in _tensors_in(args)}
    if others or not devices.multiplies_slowly(dtype, device) or op is not op.overloadpacket.default:
        return op(*args, **kwargs)
    returned = op(*(each.float() if isinstance(each, torch.Tensor) else each for each in args), **kwargs)
    if isinstance(returned, torch.Tensor):
        return returned.to(dtype)
    return tuple(None if each is None else each.to(dtype) for each in returned)


def _fills_new_tensors() -> bool:
    """Tell whether deterministic mode fills uninitialised tensors, with NaN or the largest integer as documented."""
    return torch.are_deterministic_algorithms_enabled() and bool(torch.utils.deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in dispatch.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _needs_eager_results(step: Step, op: dispatch.Operator) -> bool:
    """Tell whether a replay has to be given the signs, random numbers or shape that eager mode got."""
    if step.rule.is_sized_by_masks:
        return any(ref.dtype in (torch.bool, torch.uint8) for ref in step.inputs[1:])
    return step.freedom is Freedom.SIGNS or step.random_state is not None or torch.Tag.dynamic_output_shape in op.tags


def _copy_unwritten(arguments: dict[str, Any], written: tuple[str, ...]) -> dict[str, list[torch.Tensor]]:
    unwritten = {name: _tensors_in(value) for name, value in arguments.items() if name not in written}
    return {name: [tensors.storage_bytes(each).clone() for each in found] for name, found in unwritten.items()}


def _note_precision(step: Step, device: torch.device) -> None:
    if (operation := step.rule.precision_setting) is None:
        return
    dtype = step.outputs[0].dtype
    if dtype in (torch.float32, torch.complex64):
        step.reduced_precision = settings.reduced_float32(operation, device)
    elif operation == "matmul":
        step.sums_in_low_precision = settings.sums_in_low_precision(dtype, device)
