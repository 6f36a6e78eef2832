"""Find a model's output layers, by name or else by how the layers' sizes fit together."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from optx.model.layers import Parameter, in_attention, parent, words

_HEAD = {"head", "classifier", "logits", "unembed", "unembedding", "readout"}
_AT_THE_ROOT = re.compile("(params/)?(output|output_layer|final_layer)")
_HIDDEN = {"up", "gate", "router", "hidden", "expert", "experts"}
_COLORS = 4  # The most channels that an image has.


class Linear(NamedTuple):
    """A layer's matrix, with its numbers of input and output features."""

    leaf: Parameter
    inputs: int
    outputs: int
    convolution: bool


class Heads(NamedTuple):
    """The paths of the output layers, and of those that may or may not be one."""

    certain: Sequence[str] = ()
    doubtful: Sequence[str] = ()


def named_heads(layers: Sequence[Parameter]) -> list[str]:
    """The paths of the `layers` that are called output layers.

    A module that holds all of them is the model, whatever its name.
    """
    modules = [re.split("[/.]", parent(x.layer)) for x in layers]
    alike = (len(set(names)) == 1 for names in zip(*modules, strict=False))
    shared = len(list(itertools.takewhile(bool, alike)))

    def is_named(leaf: Parameter) -> bool:
        own = words("/".join(re.split("[/.]", leaf.path)[shared:])) | leaf.label
        named = own & _HEAD and "pre" not in own
        return bool(named or _AT_THE_ROOT.fullmatch(leaf.layer)) and not in_attention(leaf)

    return [x.path for x in layers if is_named(x)]


def unnamed_heads(
    layers: Sequence[Linear], tables: Sequence[tuple[int, ...]], unseen: Sequence[Parameter]
) -> Heads:
    """The output layers among `layers`, given the embeddings' shapes and other groups' layers."""
    repeats = collections.defaultdict(set)
    for layer in layers:
        repeats[_outline(layer)].add(parent(layer.leaf.layer))
    free = [x for x in layers if _could_be_head(x.leaf) and len(repeats[_outline(x)]) == 1]

    takers = layers if tables else _after_the_first(layers)
    ends = _outermost([
        x
        for x in free
        if x.leaf.name in ("kernel", "weight")
        and not any(_takes(other, x) for other in takers if other != x)
        and _is_fed(x, layers, tables)
        and not any(_may_follow(other, x.leaf) for other in unseen)
    ])  # fmt: skip
    if ends:
        onto_rows = [x for x in ends if (x.outputs, x.inputs) in tables]
        ends = onto_rows or ends
        # Equal ones may be a mean and a deviation, or the keys and values of attention.
        distinct = len({(x.inputs, x.outputs) for x in ends}) == len(ends)
        return Heads(certain=_paths(ends)) if distinct else Heads(doubtful=_paths(ends))
    for table in tables:
        heads = _onto_vocabulary([x for x in free if (x.outputs, x.inputs) == table], layers)
        if heads.certain or heads.doubtful:
            return heads
    return Heads()


def _onto_vocabulary(shaped: list[Linear], layers: Sequence[Linear]) -> Heads:
    """The head among layers `shaped` like an embedding whose length is also a hidden width."""
    if not shaped:
        return Heads()
    shaped = _outermost(shaped)
    last = max(shaped, key=lambda x: _order(x.leaf))
    beside = [x for x in layers if x != last and parent(x.leaf.layer) == parent(last.leaf.layer)]
    takers = [x for x in beside if x.inputs == last.outputs]
    series = [
        x for x in beside if _without_numbers(x.leaf.path) == _without_numbers(last.leaf.path)
    ]
    comes_last = bool(series) and all(_order(x.leaf) < _order(last.leaf) for x in series)
    if last.inputs == last.outputs:  # It fits the inputs of most layers, which proves nothing.
        certain = not takers or comes_last or last.leaf.label == {"out"}
        if series and not certain:
            return Heads()
    elif len(shaped) <= len(takers):  # Each one feeds a layer, so the head is tied to the table.
        return Heads()
    else:
        certain = len(shaped) == 1 or comes_last
    return Heads(certain=_paths([last])) if certain else Heads(doubtful=_paths(shaped))


def _could_be_head(leaf: Parameter) -> bool:
    dense = len(leaf.shape or ()) == 2 and not leaf.stacked
    return dense and not in_attention(leaf) and not words(leaf.path) & _HIDDEN


def _takes(later: Linear, earlier: Linear) -> bool:
    """Whether the outputs of `earlier` fit the inputs of `later`."""
    parts, rest = divmod(earlier.outputs, later.inputs)
    if later.convolution:  # A decoder reshapes a wide layer's outputs into an image.
        return rest == 0 and earlier.outputs > earlier.inputs and later.inputs > _COLORS
    fused = parts in (2, 3) and later.outputs == earlier.inputs  # As in QKV, or a gated unit.
    return rest == 0 and (parts == 1 or fused)


def _is_fed(layer: Linear, layers: Sequence[Linear], tables: Sequence[tuple[int, ...]]) -> bool:
    return any(table[-1] == layer.inputs for table in tables) or any(
        layer.inputs % x.outputs == 0 if x.convolution else layer.inputs == x.outputs
        for x in layers
        if x != layer
    )


def _after_the_first(layers: Sequence[Linear]) -> Sequence[Linear]:
    """Leave out the layer that takes the data, whose size an output may well have too."""
    in_one_module = len({parent(x.leaf.layer) for x in layers}) == 1
    dense = not any(x.convolution for x in layers)
    numbered = all(re.search(r"\d", x.leaf.layer) for x in layers)
    if len(layers) > 2 and dense and numbered and in_one_module:
        return sorted(layers, key=lambda x: _order(x.leaf))[1:]
    return layers


def _may_follow(other: Parameter, leaf: Parameter) -> bool:
    same_series = _without_numbers(other.path) == _without_numbers(leaf.path)
    return _order(other) > _order(leaf) if same_series else _depth(other) <= _depth(leaf)


def _outermost(layers: list[Linear]) -> list[Linear]:
    least = min((_depth(x.leaf) for x in layers), default=0)
    return [x for x in layers if _depth(x.leaf) == least]


def _depth(leaf: Parameter) -> int:
    return len(re.findall("[/.]", leaf.layer))


def _order(leaf: Parameter) -> str:
    """A key that sorts Dense_10 after Dense_9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), leaf.path)


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)


def _outline(layer: Linear) -> tuple[str, int, int]:
    """What the same layer of two blocks has in common."""
    return _without_numbers(layer.leaf.path), layer.inputs, layer.outputs


def _paths(layers: Sequence[Linear]) -> list[str]:
    return [x.leaf.path for x in layers]
