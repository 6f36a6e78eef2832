"""Names for the trees that transformations pass around. A type checker can't see inside them."""

from typing import Any, TypeAlias

import jax

Params: TypeAlias = Any
"""A model's weights: any tree of arrays, or of their shapes."""

Updates: TypeAlias = Any
"""Gradients, or what a transformation made of them, in the structure of the parameters."""

State: TypeAlias = Any
"""What some transformation's `init` returned."""

Tree: TypeAlias = Any
"""Any other tree."""

Gradient: TypeAlias = Any
"""One leaf of `Updates`: an array or `IndexedSlices`, or None where the leaf is skipped."""

DType: TypeAlias = Any
"""Anything that `jnp.dtype` takes."""


Weight: TypeAlias = Any
"""One leaf of `Params`."""

Flag: TypeAlias = bool | jax.Array
"""A truth value that may be traced."""
