"""A model's linear maps, of which only the sizes and the numbering tell which feeds which."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optx.model.by_names import terms
from optx.model.by_names.leaves import COLORS, LONG_TABLE, Leaf, Model, Names
from optx.model.by_names.terms import words
from optx.model.roles import Role
from optx.model.views import IN, OUT, STACK

_INNER = {"up", "gate", "gating", "router", "expert", "experts", "moe", "lora"}
_INNER |= {"modulation", "film", "lstm", "gru", "rnn", "cell", "recurrent"}


class Layer(NamedTuple):
    """A linear map, with its numbers of features. A convolution's are its channels."""

    leaf: Leaf
    inputs: int
    outputs: int
    convolution: bool

    @property
    def widens(self) -> bool:
        return self.outputs > self.inputs

    def fits(self, later: "Layer") -> bool:
        """Whether its outputs could be the inputs of `later`."""
        if self.convolution:
            is_flattened = not later.convolution and later.inputs % self.outputs == 0
            return later.inputs == self.outputs or is_flattened
        parts, rest = divmod(self.outputs, later.inputs)
        if later.convolution:  # A decoder reshapes a wide layer's outputs into an image.
            return rest == 0 and later.inputs > COLORS and self.widens
        is_fused = parts in (2, 3) and later.outputs == self.inputs  # As in QKV, or a gated unit.
        return rest == 0 and (parts == 1 or is_fused)


