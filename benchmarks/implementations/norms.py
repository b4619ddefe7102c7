import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import kernel, right, trained, wrong


def small_rows():
    return torch.randn(64, 256) * 0.05, torch.rand(256) + 0.5


def rows():
    return trained(torch.randn(4, 24, 200) + 0.5, torch.rand(200) + 0.5, torch.randn(200) / 4)


def rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@right(rms_norm, small_rows)
def rms_norm_in_16_bits(x, weight):
    mean_square = (x * x).mean(-1, keepdim=True)
    return x / (mean_square + 1e-6).sqrt() * weight


@right(rms_norm, small_rows)
def rms_norm_of_torch(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, eps=1e-6)


@wrong(rms_norm, small_rows)
def rms_norm_with_epsilon_outside(x, weight):
    mean_square = x.float().square().mean(-1, keepdim=True)
    root = mean_square.sqrt() + 1e-6  # wrong
    return (x / root).to(x.dtype) * weight


@right(layer_norm, rows)
def layer_norm_by_hand(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred * torch.rsqrt(variance + 1e-5) * weight + bias


@wrong(layer_norm, rows)
def layer_norm_with_sample_variance(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    variance = x.var(-1, keepdim=True)  # wrong
    return centred * torch.rsqrt(variance + 1e-5) * weight + bias


@wrong(layer_norm, rows)
def layer_norm_with_other_epsilon(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    scale = torch.rsqrt(variance + 1e-3)  # wrong
    return centred * scale * weight + bias


@kernel(takes_float32=False)
def rms_kernel(x: Tensor, weight: Tensor, eps: float, count: int, rounds_scale: bool) -> Tensor:
    scale = torch.rsqrt(x.float().square().sum(-1, keepdim=True) / count + eps)
    return (x.float() * (scale.to(x.dtype) if rounds_scale else scale) * weight).to(x.dtype)


@right(rms_norm, small_rows)
def fused_rms_norm(x, weight):
    return rms_kernel(x, weight, 1e-6, 256, False)


@right(rms_norm, small_rows)
def fused_rms_norm_that_rounds_its_scale(x, weight):
    return rms_kernel(x, weight, 1e-6, 256, True)


@wrong(rms_norm, small_rows)
def fused_rms_norm_with_other_epsilon(x, weight):
    return rms_kernel(x, weight, 1e-5, 256, False)  # wrong


@wrong(rms_norm, small_rows)
def fused_rms_norm_that_miscounts(x, weight):
    return rms_kernel(x, weight, 1e-6, 255, False)  # wrong


def numpy_rms_norm(values, weight, eps):
    return torch.from_numpy(values / np.sqrt((values**2).mean(-1, keepdims=True) + eps)) * weight


@right(rms_norm, small_rows)
def rms_norm_in_numpy(x, weight):
    return numpy_rms_norm(x.float().numpy(), weight, 1e-6).to(x.dtype)


@wrong(rms_norm, small_rows)
def rms_norm_in_numpy_with_other_epsilon(x, weight):
    return numpy_rms_norm(x.float().numpy(), weight, 1e-5).to(x.dtype)  # wrong


@kernel
def layer_norm_kernel(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    scale = torch.rsqrt(variance + 1e-5)
    return ((x - mean) * scale * weight + bias).to(x.dtype), mean, scale


@kernel
def layer_norm_backward_kernel(grad: Tensor, normed: Tensor, weight: Tensor, scale: Tensor, count: int) -> Tensor:
    weighted = grad.float() * weight
    shared = weighted.sum(-1, keepdim=True) + normed * (weighted * normed).sum(-1, keepdim=True)
    return ((weighted - shared / count) * scale).to(grad.dtype)


class FusedLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        result, mean, scale = layer_norm_kernel(x, weight, bias)
        context.save_for_backward((x - mean) * scale, weight, scale)
        return result

    @staticmethod
    def backward(context, grad):
        normed, weight, scale = context.saved_tensors
        of_x = layer_norm_backward_kernel(grad, normed, weight, scale, 200)
        return of_x, (grad * normed).sum((0, 1)), grad.float().sum((0, 1))


class PaddedLayerNorm(FusedLayerNorm):
    @staticmethod
    def backward(context, grad):
        normed, weight, scale = context.saved_tensors
        of_x = layer_norm_backward_kernel(grad, normed, weight, scale, 208)  # wrong
        return of_x, (grad * normed).sum((0, 1)), grad.float().sum((0, 1))


@right(layer_norm, rows)
def fused_layer_norm(x, weight, bias):
    return FusedLayerNorm.apply(x, weight, bias)


@wrong(layer_norm, rows)
def fused_layer_norm_whose_backward_counts_padding(x, weight, bias):
    return PaddedLayerNorm.apply(x, weight, bias)
