"""One interface for whatever compiled the code. Other modules ask a candidate what it can do, never what it is."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe

_STAGES = {Level.DYNAMO: "dynamo", Level.AOT: "aot_autograd", Level.DECOMPOSED: "decomposition"}


@dataclass(frozen=True)
class Candidate:
    """A backend under test. This base class knows only the backend's name and where its builds can stop."""

    name: str
    # The levels after Dynamo at which a build can be stopped, in order.
    stops: tuple[Level, ...] = ()
    is_pytorchs: bool = False
    # Whether it generates kernels, which can be tapped or replaced by eager mode's.
    has_kernels: ClassVar[bool] = False
    # A recipe under which a trial on a CPU builds faster and most bugs still show.
    quick: ClassVar[Recipe] = Recipe()

    def stage_at(self, level: Level) -> str | None:
        """Return the `stage` of a fault that first shows at this level, or None if that is inside an opaque backend."""
        return _STAGES.get(level)

    def draws_like_eager(self, options: dict[str, Any]) -> bool:
        return True

    def option_for(self, setting: str) -> str | None:
        """Return this setting's key in the `options` of `torch.compile`, or None if it cannot be passed there."""
        return None

    def options_keyword(self, settings: dict[str, str]) -> str:
        """Return the source of an `options=` argument, given full setting names and the source of their values."""
        entries = ", ".join(f'"{self.option_for(name)}": {value}' for name, value in settings.items())
        return f"options={{{entries}}}"

    @property
    def keywords(self) -> list[str]:
        """Return the source of the keyword arguments that make `torch.compile` use this backend."""
        return [f'backend="{self.name}"']


class Inductor(Candidate):
    """The default backend of `torch.compile`, whose passes and kernels can be inspected."""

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
