"""Dynamo ignores `functools.lru_cache`, and works each result out again. That is right only for a pure function."""

from typing import Any

from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.compare import compare_values
from torchverdict.checking.comparison.observe import Observation
from torchverdict.checking.runs.twins import Twin
from torchverdict.checking.state.caches import CachedCall, Caches
from torchverdict.reasons import Fault
from torchverdict.tape.recorder import Recorder
from torchverdict.verdict import Evidence


def judge_ignored_caches(call: CheckedCall) -> list[Evidence]:
    """Return a fault for each cached function that is not pure and whose cache Dynamo ignored.

    If all are pure, the twins run again without the caches too, so that the tape shows how the cached tensors were
    rounded. Raises CannotRepeat.
    """
    twin = call.eager.plain
    ignored = [each for each in twin.copy.cached_calls if id(each.function) not in call.real.used_caches]
    if twin.error or not call.snapshot.graphs:
        return []
    impure = [each for each in ignored if not _gives_the_same_again(twin, each)]
    if not impure and len(ignored) == len(twin.copy.cached_calls) and any(each.was_known for each in ignored):
        call.run_eager_again(caches=Caches.EMPTY)
    # What the program's cache held already is compared like any other state.
    names = dict.fromkeys(each.function.__name__ for each in impure if not each.was_known)
    return [Evidence(name, [Fault.IGNORED_CACHE()]) for name in names]


def _gives_the_same_again(twin: Twin, cached: CachedCall) -> bool:
    """Tell whether running the function again gives the cached result, which the call may also have modified."""
    contents = dict(twin.copy.contents)
    with twin.again():
        results: list[Any] = [cached.result, cached.function.__wrapped__(*cached.args, **cached.kwargs)]
        kept, anew = (Observation.by_contents(twin, each) for each in results)
    twin.copy.contents = contents
    comparison = compare_values(kept, kept, anew, Recorder())
    return not (comparison.divergences or any(pair.differs for pair in comparison.pairs))
