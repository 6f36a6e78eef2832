"""Read what a parameter is from its path, its shape and the module that holds it."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from optx.model.views import IN, OUT, STACK

_ATTENTION = {"attention", "attn", "mha", "multihead"}
_INTO_HEADS = {"query", "key", "value", "q", "k", "v", "wq", "wk", "wv"}
_FUSED = {"qkv", "kv", "wqkv"}
_OUT_OF_HEADS = {"out", "output", "o", "wo"}
_TABLE = {"embedding", "embeddings", "embed", "embedder", "emb", "wte", "wpe", "table", "tables"}
_TOKENS = {"pos", "position", "positions", "positional", "posemb", "cls", "token", "tokens", "tok"}
_PROJECTION = {"proj", "projection", "mix", "mixer", "mixing", "mlp"}
_NORM = {"norm", "layernorm", "rmsnorm", "ln", "bn"}
_GAIN = {"scale", "gain", "gamma", "beta"}


class Parameter(NamedTuple):
    """What can be known about a parameter without its values.

    Attributes:
        path: Its path.
        shape: The shape of one layer of it, or None if another optimizer trains it.
        stacked: Whether it has a first axis of layers, which `shape` leaves out.
        owner: The names of its Equinox layer's classes. Other frameworks keep no types.
    """

    path: str
    shape: tuple[int, ...] | None
    stacked: bool = False
    owner: str = ""

    @property
    def name(self) -> str:
        """The last part of the path, such as `kernel`."""
        return _last(self.path)

    @property
    def layer(self) -> str:
        """The path of the layer. A matrix with a name of its own is a layer by itself."""
        return parent(self.path) if self.name in ("kernel", "weight", "w") else self.path

    @property
    def label(self) -> frozenset[str]:
        """The words in the layer's own name."""
        return words(_last(self.layer))

    @property
    def outputs_first(self) -> bool:
        """Whether it is laid out as in Equinox and torch, and not as in Flax."""
        return self.name.startswith("weight")


def parent(path: str) -> str:
    """`path` without its last part."""
    return path.removesuffix(_last(path))[:-1]


def _last(path: str) -> str:
    return path.replace(".", "/").rpartition("/")[2]  # A flat dict may have torch's dotted names.


@functools.cache
def words(text: str) -> frozenset[str]:
    """The words of a path: `SelfAttention_0/q_proj` has self, attention, q and proj."""
    return frozenset(word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text))


def in_attention(leaf: Parameter) -> bool:
    """Whether the path puts `leaf` in an attention layer."""
    named = leaf.label & (_INTO_HEADS | _FUSED) and "head" not in leaf.label
    return bool(named or words(leaf.path) & _ATTENTION)


def elementwise_kind(leaf: Parameter) -> str | None:
    """What `leaf` is, if its name or shape says that it is no linear map."""
    shape = leaf.shape
    if shape is not None and len(shape) < 2:
        return "a vector" if shape else "a scalar"
    if "bias" in words(leaf.name):
        return "a bias"
    if leaf.name == "kernel" or words(leaf.owner) & {"linear", "conv"}:
        # A norm may wrap a layer, and a projection of patches is an embedding.
        return "an embedding" if leaf.label & _TABLE and not leaf.label & _PROJECTION else None
    nearby = words(leaf.owner) | leaf.label
    if nearby & _NORM or words(leaf.name) & _GAIN:
        return "a norm's gain"
    is_table = nearby & (_TABLE | _TOKENS) or _last(parent(leaf.path)) in _TABLE
    if is_table and not leaf.label & _PROJECTION:
        return "an embedding"
    if shape is not None and len(shape) > 2 and sum(size != 1 for size in shape) < 2:
        return "a vector"
    return None


