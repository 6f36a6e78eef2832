"""Composition."""

from typing import Any

import optax

from optx.base import checks
from optx.base.values import Transformation, transformation


@transformation
def chain(*transformations: optax.GradientTransformation) -> Transformation[tuple[Any, ...]]:
    """g ↦ last(…first(g)): `optax.chain`, with the same state, as a value.

    Examples:
        >>> import optx
        >>> tx = optx.chain(optx.clip(1.0), optx.sgd(0.1))
        >>> tx == optx.chain(optx.clip(1.0), optx.sgd(learning_rate=0.1))
        True
    """
    for number, stage in enumerate(transformations, 1):
        checks.init_and_update(f"Stage {number} of chain", stage)
    return Transformation(*optax.chain(*transformations))
