"""Call a wrapped transformation so that it keeps optx's contracts, wherever it came from."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.arrays.indexed_slices import densified
from optx.arrays.numerics import dtype_of, is_half, is_inexact, widen
from optx.base import traits, trees
from optx.base.traits import any_part, traits_of
from optx.engine import gates
from optx.engine.gates import Gate
from optx.engine.gradients import Leaf, line_up, zero_unless


def check_state(state: Any, kind: Any, wrapper: str) -> None:
    """Refuse a `state` that the wrapper's `init` didn't make."""
    if not isinstance(state, kind):
        raise TypeError(
            f"state is a {type(state).__name__}, which is not the state of {wrapper}; call "
            "update(gradients, state, params) with the state that its init returned, or convert "
            "another recipe's with optx.migrate."
        )


def widened(tree: Any) -> Any:
    """`tree` in at least float32."""
    return jax.tree.map(widen, tree, is_leaf=trees.is_leaf)


def needs_shielding(state: Any) -> bool:
    """Whether `state` has another library's parts, and can take dense float32 gradients for all.

    It can't if one of optx's parts beside them has to see which rows, leaves or dtypes came.
    """
    native = all(traits_of(stage).native for stage in traits.stages(state))
    return not (native or any_part(state, "lazy", "delays", "rounds", "own_shapes"))


def init(tx: Any, params: Any, wrapper: str | None = None) -> Any:
    """`tx.init`, which sees float32 in place of 16-bit leaves if it needs shielding.

    A `wrapper` that pairs gradients with parameters gives its name, to refuse a `tx` that doesn't.
    """
    halves = any(map(is_half, jax.tree.leaves(params)))
    widens = halves and needs_shielding(jax.eval_shape(lambda: tx.init(params)))
    state = tx.init(widened(params) if widens else params)
    if wrapper and any_part(state, "own_shapes"):
        raise TypeError(
            f"{wrapper} pairs each gradient with its parameter, but tx (optax.lookahead or DP-SGD, "
            f"say) takes them in different shapes; put that part outside {wrapper}."
        )
    return trees.without_empty_variables(state)


def run(
    tx: Any,
    updates: Any,
    state: Any,
    params: Any,
    extra: Mapping[str, Any],
    gate: Gate | None = None,
) -> tuple[Any, Any]:
    """`tx.update` behind `gate`, or the one in `extra`, with the state's structure and dtypes kept.

    Other libraries' parts are taken to know only dense gradients of at least float32. They get
    zeros for a missing one, and what those did is then undone.
    """
    gate = gate or Gate.of(extra)
    if not needs_shielding(state):
        return _run_gated(tx, updates, state, params, extra, gate)
    if extra.get("rate_scale") is not None and not any_part(state, "has_rate"):
        warnings.warn(
            "rate_scale has no effect on a stock Optax optimizer; use optx's, or end its chain "
            "with optx.scale_by_learning_rate.",
            stacklevel=2,
        )
    leaves, places = line_up(updates, params)
    if params is None and any(leaf.as_passed is None for leaf in leaves):
        leaves, places = line_up(updates, None, _buffer(state, trees.flatten(updates).paths))
    dense = [x.no_update() if x.grad is None else densified(widen(x.grad)) for x in leaves]
    missing = (x.path for x in leaves if x.grad is None and x.trainable is not False)
    gate = gate.narrowed(keep_leaf=dict.fromkeys(missing, jnp.array(False)))
    grads = widened(places.unflatten(dense))
    updates, state = _run_gated(tx, grads, state, widened(params), extra, gate)
    results = [
        leaf.no_update() if leaf.grad is None else update.astype(leaf.update_dtype)
        for leaf, update in zip(leaves, places.flatten(updates), strict=True)
    ]
    return places.unflatten(results), state


def _run_gated(
    tx: Any, updates: Any, old: Any, params: Any, extra: Mapping[str, Any], gate: Gate
) -> tuple[Any, Any]:
    extra = {name: value for name, value in extra.items() if name != gates.KEYWORD}
    paths = trees.flatten(updates).paths if gate.keep_leaf else []
    trees.require_distinct(paths)
    updates, new = _update(tx, updates, old, params, extra, gate)
    if not all(traits_of(stage).native for stage in traits.stages(old)):
        new = _conformed(new, old)
    new = _restore_leaves(new, old, paths, gate)
    if not any_part(old, "delays"):
        updates = gate.without_missing(updates)
    if gate.keep is not None:
        zeroed = functools.partial(zero_unless, gate.keep)
        updates = jax.tree.map(zeroed, updates, is_leaf=trees.is_leaf)
    return updates, gate.settle(gate.select(new, old), old)


def _update(tx: Any, updates: Any, state: Any, params: Any, extra: Any, gate: Gate) -> Any:
    if not gate.is_open and any_part(state, "gated"):
        try:
            return tx.update(updates, state, params, **extra, **{gates.KEYWORD: gate})
        except TypeError as error:  # A part that lists all its keywords does without the gate.
            if gates.KEYWORD not in str(error):
                raise
    return tx.update(updates, state, params, **extra)


def _conformed(new: Any, old: Any) -> Any:
    """Optax lets a None gradient erase its buffer, and a wider gradient widen it."""

    def like(old: Any, new: Any) -> Any:
        if new is None:
            return old
        differs = (
            hasattr(new, "dtype")
            and np.shape(new) == np.shape(old)
            and dtype_of(new) != dtype_of(old)
        )
        return jnp.asarray(new, dtype_of(old)) if differs else new

    return jax.tree.map(like, old, new)


def _mirrors(paths: list[str], node: Any) -> bool:
    """Whether `node` is a params-shaped tree, perhaps with leaves that `optax.masked` hid."""
    hidden = tuple(f"{path}/" for path in trees.masked_paths(node))
    shown = [path for path in paths if not f"{path}/".startswith(hidden)]
    return not traits_of(node).native and trees.flatten(node).paths == shown


def _buffer(state: Any, paths: list[str]) -> Any:
    """A params-shaped tree of `state`, which tells the shapes where there are no parameters."""

    def is_buffer(node: Any) -> bool:
        return _mirrors(paths, node) and not trees.masked_paths(node)

    return next(filter(is_buffer, jax.tree.leaves(state, is_buffer)), None)


def _restore_leaves(new: Any, old: Any, paths: list[str], gate: Gate) -> Any:
    """Undo the step of each leaf that isn't kept, in the parts that didn't see to it themselves."""
    keep = gate.keep_leaf
    if not keep:
        return new

    def restore(new: Any, old: Any) -> Any:
        if gate.is_settled(new, old):
            return new
        if own_way := traits_of(new).restore_leaves:
            return own_way(new, old, {path: keep.get(path, True) for path in paths})
        if not _mirrors(paths, new):
            return new
        own, values, treedef = trees.flatten(new)
        for i, (path, before) in enumerate(zip(own, trees.flatten(old).leaves, strict=True)):
            if path in keep and before is not None and not gate.is_settled(values[i], before):
                values[i] = jnp.where(keep[path], values[i], before)
        return treedef.unflatten(values)

    def is_unit(node: Any) -> bool:
        return bool(traits_of(node).restore_leaves) or _mirrors(paths, node)

    return jax.tree.map(restore, new, old, is_leaf=is_unit)


def moved_leaves(
    leaves: list[Leaf], steps: list[Any], state: Any, gate: Gate
) -> tuple[list[Any], Gate]:
    """For a part that follows what a wrapped one did: its steps, with None where it took none.

    A leaf with no gradient is left out, unless its update may come from earlier calls. The gate
    that is returned then tells whether one did.
    """
    delays = any_part(state, "delays")
    moved, unsure = [], {}
    for leaf, step in zip(leaves, steps, strict=True):
        maybe_missing = leaf.grad is None or leaf.path in gate.keep_leaf
        if delays and maybe_missing and leaf.trainable and is_inexact(step):
            unsure[leaf.path] = jnp.any(densified(step) != 0)
        moved.append(step if leaf.grad is not None or leaf.path in unsure else None)
    return moved, gate.with_leaves(gate.keep_leaf | unsure)
