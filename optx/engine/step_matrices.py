"""Step the leaves of a rule that isn't elementwise.

The engine decodes their slots, shows the rule its rows, matrices or layers, and encodes the slots
again. All matrices of one shape are mapped as one batch, so compile time follows the shapes, and
a mesh's devices share that batch out.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.arrays.sharding import partitioned, spec_of
from optx.engine.across_devices import Dealer, mesh_of
from optx.engine.slot_access import Slots
from optx.engine.step import Step
from optx.engine.step_leaf import Inputs, OpenLeaf, Outputs, Plan, Shared, run_rule
from optx.engine.views import View, as_rows
from optx.storage.formats import Stored


class _Arrays(NamedTuple):
    """What a rule reads: in a leaf's shape, as the rule sees it, or stacked along a first axis."""

    g: jax.Array
    param: jax.Array | None
    mirrors: dict[str, jax.Array]
    """The slots that are shaped like `g`."""
    own: dict[str, jax.Array]
    """The slots with a shape of their own."""
    position: jax.Array
    weight_decay: jax.Array | None
    layer: jax.Array | None = None


class _Result(NamedTuple):
    """A direction and the new slots, with None for those that the rule left alone."""

    direction: Any
    mirrors: dict[str, Any]
    own: dict[str, Any]


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.numpy_dtype_promotion("standard")  # A rule may mix real slots with complex gradients.
def step_batch(
    plan: Plan, views: tuple[View | None, ...], shared: Shared, members: list[Inputs]
) -> list[Outputs]:
    """The updates and new slots of leaves with views of one shape, or of one leaf with no view."""
    leaves = [OpenLeaf(plan, shared, inputs) for inputs in members]
    arrays = [_arrays(plan, shared, *pair) for pair in zip(leaves, members, strict=True)]
    like = [_Result(x.g, x.mirrors, x.own) for x in arrays]
    run: Callable[..., list[_Result]] = _run_once
    if views[0] is not None:
        run = functools.partial(_run_mapped, views, _axes_of_stack(views[0], arrays[0].g))
    results = partitioned(
        functools.partial(run, plan),
        shared._replace(rate=leaves[0].rate),
        arrays,
        spec=jax.tree.map(lambda x: jax.P(*spec_of(x)), like),
    )
    for leaf, result in zip(leaves, results, strict=True):
        for name, value in (result.mirrors | result.own).items():
            if value is not None:
                setattr(leaf.slots, name, value)
    return [leaf.close(result.direction) for leaf, result in zip(leaves, results, strict=True)]


def _arrays(plan: Plan, shared: Shared, leaf: OpenLeaf, inputs: Inputs) -> _Arrays:
    g = leaf.g
    if plan.first is not None:
        g = run_rule(plan._replace(update=plan.first), shared, g, leaf.slots, leaf.step)
    held = [(name, slot) for name, slot in plan.slots if name in inputs.stored]
    mirrors = {name: getattr(leaf.slots, name) for name, slot in held if not slot.shape}
    own = {name: getattr(leaf.slots, name) for name, slot in held if slot.shape}
    return _Arrays(g, leaf.param, mirrors, own, inputs.place.value, leaf.weight_decay)


def _axes_of_stack(view: View, g: jax.Array) -> tuple[str, ...]:
    """The explicit mesh axes that divide a leaf's layers or experts among them."""
    return tuple(jax.tree.leaves([spec_of(g)[axis] for axis in view.stack_axes]))


def _run(plan: Plan, shared: Shared, x: _Arrays) -> _Result:
    step = Step(x.g, shared.counts, x.position, shared.rate, x.param, x.weight_decay, None, x.layer)
    old = {name: Stored(value, {}) for name, value in (x.mirrors | x.own).items()}
    new = dict(old)
    direction = run_rule(plan, shared, x.g, Slots(new, dict(plan.slots), step, x.g.dtype), step)
    assigned = {name: None if new[name] is old[name] else new[name].values for name in old}
    mirrors, own = ({name: assigned[name] for name in names} for names in (x.mirrors, x.own))
    return _Result(direction, mirrors, own)


