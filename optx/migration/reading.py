"""Describe optx's or Optax's state as portable parts. Parts are known by their fields' names."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.base import trees
from optx.base.numerics import is_inexact
from optx.base.storage import Stored
from optx.base.traits import traits_of
from optx.migration import format1, nested
from optx.migration.nested import fields
from optx.migration.portable import (
    LARGEST_AXES,
    RATE_INSIDE,
    ROTATED,
    SUMS,
    UNKNOWN,
    Count,
    Held,
    Part,
    decoded,
    host,
)
from optx.wrappers.buffers import Entry

# The slots of Optax's rules, with the types of state in which they mean what optx's do.
_OPTAX_RULES = {
    "mu nu": ("ScaleByAdamState", "ScaleByRStdDevState", "ScaleByRStdDevWithCountState"),
    "mu nu nu_max": ("ScaleByAmsgradState",),
    "mu": ("ScaleByLionState", "MuonState"),
    "nu": ("ScaleByRmsState", "ScaleByRmsWithCountState"),
    "sum_of_squares": ("ScaleByRssState",),
    "e_g e_x": ("ScaleByAdaDeltaState",),
    "trace": ("TraceState",),
    "ema": ("EmaState",),
    "v v_col v_row": ("FactoredState",),
}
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
_BASES = ("left_basis", "right_basis")
_BUFFERS = ("packed/", "buffers/")


class Model(NamedTuple):
    """The parameters, under the paths that the state being read has for them."""

    params: dict[str, Any]
    order: list[str]
    """Paths whose order is that in which the state's parameters were flattened."""
    has_fields: bool
    """Whether a class's fields give that order, so that nothing tells where a removed leaf was."""
    trained: frozenset[str] = frozenset()
    packed: frozenset[str] = frozenset()
    """The leaves that the new recipe trains and packs, with whose help format 1's pack is read."""

    @classmethod
    def of(cls, params: Any, old_path: Callable[[str], str] = str) -> "Model":
        paths, leaves, _ = trees.flatten(params)
        trees.require_distinct(paths)
        keys = (key for path, _ in jax.tree.leaves_with_path(trees.unboxed(params)) for key in path)
        has_fields = any(isinstance(key, jax.tree_util.GetAttrKey) for key in keys)
        old = dict(zip(map(old_path, paths), leaves, strict=True))
        order = list(old) if has_fields else paths  # A dict's order changes with its keys.
        return cls({x: old[x] for x in nested.Order(order).sorted(old)}, order, has_fields)


class Context(NamedTuple):
    """Where in a state a part is."""

    model: Model
    scopes: list[list[str]]
    """The leaves that it may have been given, likeliest first."""
    place: tuple[str, ...] = ()
    windows: int = 0
    in_pack: bool = False
    ends_chain: bool = False

    def part(self, kind: str, **contents: Any) -> Part:
        return Part(kind, self.place, self.windows, **contents)

    def arrays(self, node: Any) -> dict[str, Any]:
        paths = self.model.params
        return nested.arrays(node, [f"whole/{x}" for x in paths] if self.in_pack else paths)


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
            yield from _parts(inside[str(index)], at._replace(ends_chain=index == last >= 2))
        return
    names = " ".join(sorted(inside.keys() - {"count", "ns_coeffs"}))
    if "leaf_counts" in inside:
        yield _rule(node, inside, at)
    elif names in _OPTAX_RULES:
        yield _optax_rule(node, names, at)
    elif "micro_step" in inside or "mini_step" in inside:
        yield from _window(fields(node), at)
    elif {"z", "max_lr"} <= inside.keys():
        yield from _schedule_free(node, inside, at)
    elif "inner_states" in inside:
        yield from _groups(fields(node)["inner_states"], at, by_pattern=False)
    elif inside.keys() - {"whole", "layout", "manifest"} == {"count", "inner"}:
        is_pack = names != "inner" or _is_bare_pack(node, inside["inner"])
        yield at.part("pack" if is_pack else "groups", steps=[inside["count"]])
        yield from _pack(inside, at) if is_pack else _groups(inside["inner"], at, by_pattern=True)
    else:
        yield from _other(node, inside, at)


def _rule(node: Any, inside: dict[str, Any], at: Context) -> Part:
    meanings = {slot.name: slot.meaning for slot in traits_of(node).slots}
    slots = {name: at.arrays(tree) for name, tree in fields(fields(node).get("slots")).items()}
    scales = {name: at.arrays(tree) for name, tree in fields(inside.get("scales")).items()}
    paths, is_sure = _in_order(node, {path for held in slots.values() for path in held}, at)
    rate = {} if nested.is_empty(inside.get("last_rate")) else {"last_rate": inside["last_rate"]}
    part = at.part("rule", steps=[inside["count"]], others=rate)
    for place, path in enumerate(paths):
        part.leaves[path] = {}
        for name, values in ((k, held[path]) for k, held in slots.items() if path in held):
            beside = {
                joined.rpartition("_")[2]: held[path]
                for joined, held in scales.items()
                if joined.rpartition("_")[0] == name and joined not in slots and path in held
            }
            decode = decoded
            if values.dtype in (jnp.int8, jnp.uint8) and not beside:
                blocks = _by_position(scales.get(name, {}), place, is_sure, path, values)
                beside, decode = {"blocks": blocks}, format1.decoded_bytes
            meaning = meanings.get(name, UNKNOWN)
            if name == "nu" and any(path in slots.get(basis, ()) for basis in _BASES):
                meaning = ROTATED
            elif meaning == ROTATED:  # A leaf that SOAP leaves to Adam.
                meaning = None
            part.leaves[path][name] = Held(Stored(values, beside), values.shape, meaning, decode)
    if np.shape(inside["leaf_counts"]) == (len(paths),):
        part.counts = {path: Count(inside["leaf_counts"], i) for i, path in enumerate(paths)}
    else:  # Some leaves have no slot, so nothing tells whose counts these are.
        part.others["leaf_counts"] = inside["leaf_counts"]
    return part


