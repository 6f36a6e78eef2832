"""One step of one leaf: merge rows, gather, widen, run the rule, round, store, scatter."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.arrays.fences import Index
from optx.arrays.indexed_slices import IndexedSlices, densified, take_rows
from optx.arrays.numerics import alignment, real_dtype, wide_dtype, widen
from optx.engine.slot_access import Slots
from optx.engine.slots import Slot
from optx.engine.step import Step
from optx.storage.formats import Stored


class Plan(NamedTuple):
    """What is fixed when a step is traced. It is hashable, so equal leaves are traced once."""

    update: Callable[..., jax.Array]
    scope: str
    slots: tuple[tuple[str, Slot], ...]
    constants: tuple[tuple[str, Any], ...]
    applies_rate: bool
    decay: str | None
    """How the engine applies the weight decay; None if the rule does."""
    lazy: bool
    cautious: bool
    cautious_decay: bool
    stacked: bool
    first: Callable[..., jax.Array] | None
    coarse: bool
    idle_steps: int


class Shared(NamedTuple):
    """The values of this step that all leaves of a rule share."""

    counts: jax.Array
    rate: Any
    hyperparameters: dict[str, Any]


class Inputs(NamedTuple):
    """One leaf's own arrays."""

    place: Index
    """Its place in `Shared.counts`."""
    grad: Any
    param: jax.Array | None
    stored: dict[str, Stored]
    weight_decay: Any
    keep: jax.Array | None


Outputs = tuple[Any, dict[str, Stored]]


@functools.partial(jax.jit, static_argnums=0)
@jax.numpy_dtype_promotion("standard")  # A rule may mix real slots with complex gradients.
def step_elements(plan: Plan, shared: Shared, inputs: Inputs) -> Outputs:
    """An elementwise rule's update for one leaf, and its new slots."""
    leaf = OpenLeaf(plan, shared, inputs)
    return leaf.close(run_rule(plan, shared, leaf.g, leaf.slots, leaf.step))


def run_rule(plan: Plan, shared: Shared, g: jax.Array, slots: Slots, step: Step) -> jax.Array:
    """The rule's direction."""
    arrays = {k: jnp.asarray(x, real_dtype(g.dtype)) for k, x in shared.hyperparameters.items()}
    direction = plan.update(g, slots, step, **dict(plan.constants), **arrays)
    if getattr(direction, "shape", None) != g.shape:
        raise ValueError(f"The rule returned {direction!r}; return an array of shape {g.shape}.")
    return direction


class OpenLeaf:
    """A leaf as plain arrays, between the work before its rule and the work after."""

    def __init__(self, plan: Plan, shared: Shared, inputs: Inputs) -> None:
        grad, param, self._stored = inputs.grad, inputs.param, dict(inputs.stored)
        dtype = wide_dtype([grad, param, *(slot.values for slot in self._stored.values())])
        self._plan = plan
        self._merged = grad.merged() if plan.lazy and isinstance(grad, IndexedSlices) else None
        if self._merged is None:
            g, rows = densified(widen(grad)).astype(dtype), None
        else:
            g, rows = self._merged.values.astype(dtype), self._merged.indices
            param = None if param is None else take_rows(param, rows)
        self.param = param
        self.rate, self.weight_decay = jax.tree.map(
            lambda x: jnp.asarray(x, real_dtype(dtype)), (shared.rate, inputs.weight_decay)
        )
        position = inputs.place.value
        flat = None if self._merged is None else self._merged.flat_indices()
        self.step = Step(
            g, shared.counts, position, self.rate, param, self.weight_decay, flat, _lazy=plan.lazy
        )
        self.slots = Slots(self._stored, dict(plan.slots), self.step, dtype, rows, inputs.keep)
        coupled = self.weight_decay is not None and plan.decay == "coupled"
        self.g = g + self.weight_decay * self.step.param if coupled else g

    def close(self, direction: jax.Array) -> Outputs:
        """The update for the rule's `direction`, and the new slots."""
        plan = self._plan
        update = _cautious(direction, self.g, plan.stacked) if plan.cautious else direction
        decay = None
        if self.weight_decay is not None and plan.decay in ("decoupled", "unscaled"):
            decay = self.weight_decay * self.step.param
            if plan.cautious_decay:
                decay = jnp.where(alignment(direction, self.step.param) >= 0, decay, 0)
        if decay is not None and plan.decay == "decoupled":
            update = update + (self.step.rate * decay if plan.applies_rate else decay)
        if self.rate is not None:
            update = -update if plan.applies_rate else -self.rate * update
        if decay is not None and plan.decay == "unscaled":
            update = update - decay
        if plan.idle_steps:
            update = jnp.where(self.step.count > plan.idle_steps, update, 0)
        if (merged := self._merged) is not None:
            listed = jax.lax.expand_dims(merged.listed, range(1, update.ndim))
            return merged.with_values(jnp.where(listed, update, 0)), self._stored
        return update, self._stored


def _cautious(direction: jax.Array, g: jax.Array, stacked: bool) -> jax.Array:
    agrees = alignment(direction, g) > 0
    axes = tuple(range(1 if stacked else 0, g.ndim))
    share = agrees.mean(axes, dtype=real_dtype(g.dtype), keepdims=True)
    return jnp.where(agrees, direction, 0) / jnp.maximum(share, 1e-3)
