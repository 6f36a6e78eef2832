"""Let a rule read and write slots as plain arrays, whatever their format."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.arrays.indexed_slices import put_rows, take_rows
from optx.arrays.numerics import is_inexact, real_dtype, wide_dtype
from optx.arrays.rounding import straight_through
from optx.arrays.sharding import sharded_like
from optx.engine.slots import Slot
from optx.engine.step import Step
from optx.storage import formats
from optx.storage.formats import Stored


def dtype_for(slot: Slot, dtype: np.dtype) -> np.dtype:
    """The dtype in which a rule that computes in `dtype` reads `slot`."""
    return real_dtype(dtype) if slot.nonnegative else dtype


class Slots:
    """One leaf's slots as attributes, for the duration of one call of a rule.

    An assignment stores at once, and a later read returns what was stored. The update therefore
    depends on the new buffer and not on the old one, which lets XLA overwrite it in place.
    """

    _stored: dict[str, Stored]
    _declared: Mapping[str, Slot]
    _step: Step
    _dtype: np.dtype
    _rows: jax.Array | None
    _keep: jax.Array | None
    _assigned: dict[str, jax.Array]

    def __init__(
        self,
        stored: dict[str, Stored],
        declared: Mapping[str, Slot],
        step: Step,
        dtype: np.dtype,
        rows: jax.Array | None = None,
        keep: jax.Array | None = None,
    ) -> None:
        """Assignments replace entries of `stored`: only its `rows` if given, and only if `keep`."""
        vars(self).update(_stored=stored, _declared=declared, _step=step, _dtype=dtype)
        vars(self).update(_rows=rows, _keep=keep, _assigned={})

    def __getattr__(self, name: str) -> Any:
        if (part := self._part(name)) is None:
            return None
        slot, assigned = self._declared[name], self._assigned.get(name)
        if assigned is not None and slot.dtype is not None and is_inexact(part.values):
            return assigned  # As with Optax's mu_dtype, this step goes on with it unrounded.
        value = formats.format_of(part).decode(part, dtype_for(slot, self._dtype))
        if assigned is None or is_inexact(part.values):
            return value
        return straight_through(value, assigned.astype(value.dtype))  # Codes have no derivative.

    def __setattr__(self, name: str, value: Any) -> None:
        if (old := self._part(name)) is None:
            if value is not None:
                raise ValueError(f"The rule set slots.{name} where its Slot's shape gives None.")
            return
        if np.shape(value) not in ((), old.values.shape):
            raise ValueError(
                f"The rule set slots.{name} to shape {np.shape(value)}, but it has the shape "
                f"{old.values.shape}; give its Slot a shape if that isn't the gradient's."
            )
        slot, is_scalar = self._declared[name], np.shape(value) != old.values.shape
        if is_scalar:
            value = jnp.zeros_like(old.values, wide_dtype([value])) + value
        if is_scalar or slot.shape is not None:
            value = sharded_like(jnp.asarray(value), old.values)
        self._assigned[name] = value
        is_fixed = slot.dtype is not None and is_inexact(old.values)
        form = formats.Plain(slot.dtype) if is_fixed else formats.format_of(old)
        if self._keep is not None:
            # The old value encodes to itself. To select afterwards, XLA would copy the slot.
            value = jnp.where(self._keep, value, form.decode(old, dtype_for(slot, self._dtype)))
        dither = functools.partial(self._step.dither, zlib.crc32(name.encode()))
        bits = formats.to_nearest if slot.rounding == "nearest" else dither
        new = form.encode(value, old, bits, self._keep)
        if (rows := self._rows) is not None:
            new = jax.tree.map(
                lambda whole, x: put_rows(whole, rows, x) if x.ndim else x, self._stored[name], new
            )
        self._stored[name] = new

    def _part(self, name: str) -> Stored | None:
        if name not in self._declared:
            raise AttributeError(
                f"The rule uses slots.{name} but declares only {list(self._declared)}; "
                "add it to the Rule's slots."
            )
        stored, rows = self._stored.get(name), self._rows
        if rows is None:
            return stored
        # All rows share a scalar.
        return jax.tree.map(lambda x: take_rows(x, rows) if x.ndim else x, stored)
