"""What a compiled function writes, sends or starts happens once, and its graphs are judged all the same."""

import contextlib
import contextvars
import cProfile
import csv
import dbm.dumb
import mmap
import multiprocessing
import os
import pickle
import queue
import runpy
import socket
import sqlite3
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from planted import WRONG_RELU
from support import ScaleGradient, first_output, flat, write

import torchverdict

STEPS = 3


def hidden(value):
    """No search of the call's state finds it there, as with a handle that a library keeps to itself."""
    torch.__dict__["_hidden_for_test"] = value
    return lambda: torch._hidden_for_test


def lines_of(path):
    return lambda: len(path.read_text().splitlines())


def files_in(folder):
    return lambda: len(os.listdir(folder))


def new_name(folder):
    return os.path.join(folder, os.urandom(8).hex())


# Each takes a folder and an ExitStack, and returns an effect and a function that counts how often it has happened.


def opened_file(folder, _):
    def append():
        with open(folder / "log", "a") as file:
            file.write("step\n")

    return append, lines_of(folder / "log")


def hidden_file(folder, stack):
    file = hidden(stack.enter_context((folder / "log").open("w", buffering=1)))
    return lambda: file().write("step\n"), lines_of(folder / "log")


def descriptor(folder, stack):
    number = stack.enter_context((folder / "log").open("w")).fileno()
    return lambda: os.write(number, b"step\n"), lines_of(folder / "log")


def csv_writer(folder, stack):
    writer = csv.writer(stack.enter_context((folder / "log").open("w", buffering=1)))
    return lambda: writer.writerow([1, 2]), lines_of(folder / "log")


def file_as_context(folder, stack):
    files = [stack.enter_context((folder / "log").open("a")) for _ in range(STEPS)]

    def write_and_close():
        with files.pop() as file:
            file.write("step\n")

    return write_and_close, lines_of(folder / "log")


def new_folder(folder, _):
    return lambda: os.mkdir(new_name(folder)), files_in(folder)


def removal(folder, _):
    for n in range(9):
        (folder / str(n)).touch()
    return lambda: os.remove(folder / min(os.listdir(folder))), lambda: 9 - len(os.listdir(folder))


def torch_save(folder, _):
    return lambda: torch.save(torch.ones(1), new_name(folder)), files_in(folder)


def numpy_save(folder, _):
    return lambda: np.save(new_name(folder), np.ones(1)), files_in(folder)


def extension_that_saves(folder, _):
    return lambda: safetensors.torch.save_file({"x": torch.ones(1)}, new_name(folder)), files_in(folder)


def database(folder, stack, reach=lambda value: lambda: value):
    connection = stack.enter_context(contextlib.closing(sqlite3.connect(folder / "db")))
    connection.execute("create table steps (loss)")
    get = reach(connection)
    return lambda: get().execute("insert into steps values (1)"), lambda: len(
        [*connection.execute("select * from steps")]
    )


def hidden_database(folder, stack):
    return database(folder, stack, hidden)


def key_value_store(folder, stack):
    store = stack.enter_context(contextlib.closing(dbm.dumb.open(str(folder / "db"))))  # noqa: SIM115
    return lambda: store.__setitem__(os.urandom(8), b""), lambda: len(store)


def mapped_array(folder, _):
    array = np.memmap(folder / "counts", np.int64, "w+", shape=1)
    return lambda: np.add(array, 1, out=array), lambda: int(array[0])


def shared_memory(_, stack):
    memory = stack.enter_context(mmap.mmap(-1, 1))
    return lambda: memory.__setitem__(0, memory[0] + 1), lambda: memory[0]


def shared_counter(*_):
    counter = multiprocessing.Value("i", 0)

    def count():
        with counter.get_lock():
            counter.value += 1

    return count, lambda: counter.value


def shared_array(*_):
    array = multiprocessing.RawArray("i", 1)
    return lambda: array.__setitem__(0, array[0] + 1), lambda: array[0]


def pickler(folder, stack):
    writer = pickle.Pickler(stack.enter_context((folder / "log").open("wb", buffering=0)))
    return lambda: writer.dump(None), lambda: (folder / "log").stat().st_size // len(pickle.dumps(None))


def own_socket(_, stack, reach=lambda value: lambda: value):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    get = reach(ours)
    return lambda: get().sendall(b"m"), lambda: len(theirs.recv(100))


def hidden_socket(folder, stack):
    return own_socket(folder, stack, hidden)


def child_process(folder, _):
    return lambda: subprocess.run("echo step >> log", shell=True, cwd=folder), lines_of(folder / "log")


def new_thread(folder, stack):
    append, count = opened_file(folder, stack)

    def in_a_thread():
        (thread := threading.Thread(target=append)).start()
        thread.join()

    return in_a_thread, count


