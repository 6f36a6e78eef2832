"""Choose the old slot that each new one takes, and note what would be lost."""

import collections
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from optx.base import trees
from optx.migration import optax_states
from optx.migration.declaring import UNCLEAR
from optx.migration.losses import Losses
from optx.migration.parts import UNKNOWN_PART, WINDOW, LeafSlot, Part, can_grow, holders


class Matcher:
    """The slots of two states, for parameters of these `paths`. The rest is as in `migrate`."""

    def __init__(
        self,
        olds: list[Part],
        news: list[Part],
        paths: Collection[str],
        trust: tuple[str, ...],
        losses: Losses,
    ) -> None:
        self.olds, self.news, self.paths, self.trust, self.losses = olds, news, paths, trust, losses
        for new in (part for part in news if not part.native):
            for old in olds:
                for path in old.leaves.keys() & new.leaves.keys():
                    optax_states.offer_squares(old.leaves[path], new.leaves[path])
        self.held, self.wanted = holders(olds), holders(news)
        self.open = {part for part in olds if part.is_open}
        slots = (name for side in (self.held, self.wanted) for own in side.values() for name in own)
        fields = (name for part in olds + news for name in _fields(part))
        names = {WINDOW, *slots, *fields}
        if unknown := set(trust) - names:
            raise ValueError(f"trust has {min(unknown)!r}, but the slots are {sorted(names)}.")
        known = list(dict.fromkeys([*paths, *self.held]))
        # A leaf may be called as a slot is. Unless tx drops that slot, the leaf is the lesser loss.
        kept = {name for own in self.wanted.values() for name in own} - {WINDOW}
        losses.resolve(known, names - kept.intersection(known))
        self.fresh_slots, self.fresh_leaves = losses.slots, losses.leaves

    def match(self) -> None:
        """Fill in the `sources` of each new part."""
        for path in self.wanted:
            offers: dict[Part, dict[str, Part]] = collections.defaultdict(dict)
            for name in self.wanted[path].keys() & self.held.get(path, {}).keys():
                # A window holds gradients, which stay good when a leaf's optimizer restarts.
                if name not in self.fresh_slots and (
                    name == WINDOW or path not in self.fresh_leaves
                ):
                    for old, new in self._paired(path, name):
                        offers[new][name] = old
            for new, offered in offers.items():
                take = self._fills_window if new.kind == WINDOW else self._fills
                if take(new, path, offered):
                    new.sources[path] = offered
            self._note_restart(path, offers)
        self._note_dropped()
        self._note_windows()
        self._note_unknown_parts()

    def _paired(self, path: str, name: str) -> Iterator[tuple[Part, Part]]:
        """Parts with the same slots pair off in order, and then a last one on each side."""
        olds, news = list(self.held[path][name]), list(self.wanted[path][name])
        for slots in dict.fromkeys(frozenset(part.leaves[path]) for part in olds):
            alike = [[x for x in side if x.leaves[path].keys() == slots] for side in (olds, news)]
            if len(alike[0]) == len(alike[1]):
                for old, new in zip(*alike, strict=True):
                    olds.remove(old)
                    news.remove(new)
                    yield old, new
        if len(olds) == len(news) == 1:
            yield olds[0], news[0]
        elif olds and news and (name != WINDOW or self.open.intersection(olds)):
            raise ValueError(
                f"The slot {name!r} at {trees.show(path)} is in {len(olds)} of the old state's "
                f"parts and {len(news)} of the new one's, so which goes where is unclear. Pass "
                f"only the part of the old state that applies, or afresh={name!r} to drop it."
            )

    def _fills(self, new: Part, path: str, offered: Mapping[str, Part]) -> bool:
        """Whether the `offered` slots make a sound state for one leaf of `new`."""
        slots = new.leaves[path]
        # A first moment beside an empty second one, say, would make an outsized step.
        if missing := sorted(
            k for k, x in slots.items() if k not in offered and not x.declared.joins
        ):
            if self.fresh_slots.isdisjoint(missing):
                self.losses.add(f"Leaves would restart for lack of {', '.join(missing)}", path)
            return False
        problems = (self._problem(new, path, name, offered) for name in sorted(offered))
        if problem := next(filter(None, problems), None):
            self.losses.add(f"Leaves would restart, since {problem}", path)
        return problem is None

    def _problem(self, new: Part, path: str, name: str, offered: Mapping[str, Part]) -> str | None:
        """Why one slot can't carry over, if it can't."""
        old, slot = offered[name].leaves[path][name], new.leaves[path][name]
        if not _fits(old.shape, slot.shape):
            return f"the shape of {name} has changed, other than by growing along one axis"
        if slot.declared.shape and old.shape != slot.shape and not can_grow(slot.view):
            return f"the shape of {name} has changed, in a leaf that is cut along several axes"
        if name in self.trust:
            return None
        bases = [x for x in old.declared.relative_to if x in self.held[path]]
        had, wanted = _meaning(old, bases), _meaning(slot, offered)
        if had != wanted:
            stock = (x for part in self.news if not part.native for x in part.leaves.get(path, ()))
            return _changed(name, had, wanted, {name, *self.trust, *stock})
        if lost := [basis for basis in bases if basis not in offered]:
            return f"{name} can't go on without {', '.join(lost)}"
        if slot.declared.shape and slot.shape and old.view != slot.view:
            return (
                "they are cut into other matrices or layers (give tx the old matrices= or stacked=)"
            )
        corrections = {old.declared.debiased_by, slot.declared.debiased_by}
        if None in corrections and any(corrections) and not slot.declared.joins:
            return (
                f"one rule corrects the bias of {name}, and the other doesn't say whether it does "
                f"(give its Slot debiased_by, or copy it as it is with trust={[*self.trust, name]})"
            )
        return None

    def _fills_window(self, new: Part, path: str, offered: Mapping[str, Part]) -> bool:
        old = offered[WINDOW]
        if old not in self.open:  # Its sums are spent, and move only to keep a state as it was.
            shapes = {part.leaves[path][WINDOW].shape for part in (old, new)}
            return old.native and new.native and len(shapes) == 1
        if problem := self._problem(new, path, WINDOW, offered):
            self.losses.add(f"An open window can't go on, since {problem}", path, afresh=WINDOW)
        return problem is None

    def _note_restart(self, path: str, offers: Collection[Part]) -> None:
        """Note a leaf whose old and new optimizers have slots, but none in common."""
        had, wanted = (_own_slots(side, path) for side in (self.held, self.wanted))
        shares = any(not part.auxiliary for part in offers)
        if had and wanted and not shares and self.fresh_slots.isdisjoint(had + wanted):
            self.losses.add(f"Leaves would restart for lack of {', '.join(wanted)}", path)

    def _note_dropped(self) -> None:
        for path in (path for path in self.held if path not in self.fresh_leaves):
            if path not in self.paths:
                loss = "Old leaves match nothing in params (migrate follows moves with renamed=)"
                self.losses.add(loss, path)
                continue
            for old in (x for x in self.olds if path in x.leaves and x.traits.evaluate):
                wanted = self.wanted.get(path, {})
                dropped = sorted(name for name in old.leaves[path] if name not in wanted)
                if dropped and self.fresh_slots.isdisjoint(dropped):
                    loss = "The weight average that eval_params gives has no place in tx"
                    is_kept = any(dropped[0] in own for own in self.wanted.values())
                    self.losses.add(loss, path, afresh=None if is_kept else dropped[0])

    def _note_windows(self) -> None:
        trained = {path for new in self.news for path in (*new.leaves, *new.counts)}
        thawed = _stepped(self.news) - _stepped(self.olds)
        for old in (part for part in self.olds if part in self.open):
            heirs = [x for x in self.news if any(y.get(WINDOW) is old for y in x.sources.values())]
            summed = {path for new in self.news if new.kind == WINDOW for path in new.leaves}
            if not (old.leaves.keys() & summed) or (old.leaves.keys() & trained) - summed:
                self.losses.add("An open accumulation window has no place in tx", afresh=WINDOW)
            for new in heirs:
                for path in new.leaves:
                    windows = self.open.intersection(self.held.get(path, {}).get(WINDOW, ()))
                    # Around groups, a window has room for a frozen leaf that had no gradients.
                    sums = (x.leaves[path][WINDOW].lazy() for x in windows)
                    if not windows or (path in thawed and not any(x().any() for x in sums)):
                        loss = "An open window would be a partial mean for leaves that it lacks"
                        self.losses.add(loss, path, afresh=WINDOW)

    def _note_unknown_parts(self) -> None:
        """Note the parts with no counterpart in optx that don't carry over whole."""
        olds, news = ([x for x in side if _fields(x)] for side in (self.olds, self.news))
        kept = [layout(part) for part in news if self.fresh_slots.isdisjoint(_fields(part))]
        for old in olds:
            if layout(old) not in kept and self.fresh_slots.isdisjoint(names := _fields(old)):
                loss = f"tx has no part with the fields {', '.join(names)} of these shapes"
                self.losses.add(loss, afresh=names[0])
        if any(x.sources for x in self.news if not x.auxiliary):
            return
        for new in (part for part in news if layout(part) not in map(layout, olds)):
            for path in self.held if self.fresh_slots.isdisjoint(_fields(new)) else ():
                if _own_slots(self.held, path):
                    loss = f"Leaves would restart for lack of {', '.join(_fields(new))}"
                    self.losses.add(loss, path)

    def declines(self, part: Part) -> bool:
        """Whether `afresh` names a field of a part that optx has no counterpart of."""
        return not self.fresh_slots.isdisjoint(_fields(part))


