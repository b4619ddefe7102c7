"""Training loops as people write them. Each must be judged, and must end exactly as it does unwatched."""

import contextlib

import pytest
import torch
from support import ScaleGradient, first_output
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torchverdict


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.2))

    def forward(self, tokens):
        return self.head(checkpoint(self.block[2:], self.block[:2](self.embedding(tokens)), use_reentrant=False))


def train(backend):
    model, seen = TiedModel(), []
    model.block[0].register_forward_hook(lambda _, __, output: seen.append(output.detach().sum()))
    model.block[0].weight.register_hook(lambda gradient: gradient.clamp(-50, 50))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), torch.tensor(0.01)), torch.amp.GradScaler("cpu", 64.0)
    fast, step = torch.compile(model, backend=backend), torch.compile(lambda: optimizer.step(), backend="aot_eager")
    batches = DataLoader(TensorDataset(*torch.randint(11, (2, 16))), 4, shuffle=True, num_workers=1)
    for number, (tokens, targets) in enumerate(batches):
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(fast.train()(tokens), targets)
        scaler.scale(loss / 2).backward()
        if number % 2:
            scaler.unscale_(optimizer)
            step()
            scaler.update()
            optimizer.zero_grad()
            with torch.no_grad():
                seen.append(fast.eval()(tokens).sum())
    return [*model.state_dict().values(), *seen, torch.get_rng_state()]


def both_ways(program):
    results = []
    for context in (contextlib.nullcontext(), session := torchverdict.watch(check_every=1)):
        torch._dynamo.reset()
        torch.manual_seed(0)
        with context:
            results.append(program())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert session.verdict.harmless, session.report
    return [(each.calls_checked, each.gradients_checked) for each in session.report.regions]


def test_a_loop_with_everything():
    assert both_ways(lambda: train("aot_eager")) == [(6, 4), (2, 0)]


def test_a_wrong_gradient_shows_through_scaling_and_accumulation():
    with torchverdict.watch(check_first=1, check_every=100) as session:
        train(first_output(lambda output: ScaleGradient.apply(output, 2.0)))
    assert (session.verdict, session.report.findings[0].phase) == ("bug", "backward")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def small_gpt(transformers):
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_the_hugging_face_trainer(transformers, tmp_path):
    pytest.importorskip("accelerate")

    def fine_tune():
        model = small_gpt(transformers)
        examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (8, 6))]
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "use_cpu": True}
        options |= {"torch_compile": True, "torch_compile_backend": "aot_eager", "save_strategy": "no"}
        arguments = transformers.TrainingArguments(str(tmp_path), **options, report_to=[], disable_tqdm=True)
        transformers.Trainer(model, arguments, train_dataset=examples).train()
        return model.state_dict()

    assert both_ways(fine_tune) == [(4, 4)]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_with_a_cache(transformers, cache):
    def generate(backend="eager"):
        model = small_gpt(transformers).eval()
        model.forward = torch.compile(model.forward, backend=backend)
        options = {"min_new_tokens": 3, "max_new_tokens": 3, "cache_implementation": cache, "pad_token_id": 0}
        return model.generate(torch.randint(1, 50, (1, 4)), **options)

    assert both_ways(generate) == [(3, 0)]


def test_the_argmax_that_measures_a_gradient_is_not_the_programs():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
    with torchverdict.watch() as session:
        torch.compile(model)(torch.randn(1, 16)).square().mean().backward()
    assert [each.choices for each in session.report.findings] == [None, None]