def _in_order(node: Any, paths: set[str], at: Context) -> tuple[list[str], bool]:
    """A rule's leaves in the order of its counts, and whether that order is certain."""
    for slot in traits_of(node).slots:
        if slot.mirrors and paths <= set(own := trees.flatten(node.slots[slot.name]).paths):
            return [path for path in own if path in paths], True
    order = [f"whole/{path}" for path in at.model.order] if at.in_pack else at.model.order
    return nested.Order(order).sorted(paths), not at.model.has_fields or paths <= set(order)


def _by_position(scales: dict[str, Any], place: int, is_sure: bool, path: str, codes: Any) -> Any:
    blocks: Any = scales.get(str(place))
    fits = np.ndim(blocks) == codes.ndim and not np.any(np.mod(codes.shape, np.shape(blocks)))
    if not (is_sure and fits):
        raise ValueError(
            f"The old state has 8-bit codes at {trees.show(path)}, but which scales are theirs is "
            "unclear, since format 1 keeps them by position. First migrate it with the params that "
            "it was saved with, and then migrate that state to the new ones."
        )
    return blocks


def _optax_rule(node: Any, names: str, at: Context) -> Part:
    count = nested.unboxed(fields(node).get("count"))
    part = at.part("rule", native=False, steps=[] if count is None else [count])
    for name in names.split():
        meaning = _optax_meaning(node, names, name, at)
        for path, x in at.arrays(fields(node)[name]).items():
            part.leaves.setdefault(path, {})[name] = Held(Stored(x, {}), x.shape, meaning)
    for slots in part.leaves.values() if names == "v v_col v_row" else ():
        factored = slots["v_row"].shape != (1,) or slots["v_col"].shape != (1,)
        for placeholder in ["v"] if factored else ["v_row", "v_col"]:
            del slots[placeholder]
    part.counts = {} if count is None else dict.fromkeys(part.leaves, Count(count))
    return part


def _optax_meaning(node: Any, names: str, name: str, at: Context) -> str | None:
    kind = type(node).__name__ if hasattr(node, "_fields") else None
    if kind and kind not in _OPTAX_RULES[names]:
        return f"of {kind}"
    if name == "trace":  # Optax's rmsprop and lars end in their momentum, after the rate.
        return RATE_INSIDE if at.ends_chain else None
    if name in ("v_row", "v_col"):
        return LARGEST_AXES
    may_be_adamax = (names, name) == ("mu nu", "nu") and "count" in fields(node)
    return UNKNOWN if may_be_adamax and kind in (None, "ScaleByAdamState") else None


def _schedule_free(node: Any, inside: dict[str, Any], at: Context) -> Iterator[Part]:
    scalars = {"peak_rate": inside["max_lr"], "weight_sum": inside["weight_sum"]}
    part = at.part("rule", native=False, others={k: inside[k] for k in ("b1", "step_count")})
    for path, z in at.arrays(fields(node)["z"]).items():
        slots = {"z": z} | scalars
        part.leaves[path] = {k: Held(Stored(x, {}), x.shape, None) for k, x in slots.items()}
    yield part
    yield from _parts(inside.get("base_optimizer_state"), at)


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


def _is_bare_pack(node: Any, inner: Any) -> bool:
    """Whether a restored `count` and `inner` are format 1's pack under NNX, and not groups."""
    marks = {"leaf_counts", "micro_step", "skipped", "inner", "inner_state", "inner_opt_state"}
    keys = fields(inner).keys()
    is_state = bool(keys & marks) or all(map(str.isdecimal, keys))
    return (
        isinstance(node, Mapping)
        and is_state
        and any("buffers/" in x for x in nested.arrays(inner))
    )


def _pack(inside: dict[str, Any], at: Context) -> Iterator[Part]:
    keys, manifest = list(fields(inside.get("layout"))), inside.get("manifest", ())
    described = not nested.is_empty(manifest)
    if described and not keys and np.size(manifest) > 1:  # NNX saves only arrays.
        keys = bytes(host(manifest)).decode().splitlines()
    for part in _parts(inside["inner"], at._replace(in_pack=True)):
        if described:
            entries = [Entry.parse(key) for key in keys]
            whole = {key: key.removeprefix("whole").removeprefix("/") for key in part.leaves}
        elif part.leaves:
            model = at.model
            shapes = {key: next(iter(held.values())).shape for key, held in part.leaves.items()}
            scopes = at.scopes + [[x for x in own if x in model.trained] for own in at.scopes]
            entries, whole = format1.unpacked(shapes, model.params, scopes, model.packed)
        yield _unpacked(part, entries, whole) if part.leaves else part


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