class Network:
    """The leaves that have been taken for linear maps so far.

    Attributes:
        layers: Those maps, in the order of their names.
        unseen: The kernels that another optimizer trains, whose shapes aren't known.
        widths: The widths of the embeddings.
        tables: The shapes of those that a head could map onto, which positions aren't.
        rows: Their lengths.
        has_head: Whether a table or another optimizer's leaf is the head.
        blocks: The layers that several blocks have.
        chains: The modules that are plain perceptrons.
        free: The layers whose place doesn't rule out that they are heads.
    """

    def __init__(self, model: Model, roles: Mapping[str, Role]) -> None:
        maps = [x for x in model.leaves if roles[x.path].kind == "hidden"]
        tables = [x for x in model.leaves if roles[x.path].kind == "embedding"]
        self.model, self.has_table = model, bool(tables)
        shapes = {x: x.shape for x in tables if x.shape and 0 not in x.shape}
        self.widths = {shape[-1] for shape in shapes.values()}
        self.tables = [y for x, y in shapes.items() if not words(x.path) & terms.POSITIONS]
        self.rows = {shape[0] for shape in self.tables}
        self.unseen = [x for x in maps if x.shape is None and x.is_kernel]
        heads = (x for x in model.leaves if roles[x.path].kind == "head")
        self.has_head = any(heads) or any(x.label & terms.HEAD for x in self.unseen)
        seen = sorted((x for x in maps if x.shape and 0 not in x.shape), key=lambda x: x.order)
        self.layers = [_layer(x, roles[x.path]) for x in seen]
        biases = set(map(model.bias, model.leaves))
        vectors = (x.shape for x in model.leaves if x.shape and (len(x.shape) == 1 or x in biases))
        self._vectors = collections.Counter(map(math.prod, vectors))
        self._outputs = collections.Counter(x.outputs for x in self.layers)

        # A module that holds everything is the model, whatever its name.
        levels = zip(*(x.module for x in seen + tables + self.unseen), strict=False)
        self._top = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        self._series: dict[str, list[Layer]] = collections.defaultdict(list)
        modules = collections.defaultdict(list)
        for x in self.layers:
            self._series[x.leaf.unnumbered].append(x)
            modules[x.leaf.module].append(x)
        self.chains = [x for x in modules.values() if is_chain(x)]
        plain = (x for x in self.layers if x.convolution or len(x.leaf.shape or ()) == 2)
        self.blocks = list(filter(self.repeats, self.layers))
        self.free = [x for x in plain if not (self.repeats(x) or self.is_inner(x))]

    def names(self, layer: Layer) -> Names:
        """The names that lead to `layer` from the top of the model."""
        return layer.leaf.layer[self._top :]

    def words(self, layer: Layer) -> frozenset[str]:
        return words("/".join(self.names(layer)))

    def series(self, layer: Layer) -> list[Layer]:
        """The layers whose paths differ from its own only in their numbers, in order."""
        return self._series[layer.leaf.unnumbered]

    def repeats(self, layer: Layer) -> bool:
        """Whether several blocks have this layer."""
        series = self.series(layer)
        return layer.leaf.stacked or series[0].leaf.module != series[-1].leaf.module

    def feeds(self, layer: Layer) -> bool:
        return any(layer.fits(x) for x in self.layers if x != layer)

    def is_only_source(self, layer: Layer) -> bool:
        """Whether no other layer or table gives as many outputs."""
        return self._outputs[layer.outputs] == 1 and layer.outputs not in self.widths

    def ends_chain(self, layer: Layer) -> bool:
        return any(layer == chain[-1] for chain in self.chains)

    def may_have_bias(self, layer: Layer) -> bool:
        """Whether there is a vector for each layer with as many outputs."""
        return self._vectors[layer.outputs] >= self._outputs[layer.outputs]

    def has_source(self, layer: Layer) -> bool:
        """Whether another layer has just as many outputs as it has inputs."""
        return self._outputs[layer.inputs] > (layer.inputs == layer.outputs)

    def is_fed(self, layer: Layer) -> bool:
        """Whether its inputs could be some outputs: joined, flattened, or cut as a cell's are."""
        others = [x for x in self.layers if x != layer]
        joined = (x.outputs for x in others if x.convolution or self.is_inner(x))
        cut = (x.outputs for x in others if self.is_inner(x))
        return (
            self.has_source(layer)
            or any(layer.inputs % n == 0 for n in [*joined, *self.widths])
            or any(n % layer.inputs == 0 for n in cut)
        )

    def around_the_data(self, layer: Layer) -> list[Layer]:
        """`layer` and those that it fits, if it may give back the size of the data that they take.

        Widening and narrowing again is rather a block's work, unless the blocks are elsewhere.
        """
        data, width = layer.outputs, layer.inputs
        takers = [x for x in self.layers if x.inputs == data]
        body = [x for x in self.layers if x.inputs == width and x != layer]
        has_blocks = any(x.widens for x in body) and not self.has_table
        has_stem = any(x.convolution and not self.has_source(x) for x in self.layers)
        is_end = body if data < width else data > width * (1 if has_blocks else LONG_TABLE)
        if is_end and takers and self.is_only_source(layer) and not has_stem:
            return [x for x in self.free if x == layer or x in takers]
        return []

    def loose_ends(self) -> list[Layer]:
        """The layers that could be heads, and whose outputs fit no other layer's inputs."""
        twins = (x for *_, x in self.chains if self.repeats(x) and not self.is_inner(x))
        has_biases = all(map(self.may_have_bias, self.layers))
        return [
            x
            for x in [*self.free, *(x for x in twins if not x.widens)]
            if (x.leaf.is_kernel or has_biases)  # Otherwise the arrays may be of no one network.
            and not (x.convolution and (x.outputs % x.inputs == 0 or x.inputs <= COLORS))
            and not any(_may_come_after(other, x.leaf) for other in self.unseen)
            and not any(x.fits(other) for other in self._may_follow(x))
        ]

    def _may_follow(self, layer: Layer) -> list[Layer]:
        """Without the layer that takes the data, whose size the outputs may well have too."""
        first, *_ = series = self.series(layer)
        others = [x for x in self.layers if x != layer]
        is_last = layer == series[-1] and len(self.names(layer)) == 1 and not self.has_table
        is_first = first.convolution or not any(x.convolution for x in others)
        if is_last and is_first and self.feeds(first) and (len(series) > 2 or not layer.widens):
            others = [x for x in others if x != first]
        if layer.convolution:
            wide = (x for x in others if x.inputs > COLORS)
            return [x for x in wide if x.convolution or not self.has_source(x)]
        return others

    def is_inner(self, layer: Layer) -> bool:
        """Whether it is part of something that is no head."""
        # Some perceptrons call all their layers hidden, the last one too.
        inner = _INNER if self.ends_chain(layer) else _INNER | {"hidden"}
        inner = inner if layer.outputs in self.rows else inner | {"embedder"}
        is_a_value = layer.outputs == 1  # As of a state, and not as in attention.
        return (layer.leaf.in_attention and not is_a_value) or bool(self.words(layer) & inner)


def is_chain(layers: Sequence[Layer]) -> bool:
    """Whether they are numbered dense layers, each of which takes the outputs of the one before."""
    alike = len({x.leaf.unnumbered for x in layers}) == 1
    in_order = all(a.outputs == b.inputs for a, b in itertools.pairwise(layers))
    return len(layers) > 1 and alike and in_order and not any(x.convolution for x in layers)


def _layer(leaf: Leaf, role: Role) -> Layer:
    sizes = list(zip(role.axes, leaf.shape or (), strict=True))
    inputs, outputs = ([size for axis, size in sizes if axis == side] for side in (IN, OUT))
    if len(inputs) > 1 and not leaf.in_attention and STACK not in role.axes:
        channels = inputs[0] if OUT in role.axes[:2] else inputs[-1]
        return Layer(leaf, channels, math.prod(outputs), convolution=True)
    return Layer(leaf, math.prod(inputs), math.prod(outputs), convolution=False)


def _may_come_after(other: Leaf, leaf: Leaf) -> bool:
    if other.unnumbered == leaf.unnumbered:
        return other.order > leaf.order
    return len(other.layer) <= len(leaf.layer)