def axes_of(leaf: Parameter, model: Sequence[Parameter]) -> tuple[str, ...] | None:
    """What each axis of one layer of `leaf` counts, or None if its path and shape don't tell."""
    shape = leaf.shape or ()
    rank = len(shape)
    onto_one_axis = _onto_one_axis(leaf, rank)
    if rank <= 2:
        return onto_one_axis
    bias = _bias_shape(leaf, model)
    if bias == (shape[onto_one_axis.index(OUT)],):
        return onto_one_axis
    convolution = "conv" in leaf.label | words(leaf.owner)
    if words(leaf.path) & {"expert", "experts", "moe"} and not convolution:
        return (STACK,) * (rank - 2) + _onto_one_axis(leaf, 2)
    if _looks_stacked(leaf, model):
        return None
    if convolution:
        return onto_one_axis
    if leaf.label & _FUSED and rank == 4 and shape[1] in (2, 3) and shape[0] > shape[2]:
        return (IN, STACK, OUT, OUT)
    if rank == 3 and not leaf.outputs_first:
        return (IN, OUT, OUT) if bias == shape[1:] else _attention_axes(leaf, model)
    return onto_one_axis if _has_square_window(leaf) and not in_attention(leaf) else None


def _onto_one_axis(leaf: Parameter, rank: int) -> tuple[str, ...]:
    inputs = (IN,) * (rank - 1)
    return (OUT, *inputs)[:rank] if leaf.outputs_first else (*inputs, OUT)[:rank]


def _bias_shape(leaf: Parameter, model: Sequence[Parameter]) -> tuple[int, ...] | None:
    if leaf.name not in ("kernel", "weight"):
        return None
    path = leaf.path.removesuffix(leaf.name) + "bias"
    return next((other.shape for other in model if other.path == path), None)


def _looks_stacked(leaf: Parameter, model: Sequence[Parameter]) -> bool:
    """Whether `leaf` seems to have an axis of layers that nobody declared."""
    if "linear" in words(leaf.owner):
        return True
    if (spatial := re.search(r"Conv(?:Transpose)?(\d)d", leaf.owner)) is not None:
        return len(leaf.shape or ()) != int(spatial[1]) + 2
    if not leaf.stacked and words(leaf.path) & {"scan", "scanned", "vmap"}:
        return True
    return any(x.name in ("bias", "scale") for x in stack_around(leaf, model)[1])


def stack_around(leaf: Parameter, model: Sequence[Parameter]) -> tuple[str, list[Parameter]]:
    """The pattern and leaves of the largest module round `leaf` that may have been mapped.

    Mapping a module gives every leaf in it the same first axis, biases and gains included.
    """
    largest, module = (leaf.path, [leaf]), leaf.path
    while module:
        module = parent(module)
        prefix = module and leaf.path[: len(module) + 1]
        inside = [x for x in model if x.shape is not None and x.path.startswith(prefix)]
        shapes = [x.shape or () for x in inside]
        if not all(len(shape) > 1 and shape[0] == shapes[0][0] for shape in shapes):
            break
        if len(inside) > len(largest[1]):
            largest = prefix + "*", inside
    return largest


def _attention_axes(leaf: Parameter, model: Sequence[Parameter]) -> tuple[str, ...] | None:
    """Tell (width, heads, size) and (heads, size, width) from each other and from a stack."""
    first, middle, last = leaf.shape or ()
    beside = [
        (x.label, x.shape)
        for x in model
        if x.shape and len(x.shape) > 2 and x != leaf and parent(x.layer) == parent(leaf.layer)
    ]
    # Layers would be the first axis of both projections.
    opposite = _OUT_OF_HEADS if leaf.label & _INTO_HEADS else _INTO_HEADS
    if any(label & opposite and shape[0] == first for label, shape in beside):
        return None
    opposites = [shape for _, shape in beside if shape[0] != first]
    into = first > middle and any(shape[1:] == (last, first) for shape in opposites)
    out_of = last > first and any((shape[0], shape[-1]) == (last, middle) for shape in opposites)
    if leaf.label & _INTO_HEADS:
        return (IN, OUT, OUT) if first > middle else None
    if leaf.label & _OUT_OF_HEADS:
        return (IN, IN, OUT) if out_of or first * middle == last else None
    if into and first == middle * last:
        return (IN, OUT, OUT)
    return (IN, IN, OUT) if out_of and first * middle == last else None


def _has_square_window(leaf: Parameter) -> bool:
    shape = leaf.shape or ()
    window, channels = (shape[2:], shape[:2]) if leaf.outputs_first else (shape[:-2], shape[-2:])
    return len(window) > 1 and len(set(window)) == 1 and window[0] <= max(channels)
