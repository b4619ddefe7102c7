"""A checked call made again from the same state, with its graphs built another way. The program sees none of it."""

import dataclasses

from torchverdict.candidates.recipes import Variant
from torchverdict.checking import failures
from torchverdict.checking.call_check import CallCheck
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_tap import BackwardPass
from torchverdict.checking.runs.twins import CompiledTwin
from torchverdict.compat import autograd, taps
from torchverdict.compat.redirect import Call


class Retry(CallCheck):
    def __init__(
        self,
        first: CallCheck,
        real_pass: BackwardPass | None,
        variant: Variant | None,
        sink: taps.Sink | None = None,
        compiled: Call | None = None,
    ) -> None:
        """With `real_pass` it is about that pass. `compiled` is another function, which takes no variant."""
        super().__init__(first.snapshot, first.eager_function, compiled or first.compiled_function)
        self.run_eager()
        self._real_pass = real_pass and dataclasses.replace(real_pass, keeps_graph=False)
        self._recipe = variant.recipe if variant else None
        self.real = self._twin = CompiledTwin(self.snapshot, self._recorded.untracked, variant, sink)
        self.run_compiled(self.compiled_function)
        self._own_random &= not (variant and variant.eager_random)

    def judge(self) -> Outcome:
        if self._real_pass is None or self.real.error or self._eager.error:
            return self.judge_forward(check_distribution=False)
        self._compare(self.real)
        self._keep_saved(autograd.nodes_behind(self.real.tensors.values()))
        try:
            gradients = self._twin.gradients(self._real_pass)
        except Exception as error:
            failures.reject_broken_setup(error)
            self.real.error = error
            return self.judge_backward(self._real_pass, error)
        return self.judge_backward(
            dataclasses.replace(self._real_pass, gradients=gradients, writes=self._twin.writes), None
        )

    def compare(self) -> Comparison:
        """Lines the two sides up without judging them. Raises what the compiled side raised."""
        if self.real.error:
            raise self.real.error
        forward = self._compare(self.real)
        if self._real_pass is None:
            return forward
        real_pass = dataclasses.replace(self._real_pass, gradients=self._twin.gradients(self._real_pass))
        return self._compare_gradients(self._eager.gradients(real_pass), real_pass)
