"""What vendors' kernels compute, in operators that take any dtype on any device."""

import torch

from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import settings
from torchverdict.compat.training import autograd
from torchverdict.operators.rule import Arguments, Results

# Indexed by cuDNN's RNN mode.
_RECURRENT: tuple[Call, ...] = torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru


def batch_norm(given: Arguments) -> Results:
    names = "input", "weight", "bias", "running_mean", "running_var", "training", "exponential_average_factor"
    return list(torch.ops.aten.native_batch_norm(*(given[name] for name in names), given["epsilon"]))


def batch_norm_backward(given: Arguments) -> Results:
    """Return the gradients of a vendor's batch norm. Despite its name, `save_var` is the inverse standard deviation."""
    operands = (given[name] for name in ("grad_output", "input", "weight"))
    statistics = None, None, given["save_mean"], given["save_var"]
    return list(torch.ops.aten.native_batch_norm_backward(*operands, *statistics, True, given["epsilon"], [True] * 3))


def scaled_product(given: Arguments) -> Results:
    product = given["self"] @ given["mat2"] * given["scale_a"] * given["scale_b"]
    return [product if given.get("bias") is None else product + given["bias"]]


def recurrent(given: Arguments) -> Results:
    state = given["hx"] if given["cx"] is None else (given["hx"], given["cx"])
    has_biases = any(each.dim() == 1 for each in given["weight"])
    layers = given["weight"], has_biases, given["num_layers"], 0.0, False, given["bidirectional"]
    network = _RECURRENT[given["mode"]]
    with settings.assigned("torch.backends.cudnn.enabled", False):
        if given["batch_sizes"]:
            return list(network(given["input"], torch.tensor(given["batch_sizes"], device="cpu"), state, *layers))
        return list(network(given["input"], state, *layers, given["batch_first"]))


def recurrent_backward(given: Arguments) -> Results:
    def forward(x: torch.Tensor, hx: torch.Tensor, cx: torch.Tensor | None, *weight: torch.Tensor) -> Results:
        return recurrent(given | {"input": x, "hx": hx, "cx": cx, "weight": list(weight)})

    inputs = [given["input"], given["hx"], given["cx"], *given["weight"]]
    return autograd.gradients_apart(forward, inputs, [given[name] for name in ("grad_output", "grad_hy", "grad_cy")])
