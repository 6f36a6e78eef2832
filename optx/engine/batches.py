"""Step the leaves of a rule that isn't elementwise.

The engine decodes their slots, shows the rule its rows, matrices or layers, and encodes the slots
again. All matrices of one shape are mapped as one batch, so compile time follows the shapes.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.base.placement import partitioned, spec_of
from optx.base.storage import Stored
from optx.engine.leaf import Inputs, OpenLeaf, Outputs, Plan, Shared, run_rule
from optx.engine.slots import Slots
from optx.engine.step import Step
from optx.engine.views import View, as_rows

_BATCH = "optx_batch"


class _Arrays(NamedTuple):
    """What a rule reads: in a leaf's shape, as the rule sees it, or stacked along a first axis."""

    g: jax.Array
    param: jax.Array | None
    slots: dict[str, jax.Array]
    position: jax.Array
    weight_decay: jax.Array | None


_Result = tuple[jax.Array, dict[str, jax.Array]]


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.numpy_dtype_promotion("standard")  # A rule may mix real slots with complex gradients.
def step_batch(
    plan: Plan, views: tuple[View | None, ...], shared: Shared, members: list[Inputs]
) -> list[Outputs]:
    """The updates and new slots of leaves with views of one shape, or of one leaf with no view."""
    leaves = [OpenLeaf(plan, shared, inputs) for inputs in members]
    arrays = [
        _Arrays(
            leaf.g,
            leaf.param,
            {name: getattr(leaf.slots, name) for name in inputs.stored},
            inputs.index.value,
            leaf.weight_decay,
        )
        for leaf, inputs in zip(leaves, members, strict=True)
    ]
    specs = jax.tree.map(lambda x: jax.P(*spec_of(x)), [(x.g, x.slots) for x in arrays])
    run = _run_once if views[0] is None else functools.partial(_run_mapped, views)
    shared = shared._replace(rate=leaves[0].rate)
    results = partitioned(functools.partial(run, plan), shared, arrays, spec=specs)
    for leaf, (_, slots) in zip(leaves, results, strict=True):
        for name, value in slots.items():
            setattr(leaf.slots, name, value)
    return [leaf.close(direction) for leaf, (direction, _) in zip(leaves, results, strict=True)]


def _run(plan: Plan, shared: Shared, batch_axis: str | None, x: _Arrays) -> _Result:
    step = Step(
        x.g, shared.counts, x.position, shared.rate, x.param, x.weight_decay, None, batch_axis
    )
    stored = {name: Stored(value, {}) for name, value in x.slots.items()}
    direction = run_rule(plan, shared, x.g, Slots(stored, dict(plan.slots), step, x.g.dtype), step)
    return direction, {name: slot.values for name, slot in stored.items()}


def _run_once(plan: Plan, shared: Shared, arrays: list[_Arrays]) -> list[_Result]:
    (x,) = arrays
    seen = as_rows(x.g.shape) if plan.scope == "row" else x.g.shape
    result = _run(plan, shared, None, _shown(plan, x, lambda a: a.reshape(seen)))
    return [_put_back(plan, result, lambda a: a.reshape(x.g.shape))]


def _run_mapped(views: Any, plan: Plan, shared: Shared, arrays: list[_Arrays]) -> list[_Result]:
    stacks = [_stack(plan, view, x) for view, x in zip(views, arrays, strict=True)]
    if any(stack.weight_decay is not None for stack in stacks):
        stacks = [x if x.weight_decay is not None else _without_decay(x) for x in stacks]
    batch = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)
    result = jax.vmap(functools.partial(_run, plan, shared, _BATCH), axis_name=_BATCH)(batch)
    ends = list(itertools.accumulate(len(stack.g) for stack in stacks))
    return [
        _put_back(plan, _part(result, start, end), functools.partial(view.join, shape=x.g.shape))
        for view, x, start, end in zip(views, arrays, [0, *ends[:-1]], ends, strict=True)
    ]


def _stack(plan: Plan, view: View, x: _Arrays) -> _Arrays:
    """The leaf's matrices or layers, with the leaf's scalars repeated for each."""
    x = _shown(plan, x, view.split)
    position, decay = jax.tree.map(lambda a: jnp.full(len(x.g), a), (x.position, x.weight_decay))
    return x._replace(position=position, weight_decay=decay)


def _without_decay(stack: _Arrays) -> _Arrays:
    return stack._replace(weight_decay=jnp.zeros(len(stack.g), stack.g.real.dtype))


def _part(result: _Result, start: int, end: int) -> _Result:
    return jax.tree.map(lambda stack: stack[start:end], result)


def _shown(plan: Plan, x: _Arrays, show: Any) -> _Arrays:
    """`x` with `show` applied to all that has the leaf's shape."""
    g, slots = _put_back(plan, (x.g, x.slots), show)
    return x._replace(g=g, slots=slots, param=None if x.param is None else show(x.param))


def _put_back(plan: Plan, result: _Result, reshape: Any) -> _Result:
    (direction, slots), declared = result, dict(plan.slots)
    slots = {k: reshape(a) if declared[k].shape is None else a for k, a in slots.items()}
    return reshape(direction), slots
