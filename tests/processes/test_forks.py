import ctypes
import faulthandler
import time

import torch

from torchverdict.processes import forks
from torchverdict.tape.disk_store import DiskStore, release_pages


def test_a_crash_a_hang_and_an_exception_each_cost_one_result():
    works = [lambda: (faulthandler.disable(), ctypes.string_at(0)), lambda: time.sleep(3600), lambda: 1 / 0, lambda: 7]
    crashed, hung, raised, fine = forks.each(works, seconds=5)
    assert (crashed.crashed, hung.timed_out, fine) == (True, True, 7)
    assert raised.reason.startswith("ZeroDivisionError")


def test_a_fork_can_use_threads_after_its_parent_has():
    torch.set_num_threads(2)
    values = torch.rand(1 << 20)
    expected = float(values.sin().sum())
    assert list(forks.each([lambda: float(values.sin().sum())], seconds=120)) == [expected]


def test_spooled_tensors_keep_their_values_and_layout():
    disk = DiskStore(kept_in_memory=0)
    originals = [torch.randn(2, 3, 40, 50).contiguous(memory_format=torch.channels_last), torch.rand(99, 77) > 0.5]
    kept = [disk.keep(each) for each in originals]
    release_pages()
    for original, copy in zip(originals, kept, strict=True):
        assert (torch.equal(original, copy), copy.stride()) == (True, original.stride())


def test_a_fork_can_use_autograd_after_its_parent_has_compiled_and_used_it():
    def gradient():
        x = torch.zeros((), requires_grad=True)
        torch.compile(torch.sin, backend="aot_eager")(x).backward()
        return x.grad.item()

    assert (gradient(), forks.run(gradient)) == (1, 1)
    assert forks.can_fork() != torch.accelerator.is_available()
