"""The argument `stacked`, which names the leaves that hold many layers along one axis."""

from typing import TypeAlias

import numpy as np

from optx.base import masks, trees
from optx.base.types import Params

Stacked: TypeAlias = masks.Patterns


def checked(stacked: Stacked | None) -> Stacked | None:
    """`stacked` in a hashable form, or None if it names no leaf."""
    return None if stacked is None else masks.as_patterns("stacked", stacked) or None


def layer_axes(stacked: Stacked | None, params: Params) -> list[int | None]:
    """For each leaf of `params` the axis that counts its layers, or None if it has none."""
    paths, leaves, _ = trees.flatten(params)
    taken = masks.selected(stacked, params, "stacked") if stacked else [False] * len(leaves)
    for path, leaf, is_taken in zip(paths, leaves, taken, strict=True):
        if is_taken and leaf is not None and not np.ndim(leaf):
            raise ValueError(f"stacked matches the scalar {trees.show(path)}, which has no layers.")
    return [0 if is_taken else None for is_taken in taken]
