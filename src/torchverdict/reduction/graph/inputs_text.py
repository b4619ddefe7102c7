"""Writes a program's inputs as Python: small ones inline, large ones in a file that the repro can do without."""

import hashlib
import io
from dataclasses import dataclass, field

import torch

from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import tensors
from torchverdict.graphs.program import Program
from torchverdict.reduction.graph import formulas
from torchverdict.reduction.graph.draft import Base, bases_of, memory_order
from torchverdict.reduction.graph.function_text import Unprintable, input_names

_LOAD = """\
def load(name, stand_in):
    file = pathlib.Path(__file__).with_name("{file}")
    if not file.exists():
        print(f"{{file.name}} is missing, so {{name}} is a seeded stand-in, which may not show the bug")
        return stand_in
    return torch.load(file)[name]"""


@dataclass
class InputsText:
    """The code that creates a program's inputs, and the tensors that it loads from a file."""

    lines: list[str] = field(default_factory=list)
    # Top-level definitions that those lines need.
    helper: list[str] = field(default_factory=list)
    draws: bool = False
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    file: str = ""

    def data(self) -> dict[str, bytes]:
        if not self.stored:
            return {}
        buffer = io.BytesIO()
        torch.save(self.stored, buffer)
        return {self.file: buffer.getvalue()}


def inputs_text(program: Program) -> InputsText:
    if not all(isinstance(value, torch.Tensor) and tensors.is_dense(value) for value in program.inputs):
        raise Unprintable("an input is not an ordinary tensor")
    text, names, bases = InputsText(), input_names(program), bases_of(program.inputs)
    later: list[str] = []
    for n, (base, (formula, _)) in enumerate(zip(bases, formulas.recognise([b.values for b in bases]), strict=True)):
        name = f"base{n or ''}" if base.is_storage else names[base.positions[0]]
        if formula is None and base.values.numel() <= formulas.MOST_INLINED:
            formula = formulas.written_out(base.values)
        if formula is None:
            text.stored[name] = base.values.detach().cpu().clone(memory_format=torch.contiguous_format)
        expression = f"{formula.call}){formula.then}" if formula else f'load("{name}", {_stand_in(base.values)})'
        text.draws |= formula is None or formula.draws
        # Stand-ins draw random numbers too, and must not move the stream before the inputs that rely on it.
        (text.lines if formula else later).extend(_assignments(program, base, name, expression, names))
    text.lines += later
    for name, node in zip(names, program.placeholders, strict=True):
        text.lines += [f"torch._dynamo.maybe_mark_dynamic({name}, {dim})" for dim in provenance.varying_dims(node)]
    if text.stored:
        digest = hashlib.sha256(b"".join(map(tensors.readable_bytes, text.stored.values()))).hexdigest()
        text.file = f"data-{digest[:8]}.pt"
        text.helper = _LOAD.format(file=text.file).split("\n")
    return text


def _stand_in(values: torch.Tensor) -> str:
    if values.is_floating_point() or values.is_complex():
        cast = "" if values.dtype is torch.float32 else f".to({values.dtype})"
        return f"torch.randn({tuple(values.shape)}){cast}"
    low, high = int(values.min()), min(int(values.max()) + 1, torch.iinfo(torch.int64).max)
    return f"torch.randint({low}, {high}, {tuple(values.shape)}).to({values.dtype})"


def _assignments(program: Program, base: Base, name: str, expression: str, names: list[str]) -> list[str]:
    if (device := program.device_of(base.positions[0])).type != "cpu":
        expression += f'.to("{device}")'
    if not base.is_storage:
        return [f"{name} = {expression}{_layout(base.values)}{_gradient(program.inputs[base.positions[0]])}"]
    lines = [f"{name} = {expression}"]
    for position in base.positions:
        value = program.inputs[position]
        cast = "" if value.dtype is base.values.dtype else f".view({value.dtype})"
        window = f"{tuple(value.shape)}, {value.stride()}, {value.storage_offset()}"
        lines.append(f"{names[position]} = {name}{cast}.as_strided({window}){_gradient(value)}")
    return lines


def _gradient(value: torch.Tensor) -> str:
    return ".requires_grad_()" if value.requires_grad else ""


def _layout(value: torch.Tensor) -> str:
    if value.is_contiguous():
        return ""
    if value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return ".contiguous(memory_format=torch.channels_last)"
    order = memory_order(value)
    if order == [*range(value.dim() - 2), value.dim() - 1, value.dim() - 2]:
        return ".mT.contiguous().mT"
    return f".permute{tuple(order)}.contiguous().permute{tuple(map(order.index, range(value.dim())))}"
