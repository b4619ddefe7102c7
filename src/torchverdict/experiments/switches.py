"""The settings that can bear on a result, and when each is worth an experiment."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from torchverdict import sentences
from torchverdict.candidates.recipes import AOT, INDUCTOR, Level, Recipe
from torchverdict.compat.compiler import inductor
from torchverdict.compat.runtime import settings
from torchverdict.operators.rule import Kind, Rule
from torchverdict.operators.table import rule_named
from torchverdict.results import Effect, Experiment

DEFAULT_MODE = "the default mode instead of max-autotune"
_MISSING = object()
_AUTOTUNING = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning")


@dataclass(frozen=True, eq=False)
class Switch:
    """A change to how a call is built, which an experiment can try."""

    label: str
    recipe: Recipe
    # Describes the compiler behaviour that this switch turns off.
    doing: str = ""
    # The stage at which it acts.
    level: Level = Level.KERNELS
    # Tells which operators it can affect. None means any operator.
    affects: Callable[[Rule], bool] | None = None
    device: str | None = None
    # It can change the last bits of a correct result, and so gets an experiment of its own.
    rounds: bool = False
    # People often blame it, so it is tested even for a harmless difference.
    often_blamed: bool = False
    # Where it applies at all, it accounts for most of a harmless difference.
    is_likely: bool = False
    # It turns off much more than one thing.
    broad: bool = False

    def experiment(self, result: Experiment) -> Experiment:
        stop = self.recipe.level.term if self.recipe.level < Level.KERNELS else None
        return replace(result, change=self.label, stopped_after=stop)

    def affects_any(self, ops: list[str]) -> bool:
        return self.affects is not None and any(self.affects(rule_named(op)) for op in ops)

    @property
    def assignments(self) -> dict[str, str]:
        return {name: repr(value) for name, value in self.recipe.settings}


def setting(name: str, value: Any, doing: str = "", **traits: Any) -> Switch:
    full = name if name.startswith("torch.") else INDUCTOR + name
    return Switch(f"{full.removeprefix(INDUCTOR)}={value!r}", Recipe(settings=((full, value),)), doing, **traits)


LAYOUT = setting(
    "layout_optimization",
    False,
    "Inductor changes the layout of convolutions to channels-last, for which the library has other algorithms",
    affects=lambda rule: rule.kind is Kind.CONVOLUTION,
    rounds=True,
)
CASTS = setting(
    "emulate_precision_casts",
    True,
    "fused kernels keep 16-bit values in float32 from one operator to the next, where eager mode rounds each",
    rounds=True,
    is_likely=True,
)
RANDOM = setting("fallback_random", True, "Inductor draws from a random number generator of its own")

_PASSES: dict[str, Any] = {"level": Level.PASSES}
_GPU_MATHS: dict[str, Any] = {"device": "cuda", "rounds": True}
_SWITCHES = (
    setting(f"{AOT}cse", False, "AOTAutograd merges repeated expressions", level=Level.AOT),
    setting(
        f"{AOT}view_replay_for_aliased_outputs", False, "AOTAutograd rebuilds outputs that are views", level=Level.AOT
    ),
    setting(
        f"{AOT}backward_pass_autocast",
        "off",
        "the compiled backward pass runs under the autocast setting of the forward call",
        level=Level.AOT,
    ),
    setting(f"{AOT}donated_buffer", False, "the backward pass overwrites the tensors that were saved for it"),
    setting("pattern_matcher", False, "Inductor replaces patterns of operators by fused ones", rounds=True, **_PASSES),
    setting("joint_graph_constant_folding", False, "Inductor folds constants", **_PASSES),
    setting("batch_fusion", False, "Inductor batches parallel linear layers into one", often_blamed=True, **_PASSES),
    setting("split_cat_fx_passes", False, "Inductor rewrites splits and concatenations", **_PASSES),
    setting("use_joint_graph_passes", False, "Inductor's joint graph passes run", broad=True, **_PASSES),
    setting("use_post_grad_passes", False, "Inductor's post-grad passes run", broad=True, **_PASSES),
    LAYOUT,
    CASTS,
    setting(
        "numerics",
        "strict",
        "kernels round and add up in other ways than eager mode's",
        rounds=True,
        is_likely=True,
        broad=True,
    ),
    setting("eager_numerics.division_rounding", True, "Triton's division is not correctly rounded", **_GPU_MATHS),
    setting("eager_numerics.disable_ftz", True, "Triton's functions flush denormal numbers to zero", **_GPU_MATHS),
    setting("eager_numerics.use_pytorch_libdevice", True, "Triton has a maths library of its own", **_GPU_MATHS),
    setting("epilogue_fusion", False, "Inductor fuses operators into the end of a matmul", often_blamed=True),
    setting("inplace_padding", False, "Inductor pads a buffer in place", affects=lambda rule: rule.pads),
    setting("comprehensive_padding", False, "Inductor pads strides for alignment"),
    setting(
        "shape_padding",
        False,
        "Inductor pads the operands of matmuls",
        affects=lambda rule: rule.kind is Kind.MATMUL,
        device="cuda",
    ),
    setting("inplace_buffers", False, "kernels write over their inputs"),
    setting("allow_buffer_reuse", False, "freed buffers are reused"),
    setting("constant_and_index_propagation", False, "Inductor simplifies constants and indices inside kernels"),
    setting("max_fusion_size", 1, "loops are fused with each other", broad=True),
    setting("split_reductions", False, "long reductions are split", device="cuda", rounds=True),
    setting("triton.persistent_reductions", False, "short reductions stay in registers", device="cuda", rounds=True),
    setting("cpp.enable_tiling_heuristics", False, "C++ loops are tiled", device="cpu"),
    setting("cpp.enable_loop_tail_vec", False, "the tails of C++ loops are vectorised", device="cpu"),
    setting("cpp.simdlen", 1, "loops are vectorised", device="cpu", rounds=True, broad=True),
)


def that_bear_on(graph: inductor.Graph, ops: list[str], device: str, has_narrow: bool) -> list[Switch]:
    """Return the switches worth trying: those that undo the user's settings, then known ones that apply here."""
    known = [
        switch
        for switch in _SWITCHES
        if switch.device in (None, device)
        and (switch.affects is None or switch.affects_any(ops))
        and (switch is not CASTS or has_narrow)
        and graph.candidate.stage_at(switch.level) is not None
        and _would_change(switch, graph)
    ]
    return [*_undoing_user_settings(graph), *known]


