"""A model as its paths and shapes show it."""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from optx.base import trees
from optx.model.by_names import terms
from optx.model.by_names.terms import words
from optx.model.roles import Shape

Names: TypeAlias = tuple[str, ...]

LONG_TABLE = 8  # Layers seldom narrow or widen by more than this factor.
COLORS = 4  # The most channels that an image has.


class Entry(NamedTuple):
    """What can be known about a parameter without its values.

    Attributes:
        path: Its path.
        shape: The shape of one layer of it, or None if another optimizer trains it.
        stacked: Whether it has an axis of layers, which `shape` leaves out.
        owner: The names of its Equinox layer's classes. Other frameworks keep no types.
    """

    path: str
    shape: Shape | None
    stacked: bool = False
    owner: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """An `Entry` with the `names` along its path."""

    names: Names
    path: str
    shape: Shape | None
    stacked: bool
    owner: str

    def __str__(self) -> str:
        return "each layer of " * self.stacked + trees.show(self.path)

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def is_kernel(self) -> bool:
        """Whether it has the name that a framework gives a layer's matrix."""
        return self.name in ("kernel", "weight") or (self.name == "w" and len(self.names) > 1)

    @property
    def layer(self) -> Names:
        return self.names[:-1] if self.is_kernel else self.names

    @property
    def module(self) -> Names:
        return self.layer[:-1]

    @functools.cached_property
    def label(self) -> frozenset[str]:
        """The words of the layer's name, or of its list's if it has only a number."""
        return next(filter(None, map(words, reversed(self.layer))), frozenset())

    @functools.cached_property
    def unnumbered(self) -> str:
        """The path without its numbers, which Keras and Haiku leave off the first of a kind."""
        return re.sub(r"_?\d+", "", self.path)

    @property
    def order(self) -> Names:
        """A key that sorts Dense_10 after Dense_9."""
        return tuple(re.sub(r"\d+", lambda number: number[0].zfill(9), x) for x in self.names)

    @property
    def is_gain(self) -> bool:
        return bool((self.label | words(self.owner)) & terms.NORM or words(self.name) & terms.GAIN)

    @property
    def in_attention(self) -> bool:
        named = self.label & (terms.INTO_HEADS | terms.FUSED) and "head" not in self.label
        return bool(named or words(self.path) & terms.ATTENTION)


class Model:
    """The leaves of a model, and ways to find their neighbours. `arrays` has those of rank 2."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        # A flat dict may have torch's dotted names.
        paths = [tuple(re.split("[/.]", x.path.removeprefix("params/"))) for x in entries]
        held: dict[Names, dict[str, Shape]] = collections.defaultdict(dict)
        for names, entry in zip(paths, entries, strict=True):
            held[names[:-1]][names[-1]] = entry.shape or ()

        def renamed(names: Names) -> Names:
            holder, shapes = names[:-1], held[names[:-1]]
            if holder and list(shapes) in (["0"], ["array"]):  # Such as Haliax's named arrays.
                return holder
            if holder and list(shapes) == ["0", "1"] and _is_layer(*shapes.values()):
                return (*holder, "wb"[int(names[-1])])
            return names

        self.leaves = [Leaf(renamed(names), *x) for names, x in zip(paths, entries, strict=True)]
        self.arrays = {x: x.shape for x in self.leaves if x.shape and len(x.shape) == 2}
        self._series: dict[str, list[Shape]] = collections.defaultdict(list)
        for leaf in sorted(self.arrays, key=lambda x: x.order):
            self._series[leaf.unnumbered].append(self.arrays[leaf])
        self._by_names = {leaf.names: leaf for leaf in self.leaves}
        self._inside: dict[Names, list[Leaf]] = collections.defaultdict(list)
        for leaf in self.leaves:
            for length in range(len(leaf.names) if leaf.shape is not None else 0):
                self._inside[leaf.names[:length]].append(leaf)

    def inside(self, module: Names) -> list[Leaf]:
        """The leaves with known shapes anywhere in `module`."""
        return self._inside.get(module, [])

    def beside(self, leaf: Leaf) -> list[Leaf]:
        """The other leaves with known shapes that have the same module."""
        return [x for x in self.inside(leaf.module) if x.module == leaf.module and x != leaf]

    def chained_axes(self, leaf: Leaf) -> set[int]:
        """The axes that could be the outputs, if arrays numbered like `leaf` feed each other."""
        pairs = list(itertools.pairwise(self._series[leaf.unnumbered]))
        return {i for i in (0, 1) if all(a[i] == b[1 - i] for a, b in pairs)}

    def sibling(self, leaf: Leaf, name: str) -> Leaf | None:
        return self._by_names.get((*leaf.names[:-1], name))

    def bias(self, leaf: Leaf) -> Leaf | None:
        """The bias of the layer whose matrix is `leaf`."""
        if leaf.name in ("kernel", "weight"):
            return self.sibling(leaf, "bias")
        return self.sibling(leaf, "b" + leaf.name[1:]) if leaf.name[:1] in ("w", "W") else None

    def bias_shape(self, leaf: Leaf) -> Shape:
        bias = self.bias(leaf)
        return (bias and bias.shape) or ()

    @functools.cached_property
    def has_layers(self) -> bool:
        """Whether a framework's layers made the tree, so that other names are hand-made arrays."""
        return any(x.is_kernel and x.layer and (x.name != "w" or self.bias(x)) for x in self.leaves)

    @functools.cached_property
    def table_shapes(self) -> set[Shape]:
        tables = (x for x in self.arrays if x.label & terms.TABLE)
        return {self.arrays[x] for x in tables if not x.label & terms.PROJECTION}


def _is_layer(first: Shape, second: Shape) -> bool:
    """Whether a pair of arrays is a matrix and its bias."""
    size = math.prod(second)
    return len(first) > 1 and size in second and size in first and first != second
