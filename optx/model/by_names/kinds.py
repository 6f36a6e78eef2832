"""Tell linear maps from vectors, tables and other arrays."""

import re
from collections.abc import Sequence

from optx.model.by_names import terms
from optx.model.by_names.leaves import LONG_TABLE, Leaf, Model
from optx.model.by_names.terms import is_numbered, words
from optx.model.roles import Role
from optx.model.views import IN, OUT

_TOKENS = {"cls", "token", "tokens", "tok", "codebook", "latents", "relpos", "prompt", "prompts"}
_TOKENS |= {"prefix"} | terms.POSITIONS
_ARRAY = {"weight", "weights", "kernel", "matrix"}
_MAP = {"einsum", "lora", "router", "hidden", "ffn", "u", "up", "down", "gate", "gating"}
_MAP |= terms.PROJECTION | terms.CONVOLUTION | terms.FUSED | terms.OUT_OF_HEADS | terms.HEAD
_TAPS = 8  # No layer has so few features, but a causal convolution has so few taps.


def named_role(leaf: Leaf, model: Model) -> Role | None:
    """The role of `leaf`, if its name or shape says that it is no linear map."""
    shape, label = leaf.shape, leaf.label
    if shape is not None and len(shape) < 2:
        return Role("vector", reason="a vector" if shape else "a scalar")
    if words(leaf.name) & {"bias", "biases"} or _is_haiku_bias(leaf, model):
        return Role("vector", reason="a bias")
    is_short = label & terms.CONVOLUTION and shape and len(shape) == 2 and min(shape) <= _TAPS
    if label & {"depthwise", "dw", "dwconv"} or (is_short and leaf.name != "kernel"):
        return Role("other", reason="a depthwise kernel")
    has_bias = len(model.bias_shape(leaf)) == 1
    if leaf.name == "kernel" or has_bias or words(leaf.owner) & {"linear", "conv"}:
        return Role("embedding") if shape is None and embeds(leaf) else None
    if label & terms.PROJECTION and not label & terms.TABLE and leaf.is_kernel:
        return None
    if leaf.is_gain:
        return Role("vector", reason="a norm's gain")
    if label & terms.TABLE and label & {"out", "reverse"} and not label & terms.PROJECTION:
        return Role("head")
    if _is_table(leaf) and not label & terms.PROJECTION:
        return Role("embedding")
    if not leaf.is_kernel and _says_map(leaf, model) and (axes := _onto_a_vocabulary(leaf, model)):
        return Role("head", axes)
    if "log" in words(leaf.name):
        return Role("other", reason="a table of logarithms")
    if shape is not None and sum(size != 1 for size in shape) < 2:
        return Role("vector") if len(shape) > 2 or not _says_map(leaf, model) else None
    return None


def embeds(leaf: Leaf) -> bool:
    """Whether a linear map is named as an embedding, as one of patches is, and is in no block."""
    in_block = leaf.stacked or is_numbered(leaf.layer[-2:])
    return bool(leaf.label & terms.TABLE) and not leaf.label & terms.PROJECTION and not in_block


def _is_haiku_bias(leaf: Leaf, model: Model) -> bool:
    kernel = model.sibling(leaf, "w") if leaf.name == "b" else None
    return bool(kernel and kernel.shape and leaf.shape and len(kernel.shape) > len(leaf.shape))


def _is_table(leaf: Leaf) -> bool:
    is_nameless = leaf.label & _ARRAY and not leaf.label & _MAP  # Such as `weights`.
    label = leaf.label | words(leaf.owner + "".join(leaf.module[-1:] if is_nameless else ()))
    if label & (terms.TABLE | _TOKENS | {"bias"}) or leaf.label == {"shared"}:
        return True
    # An embedding's module may also hold layers, which have names of their own.
    return not leaf.is_kernel and not leaf.label & _MAP and bool(words(leaf.path) & terms.TABLE)


def _onto_a_vocabulary(leaf: Leaf, model: Model) -> tuple[str, str] | None:
    """The axes of an array that has a table's sizes, where no layer could take its outputs."""
    for rows, width in model.table_shapes:
        if rows != width and leaf.shape in ((rows, width), (width, rows)):
            is_only_one = sum(rows in shape for shape in model.arrays.values()) == 2
            if is_only_one:
                return (OUT, IN) if leaf.shape == (rows, width) else (IN, OUT)
    return None


def is_depthwise(leaf: Leaf, axes: Sequence[str]) -> bool:
    """Whether it is a convolution in which each output reads one channel.

    The first layer on a grey image looks the same, and has no more need of a matrix's step.
    """
    if axes.count(IN) < 2 or axes.count(OUT) > 1:
        return False
    channel = (1 - axes.index(OUT)) if OUT in axes[:2] else (-2 if axes[-1] == OUT else -1)
    return (leaf.shape or ())[channel] == 1


def is_linear_map(leaf: Leaf, model: Model) -> bool:
    """Whether a leaf that is nothing else by its name can be taken for a matrix.

    An array with an unknown name is one only where all are alike: not among a framework's layers,
    and not where it has many rows that could be a named matrix's inputs. Nor is it among nothing
    but long tables of one width, as a recommender's users and items are.
    """
    if len(leaf.shape or ()) > 2 or leaf.is_kernel:
        return True
    rows, columns = leaf.shape or ()
    shapes = model.arrays.values()
    if len(shapes) > 1 and all(n == columns and m > LONG_TABLE * n for m, n in shapes):
        return False
    if _says_map(leaf, model):
        return True
    takers = (x for x, (m, _) in model.arrays.items() if columns and m % columns == 0)
    looks_like_table = rows > 2 * columns and any(_says_map(x, model) for x in takers)
    return not (model.has_layers or looks_like_table)


def _says_map(leaf: Leaf, model: Model) -> bool:
    own = leaf.label | (words(leaf.path) & {"lora", "experts"})
    if leaf.is_kernel or own & (_MAP | _ARRAY | {"experts"}):
        return True
    if own & terms.INTO_HEADS:  # Without keys or values, queries are learned tokens.
        return any(x.label & (terms.INTO_HEADS | _MAP | _ARRAY) for x in model.beside(leaf))
    return any(re.fullmatch("w[a-z]{0,2}", word) for word in own)