def layout(part: Part) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """The names and shapes of the arrays of `part` that aren't slots or counts."""
    return tuple(sorted((name, np.shape(x)) for name, x in part.others.items()))


def _fields(part: Part) -> list[str]:
    """The fields of an unknown part that may hold what a run has learned: more than a number."""
    arrays = part.others.items() if part.kind == UNKNOWN_PART else ()
    learned = (name for name, x in arrays if np.ndim(x) and x.dtype.kind in "fcV")
    return sorted({name.partition("/")[0] or "root" for name in learned})


def _stepped(parts: list[Part]) -> set[str]:
    return {path for x in parts if not x.auxiliary for path in (*x.leaves, *x.counts)}


def _own_slots(side: Mapping[str, Mapping[str, list[Part]]], path: str) -> list[str]:
    slots = side.get(path, {})
    return sorted(name for name in slots if not all(part.auxiliary for part in slots[name]))


def _fits(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether `new` is `old`, with at most one axis longer."""
    changes = [before < after for before, after in zip(old, new, strict=False) if before != after]
    return len(old) == len(new) and changes in ([], [True])


def _meaning(slot: LeafSlot, others: Collection[str]) -> str | None:
    bases = slot.declared.relative_to
    return None if bases and not set(bases).intersection(others) else slot.declared.meaning


def _changed(name: str, had: str | None, wanted: str | None, trust: set[str]) -> str:
    if had == UNCLEAR:
        return f"the meaning of {name} is {had}"
    before, after = (repr(x) if x else "the usual one" for x in (had, wanted))
    remedy = f"pass trust={sorted(trust)} if you know that the two are the same"
    if had and had.startswith(optax_states.STOCK):
        remedy = "write previous in optx's names"
    return f"the meaning of {name} is {before} in previous and {after} in tx ({remedy})"