def _would_change(switch: Switch, graph: inductor.Graph) -> bool:
    ((name, value),) = switch.recipe.settings
    now = graph.settings.get(name.removeprefix(INDUCTOR), settings.read(name, _MISSING))
    return now is not _MISSING and now != value


def _undoing_user_settings(graph: inductor.Graph) -> Iterator[Switch]:
    changed = {INDUCTOR + name: value for name, value in graph.settings.items()} | settings.changed_in(AOT)
    tuning = [INDUCTOR + name for name in _AUTOTUNING if changed.pop(INDUCTOR + name, None)]
    if tuning:
        recipe = Recipe(settings=tuple((name, False) for name in tuning))
        yield Switch(DEFAULT_MODE, recipe, "max-autotune picks other kernels", rounds=True, is_likely=True)
    for name, value in changed.items():
        default = settings.default_of(name)
        # Settings that make the two sides more alike are not suspects.
        if value != default and not any(
            part in name for part in ("cache", "fallback_random", "emulate", "numerics", "debug")
        ):
            level = Level.AOT if name.startswith(AOT) else Level.PASSES
            yield setting(name, default, f"the program sets {name} = {value!r}", level=level, rounds=True)


def stopping_after(level: Level) -> Switch:
    return Switch(f"stopping after {sentences.TERMS[level.term]}", Recipe(level), level=level)


def leaving_out(fired: str) -> Switch:
    return Switch(
        f"without the {fired}", Recipe(skipped=frozenset({fired})), f"Inductor applies its {fired}", Level.PASSES
    )


def falling_back(op: str) -> Switch:
    return Switch(f"eager mode's kernel for {op}", Recipe(fallbacks=frozenset({op})))


def together(switches: Iterable[Switch]) -> Recipe:
    return reduce(Recipe.__or__, (switch.recipe for switch in switches), Recipe())


def sift(
    groups: list[list[Switch]], attempt: Callable[[list[Recipe]], Iterable[Experiment]]
) -> dict[Switch, Experiment]:
    """Return an experiment for each switch, by bisecting the groups. One trial rules out a group that has no effect."""
    order = [switch for group in groups for switch in group]
    found: dict[Switch, Experiment] = {}
    while groups := [group for group in groups if group]:
        results, remaining = attempt([together(group) for group in groups]), []
        for group, result in zip(groups, results, strict=True):
            if len(group) == 1 or result.effect is Effect.NONE:
                found |= {switch: switch.experiment(result) for switch in group}
            else:
                remaining += [group[: len(group) // 2], group[len(group) // 2 :]]
        groups = remaining
    return {switch: found[switch] for switch in order}
