"""What a rule is, and what it can see."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.base import checks, noise


@dataclasses.dataclass(frozen=True)
class Slot:
    """A buffer that a rule keeps for each parameter, element for element.

    Args:
        initial: Its value before the first step.
        nonnegative: Whether it holds magnitudes, such as an average of squares. Such a slot is real
            for complex parameters, and 8-bit storage never rounds it down to zero, so declare it
            for anything that the rule divides by.
        dtype: A fixed dtype in place of the optimizer's `state_dtype`. It is rounded to nearest,
            and only after the step.

    Examples:
        >>> import optx
        >>> optx.Slot(0.1, nonnegative=True).initial
        0.1
    """

    initial: checks.Scalar = 0.0
    nonnegative: bool = False
    dtype: Any = None


class Rule:
    """One algorithm: its slots, and a function on plain arrays.

    The engine calls `update(g, slots, step, **hyperparameters)` for each leaf. `g` is the gradient
    in at least float32. The function reads and assigns `slots.<name>` and returns the direction d;
    an optimizer then steps by `p ← p - lr·d`. It must work element by element, because `g` may be a
    few rows of a table. Define it at module level, so that JAX compiles it once.

    Args:
        update: The function.
        slots: Each slot's name, with a `Slot` or just its initial value.
        applies_rate: Whether `update` multiplies by `step.rate` itself, as rules do that keep the
            rate inside a momentum buffer.
        **hyperparameters: Passed on to `update`. A callable is a schedule, and arrives as its
            value at the 0-based step. Anything but an array must be hashable.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> def signum(g, slots, step, beta):
        ...     slots.mu = beta * slots.mu + (1 - beta) * g
        ...     return jnp.sign(slots.mu)
        >>> tx = optx.optimizer(optx.Rule(signum, {"mu": 0.0}, beta=0.9), learning_rate=0.5)
        >>> print(tx.update(jnp.array([3.0, -2.0]), tx.init(jnp.zeros(2)))[0])
        [-0.5  0.5]
    """

    def __init__(
        self,
        update: Callable[..., jax.Array],
        slots: Mapping[str, Slot | checks.Scalar] | None = None,
        *,
        scope: str | None = None,
        applies_rate: bool = False,
        **hyperparameters: Any,
    ) -> None:
        try:
            inspect.signature(update).bind(None, None, None, **hyperparameters)
        except TypeError as error:
            arguments = ", ".join(["g", "slots", "step", *hyperparameters])
            raise TypeError(f"update must be a function of ({arguments}): {error}.") from None
        if not isinstance(slots, Mapping | None):
            raise TypeError(f"slots is {slots!r}; map names to initial values, as in {{'mu': 0}}.")
        self.update = update
        self.slots = {name: _as_slot(name, slot) for name, slot in (slots or {}).items()}
        self.applies_rate = checks.flag("applies_rate", applies_rate)
        self.hyperparameters = {k: _as_hyperparameter(k, v) for k, v in hyperparameters.items()}


def _as_hyperparameter(name: str, value: Any) -> Any:
    if isinstance(value, float | np.floating | np.ndarray | jax.Array):
        return checks.number(name, value, "[-inf, inf]")
    if not (callable(value) or isinstance(value, Hashable)):
        raise TypeError(f"{name} is {value!r}; pass a number, a schedule or a hashable constant.")
    return value


def _as_slot(name: str, slot: Slot | checks.Scalar) -> Slot:
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
        raise ValueError(f"slots has the name {name!r}; use an identifier with no leading _.")
    slot = slot if isinstance(slot, Slot) else Slot(slot)
    interval = "[0, inf)" if slot.nonnegative else "(-inf, inf)"
    return dataclasses.replace(slot, initial=checks.number(f"slot {name}", slot.initial, interval))


class Step:
    """What a rule can know about the current step of the current leaf. The engine makes these.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> harmonic = optx.Rule(lambda g, slots, step: g / step.count)
        >>> tx = optx.scale_by_rule(harmonic)
        >>> _, state = tx.update(jnp.ones(1), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.ones(1), state)[0])
        [0.5]
    """

    def __init__(
        self,
        like: jax.Array,
        counts: jax.Array,
        position: jax.Array,
        rate: jax.Array | None,
        param: jax.Array | None,
        rows: jax.Array | None,
    ) -> None:
        self._like, self._counts, self._position = like, counts, position
        self._rate, self._param, self._rows = rate, param, rows

    @property
    def count(self) -> jax.Array:
        """t, as a float: the number of gradients that this leaf has had, this one included."""
        return self.of_count(lambda t: t)

    def of_count(self, fun: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`fun(step.count)` for an elementwise `fun`, computed once for all leaves."""
        return self._own(fun(self._counts.astype(jnp.finfo(self._like.dtype).dtype)))

    def debias(self, average: jax.Array, decay: checks.Scalar) -> jax.Array:
        """Correct a moving average for its start at zero: `average / (1 - decay**t)`."""
        return average * self.of_count(lambda t: 1 / (1 - decay**t))

    @property
    def rate(self) -> jax.Array:
        """The learning rate; 1 in a `scale_by_*` piece."""
        return jnp.ones((), jnp.finfo(self._like.dtype).dtype) if self._rate is None else self._rate

    @property
    def param(self) -> jax.Array:
        """The parameter, in the dtype of `g`."""
        return self._given_param().astype(self._like.dtype)

    @property
    def param_dtype(self) -> np.dtype:
        """The dtype that the parameter is kept in."""
        return self._given_param().dtype

    def random_bits(self, seed: Any = 0) -> jax.Array:
        """Uniform uint32 values shaped like `g`, fresh for each seed, step, leaf and element."""
        return self._bits(
            noise.mix(jnp.asarray(seed, jnp.uint32)) + self._counts.astype(jnp.uint32)
        )

    def dither(self, seed: int = 0) -> jax.Array:
        """Like `random_bits`, but each element's values are spread evenly over the steps.

        Rounding a slow average with these leaves an error of about one rounding step, where
        independent draws would add up to a random walk.
        """
        golden = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio
        start = self._bits(jnp.full_like(self._counts, np.uint32(seed), jnp.uint32))
        return start + self._own(self._counts.astype(jnp.uint32) * golden)

    def _bits(self, keys: jax.Array) -> jax.Array:
        keys = noise.mix(noise.mix(keys) + jnp.arange(len(keys), dtype=jnp.uint32))
        return noise.random_bits(self._own(keys), self._like.shape, self._rows)

    def _own(self, per_leaf: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(per_leaf, [self._position], [1]).reshape(())

    def _given_param(self) -> jax.Array:
        if self._param is None:
            raise MissingParamsError
        return self._param


class MissingParamsError(Exception):
    """A rule asked for its parameter. The engine adds the leaf's path."""
