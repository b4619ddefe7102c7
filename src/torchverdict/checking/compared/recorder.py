"""Writes the tape of an implementation, with the line of each step and a checksum of what it computed."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from unittest import mock

import torch

from torchverdict.checking.runs.twins import Twin
from torchverdict.compat.capture import dynamo
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.compat.training import autograd
from torchverdict.judge.two_sides.checksums import Checksums
from torchverdict.judge.two_sides.python_reads import reads_rounded_values
from torchverdict.results import Source
from torchverdict.tape.model import Step
from torchverdict.tape.recorder import Recorder
from torchverdict.user_code import is_own_file, is_standard_library, is_user_file

_TORCH = torch.__path__[0] + os.sep
# The stack frames outside these functions belong to the caller.
_ENTRIES = Twin.call.__code__, Twin.gradients.__code__


class LineRecorder(Recorder):
    def __init__(self, modules: dict[int, str]) -> None:
        """Set up the recorder. `modules` maps the id of each module to its name."""
        super().__init__()
        self._modules, self._has_read_rounded = modules, False
        # None once the two sides are known to differ.
        self.checksums: dict[Step, Checksums] | None = {}
        # By the number of an autograd node, the line that made it.
        self._node_lines: dict[int, Source | None] = {}
        # The lines at which the implementation detached a tensor from autograd.
        self.detaches: list[Source] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        detach = torch.Tensor.detach
        # NumPy has the same precision on both sides, unless a rounded tensor is given to it.
        self.python_has_read = self._has_read_rounded

        def noting(tensor: torch.Tensor) -> torch.Tensor:
            is_cut = tensor.requires_grad and torch.is_grad_enabled() and dispatch.is_active(self)
            if is_cut and (line := self._running_line()):
                self.detaches.append(line)
            return detach(tensor)

        # The dispatcher cannot tell this call from those by which autograd saves tensors.
        with mock.patch.multiple(torch.Tensor, detach=noting), super().recording():
            yield

    def _may_widen(self) -> bool:
        return self.checksums is None and super()._may_widen()

    def _append(self, step: Step, values: list[torch.Tensor]) -> None:
        super()._append(step, values)
        step.source = self._line()
        if self.checksums is not None and values and tensors.is_dense(values[0]):
            with dispatch.without_modes():
                self.checksums[step] = Checksums.of(values[0])

    def _note_read(self, tensor: torch.Tensor) -> None:
        super()._note_read(tensor)
        self.tape.steps[-1].source = self._line()
        self._has_read_rounded |= reads_rounded_values(self.tape.steps[-1])
        self.python_has_read = self._has_read_rounded

    def _line(self) -> Source | None:
        """Return the line that is running. In autograd's own backward code, that is the line that it differentiates."""
        line, node = self._running_line(), autograd.running_node_number()
        if node is None:
            self._node_lines.setdefault(autograd.next_node_number() - 1, line)
            return line
        return line or self._node_lines.get(node)

    def _running_line(self) -> Source | None:
        """Return the innermost line that is the user's or in a library's `forward` or `backward`, with its module."""
        lines, module = [], None
        for frame, line in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if code in _ENTRIES:
                break
            if module is None and code.co_name == "forward":
                module = self._modules.get(id(frame.f_locals.get("self")))
            if (rank := _rank(frame)) is not None:
                lines.append((rank, code.co_filename, line))
        _, file, line = min(lines, key=lambda each: each[0], default=(0, "", 0))
        # Drop the first part of the module's name, which only tells the two sides apart.
        return Source(file, line, dynamo.without_wrappers(module or "").partition(".")[2] or None) if file else None


def _rank(frame: FrameType) -> int | None:
    """Rank a frame by how useful its line is to the reader, with 0 as the best. Return None if it is of no use.

    torch's frames rank last, but a model of nothing but torch's own modules has only their lines.
    """
    file, is_entry = frame.f_code.co_filename, frame.f_code.co_name in ("forward", "backward")
    if is_user_file(file):
        return 0
    if is_own_file(file) or file.startswith("<") or is_standard_library(frame):
        return None
    if file.startswith(_TORCH):
        return 2 if frame.f_code.co_name == "forward" else None
    return 0 if is_entry else 1
