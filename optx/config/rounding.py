"""Refuse 16-bit weights that wouldn't be rounded as a config without a rounding wrapper says."""

from collections.abc import Sequence

from jax import Array

from optx.arrays.numerics import is_half
from optx.base import trees
from optx.base.values import Transformation
from optx.compat.arguments import checking_leaves
from optx.config.sections import ConfigError, Entry


def checked(tx: Transformation, optimizers: Sequence[str], off: Entry | None) -> Transformation:
    """`tx`, which is made of `optimizers`. `off` is `stochastic_rounding`, if that is false."""
    # The draws need a step count, which only the wrapper could add to a contributed optimizer.
    families = ("optx", "optax") if off else ("optax.contrib",)
    name = next((name for name in optimizers if name.rpartition(".")[0] in families), None)
    if off:
        problem = f"{name} rounds it stochastically, though {off}; remove that key"
    else:
        problem = (
            f"{name} would lose its small steps; add stochastic_rounding: true or kahan: true. "
            "To go on rounding to nearest, add stochastic_rounding: false"
        )

    def check(path: str, leaf: Array) -> None:
        if is_half(leaf):
            raise ConfigError(f"The weight at {trees.show(path)} is {leaf.dtype}, and {problem}.")

    return checking_leaves(tx, check) if name else tx
