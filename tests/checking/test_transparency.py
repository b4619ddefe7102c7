"""A watched program does exactly what it does unwatched."""

import contextlib
import io
import itertools
import logging
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import torchverdict

calls_so_far = 0


class Busy(nn.Module):
    instances_called = 0

    def __init__(self, file):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 2))
        self.register_buffer("total", torch.zeros(()))
        self.file, self.text, self.history, self.seen = file, io.StringIO(), [], {}
        self.counter, self.batches, self.array = itertools.count(), iter([1.0, 2.0, 3.0]), np.zeros(2)
        self.generator, self.python_random = torch.Generator().manual_seed(1), random.Random(2)

    def forward(self, x):
        global calls_so_far
        calls_so_far += 1
        Busy.instances_called += 1
        print("forward", next(self.counter))
        print("to the file", file=self.file)
        self.text.write("x")
        logging.getLogger("busy").warning("logged")
        warnings.warn("warned", stacklevel=1)
        self.array += 1
        x.add_(next(self.batches) + random.random() + self.python_random.random())
        y = self.body(x + torch.rand(4, generator=self.generator))
        self.total += y.detach().sum()
        self.history.append(y.detach())
        self.seen[len(self.seen)] = True
        return y


def train(context, backend, path, capsys, caplog):
    global calls_so_far
    calls_so_far = Busy.instances_called = 0
    torch._dynamo.reset()
    torch.manual_seed(0)
    random.seed(0)
    caplog.clear()
    hooks = []
    with path.open("w") as file, warnings.catch_warnings(record=True) as warned, context:
        warnings.simplefilter("always")
        model = Busy(file)
        model.body[0].weight.register_hook(lambda _: hooks.append("gradient"))
        optimizer = torch.optim.Adam(model.parameters())
        compiled, x = torch.compile(model, backend=backend), torch.randn(6, 4)
        for _ in range(3):
            optimizer.zero_grad()
            compiled(x).square().sum().backward()
            optimizer.step()
    tensors = [x, *model.state_dict().values(), *model.history, torch.get_rng_state(), model.generator.get_state()]
    return {
        "tensors": [each.numpy().tobytes() for each in tensors],
        "versions": [each._version for each in (x, *model.parameters(), *model.buffers())],
        "python": (calls_so_far, Busy.instances_called, model.seen, model.array.tolist(), hooks, model.text.getvalue()),
        "random": (random.random(), model.python_random.random()),
        "said": (capsys.readouterr().out, path.read_text(), caplog.text.count("logged")),
        "warned": sum("warned" in str(each.message) for each in warned),
    }


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_watching_changes_nothing(backend, tmp_path, capsys, caplog):
    plain = train(contextlib.nullcontext(), backend, tmp_path / "log", capsys, caplog)
    session = torchverdict.watch()
    assert train(session, backend, tmp_path / "log", capsys, caplog) == plain
    assert (session.report.regions[0].calls_checked, session.report.regions[0].gradients_checked) == (3, 3)
    assert session.verdict.harmless, session.report


def test_a_tensor_that_no_walk_can_find_is_still_modified_once():
    torch.__dict__["_hidden_for_test"] = total = torch.zeros(())
    try:
        with torchverdict.watch():
            torch.compile(lambda x: x + torch._hidden_for_test.add_(1), backend="eager")(torch.ones(2))
    finally:
        del torch._hidden_for_test
    assert total == 1


def test_check_leaves_the_model_the_arguments_and_the_random_state_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout()), torch.randn(4, 3)
    before = [each.clone() for each in (x, torch.get_rng_state(), *model.buffers())]
    assert torchverdict.check(model, x, backend="aot_eager").regions[0].gradients_checked == 1
    assert all(map(torch.equal, before, (x, torch.get_rng_state(), *model.buffers())))
    assert [parameter.grad for parameter in model.parameters()] == [None, None]


def test_a_progress_bar_advances_once():
    from tqdm import tqdm

    bar = tqdm(total=9, file=io.StringIO())
    with torchverdict.watch() as session:
        torch.compile(lambda x: (bar.update(), x + 1)[1], backend="eager")(torch.ones(2))
    assert (bar.n, session.verdict) == (1, "identical")


def test_an_array_that_shares_memory_with_a_tensor_accuses_nobody():
    array = np.zeros(3, dtype="float32")
    tensor = torch.from_numpy(array)
    with torchverdict.watch() as session:
        torch.compile(lambda: (tensor.add_(1), array.sum())[1], backend="eager")()
    assert (session.verdict, array.tolist()) == ("inconclusive", [1, 1, 1])
