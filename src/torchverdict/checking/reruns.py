"""Runs the compiled side again, in other ways, to see what its results alone do not show."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.runs.sinks import Buffers, CallRecording
from torchverdict.checking.runs.twins import CompiledTwin, RecordedCompiledTwin, RecordedTwin, Twin
from torchverdict.compat import subclasses, tensors
from torchverdict.compat.redirect import Call
from torchverdict.judge.pairs import Pair, same_bits
from torchverdict.judge.rewrite import CannotCompare, Rewrites
from torchverdict.tape.spool import release_pages

Named = dict[str, torch.Tensor]
# Takes a twin that has made the call through the phase that is being judged, and gives its tensors.
Finish = Callable[[Twin], Named]


@dataclass
class Reruns:
    compiled_function: Call
    eager: Twin
    recorded: RecordedTwin
    # The build that should give the results being judged.
    variant: Variant
    finish: Finish

    def kernels(self, pairs: list[Pair]) -> tuple[CallRecording | None, bool]:
        """From a new build, and whether that gives these results."""
        twin = CompiledTwin(self.eager.snapshot, self.recorded.untracked, dataclasses.replace(self.variant, anew=True))
        results = self._finished(twin)
        return twin.recording if results else None, _reproduces(results, pairs)

    def intermediates(self, pairs: list[Pair]) -> tuple[list[torch.Tensor], bool]:
        """Every tensor that a build with its kernels apart makes on the way, and whether it gives these results."""
        apart, buffers = dataclasses.replace(self.variant, tapped=True), Buffers()
        results = self._finished(CompiledTwin(self.eager.snapshot, self.recorded.untracked, apart, buffers))
        return buffers.values, _reproduces(results, pairs)

    def rewrites(self, pairs: list[Pair], anew: bool) -> Rewrites:
        """From the compiler's last graphs. Raises CannotCompare."""
        draws = any(step.random_state is not None for step in self.recorded.tape.steps)
        twin = RecordedCompiledTwin(self.eager.snapshot, Variant(draws, recipe=self.variant.recipe, anew=anew))
        # Kernels that are run again might write to tensors that no twin has a copy of.
        results = {} if self.recorded.untracked else self._finished(twin)
        # The graph of this phase may be new, and that of an earlier one from a cache.
        if twin.without_kernels.met_unknown_graph and not anew:
            return self.rewrites(pairs, anew=True)
        if not all(pair.name in results and tensors.is_dense(results[pair.name]) for pair in pairs):
            raise CannotCompare("not_rebuilt")
        refs = {pair.name: twin.recorder.ref(results[pair.name]) for pair in pairs}
        return Rewrites(self.recorded.tape, twin.tape, refs)

    def _finished(self, twin: CompiledTwin) -> Named:
        """Nothing, if it fails. What it was to show then stays in doubt, or is listed as not checked."""
        twin.call(self.compiled_function)
        if twin.error is not None:
            return {}
        observe([self.eager, twin])
        named = self.finish(twin).items()
        return {path: part for name, each in named for path, part in subclasses.innermost(each, name).items()}


def _reproduces(results: Named, pairs: list[Pair]) -> bool:
    """Otherwise the intermediates are those of another computation."""
    for pair in pairs:
        if pair.name not in results or not same_bits(results[pair.name], pair.compiled):
            return False
        release_pages()
    return True
