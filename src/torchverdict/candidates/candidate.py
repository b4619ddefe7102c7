"""One interface for whatever compiled the code. Other modules ask a candidate what it can do, never what it is."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe

_STAGES = {Level.DYNAMO: "dynamo", Level.AOT: "aot_autograd", Level.DECOMPOSED: "decomposition"}


@dataclass(frozen=True)
class Candidate:
    """A backend of which nothing is known but its name."""

    name: str
    # Where a build can be stopped after Dynamo, in order.
    stops: tuple[Level, ...] = ()
    is_pytorchs: bool = False
    # It generates kernels, which can be tapped, and exchanged for eager mode's.
    has_kernels: ClassVar[bool] = False
    # Under this, a trial on a CPU is quicker to build, and most bugs still show.
    quick: ClassVar[Recipe] = Recipe()

    def stage_at(self, level: Level) -> str | None:
        """The `stage` of a fault that first shows at this level. None inside a backend that cannot be looked into."""
        return _STAGES.get(level)

    def draws_like_eager(self, options: dict[str, Any]) -> bool:
        return True

    def option_for(self, setting: str) -> str | None:
        """The key by which `torch.compile` takes this setting among its `options`, if it does."""
        return None

    def options_keyword(self, settings: dict[str, str]) -> str:
        """As source, from the full names of settings that it takes, and their values as source."""
        entries = ", ".join(f'"{self.option_for(name)}": {value}' for name, value in settings.items())
        return f"options={{{entries}}}"

    @property
    def keywords(self) -> list[str]:
        """What `torch.compile` needs to pick it, as source."""
        return [f'backend="{self.name}"']


class Inductor(Candidate):
    has_kernels = True
    # Vectorising an awkward kernel can take ten seconds.
    quick = Recipe(settings=((f"{INDUCTOR}cpp.simdlen", 1),))

    def stage_at(self, level: Level) -> str | None:
        return super().stage_at(level) or self.name

    def draws_like_eager(self, options: dict[str, Any]) -> bool:
        return bool(options.get("fallback_random"))

    def option_for(self, setting: str) -> str | None:
        return setting.removeprefix(INDUCTOR) if setting.startswith(INDUCTOR) else None

    @property
    def keywords(self) -> list[str]:
        return []


DEFAULT = Inductor("inductor", (Level.AOT, Level.DECOMPOSED, Level.PASSES), is_pytorchs=True)


def candidate_named(name: str) -> Candidate:
    if name == DEFAULT.name:
        return DEFAULT
    if name.startswith("aot_eager"):
        return Candidate(name, (Level.AOT, Level.DECOMPOSED) if "decomp" in name else (Level.AOT,), is_pytorchs=True)
    return Candidate(name, is_pytorchs=name.startswith(("eager", "cudagraphs")))
