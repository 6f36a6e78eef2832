"""A model as its paths and shapes show it, and the words that they use."""

import collections
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from optx.model.roles import Shape

Names: TypeAlias = tuple[str, ...]

INTO_HEADS = frozenset({"query", "key", "value", "q", "k", "v", "wq", "wk", "wv"})
FUSED = frozenset({"qkv", "kv", "wqkv"})
OUT_OF_HEADS = frozenset({"out", "output", "o", "wo"})
HEAD = frozenset({"head", "classifier", "logits", "unembed", "unembedding", "readout", "pred"})
CONVOLUTION = frozenset({"conv", "convolution", "deconv", "upconv"})
PROJECTION = frozenset({"proj", "projection", "linear", "dense", "fc", "mlp", "modulation"})
PROJECTION |= {"project", "mix", "mixer", "mixing"}
TABLE = frozenset({"embedding", "embeddings", "embed", "embedder", "emb", "wte", "wpe"})
TABLE |= {"table", "tables"}
_ATTENTION = frozenset({"attention", "attn", "mha", "multihead"})
_NORM = frozenset({"norm", "layernorm", "rmsnorm", "batchnorm", "groupnorm", "ln", "bn"})
_GAIN = frozenset({"scale", "gain", "gamma", "beta"})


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

    @property
    def is_gain(self) -> bool:
        return bool((self.label | words(self.owner)) & _NORM or words(self.name) & _GAIN)

    @property
    def in_attention(self) -> bool:
        named = self.label & (INTO_HEADS | FUSED) and "head" not in self.label
        return bool(named or words(self.path) & _ATTENTION)


class Model:
    """The leaves of a model, and ways to find a leaf's neighbours."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        # A flat dict may have torch's dotted names.
        paths = [tuple(re.split("[/.]", x.path.removeprefix("params/"))) for x in entries]
        sizes = collections.Counter(names[:-1] for names in paths)

        def unboxed(names: Names) -> Names:  # Such as Haliax's named arrays.
            is_box = names[-1] in ("0", "array") and len(names) > 1 and sizes[names[:-1]] == 1
            return names[:-1] if is_box else names

        self.leaves = [Leaf(unboxed(names), *x) for names, x in zip(paths, entries, strict=True)]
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

    def sibling(self, leaf: Leaf, name: str) -> Leaf | None:
        return self._by_names.get((*leaf.names[:-1], name))

    def bias(self, leaf: Leaf) -> Leaf | None:
        """The bias of the layer whose matrix is `leaf`."""
        if leaf.name == "w":
            return self.sibling(leaf, "b")
        return self.sibling(leaf, "bias") if leaf.is_kernel else None

    def bias_shape(self, leaf: Leaf) -> Shape:
        bias = self.bias(leaf)
        return (bias and bias.shape) or ()

    @functools.cached_property
    def has_layers(self) -> bool:
        """Whether a framework's layers made the tree, so that other names are hand-made arrays."""
        return any(x.is_kernel and x.layer and (x.name != "w" or self.bias(x)) for x in self.leaves)

    @functools.cached_property
    def table_widths(self) -> set[int]:
        named = (x for x in self.leaves if x.label & TABLE and not x.label & PROJECTION)
        return {x.shape[-1] for x in named if x.shape and len(x.shape) == 2}


@functools.cache
def words(text: str) -> frozenset[str]:
    """The words of a path: `SelfAttention_0/q_proj` has self, attention, q and proj."""
    return frozenset(word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text))
