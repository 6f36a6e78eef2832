"""Slots that two libraries keep in different forms, and what tells two meanings apart."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from optx.arrays.numerics import abs_sq, safe_divide
from optx.engine.slots import RATE_INSIDE
from optx.migration.portable import INFINITY_NORM, SUMS, UNKNOWN, Held, Part, host
from optx.migration.writing import computed


def offer(old: Part, path: str, wanted: Mapping[str, Part], param: Any, decay: Any) -> None:
    """Restate the slots that `old` has for a leaf in the form that is `wanted`, if there is one."""
    slots, count = old.leaves[path], old.counts.get(path)
    if "variance" in wanted and slots.keys() >= {"mu", "nu"} and not old.native:
        if count is None:
            slots["variance"] = variance(slots.pop("nu"), slots["mu"])
        elif decay is not None and len(slots) == 2:
            mass = 1 - decay ** host(count.array)
            slots["variance"] = variance(slots.pop("nu"), slots["mu"], mass)
    elif "variance" in slots and "nu" in wanted and not wanted["nu"].counts:
        slots["nu"] = slots.pop("variance").mapped(_uncentered, slots["mu"].lazy())
    elif "z" in slots and "eval_offset" in wanted and slots["z"].shape == jnp.shape(param):
        slots["eval_offset"] = slots.pop("z").mapped(_offset, param, old.others["b1"])


def variance(squares: Held, mean: Held, mass: Any = 1.0) -> Held:
    """What optx's centered RMSProp keeps in place of the average of squares."""
    return squares.mapped(_centered, mean.lazy(), mass, meaning=None)


def _centered(squares: Partial, mean: Partial, mass: jax.Array) -> jax.Array:
    return jnp.maximum(squares() - safe_divide(abs_sq(mean()), mass), 0)


def _uncentered(variance: Partial, mean: Partial) -> jax.Array:
    return variance() + abs_sq(mean())


def _offset(z: Partial, y: jax.Array, b1: jax.Array) -> jax.Array:
    return (1 - b1) / b1 * (y.astype(z().dtype) - z())


def corrected_decay(tx: Any) -> float | None:
    """The decay of the centered, bias-corrected RMSProp in `tx`. A state doesn't record it."""
    decays = {
        arguments["decay"]
        for arguments in _calls(tx)
        if arguments.get("centered") is True and arguments.get("bias_correction") is True
        if isinstance(arguments.get("decay"), float)
    }
    return decays.pop() if len(decays) == 1 else None


def _calls(value: Any) -> Iterator[dict[str, Any]]:
    if call := getattr(value, "call", None):
        yield call.arguments
        value = call.arguments
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _calls(item)


def in_convention(name: str, held: Held, old: Part, new: Part, wanted: Held) -> Held:
    """`held` as the library of `new` keeps it: Optax has other signs, and a mean for a sum."""
    if old.native == new.native:
        return held
    if name == SUMS:
        factor = 1 / (host(old.others["weight"]) or 1) if old.native else host(old.others["calls"])
        return held.mapped(_scaled, float(factor))
    ours, theirs = (held, wanted) if old.native else (wanted, held)
    meaning = theirs.meaning if ours.meaning == UNKNOWN else ours.meaning
    return held.mapped(_scaled, -1.0) if meaning == RATE_INSIDE else held


def _scaled(slot: Partial, factor: jax.Array) -> jax.Array:
    x = slot() * factor
    return jnp.where(x == 0, 0, x)  # In a window, -0.0 would mark an element as untouched.


def second_moment_meaning(leaves: Iterable[tuple[Mapping[str, Held], Any]]) -> Any:
    """Whether the numbers in slots `mu` and `nu` are Adam's (None), Adamax's, or may be either.

    Adamax's nu is never far below |mu|. Adam's is, unless every gradient is large or has died down,
    and while gradients last it is at most about 20 times mu².
    """
    firsts = seconds = 0.0
    for slots, like in leaves:
        found = computed(Partial(_evidence, slots["mu"].lazy(), slots["nu"].lazy()), like)
        below, first, second = map(host, found)
        if below:
            return None
        firsts, seconds = firsts + float(first), seconds + float(second)
    return INFINITY_NORM if 33 * firsts < seconds else UNKNOWN


def _evidence(mu: Partial, nu: Partial) -> tuple[jax.Array, ...]:
    return (jnp.abs(mu()) > 2 * nu().real).any(), abs_sq(mu()).sum(), nu().real.sum()
