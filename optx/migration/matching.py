"""Decide which old slot each new one takes."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optx.base import masks, trees
from optx.migration import conversions
from optx.migration.portable import INFINITY_NORM, SUMS, UNKNOWN, Part, host
from optx.migration.report import Report
from optx.migration.writing import Move

# These can join a run at their initial values. A leaf that lacks any other slot starts afresh as a
# whole, since a first moment beside an empty second one, say, would make an outsized step.
_OPTIONAL = {"mu", "trace", "ema", "nu_max"}
_AVERAGES = {"mu", "nu", "nu_max", "variance"}
_OF_WRAPPERS = {SUMS, "residual", "weights"}


class Link(NamedTuple):
    """One slot of one leaf, and the parts that it leaves and enters."""

    path: str
    name: str
    old: Part
    new: Part

    def move(self) -> Move:
        old, new = (part.leaves[self.path][self.name] for part in (self.old, self.new))
        old = conversions.in_convention(self.name, old, self.old, self.new, new)
        return Move(self.name, old, new)


Holders = dict[str, dict[str, list[Part]]]


class Matcher:
    """The slots of two states. `afresh` and `trust` are `migrate`'s arguments."""

    def __init__(
        self,
        olds: list[Part],
        news: list[Part],
        params: Mapping[str, Any],
        report: Report,
        afresh: tuple[str, ...],
        trust: tuple[str, ...],
        decay: float | None,
    ) -> None:
        self.olds, self.news, self.params, self.report = olds, news, params, report
        self.afresh, self.trust = afresh, trust
        self._wanted = _holders(news)
        for old in olds:
            for path in old.leaves.keys() & self._wanted.keys():
                takers = {name: parts[0] for name, parts in self._wanted[path].items()}
                conversions.offer(old, path, takers, params.get(path), decay)
        self._held = _holders(olds)
        self._closed = {x for x in olds if x.kind == "window" and not host(x.others["calls"])}
        self._guessed: dict[Part, str | None] = {}

    def links(self) -> list[Link]:
        """Every slot that carries over. The report hears of the others."""
        refused = self._refused()
        links = []
        for path, wanted in self._wanted.items():
            by_part = collections.defaultdict(list)
            for name in sorted(wanted.keys() & self._held.get(path, {}).keys()):
                if refused.isdisjoint({path, name}):
                    for link in self._paired(path, name):
                        by_part[link.new].append(link)
            links += [link for own in by_part.values() for link in self._fitting(own)]
        for link in links:
            self._check_meaning(link)
        self._report_the_rest(links)
        return links

    def _refused(self) -> set[str]:
        """The names of slots, and the paths, that `afresh` means."""
        names = {name for slots in self._held.values() for name in slots}
        if unknown := set(self.trust) - names:
            raise ValueError(
                f"trust has {min(unknown)!r}, but the old state's slots are {sorted(names)}."
            )
        paths, patterns = list(self.params), [x for x in self.afresh if x not in names]
        chosen = zip(paths, masks.matches("afresh", patterns, paths), strict=True)
        return names.intersection(self.afresh) | {path for path, taken in chosen if taken}

    def _paired(self, path: str, name: str) -> Iterator[Link]:
        """Parts with the same slots pair off in order, and then a last one on each side."""
        olds, news = list(self._held[path][name]), list(self._wanted[path][name])
        for slots in dict.fromkeys(frozenset(part.leaves[path]) for part in olds):
            alike = [[x for x in side if x.leaves[path].keys() == slots] for side in (olds, news)]
            if len(alike[0]) != len(alike[1]):
                continue
            for old, new in zip(*alike, strict=True):
                olds.remove(old)
                news.remove(new)
                yield Link(path, name, old, new)
        if len(olds) == len(news) == 1:
            yield Link(path, name, olds[0], news[0])
        elif news and not self._closed.issuperset(olds):
            raise ValueError(
                f"The slot {name!r} at {trees.show(path)} is in {len(olds)} of the old state's "
                f"parts and {len(news)} of the new one's, so which goes where is unclear. Pass "
                f"only the part of the old state that applies, or afresh={name!r} to drop it."
            )

    def _fitting(self, links: list[Link]) -> list[Link]:
        """The `links` of one leaf into one part, or none if they don't make a sound state."""
        path, _, old, new = links[0]
        slots = new.leaves[path]
        optional = _OPTIONAL if old.counts else _OPTIONAL - {"mu"}  # Its correction needs a count.
        if slots.keys() - {link.name for link in links} - optional:
            return []
        shapes = {x.name: (x.old.leaves[path][x.name].shape, slots[x.name].shape) for x in links}
        if old in self._closed:  # Its sums are spent, and move only to keep a state as it was.
            return links if old.native and new.native and len(set(shapes[SUMS])) == 1 else []
        growth = {name: _growth(*both) for name, both in shapes.items()}
        mirrors = [name for name in shapes if shapes[name][1] == np.shape(self.params.get(path, 0))]
        if name := next((name for name in mirrors if growth[name] is None), None):
            raise ValueError(
                f"The slot {name!r} at {trees.show(path)} had the shape {shapes[name][0]} and now "
                f"has {shapes[name][1]}. A leaf can only grow at the end of one axis; pass "
                f"afresh={path!r} to leave its state behind."
            )
        changes = {change for change in growth.values() if change != ()}
        if None in changes or len(changes) > 1 or (changes and any(not growth[x] for x in mirrors)):
            return []
        for before, after in filter(None, changes):
            self.report.add(f"grew from {before} to {after}; the new rows start afresh", path)
        return links

    def _check_meaning(self, link: Link) -> None:
        path, name, old, new = link
        had, wanted = old.leaves[path][name].meaning, new.leaves[path][name].meaning
        if name in self.trust or had == wanted or (had, wanted) == (None, UNKNOWN):
            return
        if had == UNKNOWN and name == "nu" and old.leaves[path].keys() == {"mu", "nu"}:
            had = self._guess(old)
        if had == UNKNOWN:
            before, after = (x[path].keys() - _OF_WRAPPERS for x in (self._held, self._wanted))
            akin = name in _AVERAGES and before | after <= _AVERAGES | {"trace"}
            if before == after or name in _OF_WRAPPERS | {"mu"} or (akin and wanted is None):
                return
        elif had == wanted:
            return
        raise ValueError(
            f"The slot {name!r} at {trees.show(path)} is {_described(had)} in the old state and "
            f"{_described(wanted)} in the new one. Pass afresh={name!r}, or a pattern of leaves, "
            f"to leave it behind, or trust={name!r} if you know that the two mean the same."
        )

    def _guess(self, old: Part) -> str | None:
        if old not in self._guessed:
            self._guessed[old] = conversions.second_moment_meaning(
                (slots, self._wanted[path]["nu"][0].leaves[path]["nu"].stored.values.array)
                for path, slots in old.leaves.items()
                if "nu" in self._wanted.get(path, ()) and slots.keys() == {"mu", "nu"}
            )
        return self._guessed[old]

    def _report_the_rest(self, links: list[Link]) -> None:
        taken = {(link.path, link.name, part) for link in links for part in (link.old, link.new)}
        for part, path, names in _left_over(self.olds, taken):
            if names != [SUMS]:
                self.report.add(f"dropped {', '.join(names)}", path)
            elif part not in self._closed:
                calls = host(part.others["calls"])
                self.report.add(f"dropped an open accumulation window of {calls} calls", path)
        for _, path, names in _left_over(self.news, taken):
            if names not in ([SUMS], ["residual"]):  # These are exact when empty.
                self.report.add(f"started {', '.join(names)} afresh", path)


def _holders(parts: Iterable[Part]) -> Holders:
    holders: Holders = {}
    for part in parts:
        for path, slots in part.leaves.items():
            for name in slots:
                holders.setdefault(path, {}).setdefault(name, []).append(part)
    return holders


def _left_over(parts: list[Part], taken: Collection[Any]) -> Iterator[tuple[Part, str, list[str]]]:
    for part in parts:
        for path, slots in part.leaves.items():
            if names := sorted(name for name in slots if (path, name, part) not in taken):
                yield part, path, names


def _growth(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...] | None:
    """The two sizes of the one axis that grew, () if none did, or None for any other change."""
    if len(old) != len(new):
        return None
    changes = [(before, after) for before, after in zip(old, new, strict=True) if before != after]
    if not changes:
        return ()
    return changes[0] if len(changes) == 1 and changes[0][0] < changes[0][1] else None


def _described(meaning: str | None) -> str:
    if meaning == UNKNOWN:
        return "of a kind that isn't recorded"
    if meaning == INFINITY_NORM:
        return "of Adamax's kind"
    return "of the usual kind" if meaning is None else f"of the kind {meaning!r}"