def thread_pool(folder, stack):
    pool, (append, count) = stack.enter_context(ThreadPoolExecutor(1)), opened_file(folder, stack)
    pool.submit(int).result()
    return lambda: pool.submit(append).result(), count


def hidden_queue(*_):
    get = hidden(queue.Queue())
    return lambda: get().put(1), lambda: get().qsize()


def process_queue(_, stack):
    waiting = multiprocessing.Queue()
    stack.callback(waiting.close)
    return lambda: waiting.put(1), waiting.qsize


def buffering_library(folder, stack):
    source = """
class Logger:
    def __init__(self):
        self.records = []
    def note(self):
        self.records.append(1)
logger = Logger()
"""
    library = types.ModuleType("buffering")
    exec(compile(source, str(folder / "site-packages" / "buffering.py"), "exec"), vars(library))
    return lambda: library.logger.note(), lambda: len(library.logger.records)


def swallowing_errors(folder, stack):
    write, count = descriptor(folder, stack)

    def insist():
        with contextlib.suppress(BaseException):
            return write()
        return write()

    return insist, count


EFFECTS = [
    *(opened_file, hidden_file, descriptor, csv_writer, file_as_context, new_folder, removal, torch_save, numpy_save),
    *(extension_that_saves, database, hidden_database, key_value_store, mapped_array, shared_memory, own_socket),
    *(hidden_socket, child_process, new_thread, thread_pool, hidden_queue, process_queue, swallowing_errors),
    *(buffering_library, shared_counter, shared_array, pickler),
]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
    torch.__dict__.pop("_hidden_for_test", None)


def train(effect, steps=STEPS, **options):
    outside_graphs = torch.compiler.disable(lambda: effect())

    def step(x, weight):
        hidden = (x @ weight).relu()
        outside_graphs()
        return hidden.sin().sum()

    compiled, weight = torch.compile(step, **options), torch.randn(4, 4, requires_grad=True)
    with torchverdict.watch() as session:
        for _ in range(steps):
            compiled(torch.randn(3, 4), weight).backward()
    return session.report


def not_checked(report):
    return [each.code for each in report.not_checked_reasons]


@pytest.mark.parametrize("kind", EFFECTS, ids=lambda kind: kind.__name__)
def test_an_effect_happens_once_for_each_call(kind, tmp_path, stack):
    effect, count = kind(tmp_path, stack)
    report = train(effect, backend="eager")
    (region,) = report.regions
    assert (count(), report.verdict, not_checked(report)) == (STEPS, "identical", ["skipped.effect"]), report
    assert (region.calls_checked, region.calls_with_gradients, region.gradients_checked) == (STEPS,) * 3


def test_the_report_says_what_was_left_out_and_where(tmp_path, stack):
    text = " ".join(str(train(opened_file(tmp_path, stack)[0], backend="eager")).split())
    assert "This covers all 3 calls, but not all of their Python code." in text
    assert f"it opens a file for writing at test_effects.py:{opened_file.__code__.co_firstlineno + 2}" in text


@pytest.mark.parametrize(
    ("fault", "phase"),
    [(lambda output: output * 1.01, "forward"), (lambda output: ScaleGradient.apply(output, 1.01), "backward")],
)
def test_a_wrong_graph_is_still_a_bug(fault, phase, tmp_path, stack):
    effect, count = opened_file(tmp_path, stack)
    report = train(effect, backend=first_output(fault))
    assert (report.verdict, report.findings[0].phase, report.findings[0].calls, count()) == ("bug", phase, STEPS, STEPS)


@pytest.mark.parametrize(("later_factor", "verdict"), [(1.5, "unspecified"), (1.51, "inconclusive")])
def test_a_missing_guard_is_not_passed(tmp_path, later_factor, verdict):
    factors = [1.5]
    read = torch.compiler.assume_constant_result(lambda: factors[-1])

    @torch.compile
    def step(x):
        hidden = torch.nn.functional.dropout(x.sin(), 0.5) * read()
        log = open(tmp_path / "log", "a")  # noqa: SIM115
        log.write("step\n")
        log.close()
        return hidden.cos()

    with torchverdict.watch() as session:
        step(torch.randn(64))
        factors.append(later_factor)
        step(torch.randn(64))
    assert (session.verdict, (tmp_path / "log").read_text()) == (verdict, "step\n" * 2)


def test_an_effect_in_a_compound_statement_on_one_line(tmp_path):
    source = (
        "def step(x, path):\n    x = x.cos()\n    with open(path, 'a') as log: log.write('step')\n    return x.sin()"
    )
    step = runpy.run_path(str(write(tmp_path, "logging_step.py", source)))["step"]
    assert torchverdict.check(step, (torch.ones(2), tmp_path / "log"), backend="eager").verdict == "identical"


