"""Kernels that only a GPU has, imitated on the CPU. tests/cuda has the same against the real ones."""

import pytest
import torch
import torch.nn.functional as F
from support import in_float64, replay_errors, rule

from torchverdict.operators import attention, plain

aten = torch.ops.aten


@pytest.fixture
def imitate():
    """Gives an operator a CPU kernel that, like cuDNN's, must never see float64."""
    with torch.library._scoped_library("aten", "IMPL") as library:

        def register(name, kernel):
            def checked(*args, **kwargs):
                if any(getattr(each, "dtype", None) is torch.float64 for each in args):
                    pytest.fail(f"{name} was given float64")
                return kernel(*args, **kwargs)

            library.impl(name, checked, "CPU")

        yield register


def attend(query, key, value, bias=None, kept=None, rate=0.0, is_causal=False):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5 + (0 if bias is None else bias)
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool() & is_causal, -torch.inf)
    weights = scores.softmax(-1) if kept is None else scores.softmax(-1) * kept / (1 - rate)
    return weights @ value, scores.logsumexp(-1)


@pytest.fixture
def efficient_attention(imitate):
    def mask(seed, query, key, rate):
        shape = *query.shape[:-1], key.shape[-2]
        return torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= rate

    def forward(query, key, value, bias, saves, rate=0.0, is_causal=False):
        assert bias is None or bias.stride(-2) % 8 == 0, "the rows of the mask are not aligned"
        seed = torch.randint(1 << 30, ()) if rate else torch.empty((), dtype=torch.long)
        wide = (each.float() for each in (query, key, value))
        output, totals = attend(*wide, bias, mask(seed, query, key, rate) if rate else None, rate, is_causal)
        return output.to(query.dtype), F.pad(totals, (0, -totals.shape[-1] % 32), value=torch.inf), seed, seed.clone()

    def backward(arriving, query, key, value, bias, out, totals, seed, offset, rate, wanted, is_causal=False):
        given = {"query": query, "key": key, "value": value, "out": out, "logsumexp": totals, "grad_out": arriving}
        given = {name: each.float() for name, each in given.items()} | {"attn_bias": bias, "is_causal": is_causal}
        dropped = {"kept": mask(seed, query, key, rate), "dropout_p": rate} if rate else {}
        # The real kernel, too, may return all three in one storage.
        return *torch.stack(attention.backward(given | dropped)[:3]).to(query.dtype).unbind(), None

    imitate("_scaled_dot_product_efficient_attention", forward)
    imitate("_scaled_dot_product_efficient_attention_backward", backward)
    return lambda *args: aten._scaled_dot_product_efficient_attention(*args)[0]


@pytest.mark.parametrize("at_once", [1 << 26, 150])
@pytest.mark.parametrize("is_causal", [False, True])
def test_plain_attention_and_its_gradients(monkeypatch, at_once, is_causal):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", at_once)
    shapes = (2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 6), (2, 4, 5, 9)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    kept, arriving = torch.rand(2, 4, 5, 9) < 0.7, torch.randn(2, 4, 5, 6, dtype=torch.float64)
    output, totals = attend(*leaves, kept, 0.3, is_causal)
    given = dict(zip(("query", "key", "value", "attn_bias"), leaves, strict=True))
    given |= {"kept": kept, "dropout_p": 0.3, "is_causal": is_causal}
    saved = {"out": output, "logsumexp": totals, "grad_out": arriving, "grad_input_mask": [True] * 4}
    expected = torch.autograd.grad(output, leaves, arriving)
    with torch.no_grad():
        torch.testing.assert_close(attention.forward(given), [output, totals])
        torch.testing.assert_close(attention.backward(given | saved), list(expected))


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_attention_is_replayed_in_float64_with_the_mask_that_its_kernel_drew(efficient_attention, rate):
    leaves = [torch.randn(2, 2, 21, 8, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    bias = torch.randn(2, 2, 21, 24, dtype=torch.float16)[..., :21]

    def both():
        output = efficient_attention(*leaves, bias, True, rate)
        return output, *torch.autograd.grad(output, leaves, output.detach().cos())

    assert all(1e-5 < each < 1e-3 for each in replay_errors(both))


def test_finding_the_mask_leaves_the_generator_where_the_kernel_does(efficient_attention):
    x, states = torch.randn(1, 2, 21, 8), []
    for run in (replay_errors, lambda function: function()):
        torch.manual_seed(1)
        run(lambda: [efficient_attention(x, x, x, None, True, 0.5)])
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "rounding"), (1.05, "bug")])
def test_a_result_of_attention_with_a_padded_mask(efficient_attention, scale, verdict):
    x, bias = torch.randn(2, 2, 21, 8, dtype=torch.float16), torch.randn(2, 2, 21, 24, dtype=torch.float16)[..., :21]
    compiled = (attend(x.double() / 3, x.double(), x.double(), bias)[0] * scale).half()
    model = lambda x: efficient_attention(x / 3, x, x, bias, True)  # noqa: E731
    assert rule(model, x, compiled=compiled).verdict == verdict


