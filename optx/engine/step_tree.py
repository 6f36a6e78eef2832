"""One step of a whole tree: count it, and skip the leaves that have no gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.arrays.fences import fenced_indices
from optx.arrays.numerics import dtype_of
from optx.base.schedules import value_at
from optx.engine import extras
from optx.engine.decay import decays_at
from optx.engine.gates import Gate
from optx.engine.gradients import Leaf, leaf_count, line_up, trained
from optx.engine.init import refilled
from optx.engine.jobs import Job, run_jobs
from optx.engine.settings import Settings
from optx.engine.state import RuleState, SlotTable
from optx.engine.step_leaf import Inputs, Shared


def step_tree(
    settings: Settings, updates: Any, state: RuleState, params: Any, extra: dict[str, Any]
) -> tuple[Any, RuleState]:
    """The `update` of every optimizer and `scale_by_*` piece."""
    _check_state(settings, state)
    old, gate = state, Gate.of(extra)
    state = refilled(settings, state, updates if params is None else params)
    buffer = _buffer(settings, state)
    leaves, places = line_up(updates, params, buffer)
    own = trained(leaves, leaf_count(state.leaf_counts))
    # A count that was set back, by optax.tree.set say, takes the leaves' counts with it.
    counts = jnp.minimum(state.leaf_counts, state.count)
    rate = None
    if settings.learning_rate is not None:
        rate = extras.scaled_rate(value_at(settings.learning_rate, state.count), extra)
    shared = Shared(optax.safe_increment(counts), rate, {})

    results = {
        leaf.position: _skipped(settings, leaf, is_own=False)
        for leaf in leaves
        if not leaf.trainable
    }
    results |= {x.position: _skipped(settings, x, is_own=True) for x in own if x.grad is None}
    if own:
        table = SlotTable(state)
        shapes = next(tree for tree in (params, buffer, updates) if tree is not None)
        jobs = _jobs(settings, own, shapes, table, state.count, gate)
        for leaf, (update, stored) in run_jobs(settings, jobs, shared, state.count):
            results[leaf.position] = update.astype(leaf.update_dtype)
            table.write(leaf.position, leaf.path, stored)
        state = table.state()
    updates = places.unflatten(results[leaf.position] for leaf in leaves)

    counters = {
        "count": optax.safe_increment(state.count),
        "leaf_counts": jnp.where(_advanced(settings, own, gate), shared.counts, counts),
        "last_rate": None if old.last_rate is None else jnp.array(rate, dtype_of(old.last_rate)),
    }
    state = state._replace(**gate.select(counters, {name: getattr(old, name) for name in counters}))
    return gate.without_missing(updates), gate.settle(state, old)


def _check_state(settings: Settings, state: Any) -> None:
    slots = settings.rule.all_slots
    if not isinstance(state, RuleState) or state.slots.keys() != slots.keys():
        raise TypeError(
            f"state is not this transformation's, which has the slots {list(slots)}; call "
            "update(gradients, state, params) with the state that its init returned, or "
            "convert another recipe's with optx.migrate."
        )


def _buffer(settings: Settings, state: RuleState) -> Any:
    """A tree of the state that has an array for every trained leaf, if there is one."""
    rules = [settings.rule, settings.rule.otherwise or settings.rule]
    for name, slot in settings.rule.slots.items():
        if slot.shape is None and all(name in rule.slots for rule in rules):
            return state.slots[name]
    return None


def _jobs(
    settings: Settings,
    own: list[Leaf],
    shapes: Any,
    table: SlotTable,
    count: jax.Array,
    gate: Gate,
) -> list[Job]:
    treatments = settings.treatments(shapes, [leaf.position for leaf in own])
    decays = decays_at(settings.mask, None if own[0].param is None else shapes)
    weight_decay = value_at(settings.weight_decay, count)
    flags = settings.flags(shapes)
    jobs = []
    for leaf, index in zip(own, fenced_indices(len(own), count), strict=True):
        if leaf.grad is None:
            continue
        treatment, stored = treatments[leaf.position], table.read(leaf.position, leaf.path)
        treatment.check(leaf.path, leaf.grad, stored)
        treatment.check_rows(leaf.path, leaf.grad, stored)
        decay = weight_decay if decays(leaf.position) else None
        inputs = Inputs(index, leaf.grad, leaf.param, stored, decay, gate.for_leaf(leaf.path))
        own_flags = tuple((name, taken[leaf.position]) for name, taken in flags.items())
        jobs.append(Job(leaf, treatment, inputs, own_flags))
    return jobs


def _advanced(settings: Settings, own: list[Leaf], gate: Gate) -> Any:
    """For each trained leaf, whether its count moves on."""
    flags = [
        settings.shared_count or (leaf.grad is not None and gate.keep_leaf.get(leaf.path, True))
        for leaf in own
    ]
    known = all(isinstance(flag, bool) for flag in flags)
    return np.array(flags or False, bool) if known else jnp.array(flags)


def _skipped(settings: Settings, leaf: Leaf, is_own: bool) -> Any:
    if settings.learning_rate is None:
        return leaf.as_passed
    update = leaf.no_update()
    # With neither params nor slots the shape is unknown, and a scalar adds to any.
    return jnp.asarray(0.0) if update is None and is_own else update
