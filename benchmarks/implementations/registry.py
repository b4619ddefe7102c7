"""Collects pairs of implementations. A wrong candidate has `# wrong` on the line that `compare` should name."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass
class Pair:
    reference: Callable
    candidate: Callable
    # Makes the arguments, in float32. Those that require a gradient have it compared.
    inputs: Callable
    is_right: bool

    @property
    def family(self):
        return self.candidate.__module__.rpartition(".")[2]


PAIRS = []


def _register(is_right, reference, inputs):
    def register(candidate):
        PAIRS.append(Pair(reference, candidate, inputs, is_right))
        return candidate

    return register


right, wrong = (functools.partial(_register, is_right) for is_right in (True, False))


def kernel(function=None, *, takes_float32=True):
    """Make a custom operator of `function`, so that nothing inside it can be seen."""
    if function is None:
        return functools.partial(kernel, takes_float32=takes_float32)

    @functools.wraps(function)
    def checked(*args):
        if not takes_float32 and args[0].dtype is torch.float32:
            raise TypeError("this kernel is only for 16 bits")
        return function(*args)

    return torch.library.custom_op(f"benchmark::{function.__name__}", checked, mutates_args=())


def trained(*tensors):
    return [each.requires_grad_() for each in tensors]
