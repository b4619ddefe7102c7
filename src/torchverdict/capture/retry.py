"""A checked call made again from the same state, with its graphs built another way. The program sees none of it."""

from __future__ import annotations

import dataclasses

from torchverdict.capture import failures
from torchverdict.capture.backward_tap import Heard
from torchverdict.capture.call_check import CallCheck
from torchverdict.capture.compare import Comparison
from torchverdict.capture.outcome import Outcome
from torchverdict.capture.runs import CompiledTwin
from torchverdict.internals import autograd, taps
from torchverdict.internals.recipes import Variant
from torchverdict.internals.redirect import Call


class Retry(CallCheck):
    def __init__(
        self,
        first: CallCheck,
        heard: Heard | None,
        variant: Variant | None,
        sink: taps.Sink | None = None,
        compiled: Call | None = None,
    ) -> None:
        """With `heard` it is about that backward pass. `compiled` is another function, which takes no variant."""
        super().__init__(first.snapshot, first.eager_function, compiled or first.compiled_function)
        self.run_eager()
        self._heard = heard and dataclasses.replace(heard, keeps_graph=False)
        self._recipe = variant.recipe if variant else None
        self.real = self._twin = CompiledTwin(self.snapshot, self._recorded.strangers, variant, sink)
        self.run_compiled()
        self._own_random &= not (variant and variant.eager_random)

    def judge(self) -> Outcome:
        if self._heard is None or self.real.error or self._eager.error:
            return self.judge_forward(check_distribution=False)
        self._compare(self.real)
        self._keep_saved(autograd.nodes_behind(self.real.tensors.values()))
        try:
            gradients = self._twin.gradients(self._heard)
        except Exception as error:
            failures.reject_broken_setup(error)
            self.real.error = error
            return self.judge_backward(self._heard, error)
        return self.judge_backward(
            dataclasses.replace(self._heard, gradients=gradients, writes=self._twin.writes), None
        )

    def compare(self) -> Comparison:
        """Lines the two sides up without judging them. Raises what the compiled side raised."""
        if self.real.error:
            raise self.real.error
        forward = self._compare(self.real)
        if self._heard is None:
            return forward
        heard = dataclasses.replace(self._heard, gradients=self._twin.gradients(self._heard))
        return self._compare_gradients(self._eager.gradients(heard), heard)
