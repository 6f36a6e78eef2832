"""Describe the state of one rule, optx's or Optax's, as a portable part."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optx.base import trees
from optx.base.traits import traits_of
from optx.engine.slots import RATE_INSIDE
from optx.migration import format1, nested
from optx.migration.context import Context
from optx.migration.nested import fields
from optx.migration.portable import LARGEST_AXES, ROTATED, UNKNOWN, Count, Held, Part, decoded
from optx.storage.formats import Stored

# The slots of Optax's rules, with the types of state in which they mean what optx's do.
OPTAX_RULES = {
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
_BASES = ("left_basis", "right_basis")


def own_rule(node: Any, inside: dict[str, Any], at: Context) -> Part:
    """A `RuleState`, live or restored, whose fields are `inside`."""
    declared = {slot.name: slot for slot in traits_of(node).slots}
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
                blocks = format1.scales_at(scales.get(name, {}), place, is_sure, path, values)
                beside, decode = {"blocks": blocks}, format1.decoded_bytes
            meaning = declared[name].meaning if name in declared else UNKNOWN
            if name == "nu" and any(path in slots.get(basis, ()) for basis in _BASES):
                meaning = ROTATED
            elif meaning == ROTATED:  # A leaf that SOAP leaves to Adam.
                meaning = None
            nonnegative = name in declared and declared[name].nonnegative
            stored = Stored(values, beside)
            part.leaves[path][name] = Held(stored, values.shape, meaning, decode, nonnegative)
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


def optax_rule(node: Any, names: str, at: Context) -> Part:
    """One of `OPTAX_RULES`, whose key is `names`."""
    count = nested.unboxed(fields(node).get("count"))
    part = at.part("rule", native=False, steps=[] if count is None else [count])
    for name in names.split():
        meaning = _optax_meaning(node, names, name, at)
        for path, x in at.arrays(fields(node)[name]).items():
            part.leaves.setdefault(path, {})[name] = Held(Stored(x, {}), x.shape, meaning)
    if names == "v v_col v_row":
        for slots in part.leaves.values():
            factored = slots["v_row"].shape != (1,) or slots["v_col"].shape != (1,)
            for placeholder in ["v"] if factored else ["v_row", "v_col"]:
                del slots[placeholder]
    part.counts = {} if count is None else dict.fromkeys(part.leaves, Count(count))
    return part


def _optax_meaning(node: Any, names: str, name: str, at: Context) -> str | None:
    kind = type(node).__name__ if hasattr(node, "_fields") else None
    if kind and kind not in OPTAX_RULES[names]:
        return f"of {kind}"
    if name == "trace":  # Optax's rmsprop and lars end in their momentum, after the rate.
        return RATE_INSIDE if at.ends_chain else None
    if name in ("v_row", "v_col"):
        return LARGEST_AXES
    may_be_adamax = (names, name) == ("mu nu", "nu") and "count" in fields(node)
    return UNKNOWN if may_be_adamax and kind in (None, "ScaleByAdamState") else None


def schedule_free(node: Any, inside: dict[str, Any], at: Context) -> Part:
    """What Optax's schedule-free wrapper keeps beside the state that it wraps."""
    scalars = {"peak_rate": inside["max_lr"], "weight_sum": inside["weight_sum"]}
    part = at.part("rule", native=False, others={k: inside[k] for k in ("b1", "step_count")})
    for path, z in at.arrays(fields(node)["z"]).items():
        slots = {"z": z} | scalars
        part.leaves[path] = {k: Held(Stored(x, {}), x.shape, None) for k, x in slots.items()}
    return part
