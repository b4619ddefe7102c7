"""Finds, among all that one pass has changed in a graph, the nodes whose change has altered its results."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from torchverdict import policy
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.history import Version
from torchverdict.locating.evaluation import evaluate, in_order, result_names
from torchverdict.locating.float64 import misfits


class Change:
    """Two successive versions of a graph, evaluated node by node on the same inputs."""

    def __init__(self, old: Version, new: Version, inputs: list[Any], size: float) -> None:
        """Evaluate both versions.

        `size` is how far the results have moved. A node counts as moved if it could account for that.
        """
        self._old, self._new, self._share = old.definitions, new.definitions, size * policy.SHARE_OF_ERROR
        self._results = list(zip(result_names(old), result_names(new), strict=True))
        self._before, self._after = (evaluate(each, inputs, with_digests=True) for each in (old, new))
        self._order = {name: position for position, name in enumerate(in_order(new))}

    def faulty_nodes(self) -> list[Node]:
        """List the nodes of the old version that were replaced wrongly, with the one that gave their result first."""
        position = self._worst_result()
        old, new = self._results[position]
        if old is None or new is None:
            return []
        first = self._first_moved_before([new, *self._after.writers[position]])
        if first is None:
            # Its value was right when it was made, so it has been overwritten since, or shares memory.
            names = self._removed_with(old, new) if old != new else self._after_write(position, new)
        else:
            names = self._cause_at(first)
        return [self._old[name].node if name in self._old else self._new[name].node for name in names]

    def _worst_result(self) -> int:
        before, after = self._before, self._after
        shares = misfits(before.results, after.results)
        worst = max(range(len(shares)), key=shares.__getitem__)
        shared = (n for n, first in before.sharing.items() if after.sharing.get(n) != first)
        return worst if shares[worst] > self._share else next(shared, worst)

    def _has_moved(self, old: str, new: str) -> bool:
        before, after = self._before.digests.get(old), self._after.digests.get(new)
        return bool(before and after and before.differs_from(after, self._share))

    def _first_moved_before(self, ends: list[str]) -> str | None:
        """Return the earliest node in both versions whose changed value reaches `ends` through other changed values."""
        waiting, seen = list(ends), set[str]()
        while waiting:
            name = waiting.pop()
            if name not in seen and (name not in self._old or self._has_moved(name, name)):
                seen.add(name)
                waiting += [*self._new[name].sources, *self._after.writers.get(name, ())]
        return min(seen & self._old.keys(), key=self._order.__getitem__, default=None)

    def _cause_at(self, name: str) -> list[str]:
        """List the nodes to blame for one whose value has changed, although no value before it has."""
        old, new = self._old[name], self._new[name]
        if old.text == new.text:
            return self._after_write(name, name)
        if old.target != new.target or len(old.sources) != len(new.sources):
            return [name]
        exchanged = [(a, b) for a, b in zip(old.sources, new.sources, strict=True) if a != b]
        moved = [each for each in exchanged if self._has_moved(*each)] or exchanged
        return (self._removed_with(*moved[0]) if moved else []) or [name]

    def _removed_with(self, old: str, new: str) -> list[str]:
        """List `old`, which `new` replaces, and the nodes that were removed with it. Views come last."""
        if old in self._new:
            # `old` is still there. Unless all its readers now get `new`, it is the reader that was changed.
            readers = (name for name, each in self._new.items() if old in each.sources)
            return [old] if new not in self._old and all(name not in self._old for name in readers) else []
        gone = [old]
        for name in gone:
            gone += [each for each in self._old[name].sources if each not in self._new and each not in gone]
        # Several in a row may be removed, each for its own reason. Removing one that equals its operand is harmless.
        return sorted(gone, key=lambda name: self._equals_an_operand(name) or provenance.is_view(self._old[name].node))

    def _equals_an_operand(self, name: str) -> bool:
        own, sources = self._before.digests.get(name), self._old[name].sources
        return bool(own and any(self._before.digests.get(source) == own for source in sources))

    def _after_write(self, reader: str | int, name: str) -> list[str]:
        """List the nodes to blame when an unchanged node or result reads memory with other contents or aliases."""
        writers = self._before.writers.get(reader, set()) ^ self._after.writers.get(reader, set())
        if changed := self._changed_among(sorted(writers)):
            return changed[:1]
        # Otherwise a copy that prevented aliasing may have been removed.
        behind = [name]
        for each in behind:
            if each in self._old and each in self._changed_among([each]):
                pairs = zip(self._old[each].sources, self._new[each].sources, strict=False)
                return next((self._removed_with(a, b) for a, b in pairs if a != b), []) or [each]
            is_alias = each == name or provenance.aliased_by(self._new[each].node) is not None
            behind += [source for source in self._new[each].sources if is_alias and source not in behind]
        return sorted(writers)[:1]

    def _changed_among(self, names: Iterable[str]) -> list[str]:
        texts = ((name, self._old.get(name), self._new.get(name)) for name in names)
        return [name for name, old, new in texts if not (old and new and old.text == new.text)]
