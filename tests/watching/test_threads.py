"""The program's other threads lose nothing to a check, and do not hide a bug for good."""

import contextlib
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import first_output, flat, watched

import torchverdict
from torchverdict.user_code import is_user_file

WRONG = first_output(lambda value: value + 1)
progress = 0


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr("torchverdict.policy.THREAD_WAIT_SECONDS", 0.5)


@contextlib.contextmanager
def repeating(work):
    def loop():
        while not stop.wait(0.001):
            work()

    stop, thread = threading.Event(), threading.Thread(target=loop, name="helper")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Server(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.inbox, self.requests = [], queue.Queue()


def test_writes_to_the_model_are_kept_and_the_report_says_why_nothing_was_checked():
    server, sent = Server(), []
    fast = torch.compile(lambda x: server(x).tanh(), backend="eager")
    with repeating(lambda: (server.inbox.append(1), server.requests.put(1), sent.append(1))):
        report = watched(lambda: [fast(torch.ones(4)) for _ in range(20)])
    assert len(sent) == len(server.inbox) == server.requests.qsize() > 0
    assert report.verdict == "inconclusive"
    assert "the thread helper was at work meanwhile, and may use `server`" in flat(report)


def test_writes_to_a_global_are_kept():
    def count():
        global progress
        progress += 1
        counted.append(1)

    counted, before = [], progress
    fast = torch.compile(lambda x: x.sin() if x.ndim else progress, backend="eager")
    with repeating(count):
        report = watched(lambda: fast(torch.ones(4)))
    assert (progress - before, "may use `progress`" in flat(report)) == (len(counted), True)


def test_the_check_is_made_up_for_once_the_thread_has_ended():
    server = Server()
    fast = torch.compile(lambda x: server(x).tanh(), backend=WRONG)
    with torchverdict.watch() as session:
        with repeating(lambda: server.inbox.append(1)):
            for _ in range(30):
                fast(torch.ones(4))
        fast(torch.ones(4))
    assert (session.verdict, session.report.findings[0].call) == ("bug", 31)


@pytest.mark.parametrize(
    ("draw", "seed"),
    [
        (lambda: torch.rand((), dtype=torch.float64).item(), torch.manual_seed),
        (lambda: torch.empty(()).normal_().item(), torch.manual_seed),
        (random.random, random.seed),
    ],
)
def test_a_thread_gets_the_random_numbers_that_it_gets_unwatched(draw, seed):
    fast, drawn = torch.compile(lambda x: x.tanh(), backend="eager"), []
    with torchverdict.watch(check_every=1):
        # Dynamo itself puts the generators back when it compiles.
        fast(torch.ones(4))
        seed(0)
        with repeating(lambda: drawn.append(draw())):
            while len(drawn) < 800:
                fast(torch.ones(4))
    seed(0)
    assert drawn == [draw() for _ in drawn]


def test_a_thread_that_shares_nothing_is_no_obstacle():
    beats = []
    with repeating(lambda: beats.append(time.time())):
        assert watched(lambda: torch.compile(lambda x: x.sin(), backend=WRONG)(torch.ones(2))).verdict == "bug"


def test_every_call_is_checked_beside_a_prefetcher(monkeypatch):
    monkeypatch.setattr("torchverdict.policy.THREAD_WAIT_SECONDS", 60)

    def prefetch():
        for _ in range(8):
            time.sleep(0.01)
            batches.put(torch.rand(4))

    batches, model, seen = queue.Queue(2), Server(), []
    fast = torch.compile(lambda x: model(x).sum(), backend="eager")
    with torchverdict.watch(check_every=1) as session:
        fast(torch.ones(4)).backward()
        torch.manual_seed(0)
        threading.Thread(target=prefetch).start()
        for _ in range(8):
            seen.append(batches.get())
            fast(seen[-1]).backward()
    torch.manual_seed(0)
    assert all(torch.equal(each, torch.rand(4)) for each in seen)
    assert (session.verdict, session.report.regions[0].gradients_checked) == ("identical", 9)


def test_threads_that_share_a_compiled_model_take_turns():
    model = Server()
    fast = torch.compile(lambda x: model(x).tanh(), backend="eager")
    with torchverdict.watch(check_every=1) as session, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: fast(x), torch.ones(9, 4)))
    assert all(torch.equal(each, model(torch.ones(4)).tanh()) for each in results)
    assert (session.verdict, session.report.regions[0].calls_checked) == ("identical", 9)


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_library_of_an_environment_underneath_is_not_the_programs_code(folder):
    assert (is_user_file(f"/opt/base/{folder}/ipykernel/control.py"), is_user_file("/opt/base/a.py")) == (False, True)
