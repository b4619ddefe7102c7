"""What a twin must share with the real call, or a correct program is accused: caches, bookkeeping and modes."""

import functools
import sys

import pytest
import torch
from planted import WRONG_RELU
from support import first_output, watched, write
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from torchverdict import check

pytestmark = pytest.mark.filterwarnings("ignore:.*lru_cache")


def with_table(make, is_filled=True, **options):
    table = functools.lru_cache(make)
    fast = torch.compile(lambda x: x * table(len(x)), **options)
    if is_filled:
        table(96)
    return watched(lambda: [fast(torch.randn(96).bfloat16()) for _ in range(3)])


def angles(length):
    return (torch.arange(length, dtype=torch.bfloat16) * 0.37).cos()


def test_a_pure_function_under_lru_cache():
    assert with_table(angles).verdict == "rounding"


def test_a_cache_excuses_no_wrong_result():
    assert with_table(angles, backend=first_output(lambda y: y * 1.01)).verdict == "bug"


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_function_under_lru_cache_that_is_not_pure(is_filled):
    assert with_table(lambda length: torch.rand(length), is_filled, backend="eager").verdict == "bug"


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    ("wrap", "verdict", "total"), [(torch.compiler.disable, "identical", 3), (lambda same: same, "bug", 0)]
)
def test_a_cached_tensor_that_the_call_adds_to(wrap, verdict, total, size):
    meter = functools.lru_cache(size)(lambda: torch.zeros(()))
    get = wrap(meter)
    fast = torch.compile(lambda x: get().add_(x.sum()).sin(), backend="eager")
    assert (watched(lambda: [fast(torch.ones(1)) for _ in range(3)]).verdict, meter().item()) == (verdict, total)


def test_a_dispatch_mode_around_the_backward_pass_sees_none_of_the_check():
    def flops():
        loss = torch.compile(torch.nn.Linear(4, 4), backend="aot_eager")(torch.ones(3, 4)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        counts.append(counter.get_total_flops())

    counts = []
    flops()
    assert (watched(flops).regions[0].gradients_checked, counts) == (1, [96, 96])


def test_printed_text_is_listed_as_not_checked():
    report = check(lambda x: print(x.sin().sum().item()) or x, torch.ones(2), backend="eager")
    assert [each.code for each in report.not_checked_reasons] == ["skipped.text"]


def test_a_wrong_kernel_whose_result_only_python_reads():
    report = check(lambda x: print(x.relu().sum().item()) or x, torch.randn(8), options=WRONG_RELU)
    assert (report.verdict, "hands to Python" in report.summary) == ("bug", True)


def test_dynamos_own_counters_are_not_the_programs_state():
    frames = counters["frames"]
    report = check(lambda x: x.sin() if counters is not frames else x, torch.ones(2), backend="eager")
    assert report.verdict == "identical"


@pytest.mark.parametrize(("also_outside", "verdict"), [(True, "identical"), (False, "inconclusive")])
def test_a_call_under_a_dispatch_mode_is_left_out(also_outside, verdict):
    fast, x = torch.compile(lambda x: x @ x, backend="eager"), torch.ones(2, 2)

    def program():
        if also_outside:
            fast(x)
        with FlopCounterMode(display=False) as counter:
            fast(x)
        assert counter.get_total_flops() == 16

    report = watched(program)
    assert (report.verdict, report.regions[0].calls_left_out) == (verdict, 1)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (2, "bug")])
def test_a_tensor_that_is_kept_on_a_librarys_class(tmp_path, monkeypatch, factor, verdict):
    source = """
        class Recorder:
            latest = []

            def __call__(self, x):
                type(self).latest.append(x)
    """
    monkeypatch.syspath_prepend(write(tmp_path, "site-packages/recording.py", source).parent)
    monkeypatch.delitem(sys.modules, "recording", raising=False)
    recorder = __import__("recording").Recorder()
    record = torch.compiler.disable(lambda y: recorder(y))
    fast = torch.compile(lambda x: record(x.sin()), backend=first_output(lambda y: y * factor))
    assert (watched(lambda: fast(torch.ones(2))).verdict, len(recorder.latest)) == (verdict, 1)


def test_a_custom_operator_is_named_as_trusted():
    @torch.library.custom_op("shared_test::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halved.register_fake(torch.empty_like)
    (note,) = check(lambda x: halved(x) + 1, torch.ones(2), backend="aot_eager").not_checked
    assert "what happens inside shared_test::halved" in note
