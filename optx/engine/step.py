"""What a rule can know about the step that it is taking."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optx.arrays import rounding
from optx.base import checks

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The current step of the current leaf. The engine makes these.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> harmonic = optx.Rule(lambda g, slots, step: g / step.count)
        >>> tx = optx.scale_by_rule(harmonic)
        >>> _, state = tx.update(jnp.ones(1), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.ones(1), state)[0])
        [0.5]
    """

    _g: jax.Array
    _counts: jax.Array
    _position: jax.Array
    _rate: jax.Array | None
    _param: jax.Array | None
    _weight_decay: jax.Array | None
    _places: list[jax.Array] | None = None
    """Where `g` lies in its leaf, if it is only a part."""
    _layer: jax.Array | None = None
    """Which of its leaf's matrices or layers this is."""
    _lazy: bool = False

    @property
    def count(self) -> jax.Array:
        """t, as a float: the number of gradients that this leaf has had, this one included."""
        return self.of_count(lambda t: t)

    def of_count(self, fun: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`fun(step.count)` for an elementwise `fun`, computed once for all leaves."""
        return self._own(fun(self._counts.astype(jnp.finfo(self._g.dtype).dtype)))

    def debias(self, average: jax.Array, decay: checks.Scalar) -> jax.Array:
        """Correct a moving average for its start at zero: `average / (1 - decay**t)`."""
        return average * self.of_count(lambda t: 1 / (1 - decay**t))

    def every(self, steps: Any, refresh: Callable[[T], T], old: T, *, start: int = 0) -> T:
        """`refresh(old)` when t - `start` is a multiple of `steps`, and otherwise `old`."""
        period = jnp.asarray(steps).astype(self._counts.dtype)
        return self.when(self._own((self._counts - start) % period == 0), refresh, old)

    def when(self, due: jax.Array, refresh: Callable[[T], T], old: T) -> T:
        """`refresh(old)` if `due`, and otherwise `old`, without doing the work."""

        def refresh_if_due(old: T) -> T:
            return jax.tree.map(lambda new, old: jnp.where(due, new, old), refresh(old), old)

        return jax.lax.cond(_any_in_batch(due), refresh_if_due, lambda old: old, old)

    @property
    def rate(self) -> jax.Array:
        """The learning rate; 1 in a `scale_by_*` piece."""
        return jnp.ones((), jnp.finfo(self._g.dtype).dtype) if self._rate is None else self._rate

    @property
    def weight_decay(self) -> checks.Scalar:
        """This leaf's decay, for a rule that applies it itself; 0 if the mask leaves it out."""
        return 0.0 if self._weight_decay is None else self._weight_decay

    @property
    def param(self) -> jax.Array:
        """The parameter, in the shape and dtype of `g`."""
        return self._given_param().astype(self._g.dtype)

    @property
    def param_dtype(self) -> np.dtype:
        """The dtype that the parameter is kept in."""
        return self._given_param().dtype

    def random_bits(self, seed: Any = 0) -> jax.Array:
        """Uniform uint32 values shaped like `g`, fresh for each seed, step, leaf and element."""
        return self._bits(
            rounding.mix(jnp.asarray(seed, jnp.uint32)) + self._counts.astype(jnp.uint32)
        )

    def dither(self, seed: int | jax.Array = 0) -> jax.Array:
        """Like `random_bits`, but each element's values are spread evenly over the steps.

        Rounding a slow average with these leaves an error of about one rounding step, where
        independent draws would add up to a random walk. An even sequence resonates with whatever
        recurs at certain periods, so it starts afresh every 4,096 steps, and on every step for lazy
        rows, which see only some of the steps.
        """
        golden = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio
        counts = self._counts.astype(jnp.uint32)
        start = self._bits(jnp.uint32(seed) + (counts if self._lazy else counts // 4096))
        return start + self._own(counts * golden)

    def _bits(self, keys: jax.Array) -> jax.Array:
        key = self._own(rounding.mix(rounding.mix(keys) + jnp.arange(len(keys), dtype=jnp.uint32)))
        if self._layer is not None:
            key = rounding.mix(key + self._layer.astype(jnp.uint32))
        return rounding.random_bits(key, self._g.shape, self._places)

    def _own(self, per_leaf: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(per_leaf, [self._position], [1]).reshape(())

    def _given_param(self) -> jax.Array:
        if self._param is None:
            raise MissingParamsError
        return self._param


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: jax.Array) -> jax.Array:
    """One flag for a whole `vmap`, under which a `cond` would otherwise run both branches."""
    return flag


_any_in_batch.def_vmap(lambda size, batched, flags: (flags.any(0), False))


class MissingParamsError(Exception):
    """A rule asked for its parameter. The engine adds the leaf's path."""
