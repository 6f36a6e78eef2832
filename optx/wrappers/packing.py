"""Run a transformation over a few flat buffers in place of many small leaves."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.arrays.indexed_slices import IndexedSlices, densified
from optx.arrays.numerics import is_inexact
from optx.arrays.sharding import may_be_sharded, replicated, zero_count
from optx.base import checks, masks, traits, trees
from optx.base.values import Transformation, transformation
from optx.engine.gates import Gate
from optx.engine.gradients import Leaf, line_up
from optx.wrappers import inner
from optx.wrappers.boundaries import dependence
from optx.wrappers.buffers import LEAVES_A_BUFFER, Layout


def _evaluate(state: Any, params: Any) -> Any:
    flat = trees.flatten(params)
    layout = Layout.read(state.layout, flat)
    packed = traits.evaluated(state.inner, layout.join(flat.leaves))
    return layout.split(packed, flat.leaves, state.count)


@traits.declare_own(gated=True, inner=("inner",), evaluate=_evaluate)
class PackState(NamedTuple):
    """Steps taken, the layout, and the inner state over `{"packed": [...], "whole": tree}`."""

    count: jax.Array  # type: ignore[assignment]
    layout: dict[str, None]
    """As keys, where each packed leaf lies; see `Entry`. Keys are saved but cost a step nothing."""
    inner: Any
    manifest: jax.Array | None = None
    """The layout's keys again, as lines of UTF-8 for `migrate`, since NNX saves only arrays."""


@transformation
def pack(
    tx: optax.GradientTransformation, max_size: int = 16384, exclude: masks.Patterns = ()
) -> Transformation[PackState]:
    """Run `tx` on small leaves joined into flat buffers: the same result, compiled and run sooner.

    `init` refuses a `tx` whose result depends on leaf boundaries, as with masks, groups and
    per-tensor norms. Put those outside: `groups({"*/bias": pack(a)}, default=pack(b))`.
    Leaves in a buffer share a step count, so `update` refuses a None or lazy sparse gradient there.

    Args:
        tx: Any transformation.
        max_size: Leaves with more elements stay as they are, and so do sharded ones. Under `jit` an
            automatic mesh hides which those are, so call `init` outside `jit` there.
        exclude: Patterns for other leaves to leave as they are.

    Examples:
        >>> import jax, jax.numpy as jnp, optx
        >>> params = [jnp.ones((2, 2))] * 100
        >>> state = optx.pack(optx.adam(1e-3)).init(params)
        >>> [buffer.shape for buffer in jax.tree.leaves(state.inner.slots["mu"])]
        [(128,), (128,), (128,), (16,)]
    """
    tx = checks.init_and_update("tx", tx)
    max_size = checks.whole("max_size", max_size)
    exclude = masks.as_patterns("exclude", exclude)

    def init(params: Any) -> PackState:
        if trees.is_placeholder(params):  # To optax.tree_map_params, nothing here is a parameter.
            return PackState(*[zero_count(params)] * 4)  # type: ignore[arg-type]
        flat = trees.flatten(params)
        trees.require_distinct(flat.paths)
        excluded = masks.matches("exclude", exclude, flat.paths)
        small = [
            i
            for i, x in enumerate(flat.leaves)
            if is_inexact(x)
            and math.prod(np.shape(x)) <= max_size
            and not (excluded[i] or may_be_sharded(x))
        ]
        if reason := _reason_not_to_pack(tx, params, max_size):
            raise ValueError(
                f"pack would change the result of tx, which {reason}. Apply that part outside "
                "pack, as in groups({pattern: pack(...)}) or chain(clip_by_norm(...), pack(...))."
            )
        layout = Layout.of(flat, small)
        state = inner.init(tx, layout.join(flat.leaves))
        keys = layout.keys(flat)
        manifest = jnp.array(np.frombuffer("\n".join(keys).encode() + b"\n", np.uint8))
        return PackState(zero_count(params), keys, state, replicated(manifest, params))

    def update(
        updates: Any, state: PackState, params: Any = None, **extra: Any
    ) -> tuple[Any, PackState]:
        inner.check_state(state, PackState, "pack")
        if trees.is_placeholder(updates):
            return updates, state
        leaves, places = line_up(updates, params)
        grads = trees.flatten(places.unflatten(leaf.as_passed for leaf in leaves))
        layout = Layout.read(state.layout, grads)
        gate, lazy = Gate.of(extra), traits.any_part(state.inner, "lazy")
        packed = set(itertools.chain(*layout.buffers))
        for leaf in leaves:
            if leaf.position in packed:
                grads.leaves[leaf.position] = _packable(leaf, lazy, gate)
        gate = gate.with_leaves(
            {f"whole/{path}".rstrip("/"): x for path, x in gate.keep_leaf.items()}
        )
        joined = None if params is None else layout.join(trees.flatten(params).leaves)
        steps, new = inner.run(tx, layout.join(grads.leaves), state.inner, joined, extra, gate)
        updates = layout.split(steps, grads.leaves, state.count)
        return updates, state._replace(count=optax.safe_increment(state.count), inner=new)

    return Transformation(init, update)


def _reason_not_to_pack(tx: Any, params: Any, max_size: int) -> str | None:
    state = jax.eval_shape(lambda: inner.init(tx, params, "pack"))
    scopes = {traits.traits_of(part).scope for part in traits.parts(state)}
    if scopes - {"element", None}:
        return "tells leaves apart (by a mask, groups, a norm, a matrix or 8-bit state, say)"
    return dependence(tx, params, max_size * LEAVES_A_BUFFER) if None in scopes else None


def _packable(leaf: Leaf, lazy: bool, gate: Gate) -> jax.Array:
    missing = leaf.grad is None or leaf.path in gate.keep_leaf
    if missing or (lazy and isinstance(leaf.grad, IndexedSlices)):
        raise ValueError(
            f"The gradient at {trees.show(leaf.path)} is {'None' if missing else 'sparse'}, but "
            "pack can't skip part of a buffer; list the leaf in pack's exclude."
        )
    return densified(leaf.grad)
