"""Which leaves are matrices, and how to get the matrices out of a leaf and back."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optx.arrays.numerics import is_inexact
from optx.base import masks, trees
from optx.model import heads, layers, stacks
from optx.model.layers import Parameter
from optx.model.views import IN, OUT, STACK, View

Overrides: TypeAlias = Mapping[str, str | int]
Shape: TypeAlias = tuple[int, ...]

_CHOICES = (
    "'adamw' (not a matrix), 'matrix', a number of matrices that are fused along the outputs, or "
    "one of the words in, out and stack for each axis, as in 'in out out'"
)


class _Verdict(NamedTuple):
    view: View | None
    reason: str = ""


def checked_overrides(matrices: Any) -> tuple[tuple[str, str | int], ...]:
    """The argument `matrices` as hashable pairs."""
    if matrices is None:
        return ()
    if not isinstance(matrices, Mapping) or not all(isinstance(key, str) for key in matrices):
        raise TypeError(
            f"matrices is {matrices!r}; map patterns to treatments, as in "
            "{'*/head/kernel': 'adamw', '*/qkv/kernel': 3}."
        )
    for pattern, choice in matrices.items():
        axes = set(choice.split()) if isinstance(choice, str) else set()
        is_layout = axes - {STACK} == {IN, OUT}
        if not (is_layout or choice in ("adamw", "matrix") or (type(choice) is int and choice > 0)):
            raise ValueError(f"matrices gives {choice!r} for {pattern!r}; pass {_CHOICES}.")
    return tuple(matrices.items())


def views(
    params: Any,
    *,
    stacked: masks.Patterns | None = None,
    matrices: Overrides | None = None,
    others: bool = True,
) -> list[View | None]:
    """A view for each leaf of `params`, or None where it is no matrix.

    Only paths, shapes and container types matter. A leaf's shape can bear on its neighbours'
    views, so pass the parameters or a tree like them, and not gradients of which some are None.

    Args:
        params: The parameters.
        stacked: The leaves whose first axis counts layers.
        matrices: Treatments by pattern; the first pattern that matches a leaf decides.
        others: Whether there is another rule for what isn't a hidden matrix. If there is none,
            every floating-point leaf gets a view, and a vector is one row.
    """
    return [treatment.view for treatment in _treatments(params, stacked, matrices, others)]


def describe(
    params: Any,
    *,
    stacked: masks.Patterns | None = None,
    matrices: Overrides | None = None,
    others: bool = True,
) -> list[str | None]:
    """In words, what `views` makes of each leaf; None for a leaf that isn't trained."""
    texts: list[str | None] = []
    treatments = _treatments(params, stacked, matrices, others)
    for leaf, (view, reason) in zip(trees.flatten(params).leaves, treatments, strict=True):
        if view is None:
            texts.append(f"elementwise ({reason})" if reason else None)
        else:
            count, rows, columns = view.shape(np.shape(leaf))
            texts.append(f"{count} {'matrix' if count == 1 else 'matrices'} of {rows} x {columns}")
    return texts


def _treatments(
    params: Any, stacked: masks.Patterns | None, matrices: Overrides | None, others: bool
) -> tuple[_Verdict, ...]:
    paths, values, _ = trees.flatten(params)
    masked = trees.masked_paths(params)
    overrides = dict(checked_overrides(matrices))
    matched = masks.first_match("matrices", {key: key for key in overrides}, paths + masked)
    masks.refuse_shadowed("matrices: the pattern", overrides, matched)
    in_stack, model = [axis is not None for axis in stacks.layer_axes(stacked, params)], []
    for path, x, is_stacked, owner in zip(paths, values, in_stack, _owners(params), strict=True):
        shape = np.shape(x)[is_stacked:] if is_inexact(x) else None
        model.append(Parameter(path, shape, is_stacked, owner))
    model += [Parameter(path, None) for path in masked]
    choices = tuple(None if key is None else overrides[key] for key in matched)
    return _decide(tuple(model), choices, others)[: len(paths)]


def _owners(tree: Any) -> list[str]:
    """For each leaf, the classes from `equinox.nn` of the node that holds it."""
    if trees.is_leaf(tree) or jax.tree_util.all_leaves([tree]):
        return [""]
    classes = [cls.__name__ for cls in type(tree).__mro__ if "equinox.nn" in cls.__module__]
    owners = []
    for child in jax.tree.leaves(tree, lambda node: node is not tree):
        is_leaf = trees.is_leaf(child) or jax.tree_util.all_leaves([child])
        owners += [" ".join(classes)] if is_leaf else _owners(child)
    return owners


