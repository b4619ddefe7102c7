"""A report names results as the program does, and says what a difference does to the program's own choices."""

import pytest
import torch
import torch.nn.functional as F
from support import backend_with, first_output, flat, watched
from transformers import GPT2Config, GPT2LMHeadModel

import torchverdict

# The second row is a close call, which `nudged` turns round.
SCORES = torch.tensor([[3.0, 1.0, 0.0, -1.0], [2.0, 2.001, 0.0, 0.5], [0.0, 0.0, 4.0, 1.0]])
NUDGE = torch.tensor([0.01, 0.0, 0.0, 0.0])


def nudged(function=lambda x: x * 1):
    return torch.compile(function, backend=first_output(lambda y: y + NUDGE))


def two_results(x):
    hidden, total = x * 2, x.sum()
    return hidden, total


def wrong_twice():
    return torch.compile(two_results, backend=backend_with(lambda outputs, _: [each + 1 for each in outputs]))


def test_the_callers_names_come_first():
    with torchverdict.watch() as session:
        logits, _ = wrong_twice()(SCORES)  # noqa: RUF059
    (finding,) = session.report.findings
    assert finding.names == {"output[0]": "logits"}
    assert {finding.known_as(each.name) for each in finding.differences} == {"logits", "output[1]"}
    assert "logits" in flat(session.report)


def test_otherwise_those_that_the_function_returns():
    names = {"output[0]": "hidden", "output[1]": "total"}
    assert watched(lambda: wrong_twice()(SCORES)).findings[0].names == names
    report = torchverdict.check(wrong_twice(), SCORES)
    assert report.findings[0].names == names


def test_a_name_for_something_else_is_not_taken():
    with torchverdict.watch() as session:
        loss = nudged()(SCORES).sum()
        x = nudged(lambda x: x * 2)(SCORES)
        stacked = torch.nn.Sequential(torch.compile(torch.nn.Tanh(), backend=first_output(torch.neg)))(SCORES)
    assert [each.names for each in session.report.findings] == [{}, {}, {}], (loss, x, stacked)


@pytest.mark.parametrize(
    ("use", "way"),
    [
        (lambda y: y.argmax(-1), "argmax"),
        (lambda y: torch.max(y.t() / 0.7, 0), "argmax"),
        (lambda y: torch.multinomial(y.softmax(-1), 1), "sample"),
        (lambda y: torch.distributions.Categorical(logits=y).sample(), "sample"),
        (lambda y: F.cross_entropy(y.double(), torch.tensor([0, 1, 2])), "cross-entropy"),
    ],
)
def test_what_changes_in_the_programs_choices(use, way):
    choices = watched(lambda: use(nudged()(SCORES))).findings[0].choices
    gap = ((SCORES + NUDGE).log_softmax(-1) - SCORES.log_softmax(-1)).abs().max()
    assert (choices.way, choices.changed, choices.total, choices.source.file) == (way, 1, 3, __file__)
    assert (choices.widest_lead, choices.largest_gap) == pytest.approx((0.001, gap.item()), rel=1e-3)


@pytest.mark.parametrize("use", [torch.sum, lambda y: y.softmax(-1), lambda y: y.flip(-1).argmax(-1)])
def test_nothing_is_said_where_the_program_picks_nothing_from_it(use):
    report = watched(lambda: use(nudged()(SCORES)))
    assert (report.findings[0].choices, "Choices" in report.details) == (None, False)


def test_a_loss_and_a_prediction_are_not_added_up():
    def program():
        fast, labels = nudged(), torch.tensor([0, 1, 2])
        F.cross_entropy(fast(SCORES), labels)
        fast(SCORES).argmax(-1)
        F.cross_entropy(fast(SCORES), labels)

    with torchverdict.watch(check_every=1) as session:
        program()
    choices = session.report.findings[0].choices
    assert (choices.way, choices.changed, choices.total) == ("argmax", 1, 3)


def test_a_loss_inside_the_model_counts_and_its_ignored_rows_do_not():
    def model(x, labels):
        logits = x * 1
        return logits, F.cross_entropy(logits, labels)

    choices = watched(lambda: nudged(model)(SCORES, torch.tensor([0, 1, -100]))).findings[0].choices
    assert (choices.name, choices.changed, choices.total) == ("logits", 1, 2)


def test_generate_names_the_step_at_which_eager_mode_would_pick_another_token():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)).eval()
    steps, prompt = [], torch.tensor([[1, 2, 3]])

    def from_the_fourth_step(y):
        return y if y.shape[-1] != 50 else y.roll(1, -1) if len(steps) >= 4 else y + 1

    def generate():
        return model.generate(prompt, max_new_tokens=6, do_sample=False, pad_token_id=0)[0, 3:].tolist()

    expected = generate()
    model.lm_head = torch.compile(model.lm_head, backend=first_output(from_the_fourth_step))
    model.register_forward_pre_hook(lambda *_: steps.append(1))
    with torchverdict.watch() as session:
        tokens = generate()
    assert (tokens[:3] == expected[:3], tokens[3] == expected[3]) == (True, False)
    assert "the top token changes in 3 of 6 rows, first at step 4" in flat(str(session.report))


@pytest.mark.parametrize(
    ("function", "headline"),
    [
        (
            lambda x: F.dropout(x * 2, 0.5),
            "the dropout masks differ, as they may. With the same masks, nothing differs.",
        ),
        (
            lambda x: torch.rand_like(x),
            "the random numbers differ, as they may. With the same numbers, nothing differs.",
        ),
    ],
)
def test_dropout_is_called_by_its_name(function, headline):
    assert headline in flat(str(torchverdict.check(function, torch.ones(64))))


def test_listening_changes_no_result_and_no_error():
    def program():
        generator = torch.Generator().manual_seed(3)
        y = torch.compile(lambda x: (x.argmax(-1), x.max(0)[1], x.softmax(-1)), dynamic=True, backend="aot_eager")(
            SCORES
        )
        with pytest.raises(IndexError, match="Dimension out of range"):
            SCORES.argmax(5)
        return [*y, torch.multinomial(y[2], 9, True, generator=generator), torch.vmap(torch.argmax)(SCORES)]

    with torchverdict.watch():
        heard = program()
    torch.testing.assert_close(heard, program(), rtol=0, atol=0)


def test_the_variables_of_a_rewritten_assert_are_no_names():
    with torchverdict.watch() as session:
        assert nudged()(SCORES).shape == (3, 4)
    assert session.report.findings[0].names == {}


def test_an_exact_tie_in_a_loop_is_called_that():
    step = torch.compile(lambda x: x * 1, backend=first_output(lambda y: y + NUDGE.flip(0)))
    report = watched(lambda: [step(row).argmax(-1) for row in (SCORES[:1], torch.tensor([[0.0, 0.0, 1.0, 1.0]]))])
    assert "the top choice changes in 1 of 2 rows, first at call 2, all exact ties" in flat(report)
