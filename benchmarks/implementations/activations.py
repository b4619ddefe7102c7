import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import kernel, right, trained, wrong


def values():
    return trained(torch.randn(48, 250) * 2)


def gate_and_up():
    return trained(torch.randn(48, 250) * 2, torch.randn(48, 250))


def scores():
    return (torch.randn(48, 250) * 3,)


def gelu(x):
    return F.gelu(x)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def swiglu(gate, up):
    return F.silu(gate) * up


def softmax(x):
    return x.softmax(-1)


@right(gelu, values)
def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


@wrong(gelu, values)
def quick_gelu(x):
    gate = torch.sigmoid(1.702 * x)  # wrong
    return x * gate


@right(tanh_gelu, values)
def tanh_gelu_by_hand(x):
    inner = x + 0.044715 * x**3
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * inner))


@wrong(tanh_gelu, values)
def tanh_gelu_with_a_typo(x):
    cube = x**3
    inner = x + 0.044175 * cube  # wrong
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * inner))


@right(swiglu, gate_and_up)
def swiglu_with_exp(gate, up):
    return (gate * up / (1 + torch.exp(-gate.float()))).to(gate.dtype)


@wrong(swiglu, gate_and_up)
def swiglu_with_a_detached_gate(gate, up):
    product = gate * up
    return product * torch.sigmoid(gate).detach()  # wrong


@kernel
def swiglu_kernel(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.float()) * up).to(gate.dtype)


@kernel(takes_float32=False)
def swiglu_backward_kernel(grad: Tensor, gate: Tensor, up: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
    sigmoid = torch.sigmoid(gate.float().clamp(-cutoff, cutoff))
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    return (grad * up * slope).to(gate.dtype), (gate * sigmoid).to(gate.dtype) * grad


class FusedSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up):
        context.save_for_backward(gate, up)
        return swiglu_kernel(gate, up)

    @staticmethod
    def backward(context, grad):
        return swiglu_backward_kernel(grad, *context.saved_tensors, 80.0)


class ClampedSwiglu(FusedSwiglu):
    @staticmethod
    def backward(context, grad):
        return swiglu_backward_kernel(grad, *context.saved_tensors, 6.0)  # wrong


@right(swiglu, gate_and_up)
def fused_swiglu(gate, up):
    return FusedSwiglu.apply(gate, up)


@wrong(swiglu, gate_and_up)
def fused_swiglu_whose_backward_clamps(gate, up):
    return ClampedSwiglu.apply(gate, up)


@kernel(takes_float32=False)
def softmax_kernel(x: Tensor, summed: int, rounds: bool) -> Tensor:
    wide = x if rounds else x.float()
    powers = (wide - wide.amax(-1, keepdim=True)).exp()
    return (powers / powers[:, :summed].sum(-1, keepdim=True)).to(x.dtype)


@right(softmax, scores)
def fused_softmax_in_16_bits(x):
    return softmax_kernel(x, 250, True)


@wrong(softmax, scores)
def fused_softmax_that_drops_a_column(x):
    return softmax_kernel(x, 249, False)  # wrong


@kernel
def gelu_kernel(x: Tensor, approximate: str) -> Tensor:
    half = x * 0.5
    return half + half * (2 * F.gelu(x.float(), approximate=approximate) / x - 1).to(x.dtype)


@right(gelu, scores)
def fused_gelu(x):
    return gelu_kernel(x, "none")


@wrong(gelu, scores)
def fused_gelu_with_tanh(x):
    return gelu_kernel(x, "tanh")  # wrong
