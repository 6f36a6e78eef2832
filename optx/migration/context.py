"""What a reader knows besides the state: the parameters, and where in the state it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from optx.base import trees
from optx.migration import nested
from optx.migration.portable import Part


class Model(NamedTuple):
    """The parameters, under the paths that the state being read has for them."""

    params: dict[str, Any]
    order: list[str]
    """Paths whose order is that in which the state's parameters were flattened."""
    has_fields: bool
    """Whether a class's fields give that order, so that nothing tells where a removed leaf was."""
    trained: frozenset[str] = frozenset()
    packed: frozenset[str] = frozenset()
    """The leaves that the new recipe trains and packs, with whose help format 1's pack is read."""

    @classmethod
    def of(cls, params: Any, old_path: Callable[[str], str] = str) -> "Model":
        paths, leaves, _ = trees.flatten(params)
        trees.require_distinct(paths)
        keys = (key for path, _ in jax.tree.leaves_with_path(trees.unboxed(params)) for key in path)
        has_fields = any(isinstance(key, jax.tree_util.GetAttrKey) for key in keys)
        old = dict(zip(map(old_path, paths), leaves, strict=True))
        order = list(old) if has_fields else paths  # A dict's order changes with its keys.
        return cls({x: old[x] for x in nested.Order(order).sorted(old)}, order, has_fields)


class Context(NamedTuple):
    """Where in a state a part is."""

    model: Model
    scopes: list[list[str]]
    """The leaves that it may have been given, likeliest first."""
    place: tuple[str, ...] = ()
    windows: int = 0
    in_pack: bool = False
    ends_chain: bool = False

    def part(self, kind: str, **contents: Any) -> Part:
        return Part(kind, self.place, self.windows, **contents)

    def arrays(self, node: Any) -> dict[str, Any]:
        paths = self.model.params
        return nested.arrays(node, [f"whole/{x}" for x in paths] if self.in_pack else paths)
