"""Describe optx's or Optax's state as portable parts. Parts are known by their fields' names."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from optx.arrays.numerics import is_inexact
from optx.base import trees
from optx.base.traits import traits_of
from optx.migration import format1, nested, rule_states
from optx.migration.context import Context, Model
from optx.migration.nested import fields
from optx.migration.portable import SUMS, Held, Part, host
from optx.storage.formats import Stored
from optx.wrappers.buffers import Entry

# Other parts, by a field that only they have: their kind, and optx's names for Optax's fields.
_KINDS: dict[str, tuple[str, dict[str, str]]] = {
    "log_norm": ("skip_spikes", {}),
    "skipped": ("skip_nonfinite", {}),
    "total_notfinite": (
        "skip_nonfinite",
        {"total_notfinite": "skipped", "notfinite_count": "skipped_in_a_row"},
    ),
    "grad_norm": ("last norms", {}),
    "norms": ("last norms", {}),
}
_WRAPPED = {"inner", "inner_state", "inner_opt_state", "fast_state", "base_optimizer_state"}
_BUFFERS = ("packed/", "buffers/")


def read(state: Any, model: Model) -> list[Part]:
    """The parts of `state`, in the order that a gradient meets them."""
    floats = [path for path, leaf in model.params.items() if is_inexact(leaf)]
    return list(_parts(trees.unboxed(state), Context(model, [floats])))


def _parts(node: Any, at: Context) -> Iterator[Part]:
    inside = {k: nested.unboxed(x) if k != "inner" else x for k, x in fields(node).items()}
    if nested.is_empty(node):
        return
    if inside and all(map(str.isdecimal, inside)):
        last = max(map(int, inside))
        for index in sorted(map(int, inside)):
            yield from _parts(inside[str(index)], at._replace(ends_chain=index == last > 0))
        return
    names = " ".join(sorted(inside.keys() - {"count", "ns_coeffs"}))
    if "leaf_counts" in inside:
        yield rule_states.own_rule(node, inside, at)
    elif names in rule_states.OPTAX_RULES:
        yield rule_states.optax_rule(node, names, at)
    elif "micro_step" in inside or "mini_step" in inside:
        yield from _window(fields(node), at)
    elif {"z", "max_lr"} <= inside.keys():
        yield rule_states.schedule_free(node, inside, at)
        yield from _parts(inside.get("base_optimizer_state"), at)
    elif "inner_states" in inside:
        yield from _groups(fields(node)["inner_states"], at, by_pattern=False)
    elif inside.keys() - {"whole", "layout", "manifest"} == {"count", "inner"}:
        is_pack = names != "inner" or format1.is_bare_pack(node, inside["inner"])
        yield at.part("pack" if is_pack else "groups", steps=[inside["count"]])
        yield from _pack(inside, at) if is_pack else _groups(inside["inner"], at, by_pattern=True)
    else:
        yield from _other(node, inside, at)


def _window(inside: dict[str, Any], at: Context) -> Iterator[Part]:
    native = "micro_step" in inside
    names = ("micro_step", "weight", "count") if native else ("mini_step", None, "gradient_step")
    calls, weight, count = (nested.unboxed(inside.get(name or "")) for name in names)
    sums = at.arrays(inside.get("sums" if native else "acc_grads"))
    at = at._replace(windows=at.windows + 1)  # Its count is of real steps, as those inside are.
    yield at.part(
        "window",
        native=native,
        leaves={path: {SUMS: Held(Stored(x, {}), x.shape, None)} for path, x in sums.items()},
        steps=[] if count is None else [count],
        others={"calls": calls} | ({"weight": weight} if native else {}),
    )
    yield from _parts(inside.get("inner" if native else "inner_opt_state"), at)


def _groups(node: Any, at: Context, by_pattern: bool) -> Iterator[Part]:
    groups = fields(node)
    for name in sorted(groups):
        scopes = at.scopes
        if by_pattern:
            members = format1.group_members(name, groups, list(at.model.params))
            scopes = [
                [x for x in scope if x in own] for own in map(set, members) for scope in scopes
            ]
        yield from _parts(groups[name], at._replace(place=(*at.place, name), scopes=scopes))


def _pack(inside: dict[str, Any], at: Context) -> Iterator[Part]:
    keys, manifest = list(fields(inside.get("layout"))), inside.get("manifest", ())
    is_format1 = nested.is_empty(manifest)
    if not is_format1 and not keys and np.size(manifest) > 1:  # NNX saves only arrays.
        keys = bytes(host(manifest)).decode().splitlines()
    for part in _parts(inside["inner"], at._replace(in_pack=True)):
        if not part.leaves:
            yield part
        elif is_format1:
            model = at.model
            shapes = {key: next(iter(held.values())).shape for key, held in part.leaves.items()}
            scopes = at.scopes + [[x for x in own if x in model.trained] for own in at.scopes]
            yield _unpacked(part, *format1.unpacked(shapes, model.params, scopes, model.packed))
        else:
            whole = {key: key.removeprefix("whole").removeprefix("/") for key in part.leaves}
            yield _unpacked(part, [Entry.parse(key) for key in keys], whole)


def _unpacked(part: Part, entries: list[Entry], whole: dict[str, str]) -> Part:
    """`part` by the parameters' paths, in place of those of pack's buffers."""
    leaves, homes = {}, {}
    for key, slots in part.leaves.items():
        if not key.startswith(_BUFFERS):
            leaves[whole[key]], homes[whole[key]] = slots, key
            continue
        for entry in (x for x in entries if str(x.buffer) == key.partition("/")[2]):
            cut = {"shape": entry.shape, "offset": entry.offset}
            leaves[entry.path] = {  # A slot that is one number serves all the buffer's leaves.
                name: dataclasses.replace(held, **cut) if held.shape else held  # type: ignore[arg-type]
                for name, held in slots.items()
            }
            homes[entry.path] = key
    counts = {path: part.counts[key] for path, key in homes.items() if key in part.counts}
    return dataclasses.replace(part, leaves=leaves, counts=counts)


def _other(node: Any, inside: dict[str, Any], at: Context) -> Iterator[Part]:
    declared = _WRAPPED.union(traits_of(node).inner or ())
    wrapped = [k for k, x in inside.items() if k in declared or k == "opt_state" or _has_rule(x)]
    own = nested.arrays({k: x for k, x in inside.items() if k not in wrapped} if inside else node)
    if "hyperparams" in inside:
        steps = [own.pop(key) for key in list(own) if key.rpartition("/")[2] == "count"]
        scheduled = {f"hyperparams/{name}" for name in fields(inside.get("hyperparams_states"))}
        yield at.part(
            "hyperparameters", steps=steps, others={k: own[k] for k in own.keys() - scheduled}
        )
    elif own.keys() in ({"count"}, {"count", "last_rate"}):
        yield at.part("schedule", steps=[own.pop("count")], others=own)
    elif own and not (own.keys() == {"step"} and wrapped == ["opt_state"]):  # nnx.Optimizer's own.
        present = ", ".join(sorted({path.partition("/")[0] for path in own}))
        kinds = (known for field, known in _KINDS.items() if field in inside)
        kind, names = next(kinds, (f"a part with {present or 'one array'}", {}))
        own.pop("last_finite", None)
        yield at.part(kind, others={names.get(path, path): x for path, x in own.items()})
    for name in sorted(wrapped):
        yield from _parts(inside[name], at)


def _has_rule(node: Any) -> bool:
    inside = fields(node)
    return "leaf_counts" in inside or any(map(_has_rule, inside.values()))
