"""Which slots a leaf has and how they are held: make them, and check those that come back."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.arrays import jax_names
from optx.arrays.indexed_slices import IndexedSlices
from optx.arrays.numerics import is_inexact, wide_dtype
from optx.arrays.sharding import filled_like, partitioned, replicated
from optx.base import trees
from optx.engine.across_devices import made_at_rest, mesh_of
from optx.engine.rule import Rule
from optx.engine.slot_access import dtype_for
from optx.engine.slots import Slot
from optx.engine.views import View, as_rows
from optx.storage import formats
from optx.storage.formats import Stored


class Treatment(NamedTuple):
    """How the engine steps one leaf."""

    rule: Rule
    view: View | None
    """What the rule is mapped over; None if it is called once."""
    stacked: bool
    lazy: bool
    state_dtype: np.dtype | None

    def new_slots(self, path: str, param: Any) -> dict[str, Stored]:
        """The leaf's slots before the first step, sharded as the parameter is."""
        return {
            name: self._filled(self.rule.slots[name], like, param)
            for name, like in self.layouts(path, param).items()
        }

    def layouts(self, path: str, param: Any) -> dict[str, Stored]:
        """The shapes and dtypes of the slots of a leaf like `param`."""
        layouts = {}
        for name, slot in self.rule.slots.items():
            natural = dtype_for(slot, wide_dtype([param]))
            wishes = (slot.dtype, self.state_dtype if slot.shape is None else None)
            asked = next((dtype for dtype in wishes if dtype is not None), natural)
            if natural.kind == "c" and np.dtype(asked).kind != "c":
                raise ValueError(
                    f"The parameter at {trees.show(path)} is complex, and a slot of "
                    f"{np.dtype(asked)} would lose its imaginary part; leave the state's dtype at "
                    "None."
                )
            shape = self._shape(name, slot, path, np.shape(param))
            if shape is not None:
                layouts[name] = formats.layout(
                    shape,
                    asked,
                    signed=not slot.nonnegative,
                    by_row=self.lazy and slot.dtype is None,
                    precise=slot.rounding == "precise",
                )
        return layouts

    def check(self, path: str, param: Any, stored: dict[str, Stored]) -> None:
        """Refuse slots that were saved in another format. Floats of any width read as they are."""
        layouts = self.layouts(path, param)
        for name in sorted(layouts.keys() | stored.keys()):
            found, expected = stored.get(name), layouts.get(name)
            if _signature(found) != _signature(expected):
                raise ValueError(
                    f"The state's slot {name!r} at {trees.show(path)} is {_signature(found)}, but "
                    f"this optimizer keeps {_signature(expected)}. It comes from another recipe or "
                    "format; convert it with optx.migrate(state, tx, params)."
                )

    def check_rows(self, path: str, grad: Any, stored: dict[str, Stored]) -> None:
        """Refuse lazy rows of stacked tables where the state doesn't keep such rows apart."""
        if not (self.lazy and isinstance(grad, IndexedSlices) and grad.depth > 1):
            return
        shapes = {x.shape[: grad.depth] for x in jax.tree.leaves(stored) if x.ndim}
        if self.rule.scope == "row" or shapes - {grad.shape[: grad.depth]}:
            raise ValueError(
                f"The gradient at {trees.show(path)} lists rows of stacked tables, but the rule or "
                "state_dtype keeps state that such rows share. Store the tables as one matrix, and "
                "look up table[feature * rows + ids]."
            )

    def _shape(
        self, name: str, slot: Slot, path: str, leaf: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        if slot.shape is None:
            return leaf
        seen = as_rows(leaf) if self.rule.scope == "row" else leaf
        count = () if self.view is None else self.view.shape(leaf)[:1]
        own = slot.shape(*(seen if self.view is None else self.view.shape(leaf)[1:]))
        if own is None:
            return None
        one_a_row = self.rule.scope == "row" and tuple(own[:1]) == seen[:1]
        if self.lazy and own and not one_a_row:
            raise ValueError(
                f"lazy is True, but the slot {name!r} at {trees.show(path)} has the shape {own}, "
                "which isn't one entry a row of a rule of scope 'row'; leave lazy out."
            )
        return (*count, *own)

    def _filled(self, slot: Slot, like: Stored, param: Any) -> Stored:
        plain = is_inexact(like.values)
        dtype = like.values.dtype if plain else jnp.float32
        if callable(slot.initial):
            # A copy, since the state and the parameters are donated together.
            full = jnp.array(self._initial(slot, jnp.asarray(param, wide_dtype([param]))), dtype)
            if full.shape != like.values.shape:
                raise ValueError(
                    f"A slot's initial gave the shape {full.shape}; return {like.values.shape}."
                )
        elif self._is_spread(slot, param):
            full = made_at_rest(_Zeros(like.values.shape, dtype), param)
            full += jnp.asarray(slot.initial, dtype)
        elif like.values.shape != np.shape(param):
            full = self._beside(param, jnp.full(like.values.shape, slot.initial, dtype))
        elif plain:
            full = filled_like(param, slot.initial, dtype)
        else:  # The barrier keeps XLA from folding a table-sized constant while it compiles.
            initial = jax.lax.optimization_barrier(jnp.asarray(slot.initial, dtype))
            full = filled_like(param, 0, dtype) + initial
        if plain:
            return Stored(full, {})
        values, scales = _encoded(full, like.values, tuple(like.scales.items()))
        return Stored(values, {k: x if x.ndim else replicated(x, param) for k, x in scales.items()})

    def _initial(self, slot: Any, param: jax.Array) -> jax.Array:
        view = self.view
        if slot.shape is None:
            return slot.initial(param)
        if self._is_spread(slot, param):
            return made_at_rest(_ForEach(slot.initial, view), param)
        if view is not None:
            made = partitioned(_ForEach(slot.initial, view), param)
        elif self.rule.scope == "row":
            made = partitioned(lambda p: slot.initial(p.reshape(as_rows(p.shape))), param)
        else:
            made = partitioned(slot.initial, param)
        return self._beside(param, made)

    def _is_spread(self, slot: Slot, param: Any) -> bool:
        return bool(slot.shape and self.rule.scope == "matrix" and mesh_of(param))

    def _beside(self, param: Any, slot: jax.Array) -> jax.Array:
        """A slot of its own shape, on the devices of `param`."""
        if jax_names.is_traced(param) and jax_names.varying_axes(param):  # In a shard_map.
            slot += filled_like(param.sum(), 0, slot.dtype)
        has_rows = self.rule.scope == "row" and slot.ndim and slot.shape[:1] == np.shape(param)[:1]
        if not (has_rows and isinstance(param, jax.Array)):
            return replicated(slot, param)
        rows = filled_like(param.sum(tuple(range(1, param.ndim))), 0, slot.dtype)
        return jax.lax.expand_dims(rows, range(1, slot.ndim)) + slot


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encoded(x: jax.Array, values: Any, scales: tuple[tuple[str, Any], ...]) -> Stored:
    """`x` in this layout. Outside `jit`, each of its many steps would be compiled."""
    like = Stored(values, dict(scales))
    return formats.format_of(like).encode(x, like, formats.to_nearest)


@dataclasses.dataclass(frozen=True)
class _Zeros:
    """Like `_ForEach`, a function that compares by value, so that equal leaves compile once."""

    shape: tuple[int, ...]
    dtype: Any

    def __call__(self, param: jax.Array) -> jax.Array:
        return jnp.zeros(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class _ForEach:
    initial: Any
    view: Any

    def __call__(self, param: jax.Array) -> jax.Array:
        return jax.vmap(self.initial)(self.view.split(param))


def _signature(stored: Stored | None) -> str:
    if stored is None:
        return "absent"
    kind = "float" if is_inexact(stored.values) else stored.values.dtype
    beside = (f" with {k} {x.dtype}{list(x.shape)}" for k, x in sorted(stored.scales.items()))
    return f"{kind}{list(np.shape(stored.values))}{''.join(beside)}"