def test_a_constant_gradient_cancels_in_cudnns_batch_norm(imitate):
    def forward(x, weight, bias, mean, variance, training, momentum, eps):
        results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
        return *results, torch.empty(7, dtype=torch.uint8)

    def backward(x, arriving, weight, _, __, mean, inverse_std, eps, reserve):
        return aten.native_batch_norm_backward(
            arriving, x, weight, None, None, mean, inverse_std, True, eps, [True] * 3
        )

    def gradient(norm):
        def of(x, weight):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(norm(x, weight, weight, None, None, True, 0.1, 1e-5)[0].sum(), x)[0]

        return of

    imitate("cudnn_batch_norm", forward)
    imitate("cudnn_batch_norm_backward", backward)
    x, weight = torch.randn(8, 4, 9, 9), torch.rand(4) + 1
    legal = gradient(aten.native_batch_norm)(x.flip(0).contiguous(memory_format=torch.channels_last), weight).flip(0)
    assert rule(gradient(aten.cudnn_batch_norm), x, weight, compiled=legal).verdict == "rounding"
    assert rule(gradient(aten.cudnn_batch_norm), x, weight, compiled=legal + 1e-3).verdict == "bug"


@pytest.mark.parametrize(("mode", "kind"), [(1, torch.nn.RNN), (2, torch.nn.LSTM), (3, torch.nn.GRU)])
def test_plain_recurrent_layers_and_their_gradients(mode, kind):
    layer = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True).double()
    x, state = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True), torch.zeros(4, 2, 4, dtype=torch.float64)
    given = {"input": x, "hx": state, "cx": state if mode == 2 else None, "weight": list(layer.parameters())}
    given |= {"mode": mode, "num_layers": 2, "bidirectional": True, "batch_first": True, "batch_sizes": []}
    output = layer(x)[0]
    expected = torch.autograd.grad(output, [x, *layer.parameters()], output)
    with torch.no_grad():
        found = plain.recurrent_backward(given | {"grad_output": output, "grad_hy": None, "grad_cy": None})
        torch.testing.assert_close([plain.recurrent(given)[0], found[0], *found[3:]], [output, *expected])


def test_a_vendors_kernel_of_which_nothing_is_known_keeps_its_dtype(imitate):
    imitate("cudnn_grid_sampler", lambda image, grid: F.grid_sample(image, grid, align_corners=True))
    image, grid = torch.randn(1, 2, 8, 8), torch.rand(1, 4, 4, 2)
    legal = in_float64(lambda image, grid: F.grid_sample(image / 3, grid, align_corners=True), image, grid)
    assert rule(
        lambda *args: aten.cudnn_grid_sampler(args[0] / 3, args[1]), image, grid, compiled=legal
    ).verdict.harmless


@pytest.mark.parametrize(("scale", "verdict"), [(1, "rounding"), (1.1, "bug")])
def test_a_float8_product(scale, verdict):
    left, right = (torch.randn(32, 64).to(torch.float8_e4m3fn) for _ in range(2))
    factor = torch.tensor(0.3)
    compiled = ((left.double() @ right.double().T * factor * factor).tanh() * scale).bfloat16()
    ruling = rule(
        lambda: torch._scaled_mm(left, right.T, factor, factor, out_dtype=torch.bfloat16).tanh(), compiled=compiled
    )
    assert ruling.verdict == verdict