def _run_once(plan: Plan, shared: Shared, arrays: list[_Arrays]) -> list[_Result]:
    (x,) = arrays
    seen = as_rows(x.g.shape) if plan.scope == "row" else x.g.shape
    result = _run(plan, shared, _shown(x, lambda a: a.reshape(seen)))
    return [_put_back(result, lambda a: a.reshape(x.g.shape))]


def _run_mapped(
    views: Any, settled: tuple[str, ...], plan: Plan, shared: Shared, arrays: list[_Arrays]
) -> list[_Result]:
    if any(x.weight_decay is not None for x in arrays):
        arrays = [x if x.weight_decay is not None else _without_decay(x) for x in arrays]
    stacks = [_stack(view, x) for view, x in zip(views, arrays, strict=True)]
    mesh = mesh_of(arrays) if plan.scope == "matrix" and arrays[0].g.size else None
    dealer = Dealer(mesh, len(stacks), len(stacks[0].g), settled if mesh else ())
    run = functools.partial(_run_dealt, dealer, plan)
    if plan.coarse and stacks[0].g.dtype == jnp.float32:
        results = jax.lax.platform_dependent(
            shared, stacks, cpu=run, default=functools.partial(run, travel=jnp.bfloat16)
        )
    else:
        results = run(shared, stacks)
    return [
        _put_back(result, functools.partial(view.join, shape=x.g.shape))
        for view, x, result in zip(views, arrays, results, strict=True)
    ]


def _run_dealt(
    dealer: Dealer, plan: Plan, shared: Shared, stacks: list[_Arrays], travel: Any = None
) -> list[_Result]:
    """Run the rule on each device's share. `g` and the direction `travel` in that dtype."""
    dtype = stacks[0].g.dtype
    travel, keeper = travel or dtype, dealer.for_slots()

    def run(shared: Shared, x: _Arrays) -> _Result:
        result = _run(plan, shared, x._replace(g=x.g.astype(dtype)))
        return result._replace(direction=result.direction.astype(travel))

    own = jax.tree.map(keeper.deal, *(x.own for x in stacks))
    grids = jax.tree.map(dealer.deal, *(x._replace(g=x.g.astype(travel), own={}) for x in stacks))
    result = dealer.map(jax.vmap(run, in_axes=(None, 0)), shared, grids._replace(own=own))

    directions, mirrors = jax.tree.map(dealer.collect, (result.direction, result.mirrors))
    own = jax.tree.map(lambda grid: [*map(keeper.rested, keeper.collect(grid))], result.own)
    return [
        _Result(direction.astype(dtype), _of_leaf(mirrors, i), _of_leaf(own, i))
        for i, direction in enumerate(directions)
    ]


def _of_leaf(slots: dict[str, Any], i: int) -> dict[str, Any]:
    return {name: None if stacks is None else stacks[i] for name, stacks in slots.items()}


def _without_decay(x: _Arrays) -> _Arrays:
    return x._replace(weight_decay=jnp.zeros((), x.g.real.dtype))


def _stack(view: View, x: _Arrays) -> _Arrays:
    """The leaf's matrices or layers, with the leaf's scalars repeated for each."""
    x = _shown(x, view.split)
    position, decay = jax.tree.map(lambda a: jnp.full(len(x.g), a), (x.position, x.weight_decay))
    return x._replace(position=position, weight_decay=decay, layer=jnp.arange(len(x.g)))


def _shown(x: _Arrays, show: Any) -> _Arrays:
    """`x` with `show` applied to all that has the leaf's shape."""
    g, param, mirrors = jax.tree.map(show, (x.g, x.param, x.mirrors))
    return x._replace(g=g, param=param, mirrors=mirrors)


def _put_back(result: _Result, reshape: Any) -> _Result:
    direction, mirrors = jax.tree.map(reshape, (result.direction, result.mirrors))
    return _Result(direction, mirrors, result.own)