def test_a_call_whose_result_depends_on_its_effect_is_not_passed(tmp_path):
    report = torchverdict.check(lambda x: x.sin() * (tmp_path / "log").write_text("ab"), torch.ones(2), backend="eager")
    assert report.verdict == "inconclusive"


def test_a_call_whose_only_result_is_its_effect_is_not_passed(tmp_path):
    def save(x):
        torch.save(x.sin(), tmp_path / "result")

    report = torchverdict.check(save, torch.ones(2), backend="eager")
    assert (report.verdict, "Return a result too" in report.summary) == ("inconclusive", True)


def test_right_kernels_are_judged_one_by_one(tmp_path, stack):
    report = train(opened_file(tmp_path, stack)[0])
    assert (report.verdict.harmless, not_checked(report)) == (True, ["skipped.effect"])
    assert all(each.kernels.checked == each.kernels.operators for each in report.findings)


@pytest.mark.slow
def test_a_wrong_kernel_gets_its_line_from_the_case(tmp_path, stack, monkeypatch):
    monkeypatch.chdir(tmp_path)
    effect, count = opened_file(tmp_path, stack)
    finding = torchverdict.analyze(train(effect, steps=1, options=WRONG_RELU)).findings[0]
    assert (finding.analysis.culprits[0].source_text, count()) == ("hidden = (x @ weight).relu()", 1)


@pytest.mark.parametrize(("steps", "verdict"), [(1, "inconclusive"), (STEPS, "identical")])
def test_an_effect_of_the_backward_pass(steps, verdict, tmp_path, stack):
    effect, count = opened_file(tmp_path, stack)
    log_gradient = torch.compiler.disable(lambda tensor: tensor.register_hook(lambda _: effect()) and None)

    @torch.compile(backend="eager")
    def step(x):
        log_gradient(hidden := x.sin())
        return hidden.sum()

    with torchverdict.watch() as session:
        for _ in range(steps):
            step(torch.ones(2, requires_grad=True)).backward()
    assert (count(), session.verdict, session.report.regions[0].gradients_checked) == (steps, verdict, steps - 1)


def test_an_effect_inside_a_graph_leaves_that_graph_in_doubt(tmp_path, stack):
    effect, count = opened_file(tmp_path, stack)

    @torch.library.custom_op("effects_test::logged", mutates_args=())
    def logged(x: torch.Tensor) -> torch.Tensor:
        effect()
        return x.clone()

    logged.register_fake(torch.empty_like)
    report = torchverdict.check(lambda x: logged(x) + 1, torch.ones(2), backend="aot_eager")
    assert (count(), report.verdict, "must happen only once" in flat(report)) == (1, "inconclusive", True)


def test_a_call_that_raises_after_its_effect_is_not_passed(tmp_path, stack):
    effect, count = opened_file(tmp_path, stack)
    with torchverdict.watch() as session, pytest.raises(KeyError):
        torch.compile(lambda x: (x + 1, torch.compiler.disable(effect)(), {}["absent"]), backend="eager")(torch.ones(2))
    assert (count(), session.verdict) == (1, "inconclusive")


def test_it_is_the_real_call_that_exits(capsys):
    @torch.compiler.disable
    def give_up():
        print("diverged")
        sys.exit(4)

    with torchverdict.watch(), pytest.raises(SystemExit):
        torch.compile(lambda x: (x + 1, give_up()), backend="eager")(torch.ones(2))
    assert capsys.readouterr().out == "diverged\n"


def test_reading_and_importing_are_no_effects(tmp_path, monkeypatch):
    (tmp_path / "scale").write_text("2")
    (tmp_path / "lazily_imported.py").write_text("open(__file__ + '.log', 'a').write('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    report = train(lambda: (__import__("lazily_imported"), (tmp_path / "scale").read_text()), backend="eager")
    assert (not_checked(report), (tmp_path / "lazily_imported.py.log").read_text()) == ([], "imported")


def test_a_context_variable_gets_its_first_value_from_the_real_call():
    steps = contextvars.ContextVar("steps", default=0)
    assert (train(lambda: steps.set(steps.get() + 1), backend="eager").verdict, steps.get()) == ("identical", STEPS)


def test_profilers_go_on_and_count_only_the_programs_operators():
    compiled, x = torch.compile(lambda x: x.sin(), backend="eager"), torch.ones(2)

    def called_afterwards():
        pass

    with torchverdict.watch() as session, cProfile.Profile() as functions:
        compiled(x)
        with torch.profiler.profile() as operators:
            compiled(x)
        called_afterwards()
    assert (session.report.regions[0].calls_checked, [each.name for each in operators.events()].count("aten::sin")) == (
        2,
        1,
    )
    assert called_afterwards.__code__ in [each.code for each in functions.getstats()]
