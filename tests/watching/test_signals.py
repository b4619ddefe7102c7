"""What a signal handler does during a check is neither undone nor blamed on the compiler."""

import ctypes
import functools
import os
import signal
import threading
import time

import pytest
import torch
from support import first_output

import torchverdict
from torchverdict.checking.runs.twins import Role, role
from torchverdict.checking.state import signals

MOMENTS = [Role.RECORDED_TWIN, Role.EAGER_TWIN, Role.REAL_CALL]


class Preempted(Exception):
    pass


class Trainer:
    def __init__(self):
        self.weight, self.should_stop, self.events = torch.ones(4, requires_grad=True), False, []
        self.outside_world = torch.compiler.disable(lambda: torch._send_for_test())

    def step(self, x):
        y = self.weight * x
        self.outside_world()
        return y + 1

    def sets_flag(self, *_):
        self.should_stop = True
        self.events.append("signal")

    def raises(self, *_):
        raise Preempted


def signalled_during(moment, then=lambda: None):
    unsent = [moment]

    def send():
        if role.get() in unsent:
            unsent.clear()
            # As if from another process: through the C library, so that it is no effect of the call's.
            ctypes.CDLL(None).kill(os.getpid(), signal.SIGUSR1)
            then()

    # No twin gets a copy of what only torch's namespace leads to.
    torch.__dict__["_send_for_test"] = send
    return Trainer()


@pytest.fixture(autouse=True)
def handler_restored():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)
    torch.__dict__.pop("_send_for_test", None)


def run(function, handler, calls=1, backend="eager"):
    """Returns the report, and how many calls raised the handler's error."""
    signal.signal(signal.SIGUSR1, handler)
    step, raised = torch.compile(function, backend=backend), 0
    with torchverdict.watch() as session:
        for _ in range(calls):
            try:
                step(torch.ones(4)).sum().backward()
            except Preempted:
                raised += 1
    return session.report, raised


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(("scale", "verdict"), [(1, "identical"), (2, "bug")])
def test_a_handler_that_changes_the_calls_state(moment, scale, verdict):
    trainer = signalled_during(moment)
    report, _ = run(trainer.step, trainer.sets_flag, calls=scale, backend=first_output(lambda output: output * scale))
    assert (trainer.should_stop, trainer.events, report.verdict) == (True, ["signal"], verdict)


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_handler_that_changes_nothing_of_the_calls_excuses_no_bug(moment):
    heard = []
    report, _ = run(
        signalled_during(moment).step,
        functools.partial(lambda log, *_: log.append(1), heard),
        1,
        first_output(torch.neg),
    )
    assert (heard, report.verdict) == ([1], "bug")


@pytest.mark.parametrize(("moment", "verdict"), [(Role.EAGER_TWIN, "identical"), (Role.REAL_CALL, "inconclusive")])
def test_a_call_that_reads_what_the_handler_changed_is_not_accused(moment, verdict):
    trainer = signalled_during(moment)
    report, _ = run(lambda x: trainer.step(x) * (0 if trainer.should_stop else 1), trainer.sets_flag)
    assert (report.verdict, "no signal arrives" in str(report)) == (verdict, verdict == "inconclusive")


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(("calls", "verdict"), [(1, "inconclusive"), (2, "identical")])
def test_a_handler_that_raises(moment, calls, verdict):
    trainer = signalled_during(moment)
    report, raised = run(trainer.step, trainer.raises, calls)
    assert (raised, report.verdict, report.findings) == (1, verdict, [])


@pytest.mark.parametrize("moment", [Role.EAGER_TWIN, Role.PROGRAM])
def test_a_handler_that_raises_in_a_backward_pass(moment):
    trainer = signalled_during(moment)
    hook = torch.compiler.disable(lambda tensor: tensor.register_hook(lambda _: trainer.outside_world()) and None)

    def step(x):
        hook(y := trainer.weight * x)
        return y + 1

    report, raised = run(step, trainer.raises, calls=2)
    assert (raised, report.verdict) == (1, "identical")


def test_a_check_that_keeps_a_handler_waiting_is_given_up(monkeypatch):
    monkeypatch.setattr(signals, "SECONDS_OF_PATIENCE", 0.05)
    trainer = signalled_during(Role.EAGER_TWIN, then=lambda: time.sleep(600))
    report, _ = run(trainer.step, trainer.sets_flag, calls=2)
    assert (trainer.events, report.verdict, report.regions[0].calls_checked) == (["signal"], "identical", 1)
    assert "a signal arrived" in report.not_checked[0]


def test_a_handler_waits_for_a_twin_on_another_thread():
    trainer = signalled_during(Role.EAGER_TWIN, then=lambda: time.sleep(0.3))
    signal.signal(signal.SIGUSR1, trainer.sets_flag)
    step = torch.compile(trainer.step, backend="eager")
    with torchverdict.watch() as session:
        worker = threading.Thread(target=step, args=(torch.ones(4),))
        worker.start()
        worker.join()
    assert (trainer.events, session.verdict) == (["signal"], "identical")
