"""Make a state."""

import contextvars
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from optx.arrays.numerics import is_inexact, real_dtype, wide_dtype
from optx.arrays.sharding import replicated, zero_count
from optx.base import masks, trees
from optx.base.schedules import value_at
from optx.base.traits import SlotTraits, redeclared
from optx.base.types import Params
from optx.engine.gradients import per_leaf_shape
from optx.engine.rule import Rule
from optx.engine.settings import Settings
from optx.engine.slots import RATE_INSIDE, Slot
from optx.engine.state import (
    Evaluate,
    RuleState,
    SlotTable,
    restore_slots,
    restore_slots_and_counts,
)

_describing = contextvars.ContextVar("describing", default=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """What made a `RuleState`: the whole rule, and the rule that steps each leaf, by its path."""

    rule: Rule
    leaves: dict[str, Rule]


def described(tx: Any, params: Params) -> Any:
    """The shapes of `tx.init(params)`, in which each `RuleState` has the trait `recipe`.

    A real state lacks it, since the states of a sweep could not be stacked if their types differed.
    """
    token = _describing.set(True)
    try:
        return jax.eval_shape(lambda: tx.init(params))
    finally:
        _describing.reset(token)


def initial_state(settings: Settings, params: Any) -> RuleState:
    """The state for `params` before the first step."""
    paths, leaves, _ = trees.flatten(params)
    masks.selected(settings.mask, params)  # Refuse a bad mask now, not at the first step.
    settings.flags(params)
    positions = [i for i, leaf in enumerate(leaves) if leaf is not None and is_inexact(leaf)]
    treatments = settings.treatments(params, positions)
    count, rate = zero_count(params), None
    if settings.learning_rate is not None:
        dtype = real_dtype(wide_dtype(leaves[i] for i in positions))
        rate = replicated(jnp.array(value_at(settings.learning_rate, count), dtype), params)
    leaf_counts = zero_count(params, per_leaf_shape(len(positions)))
    blank = jax.tree.map(lambda _: None, params, is_leaf=trees.is_leaf)
    slots: dict[str, Any] = {
        k: {} if slot.shape else blank for k, slot in settings.rule.all_slots.items()
    }
    kind = _state_type(settings)
    if _describing.get():
        rules = {paths[i]: treatment.rule for i, treatment in treatments.items()}
        kind = redeclared(kind, recipe=Recipe(settings.rule, rules))
    state = kind(count, leaf_counts, rate, slots, {})
    if trees.is_placeholder(params):
        return _outline(settings, state)
    table = SlotTable(state)
    for i, treatment in treatments.items():
        table.write(i, paths[i], treatment.new_slots(paths[i], leaves[i]))
    state = table.state()
    if state.scales or any(slot.shape for slot in settings.rule.all_slots.values()):
        trees.require_distinct(paths)
    return state._replace(slots=trees.without_empty_variables(state.slots))


def _outline(settings: Settings, state: RuleState) -> RuleState:
    """The state for `optax.tree_map_params`, to which one array says "not the parameters"."""
    slots = {
        k: state.count if settings.rule.all_slots[k].shape else v for k, v in state.slots.items()
    }
    return state._replace(slots=slots, scales=state.count if settings.state_dtype else {})  # type: ignore[arg-type]


def _state_type(settings: Settings) -> type[RuleState]:
    rule, has_rate = settings.rule, settings.learning_rate is not None

    def traits(name: str, slot: Slot) -> SlotTraits:
        meaning = None if slot.meaning == RATE_INSIDE and not has_rate else slot.meaning
        return SlotTraits(name, slot.shape is None, meaning, slot.nonnegative)

    return redeclared(
        RuleState,
        scope=_packing_scope(settings),
        lazy=settings.lazy,
        has_rate=has_rate,
        slots=tuple(traits(name, slot) for name, slot in sorted(rule.all_slots.items())),
        evaluate=rule.evaluate and Evaluate(rule.evaluate),
        restore_leaves=restore_slots if settings.shared_count else restore_slots_and_counts,
    )


def _packing_scope(settings: Settings) -> str | None:
    """The scope of the whole optimizer, or None where `pack` has to find it out."""
    rule = settings.rule
    if rule.scope != "element":
        return rule.scope
    if settings.mask is not None or settings.cautious or settings.state_dtype == jnp.int8:
        return "tensor"
    # A whole buffer may share a slot that is one number, but no other shape.
    has_shapes = any(slot.shape for slot in rule.slots.values())
    return "element" if rule.declares_scope and not has_shapes else None


def refilled(settings: Settings, state: RuleState, params: Any) -> RuleState:
    """`state` with a tree for each slot that `optax.tree.set(state, mu=0)` made one number."""
    slots = settings.rule.all_slots
    numbers = {k: x for k, x in state.slots.items() if _is_number(x) and not slots[k].shape}
    if not numbers or _is_number(params):
        return state
    changed = {name: dataclasses.replace(slots[name], initial=x) for name, x in numbers.items()}
    rule = settings.rule.with_slots(changed)
    fresh = initial_state(dataclasses.replace(settings, rule=rule), params)
    scales = {k: x for k, x in fresh.scales.items() if k.rpartition("_")[0] in numbers}
    filled = {name: fresh.slots[name] for name in numbers}
    return state._replace(slots=state.slots | filled, scales=state.scales | scales)


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, jax.Array) and not x.ndim)
