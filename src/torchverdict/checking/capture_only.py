"""Checks that Dynamo captured a call correctly, where the call has an effect and its graphs are judged one by one.

Eager twins make the whole call but for the statements with an effect. If they agree with the real call, no guard was
missing. If they do not, those statements may be why, so nothing is accused.
"""

from torchverdict import policy
from torchverdict.checking.comparison.observe import changed_keys
from torchverdict.checking.forward import judge_forward
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.run_order import RunOrder
from torchverdict.checking.runs.skipping import Skipping
from torchverdict.checking.state.holders import Hidden
from torchverdict.errors import CannotRepeat, OutsideEffect
from torchverdict.judge.kernels.draws import GraphDraws
from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.reasons import Caveat, Refusal


class CaptureCheck:
    """Compares a call with eager twins that skip its statements with an effect. Its methods raise CannotRepeat."""

    def __init__(self, order: RunOrder, skipping: Skipping) -> None:
        self.order, self._skipping = order, skipping
        order.check.has_effect = True

    def run_eager_first(self) -> None:
        """Run the eager twins, skipping each statement that has an effect or that fails without a skipped one."""
        call = self.order.check
        for _ in range(policy.MOST_SKIPPED_STATEMENTS):
            try:
                with self._skipping.applied_to(call.snapshot):
                    self.order.run_eager_first()
                has_skipped = self.order.eager_went_first and self._skipping
                error: BaseException | None = call.eager.plain.error if has_skipped else None
            except OutsideEffect as stop:
                error = stop
            # Any other error is the program's own, and is compared like a result.
            if not isinstance(error, OutsideEffect | NameError | AttributeError):
                return
            if not self._skipping.add(error):
                break
        raise CannotRepeat(Refusal.NOT_WITHOUT_EFFECT())

    def judge(self, draws: list[list[GraphDraws]]) -> Outcome:
        """Judge the real call once it has been made. `draws` has the random numbers that its graphs drew."""
        call = self.order.check
        call.kernels, call.caveat = KernelFindings(draws=draws), Caveat.SKIPPED_EFFECT()
        with self._skipping.applied_to(call.snapshot):
            self.order.catch_up()
            # The skipped statements may have changed what the twins leave alone.
            twin = call.eager.plain
            for holder, before in call.snapshot.contents.items():
                if not (isinstance(holder, Hidden) or changed_keys(twin, before, twin.contents[holder])):
                    call.real.contents[holder] = before
            outcome = judge_forward(call)
        if call.snapshot.graphs and call.eager.plain.result is None and not call.eager.plain.tensors:
            raise CannotRepeat(Refusal.ONLY_EFFECTS())
        return outcome
