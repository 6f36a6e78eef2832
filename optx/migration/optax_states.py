"""How Optax's states differ from optx's: in their fields, and in the form of a few slots."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from optx import rules
from optx.arrays.numerics import abs_sq, safe_divide
from optx.engine.slots import RATE_INSIDE, Slot
from optx.migration.parts import WINDOW, Array, LeafSlot, Part, host

RULES = {
    *("mu nu", "mu nu nu_max", "mu", "nu", "sum_of_squares"),
    *("e_g e_x", "trace", "ema", "v v_col v_row"),
}
"""The fields of Optax's rules whose slots optx has too, under the same names."""

_NAMESAKES = {
    **rules.adam(amsgrad="corrected").slots,
    **rules.adagrad().slots,
    **rules.adadelta().slots,
    **rules.adafactor(momentum=0.9).slots,
    **rules.momentum(0.9).slots,
}
STOCK = "a slot of Optax's "
"""How the meaning of a slot starts if only the type of its state is known."""


def stock_slot(name: str, state_type: str) -> Slot:
    """All that is known of a slot of a stock rule, which declares nothing."""
    like = _NAMESAKES.get(name, Slot())
    return Slot(nonnegative=like.nonnegative, joins=like.joins, meaning=STOCK + state_type)


def without_placeholders(slots: dict[str, LeafSlot]) -> dict[str, LeafSlot]:
    """One leaf's slots in Optax's Adafactor, which keeps one zero for each that it doesn't use."""
    factored = slots["v_row"].shape != (1,) or slots["v_col"].shape != (1,)
    return {name: slot for name, slot in slots.items() if (name != "v") == factored}


def restate(part: Part, path: str, wanted: Mapping[str, LeafSlot], param: Array) -> None:
    """Turn the slots that Optax's `part` has for a leaf into those that optx's rule keeps."""
    slots = part.leaves[path]
    if "variance" in wanted and slots.keys() == {"mu", "nu"}:
        mass, rule, decay = 1.0, wanted["variance"].rule, wanted["variance"].declared.debiased_by
        if rule and decay and path in part.counts:
            mass = 1 - rule.hyperparameters[decay] ** host(part.counts[path][0])
        slots["variance"] = variance(slots.pop("nu"), slots["mu"], mass)
    elif (
        "eval_offset" in wanted and "z" in slots
    ):  # A leaf that is gone has no y, and is never read.
        slots["eval_offset"] = eval_offset(slots.pop("z"), param, part.others["b1"])


def variance(squares: LeafSlot, mean: LeafSlot, mass: Array = 1.0) -> LeafSlot:
    """What optx's centered RMSProp keeps in place of the average of squares."""
    return squares.mapped(_centered, mean.lazy(), mass)


def eval_offset(z: LeafSlot, y: Array, b1: Array) -> LeafSlot:
    """What optx's Schedule-Free keeps in place of z: x - y, where y = b1·x + (1 - b1)·z."""
    return z.mapped(_offset, y, b1)


def offer_squares(slots: dict[str, LeafSlot], wanted: Collection[str]) -> None:
    """Give a stock centered RMSProp the average of squares that it keeps."""
    if slots.keys() >= {"variance", "mu"} and {"mu", "nu"} <= set(wanted):
        slots["nu"] = slots.pop("variance").mapped(_uncentered, slots["mu"].lazy())


def _centered(squares: Partial, mean: Partial, mass: jax.Array) -> jax.Array:
    return jnp.maximum(squares() - safe_divide(abs_sq(mean()), mass), 0)


def _uncentered(variance: Partial, mean: Partial) -> jax.Array:
    return variance() + abs_sq(mean())


def _offset(lazy: Partial, y: jax.Array, b1: jax.Array) -> jax.Array:
    z = lazy()
    old_rows = y[tuple(map(slice, z.shape))] if y.ndim == z.ndim else y
    return (1 - b1) / b1 * (old_rows.astype(z.dtype) - z)


def factor(old: Part, new: Part, path: str, name: str) -> float:
    """What a slot is multiplied by between the libraries.

    Optax's momentum has the update's sign once the rate is in it, and its window holds a mean.
    """
    if old.native == new.native:
        return 1
    if name == WINDOW and old.native:
        return 1 / (float(host(old.others["weight"])) or 1)
    if name == WINDOW:
        is_sum = old.traits.recipe and old.traits.recipe.reduce == "sum"
        return 1 if is_sum else float(host(old.others["calls"]))
    meanings = (part.leaves[path][name].declared.meaning for part in (old, new))
    return -1 if RATE_INSIDE in meanings else 1