@functools.lru_cache(maxsize=64)
def _decide(
    model: tuple[Parameter, ...], choices: tuple[str | int | None, ...], others: bool
) -> tuple[_Verdict, ...]:
    chosen = {leaf.path for leaf, choice in zip(model, choices, strict=True) if choice}
    kinds = _elementwise_kinds(model, chosen) if others else {}
    treatments = []
    for leaf, choice in zip(model, choices, strict=True):
        if leaf.shape is None:
            treatments.append(_Verdict(None))
        elif choice == "adamw" and not others:
            raise ValueError(
                f"matrices gives 'adamw' for {trees.show(leaf.path)}, but this rule takes only "
                "matrices; give the Rule an `otherwise`, or put the leaf in another group."
            )
        elif choice == "adamw":
            treatments.append(_Verdict(None, "as asked"))
        elif choice is None and leaf.path in kinds:
            treatments.append(_Verdict(None, kinds[leaf.path]))
        else:
            treatments.append(_Verdict(_view(leaf, choice, model)))
    return tuple(treatments)


def _elementwise_kinds(model: Sequence[Parameter], chosen: set[str]) -> dict[str, str]:
    """The paths of the leaves that aren't hidden matrices, with what they are."""
    kinds = {x.path: kind for x in model if (kind := layers.elementwise_kind(x))}
    maps = [x for x in model if x.path not in kinds]
    found = heads.named_heads(maps)
    if not found:
        seen = [x for x in model if x.shape and 0 not in x.shape]
        tables = [x.shape or () for x in seen if kinds.get(x.path) == "an embedding"]
        linear = [layer for x in seen if x.path not in kinds and (layer := _linear(x, model))]
        unseen = [x for x in maps if x.shape is None and x.name in ("kernel", "weight")]
        certain, doubtful = heads.unnamed_heads(linear, tables, unseen)
        if doubtful and chosen.isdisjoint(doubtful):
            raise ValueError(
                f"Names and shapes don't tell whether any of {', '.join(map(repr, doubtful))} is "
                f"the output head. Pass matrices={{{doubtful[-1]!r}: 'adamw'}} with each one that "
                "is, or 'matrix' in place of 'adamw' if none is."
            )
        found = list(certain)
    return kinds | dict.fromkeys(found, "the output head")


def _linear(leaf: Parameter, model: Sequence[Parameter]) -> heads.Linear | None:
    axes, shape = layers.axes_of(leaf, model), leaf.shape or ()
    if axes is None:
        return None
    inputs, outputs = ([n for n, a in zip(shape, axes, strict=True) if a == b] for b in (IN, OUT))
    if len(inputs) > 1 and not layers.in_attention(leaf):
        channels = inputs[0] if leaf.outputs_first else inputs[-1]
        return heads.Linear(leaf, channels, math.prod(outputs), convolution=True)
    return heads.Linear(leaf, math.prod(inputs), math.prod(outputs), convolution=False)


def _view(leaf: Parameter, choice: str | int | None, model: Sequence[Parameter]) -> View:
    shape = leaf.shape or ()
    where = f"{'each layer of ' if leaf.stacked else ''}{trees.show(leaf.path)}"
    if isinstance(choice, str) and choice != "matrix":
        axes: tuple[str, ...] | None = tuple(choice.split())
    elif len(shape) > 2 and layers.elementwise_kind(leaf):  # Such as positions of (1, T, d).
        axes = (IN,) * (len(shape) - 1) + (OUT,)
    else:
        axes = layers.axes_of(leaf, model)
    if axes is None:
        raise ValueError(_unsettled(leaf, where, model))
    if len(axes) != len(shape):
        raise ValueError(
            f"matrices gives {choice!r} for {where}, which has the shape {shape}; give one word "
            "for each axis."
        )
    parts = choice if isinstance(choice, int) else 1
    if parts > 1 and (not shape or shape[axes.index(OUT)] % parts):
        raise ValueError(
            f"matrices splits {where} in {parts}, which doesn't divide the outputs of its shape "
            f"{shape}; pass a number that does."
        )
    return View((STACK,) * leaf.stacked + axes, parts)


def _unsettled(leaf: Parameter, where: str, model: Sequence[Parameter]) -> str:
    rank = len(leaf.shape or ())
    layout = " ".join([STACK] * (rank - 2) + [IN, OUT])
    pattern, _ = layers.stack_around(leaf, model)
    stack = f"If its first axis counts layers or experts, pass stacked={pattern!r}. Otherwise pass"
    return (
        f"The path and the shape {leaf.shape} don't tell which matrices are in {where}. "
        f"{'Pass' if leaf.stacked else stack} matrices={{{leaf.path!r}: {layout!r}}}, with in, out "
        "or stack for each axis, or with 'adamw' if it holds no matrix."
    )
