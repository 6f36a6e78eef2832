"""Decide which leaves are stepped together, how much of them at a time, and in what order.

An elementwise leaf is stepped alone, and XLA fuses all of it. Matrices need temporaries, so they
go in batches of about `rounds.ELEMENTS` a device. Slots that come from host memory take turns.
"""

import functools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import jax

from optx.arrays import jax_names
from optx.arrays.indexed_slices import IndexedSlices, densified
from optx.arrays.numerics import dtype_of, is_half, wide_dtype, widen
from optx.arrays.sharding import partitioned, placed_like, spec_of, to_device, varying
from optx.engine import rounds
from optx.engine.across_devices import Share, mesh_of, shares
from optx.engine.gradients import Leaf
from optx.engine.settings import Plan
from optx.engine.step_leaf import Arrays, Scalars, Stepped, step_elements
from optx.engine.step_matrices import step_matrices
from optx.model.views import View

Work: TypeAlias = tuple[Leaf, Plan, Scalars, Arrays]


def step_all(work: list[Work]) -> Iterator[tuple[Leaf, Stepped]]:
    """Each leaf with its update and its new slots."""
    like: dict[Hashable, list[Work]] = {}
    for leaf, plan, scalars, arrays in work:
        if plan.rule.scope == "element" and not _on_host(arrays):
            yield leaf, step_elements(plan, scalars, [arrays])[0]
            continue
        if not plan.lazy and isinstance(arrays.grad, IndexedSlices):
            arrays = arrays._replace(grad=densified(widen(arrays.grad)))
        item = leaf, plan, scalars, arrays
        like.setdefault(_likeness(item), []).append(item)

    stepped: list[Stepped] = []
    waiting: list[Leaf] = []
    for items in _with_loners_joined(like):
        for number, batch in enumerate(_batches(items)):
            leaves, plans, scalars_of, arrays_of = map(list, zip(*batch, strict=True))
            if number:
                stepped, arrays_of = _after(stepped, arrays_of)
            yield from zip(waiting, stepped, strict=True)
            waiting, stepped = leaves, _step(plans[0], rounds.ELEMENTS, scalars_of[0], arrays_of)
    yield from zip(waiting, stepped, strict=True)


def _on_host(arrays: Arrays) -> bool:
    return any(jax_names.on_host(x.values) for x in arrays.stored.values())


def _likeness(item: Work) -> tuple[Hashable, str]:
    """What the leaves of a batch have in common.

    To stack leaves that are sharded differently, XLA gathers them. An automatic mesh hides their
    shardings, but the same weight of two layers, whose paths differ only in numbers, has the same.
    """
    leaf, plan, scalars, arrays = item
    if not isinstance(plan.view, View):
        visits_whole = _on_host(arrays) and not _shares(plan, arrays)
        return "takes its turn" if visits_whole else leaf.position, ""
    mesh = mesh_of(arrays)
    dtypes = wide_dtype([arrays.grad]), jax.tree.map(dtype_of, arrays.param)
    key = plan, id(scalars), arrays.grad.shape, dtypes, spec_of(arrays.grad)
    return key, re.sub(r"\d+", "", leaf.path) if mesh and mesh.auto_axes else ""


def _with_loners_joined(like: dict[Hashable, list[Work]]) -> list[list[Work]]:
    """A matrix with no like in any other layer would leave all devices but one idle."""
    joined: dict[Hashable, list[Work]] = {}
    for (key, outline), items in like.items():  # type: ignore[misc]
        _, plan, _, arrays = items[0]
        alone = len(items) == 1 and not (plan.view and plan.view.counts(arrays.grad.shape))
        joined.setdefault((key, None if alone else outline), []).extend(items)  # type: ignore[has-type]
    return list(joined.values())


