"""Turns reasons into the text of a report. Nothing that checks or judges imports this, or reads what it writes."""

import os
import string
from collections.abc import Iterable
from typing import Any

from torchverdict.reasons import Cause, Caveat, Code, Detail, Gap, Misdeclared, Reason, Refusal

_CODES = {member.code: member for kind in Code.__subclasses__() for member in kind}
_FRAMES = {
    Caveat: "differs, but {}",
    Refusal: "could not be checked: {}",
    Gap: "differs, and there is no float64 reference to judge it by: {}",
    Misdeclared: "This is yours to fix, not PyTorch's: the custom operator {}.",
}
_FITS = {
    "whole": "in scale",
    "shift": "as a shift",
    "slice": "at index {index} of dimension {dim}",
    "range": "for exact values from {low:.3g} to {high:.3g}",
    "number": "in the way that another constant than the reference's {number:.6g} would move it",
}
# Facts that are codes themselves.
TERMS = {
    "ties": "equal values may be ranked in any order",
    "duplicates": "several values are written to one index, and any of them may win",
    "signs": "eigenvectors, singular vectors and QR factors are defined only up to sign",
    "unwritten": "it holds memory that was allocated and never written",
    "close_call": "a comparison, rounding or ranking was too close to call",
    "conditioning": "an ill-conditioned step amplifies rounding",
    "not_rebuilt": "it cannot be run again without its kernels",
    "sharded": "compiled code that FSDP shards cannot be run again on copies",
    "no_eager_form": "the compiler has replaced operators by one that eager mode does not have",
    "has_effect": "the call writes or sends something, and so its graphs could only be compared one by one",
    "other_branch": "it took another Python branch than eager mode",
    "other_draws": "eager mode could not be given its random numbers",
    "no_taps": "this release of torch has moved what torchverdict needs for that",
    "judge_failed": "torchverdict failed while they ran",
    "no_memory": "there was no memory for that",
    "unseen": "another backend than Inductor runs it, with kernels that cannot be looked into",
    "opaque": "it uses constants that the compiler worked out beforehand",
    "unrecorded": "some of its values come from outside the operators that could be recorded",
    "not_replayed": "running it again in float64 failed",
    "not_widened": "it has steps that cannot be made in float64",
    "no_room": "the device has no room for it in float64",
    "left_narrow": "some of its constants or operators exist only in 16 bits, which blurs the comparison",
    "branches": "rounding can change a Python branch or a shape",
    "unlike_real": "run without its kernels, it does not give the real result",
    "sensitive": "the two differ where float32 rounding is amplified too",
    "not_tapped": "they ran out of reach, as in a CUDA graph, and cannot be run again on copies of their tensors",
    "other_bits": "they ran out of reach, as in a CUDA graph, and give other bits when they are run again",
    "taps": "kernels cannot be checked one by one, so 16-bit or strongly amplified differences are inconclusive",
    "named_passes": "analyze cannot name a graph pass or a pattern",
    "lowering": "analyze cannot tell a pass from a kernel, or try eager mode's kernel for one operator",
    "packages": "AOTInductor packages are not seen",
    "leap": "values far larger than any checked call",
    "not_finite": "a new NaN or infinity",
    "from_inputs": ". Its inputs were not finite either",
    "dynamo": "Dynamo",
    "aot": "AOTAutograd",
    "decomposed": "the decompositions",
    "passes": "Inductor's graph passes",
    "kernels": "the generated kernels",
    "backend": "the backend",
    "in_aot": "AOTAutograd traces some operators into other ones than eager mode runs",
    "in_decomposed": "operators are decomposed into simpler ones, which round at other points",
    "in_passes": "Inductor's graph passes replace operators by equivalent ones, which round at other points",
    "in_kernels": "the backend rounds at other points than eager mode",
    "in_fusion": "fused 16-bit operators round at other points than eager mode's separate ones",
    "in_sums": "the compiled code adds the same terms in another order",
    "in_formulas": "the compiled code evaluates the same formula with other roundings",
    "in_both": "the compiled code adds the same terms in another order, or evaluates a formula with other roundings",
}


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        match conversion:
            case "t":  # a term, or several
                return "; ".join(TERMS.get(each, each) for each in ([value] if isinstance(value, str) else value))
            case "l":  # a list
                return " and ".join(filter(None, (", ".join(value[:-1]), *value[-1:])))
            case "w":  # when it happens, if that is known
                return f", when {value}" if value else ""
            case "p":  # a place, if it is known
                return f" at {os.path.basename(value['file'])}:{value['line']}" if value else ""
            case "e":  # where a kernel ends, if that is known
                return f" (ending{self.convert_field(value, 'p')})" if value else ""
            case "f":  # the elements or the pattern that an error was fitted to
                return _FITS[value["kind"]].format(**value)
            case "x":  # an excess, if it is small enough to mean something
                return f", by up to {float(f'{value:.2g}'):,g} times" if value and value < 1e6 else ""
        return value


def wording(reason: Reason) -> str:
    return _Formatter().format(_CODES[reason.code].value, **{"baseline": "eager mode"} | reason.facts)


def of_stored(reason: Reason) -> str:
    """Empty if it comes from a report that is damaged, or from a later release."""
    try:
        return wording(reason)
    except (LookupError, TypeError, ValueError):
        return ""


def say(*reasons: Reason) -> str:
    """One sentence for each."""
    return " ".join(map(_framed, reasons))


def about_difference(reasons: Iterable[Reason]) -> str:
    """What follows the name of the thing that differs. A caveat replaces the finding that it undoes."""
    first, *others = sorted(reasons, key=lambda reason: not reason.is_a(Caveat))
    return say(first) + "".join(wording(each) for each in others if each.is_a(Detail) and not first.is_a(Caveat))


def placed(sentence: str, facts: dict[str, Any]) -> str:
    """Begins it with the ranks or the processes that it is about, if there are any."""
    if ranks := facts.get("ranks"):
        opening = f"On rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    elif names := facts.get("processes"):
        opening = f"In process {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1)
    else:
        return sentence
    return f"{opening}: {sentence[:1].lower()}{sentence[1:]}"


def _framed(reason: Reason) -> str:
    text = _FRAMES.get(type(_CODES[reason.code]), "{}").format(wording(reason))
    text = text[0].upper() + text[1:] if reason.is_a(Cause.SETTING, Cause.STAGE_ROUNDS) else text
    return placed(text, reason.facts)
