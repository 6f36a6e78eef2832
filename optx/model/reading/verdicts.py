"""Weigh the uses of a leaf, and give it its role."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from optx.model.reading import axes, flow, parts
from optx.model.reading import uses as use_kinds
from optx.model.reading.experts import Experts
from optx.model.reading.heads import HIDDEN, Layers
from optx.model.reading.signs import Signs
from optx.model.reading.tracks import INNER, PICKED, Track
from optx.model.reading.uses import Use, Uses
from optx.model.roles import Role, Shape
from optx.model.views import IN, OUT, STACK


class _Unsure(Exception):
    """The reason why a leaf's role can't be told."""


def roles(uses: Uses, count: int) -> list[Role]:
    """The roles of the first `count` arguments of the graph."""
    judge = _Judge(uses)
    return [judge.role(leaf) for leaf in range(count)]


class _Judge:
    def __init__(self, uses: Uses) -> None:
        self.uses, self.flow, self.signs = uses, uses.flow, Signs(uses)
        self.layers = Layers(self.signs)
        self.experts = Experts(self.layers)

    def role(self, leaf: int) -> Role:
        value, layers = self.uses.graph.arguments[leaf], self._layer_axis(leaf)
        try:
            role = (
                self._role(leaf, value.shape) if value in self.uses.graph.live else Role("unused")
            )
        except _Unsure as doubt:
            role = Role("unsure", reason=str(doubt))
        is_stack = layers is not None and role.axes[layers : layers + 1] in ((), (STACK,))
        return dataclasses.replace(role, layers=layers) if is_stack else role

    def _layer_axis(self, leaf: int) -> int | None:
        """The axis that a loop runs along, or that Python's does, one slice after another."""
        if leaf in self.uses.scanned:
            return self.uses.scanned[leaf]
        firsts = {x.track.windows[0]: x for x in reversed(self.uses.of[leaf]) if x.track.windows}
        if len(firsts) < 2:
            return None
        (axis, _, _), first, last = min(firsts), firsts[min(firsts)], firsts[max(firsts)]
        is_sliced = firsts.keys() == {(axis, i, i + 1) for i in range(first.track.shape[axis])}
        before, after = (self.flow.upstream[use.node.output] for use in (first, last))
        is_serial = not before & ~after and after & ~before & self.flow.kinds[flow.LAYER]
        return axis if is_sliced and is_serial and first.track.gone.get(axis) == PICKED else None

    def _role(self, leaf: int, shape: Shape) -> Role:
        found: dict[str, list[Use]] = {}
        for use in self.uses.of[leaf]:
            if not (use.source and use.source.bit & self.uses.statistics):
                found.setdefault(use.kind, []).append(use)
        kernels = found.get(use_kinds.KERNEL, [])
        lookups = found.get(use_kinds.LOOKUP, [])
        unseen = [use for use in found.get(use_kinds.HIDDEN_FROM_VIEW, []) if use.track.is_matrix]
        is_looked_up = lookups and not any(use.track.is_gathered for use in kernels)
        if unseen and (is_looked_up or not kernels):
            raise _Unsure(f"it goes into `{unseen[0].node.op}`, which can't be seen into")
        if is_looked_up:
            return self._table(lookups[0], kernels)
        if kernels:
            return self._matrix(kernels)
        if projected := found.get(use_kinds.PROJECTED):
            return Role("hidden", _words(projected[0].track, projected[0].labels))
        met = [use for group in found.values() for use in group]
        if any(use.kind == use_kinds.FACTOR and use.track.is_matrix for use in met):
            raise _Unsure("it is multiplied by another weight, and either may be the other's input")
        if met:
            return self._elementwise(max(met, key=lambda use: len(use.track.long_axes)))
        long = [i for i, n in enumerate(shape) if n > 1 and i != self.uses.scanned.get(leaf)]
        return Role("vector") if len(long) < 2 else Role("other", reason="it never meets data")

    def _table(self, lookup: Use, kernels: Sequence[Use]) -> Role:
        words = _words(lookup.track, lookup.labels, is_table=True)
        is_bias = lookup.source and self.experts.are_chosen(
            lookup.source.inputs, lookup.node.output
        )
        if OUT not in words or is_bias:
            return Role("vector")
        tied = any(use.source and self.layers.is_tied_head(use.source) for use in kernels)
        return Role("embedding", words, tied=tied)

    def _elementwise(self, use: Use) -> Role:
        track = use.track
        is_token = use.kind in (use_kinds.FED, use_kinds.JOINED) and len(track.shape) > 1
        is_token &= bool(track.long_axes) and (track.is_matrix or not track.gone)
        if not is_token and (not track.is_matrix or use.kind == use_kinds.SCALING):
            return Role("vector")
        if use.kind == use_kinds.MIXED:
            is_depthwise = axes.is_depthwise(use.node)
            return Role(
                "other", reason="a depthwise kernel" * is_depthwise or "it mixes no features"
            )
        if use.kind == use_kinds.ADDED and self._is_bias(use):
            return Role("vector")
        is_feature = {
            axis: bool(track.along[axis])
            and use.kind == use_kinds.ADDED
            and bool(self.signs.carried(use.node.output, track.along[axis]))
            for axis in track.long_axes
        }
        out = max(track.long_axes, key=lambda axis: (is_feature[axis], axis))
        words = [
            STACK if i in track.gone else OUT if i == out else IN for i in range(len(track.shape))
        ]
        return Role("embedding", words)

    def _is_bias(self, use: Use) -> bool:
        """Whether a leaf of several axes is added along those that a layer or a scale has."""
        data = use.node.inputs[1 - use.place]
        scales = data.maker.inputs if data.maker and data.op == "mul" else []
        if any(x in self.uses.weights and x.shape == use.weight.shape for x in scales):
            return True
        layer = self.flow.newest(self.flow.latest[data], flow.LAYER)
        if layer is None or layer.output.maker is None:
            return False
        kernel = next(x for x in layer.output.maker.inputs if x is not layer.takes[0])
        size = math.prod(use.weight.shape[place] for place in use.track.places)
        over_tokens = self.uses.dimensions.all_of(use.weight, use.track.places) & self.uses.tokens
        is_convolution = layer.output.op == "conv_general_dilated"
        outputs = layer.outputs if is_convolution else math.prod(kernel.shape) // layer.inputs
        return outputs % size == 0 and (outputs == size or not over_tokens)

    def _matrix(self, kernels: Sequence[Use]) -> Role:
        # A recurrent layer first takes a constant state, and a gradient runs a layer backward.
        on_data = [use for use in kernels if use.source and self.flow.is_data(use.source.takes[0])]
        use, layer = (on_data or kernels)[0], kernels[0].source
        assert layer is not None and use.source is not None
        words, shape = _words(use.track, self._labels(use)), use.track.shape
        is_first_factor = any(words[i] == OUT for i, how in use.track.gone.items() if how == INNER)
        if doubt := self.layers.may_be_table(use.source):
            raise _Unsure(doubt)
        kind, reason = HIDDEN if is_first_factor else self.layers.judge(use, layer)
        if kind == "unsure":
            raise _Unsure(reason)
        if OUT not in words and kind != "head":
            return Role("vector")
        if kind == "other":
            return Role(kind, words, reason=reason)
        swapped = tuple({IN: OUT, OUT: IN}.get(word, word) for word in words)
        for other in on_data[1:]:
            theirs = _words(other.track, self._labels(other))
            if all(_differ(shape, theirs, mine) for mine in (words, swapped)):
                raise _Unsure(f"it is applied both as {' '.join(words)} and as {' '.join(theirs)}")
        if kind == "head":
            return Role(kind, words)
        return self._with_parts(words, use, kernels)

    def _labels(self, use: Use) -> dict[int, str]:
        experts = [place for side in (IN, OUT) for place in self.experts.among(use, side)]
        return {**use.labels, **dict.fromkeys(experts, STACK)}

    def _with_parts(self, words: tuple[str, ...], use: Use, kernels: Sequence[Use]) -> Role:
        track, shape = use.track, use.track.shape
        for axis in (i for i, word in enumerate(words) if word == IN):
            slices = {(a, b) for x in kernels for i, a, b in x.track.windows if i == axis}
            are_equal = len({b - a for a, b in slices}) == 1 and parts.tile(slices, shape[axis])
            is_packed = are_equal and (len(slices) > 2 or self.experts.has_router)
            if (
                is_packed
                or (axis in track.gone and track.along[axis])
                or self.experts.packed(use, IN)
            ):
                raise _Unsure(_packed(axis))
        sizes = {i: self._parts(i, use, kernels) for i, word in enumerate(words) if word == OUT}
        first, *others = sizes
        stacks = [i for i in others if 1 < len(sizes[i]) == shape[i]]
        fused = {place for i in sizes if len(sizes[i]) > 1 for place in track.along[i]}
        if any(self.experts.may_be_among(use, side, fused) for side in (IN, OUT)):
            raise _Unsure("its inputs or outputs span several axes, and one may count experts")
        words = tuple(STACK if i in stacks else word for i, word in enumerate(words))
        return Role("hidden", words, sizes[first])

    def _parts(self, axis: int, use: Use, kernels: Sequence[Use]) -> list[int]:
        """The sizes of the slices along `axis` that are applied apart, or whose outputs part."""
        length = use.track.shape[axis]
        slices = {(a, b): x for x in reversed(kernels) for i, a, b in x.track.windows if i == axis}
        if slices and not parts.tile(slices, length):
            return []
        pieces = sorted(slices.items()) or [((0, length), use)]
        return [n for (a, b), x in pieces for n in self._parts_of_slice(axis, x, b - a) or [b - a]]

    def _parts_of_slice(self, axis: int, use: Use, length: int) -> list[int]:
        track, places, labels = use.track, use.track.along[axis], self._labels(use)
        if not places or track.is_joined:
            return []
        packed = self.experts.packed(use, OUT)
        if axis in track.gone or STACK in map(labels.get, places[1:]) or (packed and not packed[1]):
            raise _Unsure(_packed(axis))
        if packed or labels[places[0]] == STACK:
            count = packed[0] if packed else use.weight.shape[places[0]]
            return [length // count] * count
        # A shard's slices lie interleaved in the leaf, and so do those of an axis merged behind.
        held = math.prod(use.weight.shape[place] for place in places)
        merged = [i for i in track.long_axes if places[0] in track.along[i]]
        if merged[:1] != [axis] or held != length * math.prod(track.shape[i] for i in merged[1:]):
            return []
        start = use.node.output, dict(axes.links(use.node, use.place))[places[0]]
        sizes = [share * length for share in parts.of_output(start, self.signs.streams)]
        return list(map(int, sizes)) if all(size.denominator == 1 for size in sizes) else []


def _packed(axis: int) -> str:
    return f"several matrices, such as experts, are packed along its axis {axis}"


def _differ(shape: Shape, a: Sequence[str], b: Sequence[str]) -> bool:
    return any(n > 1 and x != y for n, x, y in zip(shape, a, b, strict=True))


def _words(track: Track, labels: Mapping[int, str], is_table: bool = False) -> tuple[str, ...]:
    """What each axis of the leaf counts, given the `labels` of the axes that run along them."""
    words: list[str | None] = []
    for axis, places in enumerate(track.along):
        found = {labels.get(place, OUT) for place in places}
        if found >= {IN, OUT} or (found == {IN, STACK} and not is_table):
            raise _Unsure(_packed(axis))
        words.append(next((word for word in (IN, OUT, STACK) if word in found), None))
    # The rank of a factor is whichever side it lacks, and so is an axis of length 1 that was lost.
    lacking = OUT if OUT not in words else IN if IN not in words else None
    for axis, how in track.gone.items():
        words[axis] = words[axis] or (lacking if how == INNER else None) or STACK
    return tuple(word or (OUT if OUT not in words else IN) for word in words)