def _batches(items: list[Work]) -> list[list[Work]]:
    _, plan, _, arrays = items[0]
    if not isinstance(plan.view, View):
        return [[item] for item in items]
    count = math.prod(arrays.grad.shape[axis] for axis in _shares(plan, arrays))
    size = max(_room(arrays, count, rounds.ELEMENTS) // max(count, 1), 1)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _shares(plan: Plan, x: Arrays) -> dict[int, Share]:
    """The axes along which the leaf can be stepped in parts, and how they are spread."""
    if isinstance(plan.view, View):
        return shares(plan.view, plan.layers, x.grad)
    whole = plan.view is None and (plan.rule.scope != "element" or plan.cautious)
    # Rounds write the update out, so a single layer's slots do better to visit whole.
    one_layer = x.grad.ndim < 3 and math.prod(x.grad.shape) <= 8 * rounds.ELEMENTS
    if whole or one_layer or not _on_host(x) or isinstance(x.grad, IndexedSlices):
        return {}
    axes, mesh = [plan.layers or 0], mesh_of(x)
    if mesh is None:
        return {axes[0]: Share()}
    # Any axis may be split, so a round takes from each device's part. That may be all the layers.
    if plan.view is None and x.grad.ndim > 2:
        axes.append(0 if axes[0] else 1)
    return {axis: Share(devices=math.gcd(x.grad.shape[axis], mesh.size)) for axis in axes}


def _room(x: Arrays, count: int, elements: int) -> int:
    """How many of the `count` parts of a leaf fit in a round; at least one for each device."""
    mesh, each = mesh_of(x), math.prod(x.grad.shape) // max(count, 1)
    return (mesh.size if mesh else 1) * max(elements // max(each, 1), 1)


def _after(earlier: list[Stepped], later: list[Arrays]) -> tuple[list[Stepped], list[Arrays]]:
    """Make `later` wait for `earlier`, or XLA would start on all the batches at once."""
    # Slots on their way to the host are enough to wait for, and leave the updates free to fuse.
    done: list[Any] = [
        stored if _on_host(later[0]) else (update, stored) for update, stored in earlier
    ]
    waits = [x.stored or x.grad for x in later]
    if len({varying(x) for x in jax.tree.leaves((done, waits))}) > 1:
        return earlier, later  # In a shard_map, the barrier would make them all vary.
    done, waits = _barrier((done, waits))
    earlier = [(u, x) if _on_host(later[0]) else x for (u, _), x in zip(earlier, done, strict=True)]
    pairs = zip(later, waits, strict=True)
    return earlier, [x._replace(**{"stored" if x.stored else "grad": new}) for x, new in pairs]


_barrier = jax.custom_jvp(jax.lax.optimization_barrier)
# JAX's own derivative puts the zeros for arrays in host memory on the device, and then fails.
_barrier.defjvp(lambda x, dx: (_barrier(*x), *dx), symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(plan: Plan, elements: int, scalars: Scalars, leaves: list[Arrays]) -> list[Stepped]:
    """Step a batch, or one leaf that is larger than a batch in rounds."""
    first, spread = leaves[0], _shares(plan, leaves[0])
    walk = _walk(plan, first, spread, elements)

    def step(scalars: Scalars, leaves: list[Arrays]) -> list[Stepped]:
        if plan.rule.scope == "element":
            return step_elements(plan, scalars, leaves)
        return step_matrices(plan, spread, scalars, leaves)

    def at_once(scalars: Scalars, leaves: list[Arrays]) -> list[Stepped]:
        pairs = zip(step(scalars, to_device(leaves)), leaves, strict=True)
        return [(u, jax.tree.map(placed_like, new, x.stored)) for (u, new), x in pairs]

    def in_rounds(scalars: Scalars, leaves: list[Arrays]) -> list[Stepped]:
        (x,) = leaves
        rounded = plan.rounds and is_half(x.param)
        if not (rounded and x.grad.dtype == x.param.dtype):  # type: ignore[union-attr]
            x = x._replace(grad=widen(x.grad))  # It is to hold the update.
        counts = plan.view.counts(x.grad.shape) if plan.view else {}
        own = {name for name, slot in plan.rule.slots.items() if slot.shape}
        update, stored = rounds.in_rounds(lambda x: step(scalars, [x])[0], x, walk, counts, own)
        return [(update.astype(x.param.dtype) if rounded else update, stored)]  # type: ignore[union-attr]

    if isinstance(first.grad, IndexedSlices):
        return at_once(scalars, leaves)
    spec = jax.tree.map(lambda x: jax.P(*spec_of(x)), [(x.grad, x.stored) for x in leaves])
    return partitioned(in_rounds if walk else at_once, scalars, leaves, spec=spec)


def _walk(plan: Plan, x: Arrays, spread: dict[int, Share], elements: int) -> list[rounds.Window]:
    shape, slots = x.grad.shape, plan.rule.slots
    mirrors = jax.tree.leaves([stored for k, stored in x.stored.items() if not slots[k].shape])
    if plan.view is None and any(slots[k].shape and a.values.ndim for k, a in x.stored.items()):
        return []
    # An axis stays whole if 8-bit scales, or the share that `cautious` keeps, are taken along it.
    runs = {
        axis: share.devices
        for axis, share in spread.items()
        if all(a.shape[axis] == shape[axis] for a in mirrors if a.ndim)
        and (axis == plan.layers or not plan.cautious)
    }
    count = math.prod(shape[axis] for axis in runs)
    return rounds.windows(shape, runs, _room(x, count, elements))
