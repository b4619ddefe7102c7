"""The collectors of all open sessions, and what each is told when a check fails."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from torchverdict import policy
from torchverdict.checking import failures
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.checking.state.signals import signals
from torchverdict.errors import CannotRepeat, NoReference, NotNow, OutsideEffect, TorchVerdictError
from torchverdict.reasons import Code, Doubt, Reason, Refusal, Skipped
from torchverdict.user_code import describe_error
from torchverdict.verdict import Verdict
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collector import Collector

# The thread is in the watcher, or in something that the watcher has called.
is_watching: ContextVar[bool] = ContextVar("is_watching", default=False)


class Collectors:
    """Passes each event of the watching on to the collectors of all open sessions."""

    def __init__(self) -> None:
        self.all: list[Collector] = []

    @property
    def open(self) -> list[Collector]:
        """The collectors that are still watching."""
        return [collector for collector in self.all if not collector.has_failed]

    def of(self, site: CallSite) -> list[Collector]:
        return [collector for collector in self.open if collector in site.numbers]

    def expect_crash(self, site: CallSite, phase: str, code: Code) -> None:
        for collector in self.of(site):
            collector.expect_crash(site, phase, code(region=site.region.name))

    def settle(self, site: CallSite) -> None:
        for collector in self.of(site):
            collector.settle()

    def judged_forward(self, site: CallSite, check: CheckedCall, outcome: Outcome) -> bool:
        """Record a forward outcome, and return whether the call counts as checked and gave results."""
        both_raised = check.real.error is not None and outcome.verdict.harmless
        counts = bool(site.graphs) or not outcome.verdict.harmless or (both_raised and bool(outcome.differences))
        site.is_checked, site.work = True, len(check.tape.steps) + check.tape.elements / policy.ELEMENTS_AS_WORK
        skipped = [Skipped.BOTH_RAISED(what="call"), *check.skipped] if both_raised else check.skipped
        if not counts and not both_raised and type(site.call[0]).__module__.startswith("torch.nn."):
            skipped.insert(0, Skipped.TORCH_MODULE())
        for collector in self.of(site):
            collector.saw_devices({storage.device for storage in check.tape.storages})
            region = collector.region(site)
            region.calls_checked += counts and site.counts_in(collector, "checked")
            region.calls_not_compiled += not counts and not both_raised
            for reason in skipped:
                collector.note(reason.adding(region=region.name))
            if counts:
                collector.judged(site, "forward", outcome, check, None)
        return counts and check.real.error is None

    def judged_backward(
        self, site: CallSite, check: CheckedCall, outcome: Outcome, real_pass: BackwardPass, raised: bool = False
    ) -> None:
        both_raised = raised and outcome.verdict is Verdict.IDENTICAL
        for collector in self.of(site):
            collector.region(site).gradients_checked += not both_raised and site.counts_in(collector, "gradients")
            skipped = [Skipped.BOTH_RAISED(what="backward pass"), *check.skipped] if both_raised else check.skipped
            for reason in skipped:
                collector.note(reason.adding(region=site.region.name))
            collector.judged(site, "backward", check.handlers.excuse(outcome), check, real_pass)

    def has_gradients(self, site: CallSite) -> None:
        for collector in self.of(site):
            collector.region(site).calls_with_gradients += site.counts_in(collector, "with gradients")

    @contextlib.contextmanager
    def checking(self, site: CallSite, phase: str, *passing: type[CannotRepeat]) -> Iterator[None]:
        """Record a check that cannot be made as an inconclusive finding.

        A refusal is raised again if a later call or the call's single graphs may be checked instead, or if it has one
        of the `passing` types, which the caller handles.
        """
        try:
            yield
            return
        except (CannotRepeat, NoReference) as refusal:
            if isinstance(refusal, (NotNow, *passing)) or (
                isinstance(refusal, OutsideEffect) and not site.is_one_graph
            ):
                raise
            reason = refusal.reason
        except Exception as error:
            if isinstance(error, TorchVerdictError) or os.environ.get("TORCHVERDICT_DEBUG"):
                raise
            reason = (
                Refusal.NO_MEMORY() if failures.is_out_of_memory(error) else Refusal.FAILED(error=describe_error(error))
            )
        self.refused(site, phase, reason)

    def refused(self, site: CallSite, phase: str, reason: Reason) -> None:
        self.record(site, phase, Outcome.of("a call" if phase == "forward" else "a backward pass", reason))

    def record(self, site: CallSite, phase: str, outcome: Outcome) -> None:
        for collector in self.of(site):
            collector.record(site, phase, outcome, {})
            collector.save()

    def put_off_gradients(self, site: CallSite, reason: Reason) -> None:
        for collector in self.of(site):
            collector.gradients_put_off(site, reason)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Keep our own failures from the program. A TorchVerdictError ends the watching, and others become doubts."""
        token = is_watching.set(True)
        try:
            yield
        except TorchVerdictError as error:
            for collector in self.open:
                collector.fail(str(error))
        except Exception as error:
            if signals.raised(error):
                raise
            for collector in self.open:
                collector.doubt(Doubt.FAILED(error=describe_error(error)))
                collector.settle()
            if os.environ.get("TORCHVERDICT_DEBUG"):
                raise
        finally:
            is_watching.reset(token)
