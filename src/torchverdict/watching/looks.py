"""The order of events in the cheap look at each call and each backward pass, and in the check that it may lead to."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from torchverdict import policy
from torchverdict.checking import afterwards
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.forward import judge_forward
from torchverdict.checking.runs.gradient_look import GradientLook
from torchverdict.checking.sizes import Size, sample_of, sizes_of, tensors_in
from torchverdict.checking.state.rewinding import Changes, Footprint, Rewind
from torchverdict.checking.state.threads import Threads
from torchverdict.compat import autograd, devices, dynamo
from torchverdict.compat.redirect import Call
from torchverdict.errors import CannotRepeat, NoReference
from torchverdict.judge.precedents import Precedents
from torchverdict.reasons import Refusal
from torchverdict.verdict import Verdict
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collectors import Collectors
from torchverdict.watching.surprises import GRADIENTS, INPUTS, RESULTS, WRITES


@dataclass
class Memory:
    """What one compiled function's calls leave for the next."""

    footprint: Footprint = field(default_factory=Footprint)


@dataclass
class Look:
    """At one call."""

    site: CallSite
    compiled: dynamo.Compiled
    real: Call
    memory: Memory
    precedents: Precedents
    # The numbers of the graphs that were compiled before the watching began.
    older_graphs: set[int]
    first_node: int = field(default_factory=autograd.next_node_number)
    # None if the call is checked as it happens.
    rewind: Rewind | None = None
    samples: list[torch.Tensor | None] = field(default_factory=list)
    # A signal handler ran during the call, and may have changed what it read.
    had_signal: bool = False


class Looks:
    def __init__(self, collectors: Collectors, threads: Threads) -> None:
        self._collectors, self._threads = collectors, threads
        self._waiting: weakref.WeakKeyDictionary[GradientLook, Look] = weakref.WeakKeyDictionary()
        self._started: list[GradientLook] = []

    def clear(self) -> None:
        for each in list(self._waiting):
            each.detach()
        self._waiting.clear()

    def can_look(self) -> bool:
        is_wanted = any(collector.looks for collector in self._collectors.open)
        return is_wanted and not (devices.is_capturing() or dynamo.untraceable_context())

    def at_inputs(self, look: Look) -> None:
        given = tensors_in([*look.site.call[1], *look.site.call[2].values()])
        look.site.sizes[INPUTS] = _by_position(sizes_of(None if _is_weight(each) else each for each in given))

    def before_unchecked_call(self, look: Look) -> None:
        look.rewind = Rewind(look.memory.footprint, look.site.call)

    def after_checked_call(self, look: Look, changes: Changes | None, result: object) -> None:
        if changes:
            look.memory.footprint = Footprint.of(changes, look.site.call, look.site.graphs)
        if not devices.failure():
            self._at_results(look, tensors_in(result), look.memory.footprint.expected(look.site.call).tensors)

    def after_unchecked_call(self, look: Look, result: object, error: Exception | None) -> bool:
        """Whether it has now been checked."""
        site, results = look.site, tensors_in(result)
        assert look.rewind is not None
        if error is None:
            self._at_results(look, results, look.rewind.written)
        if not any(collector.regrets(site, raised=error is not None) for collector in self._collectors.of(site)):
            return False
        with self._checking_afterwards(look):
            check = self._repeat(look)
            changes = check.eager.changes()
            afterwards.take_real_values(check, look.rewind, results, error)
            self._collectors.judged_forward(site, check, judge_forward(check))
            look.memory.footprint = Footprint.of(changes, site.call, site.graphs)
            return True
        return False

    def _at_results(self, look: Look, results: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        # Reading all of a large cache would take as long as the call.
        is_worth_it = (
            not results or sum(each.nbytes for each in written if not each.is_sparse) <= policy.MOST_KEPT_BYTES
        )
        look.site.sizes[RESULTS] = _by_position(sizes_of(results))
        look.site.sizes[WRITES] = _by_position(sizes_of(written if is_worth_it else ()))
        gradients = GradientLook(self._started.append, self._is_surprising, self._collectors.guarded)
        if torch.is_grad_enabled() and gradients.attach(results, look.first_node):
            look.samples = list(map(sample_of, results)) if look.rewind else []
            self._waiting[gradients] = look
            if len(self._waiting) > policy.MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]

    def _is_surprising(self, gradients: GradientLook) -> bool:
        if (look := self._waiting.get(gradients)) is None or look.rewind is None:
            return False
        look.site.sizes[GRADIENTS] = gradients.sizes
        return any(collector.surprise(look.site, GRADIENTS) for collector in self._collectors.of(look.site))

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[list[GradientLook]]:
        """Gives, once it ends, those that the pass came by."""
        if autograd.is_compiled():
            self.clear()  # it would trace the hooks into the program's graph
        first, found = len(self._started), list[GradientLook]()
        try:
            yield found
        finally:
            found += self._started[first:]
            del self._started[first:]

    def after_backward(self, gradients: GradientLook, keeps_graph: bool, has_failed: bool) -> None:
        look = self._waiting.get(gradients) if keeps_graph else self._waiting.pop(gradients, None)
        if look and not has_failed:
            site = look.site
            site.sizes[GRADIENTS] = gradients.sizes
            is_surprising = any(collector.surprise(site, GRADIENTS) for collector in self._collectors.of(site))
            was_checked = look.rewind is None or (is_surprising and self._check_pass(look, gradients))
            for collector in self._collectors.of(site):
                collector.looked(site, [GRADIENTS], was_checked)
        gradients.forget()

    def _check_pass(self, look: Look, gradients: GradientLook) -> bool:
        with self._threads.turn(), self._checking_afterwards(look):
            check = self._repeat(look)
            afterwards.require_same_results(check, look.samples)
            forward = judge_forward(check)
            if not look.site.is_checked:
                self._collectors.judged_forward(look.site, check, forward)
                for collector in self._collectors.of(look.site):
                    collector.region(look.site).calls_left_out -= 1
                    collector.checked(look.site)
            outcome, real_pass = afterwards.judge_pass(BackwardCheck(check, forward.verdict is Verdict.BUG), gradients)
            self._collectors.has_gradients(look.site)
            self._collectors.judged_backward(look.site, check, outcome, real_pass)
            return True
        return False

    def _repeat(self, look: Look) -> CheckedCall:
        site = look.site
        assert look.rewind is not None
        if look.had_signal:
            raise CannotRepeat(Refusal.STATE_LOST())
        if refusal := look.compiled.refusal(*site.call[1:]) or self._threads.in_the_way(*site.call):
            raise CannotRepeat(refusal)
        site.begin_check()
        check = afterwards.repeated(look.rewind, site.graphs, look.compiled, look.real, look.precedents)
        check.ran_older_graph = not look.older_graphs.isdisjoint(site.graphs)
        site.snapshot = check.snapshot
        return check

    @contextlib.contextmanager
    def _checking_afterwards(self, look: Look) -> Iterator[None]:
        try:
            yield
        except (CannotRepeat, NoReference) as refusal:
            look.site.why_not_afterwards = refusal.reason
        finally:
            look.site.snapshot = None
            self._collectors.settle(look.site)


def _is_weight(tensor: torch.Tensor) -> bool:
    """They are many and large, and change slowly."""
    return isinstance(tensor, torch.nn.Parameter)


def _by_position(sizes: list[Size]) -> dict[int, Size]:
    return dict(enumerate(sizes))
