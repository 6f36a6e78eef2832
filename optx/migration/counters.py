"""Carry over what isn't a slot: steps, the leaves' counts, and the wrappers' statistics."""

import collections
from collections.abc import Hashable
from typing import Any

import numpy as np

from optx.base import trees
from optx.migration.matching import Link
from optx.migration.portable import Count, Part, host
from optx.migration.report import Report

_UNCOUNTED = {"trace", "sum_of_squares", "row_squares", "e_g", "e_x", "residual", "weights"}
_GUARDS = ("skip_nonfinite", "skip_spikes")


def carry(
    olds: list[Part], news: list[Part], links: list[Link], step: int | None, report: Report
) -> None:
    """Fill the counters of `news`. A `step` that is given replaces the old state's."""
    into = collections.defaultdict(list)
    for link in links:
        into[link.new].append(link)
    twins = _twins(olds, news)
    for new in news:
        origins = list(dict.fromkeys(link.old for link in into[new]))
        origins = origins or ([twins[new]] if new in twins else [])
        taken = _step(olds, origins, new) if step is None else step
        counts = _leaf_counts(new, into[new], taken)
        for cell in new.steps:
            cell.set(max([taken, *counts.values()]) if step is None else step)
        for path in [path for path in counts if step is not None and counts[path] > step]:
            counts[path] = taken
            report.add(f"lowered counts to the step, {step}, and bias corrections with them", path)
        _write_counts(new, counts)
        if new.kind == "window":
            _window(new, origins if into[new] else [])
        elif new.kind == "hyperparameters":
            _report_settings(new, origins, report)
        elif not _copy_others(new, origins, taken) and new.kind.startswith("a part"):
            report.add(f"started {new.kind} afresh")
    for old in (part for part in olds if part not in twins.values()):
        has_history = old.kind in _GUARDS and any(host(x).any() for x in old.others.values())
        if has_history or old.kind.startswith("a part"):
            report.add(f"dropped {f'the counters of {old.kind}' if has_history else old.kind}")


def _twins(olds: list[Part], news: list[Part]) -> dict[Part, Part]:
    """For parts with no slots, the old one of the same kind and shapes: best in the same group."""

    def kind(part: Part) -> Hashable:
        by_name = part.kind in ("hyperparameters", "last norms")
        shapes = () if by_name else sorted((k, np.shape(x)) for k, x in part.others.items())
        return part.kind, tuple(shapes)

    twins: dict[Part, Part] = {}
    for key in (lambda x: (kind(x), x.place, frozenset(x.others)), kind):
        free = collections.defaultdict(list)
        for old in (x for x in olds if not x.leaves and x not in twins.values()):
            free[key(old)].append(old)
        for new in (x for x in news if not x.leaves and x not in twins):
            if free[key(new)]:
                twins[new] = free[key(new)].pop(0)
    return twins


def _step(olds: list[Part], origins: list[Part], new: Part) -> int:
    """The step at which the schedules of `new` go on."""
    own = [
        part
        for part in origins
        if part.steps and part.native and (part.kind == "rule" or part.windows == new.windows)
    ]
    places = {part.place for part in origins}
    counting = [part for part in olds if part.steps]
    nearby = own or [part for part in counting if part.place in places] or counting

    def authority(part: Part) -> tuple[int, ...]:
        is_schedule = part.kind in ("schedule", "hyperparameters")
        return part.windows, "last_rate" in part.others, is_schedule, int(host(part.steps[0]))

    return max(map(authority, nearby))[-1] if nearby else 0


def _leaf_counts(new: Part, links: list[Link], step: int) -> dict[str, int]:
    """The count of each leaf that keeps its slots. Where the old rule kept none, it is `step`."""
    found: dict[str, list[int]] = {link.path: [] for link in links if new.counts}
    for link in links:
        if link.path in found and (count := link.old.counts.get(link.path)):
            found[link.path].append(int(host(count.array).ravel()[count.entry or 0]))
    return {path: max(counts, default=step) for path, counts in found.items()}


def _write_counts(new: Part, counts: dict[str, int]) -> None:
    sharers: dict[Count, dict[int, str]] = collections.defaultdict(dict)
    for path, place in new.counts.items():
        sharers[place][counts.get(path, 0)] = path
    vectors: dict[Any, np.ndarray] = {}
    for (cell, index), paths in sharers.items():
        if len(paths) > 1 and not _UNCOUNTED.issuperset(new.leaves[paths[min(paths)]]):
            low, high = (f"{trees.show(paths[n])} has had {n}" for n in (min(paths), max(paths)))
            remedy = "list it in pack's exclude" if new.native else "give it a group of its own"
            raise ValueError(
                f"{low} gradients and {high}, but the new optimizer keeps one count for both, so a "
                f"bias correction would be wrong. For the first, {remedy}."
            )
        vector = vectors.setdefault(cell, np.zeros(cell.shape, np.int64))
        vector[() if index is None else index] = max(paths)
    for cell, vector in vectors.items():
        cell.set(vector)


def _window(new: Part, origins: list[Part]) -> None:
    positions = {
        (int(host(x.others["calls"])), float(host(x.others.get("weight", x.others["calls"]))))
        for x in origins
    }
    if len(positions) > 1:
        raise ValueError(
            "The old state has accumulation windows at different points, and the new one has one "
            "for them all. Migrate where they all end, or pass afresh='window' to drop them."
        )
    for calls, weight in positions:
        for name, cell in new.others.items():
            cell.set(calls if name == "calls" else weight)


def _report_settings(new: Part, origins: list[Part], report: Report) -> None:
    """Injected hyperparameters are those of the new recipe, as any others are."""
    for old in origins:
        for name in sorted(old.others.keys() & new.others.keys()):
            before, after = host(old.others[name]), host(new.others[name].array)
            if not np.array_equal(before, after):
                report.add(f"replaced {name}, which was {before}, by the new recipe's {after}")


def _copy_others(new: Part, origins: list[Part], step: int) -> bool:
    if "leaf_counts" in new.others:
        new.others["leaf_counts"].set(np.full(new.others["leaf_counts"].shape, step))
    for old in origins[:1]:
        for name in (old.others.keys() & new.others.keys()) - {"b1"}:
            if np.shape(old.others[name]) == new.others[name].shape:
                new.others[name].set(old.others[name])
    return bool(origins)
