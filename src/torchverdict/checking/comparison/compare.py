"""Lines up two observations: differences that need no judge, and pairs of tensors that do."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.checking.comparison.aliasing import other_aliasing
from torchverdict.checking.comparison.observe import REPLACED, Described, Numbers, Observation
from torchverdict.checking.runs.twins import Run
from torchverdict.compat import subclasses
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import collectives
from torchverdict.judge.pairs import Pair, same_bits
from torchverdict.judge.reference.precision import dtype_name
from torchverdict.reasons import Doubt, Fault, Free, Reason, Refusal, Skipped
from torchverdict.results import RESULT
from torchverdict.tape.recorder import Recorder
from torchverdict.verdict import Evidence

_ABSENT = Described("absent")


@dataclass
class Comparison:
    """The two sides lined up: pairs of tensors for the judge, and the differences that need no judge."""

    pairs: list[Pair] = field(default_factory=list)
    # Another dtype, or other aliasing: no value of any tensor can cause these.
    mismatches: list[Evidence] = field(default_factory=list)
    # Another shape, structure or Python value: a branch on a tensor's value could cause these.
    divergences: list[Evidence] = field(default_factory=list)
    skipped: list[Reason] = field(default_factory=list)
    # By name, the compiled side's floats and strings where those of two eager runs differ, as a clock's do.
    unrepeatable: dict[str, object] = field(default_factory=dict)
    # By name, why a difference there would prove nothing.
    caveats: dict[str, Reason] = field(default_factory=dict)

    def include(self, other: "Comparison") -> None:
        self.pairs += other.pairs
        self.mismatches += other.mismatches
        self.divergences += other.divergences
        self.skipped += other.skipped
        self.caveats |= other.caveats

    def add_tensors(
        self, name: str, eager: torch.Tensor, compiled: torch.Tensor, recorded: Any, recorder: Recorder
    ) -> None:
        eager, compiled, recorded = map(collectives.delivered, (eager, compiled, recorded))
        if subclasses.is_wrapper(eager) or subclasses.is_wrapper(compiled):
            self._add_wrappers(name, eager, compiled, recorded, recorder)
            return
        if eager.is_nested and compiled.is_nested and eager.size(0) == compiled.size(0):
            for n, sides in enumerate(zip(eager.unbind(), compiled.unbind(), strict=True)):
                self.add_tensors(f"{name}[{n}]", *sides, None, recorder)
            return
        if eager.is_nested or compiled.is_nested:
            forms = [f"{each.size(0)} nested tensors" if each.is_nested else "one tensor" for each in (eager, compiled)]
            self.mismatches.append(Evidence(name, [Fault.OTHER_OBJECT(eager=forms[0], compiled=forms[1])]))
            return
        for quality in ("dtype", "device", "layout", "shape"):
            expected, actual = getattr(eager, quality), getattr(compiled, quality)
            if expected != actual:
                reason = Fault.OTHER_FORM(quality=quality, compiled=_show(actual), eager=_show(expected))
                found = self.divergences if quality == "shape" else self.mismatches
                found.append(Evidence(name, [reason]))
                return
        if eager.is_meta:
            return
        if subclasses.is_sparse(eager) and subclasses.is_sparse(recorded):
            (*places, values), (*others, other_values) = map(subclasses.sparse_parts, (eager, compiled))
            if all(map(tensors.same_values, places, others)):
                eager, compiled, recorded = values, other_values, subclasses.sparse_parts(recorded)[-1]
        on_tape = isinstance(recorded, torch.Tensor) and tensors.is_dense(recorded) and recorded.shape == eager.shape
        self.pairs.append(Pair(name, _plain(eager), _plain(compiled), recorder.ref(recorded) if on_tape else None))

    def _add_wrappers(
        self, name: str, eager: torch.Tensor, compiled: torch.Tensor, recorded: Any, recorder: Recorder
    ) -> None:
        expected, actual = (subclasses.innermost(each, name) for each in (eager, compiled))
        kinds, placements = (type(eager), type(compiled)), list(map(subclasses.placement_of, (eager, compiled)))
        if kinds[0] is not kinds[1]:
            reason = Fault.OTHER_FORM(quality="type", eager=kinds[0].__name__, compiled=kinds[1].__name__)
        elif expected.keys() != actual.keys():
            reason = Fault.OTHER_FORM(quality="the parts", eager=", ".join(expected), compiled=", ".join(actual))
        elif placements[0] != placements[1]:
            reason = Refusal.OTHER_PLACEMENT(eager=placements[0], compiled=placements[1])
        elif not eager.is_nested and (eager.shape, eager.dtype) != (compiled.shape, compiled.dtype):
            forms = (f"{dtype_name(each.dtype)}{_show(each.shape)}" for each in (eager, compiled))
            reason = Fault.OTHER_FORM(quality="the form", eager=next(forms), compiled=next(forms))
        else:
            taped = subclasses.innermost(recorded, name) if isinstance(recorded, torch.Tensor) else {}
            for path, part in expected.items():
                self.add_tensors(path, part, actual[path], taped.get(path), recorder)
            return
        self.mismatches.append(Evidence(name, [reason]))


def compare(eager: Observation, recorded: Observation, compiled: Observation, recorder: Recorder) -> Comparison:
    """Line up all that two calls have left. `recorded` is a second eager run, the one that `recorder` taped."""
    _overlook_capturing(eager, compiled)
    comparison = compare_values(eager, recorded, compiled, recorder)
    earlier = {each.storage and tensors.storage_key(compiled.run.stand_in(each.live)) for each in compiled.lasting}
    both = ((name, tensor, compiled.values.get(name)) for name, tensor in eager.tensors.items())
    for name, expected, actual in both:
        if isinstance(actual, torch.Tensor):
            is_new = not (tensors.is_dense(actual) and tensors.storage_key(actual) in earlier)
            comparison.mismatches += _other_properties(name, expected, actual, is_new)
    if not comparison.divergences:
        comparison.mismatches += other_aliasing(eager, compiled)
        comparison.mismatches += _merged_results(eager, compiled)
        comparison.divergences += _other_orders(eager, compiled)
    return comparison


def compare_values(eager: Observation, recorded: Observation, compiled: Observation, recorder: Recorder) -> Comparison:
    comparison = Comparison(skipped=list(eager.skipped))
    comparison.mismatches += (Evidence(name, [Doubt.OPAQUE(type=kind)]) for name, kind in eager.opaque.items())
    has_second_run = type(recorded.run.error) is type(eager.run.error)
    reported: list[str] = []
    for name in eager.values | compiled.values:
        if any(name.startswith((f"{parent}[", f"{parent}.")) for parent in reported):
            continue
        expected, again, actual = (each.values.get(name, _ABSENT) for each in (eager, recorded, compiled))
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            comparison.add_tensors(name, expected, actual, again, recorder)
        elif has_second_run and _is_unrepeatable(expected, again, actual):
            comparison.skipped.append(Skipped.UNREPEATABLE(name=name))
            if isinstance(actual, str | Numbers):
                comparison.unrepeatable[name] = actual if isinstance(actual, str) else actual.values.tolist()
        elif _comparable_numbers(expected, actual):
            recorder.derived(expected.values)
            comparison.add_tensors(name, expected.values, actual.values, expected.values, recorder)
        elif not _equal(expected, actual):
            reason = Fault.OTHER_OBJECT(compiled=_show(actual), eager=_show(expected))
            comparison.divergences.append(Evidence(name, [reason]))
            reported.append(name)
    return comparison


def _is_unrepeatable(expected: Any, again: Any, actual: Any) -> bool:
    """Tell whether two eager runs differ here, in a way that leaves room for the compiled value."""
    has_other_type = type(expected) is type(again) is not type(actual)
    return not (isinstance(expected, torch.Tensor) or has_other_type or _equal(expected, again))


def other_switches(eager: Run, compiled: Run) -> Iterator[Evidence]:
    """Yield evidence for each global torch setting that the two runs left different, even if they raised."""
    for name in eager.switched | compiled.switched:
        expected, actual = (str(each.switched.get(name, "unchanged")) for each in (eager, compiled))
        if expected != actual:
            yield Evidence(f"{name} after the call", [Fault.OTHER_OBJECT(compiled=actual, eager=expected)])


def _merged_results(eager: Observation, compiled: Observation) -> Iterator[Evidence]:
    first_names: dict[int, str] = {}
    for name, tensor in compiled.tensors.items():
        other = first_names.setdefault(id(tensor), name) if name.startswith("output") else name
        if eager.values.get(name) is not eager.values.get(other):
            yield Evidence(name, [Free.SAME_OBJECT(other=other)])


def _other_properties(name: str, eager: torch.Tensor, compiled: torch.Tensor, is_new: bool) -> Iterator[Evidence]:
    if (eager.requires_grad and not compiled.requires_grad) or (compiled.is_leaf and not eager.is_leaf):
        yield Evidence(name, [Fault.DETACHED()])
    elif compiled.requires_grad and not eager.requires_grad:
        yield Evidence(name, [Fault.ATTACHED()])
    kinds = [type(collectives.delivered(each)) for each in (eager, compiled)]
    if kinds[0] is not kinds[1] and not (subclasses.is_wrapper(eager) or subclasses.is_wrapper(compiled)):
        yield Evidence(name, [Fault.OTHER_FORM(quality="type", eager=kinds[0].__name__, compiled=kinds[1].__name__)])
    if name.startswith(RESULT) and eager.is_inference() != compiled.is_inference() and is_new:
        yield Evidence(name, [Fault.INFERENCE_TENSOR() if compiled.is_inference() else Free.NO_INFERENCE_TENSOR()])
    is_alike = tensors.is_dense(eager) and tensors.is_dense(compiled) and eager.shape == compiled.shape
    if is_alike and name.startswith("output") and eager.numel():
        strides = zip(eager.shape, eager.stride(), compiled.stride(), strict=True)
        if any(size > 1 and expected != actual for size, expected, actual in strides):
            yield Evidence(name, [Free.LAYOUT(compiled=str(compiled.stride()), eager=str(eager.stride()))])


def _other_orders(eager: Observation, compiled: Observation) -> Iterator[Evidence]:
    for name, expected in eager.orders.items():
        actual = compiled.orders.get(name, expected)
        if actual != expected and sorted(actual) == sorted(expected):
            first, second = next(keys for keys in zip(actual, expected, strict=True) if keys[0] != keys[1])
            yield Evidence(name, [Fault.OTHER_ORDER(compiled=first, eager=second)])


def _comparable_numbers(first: Any, second: Any) -> bool:
    return isinstance(first, Numbers) and isinstance(second, Numbers) and first.description == second.description


def _equal(first: Any, second: Any) -> bool:
    if _comparable_numbers(first, second):
        return first.values.shape == second.values.shape and same_bits(first.values, second.values)
    return type(first) is type(second) and not isinstance(first, Numbers) and bool(first == second)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.as_subclass(torch.Tensor) if tensors.is_dense(tensor) else tensor.to_dense()


def _show(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.Size):
        return str(list(value))
    if isinstance(value, torch.Tensor):
        return f"a {dtype_name(value.dtype)} tensor"
    if isinstance(value, Numbers | Described):
        return value.description
    return str(value) if isinstance(value, torch.device | torch.layout) else reprlib.repr(value)


def _overlook_capturing(eager: Observation, compiled: Observation) -> None:
    """Hide the changes by which Dynamo makes an optimizer capturable on a GPU.

    By design it sets the flag and moves the step counts to the GPU. Their values are still compared.
    """
    objects = (value for _, value in eager.run.snapshot.objects.values())
    if not any(issubclass(type(value), torch.optim.Optimizer) for value in objects):
        return
    for name, actual in list(compiled.values.items()):
        expected = eager.values.get(name)
        if name.endswith("['capturable']") and expected is False and actual is True:
            compiled.values[name] = False
        elif name.endswith("['step']") and getattr(expected, "is_cpu", False) and not getattr(actual, "is_cpu", True):
            compiled.values[name] = actual.cpu()
            compiled.values.pop(f"{REPLACED} {name}", None)
