"""Leaf paths, and the patterns and masks that select by them."""

import collections
import difflib
import fnmatch
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import numpy as np
import optax

from optx.base import jax_names
from optx.base.rows import IndexedSlices

Patterns: TypeAlias = str | Sequence[str]
Mask: TypeAlias = Patterns | Callable[[Any], Any] | Any

_LEAF, _MASKED = object(), object()


class Flat(NamedTuple):
    """A tree's leaves, in which `None` and `IndexedSlices` each count as one."""

    paths: list[str]
    leaves: list[Any]
    treedef: Any


def is_leaf(node: Any) -> bool:
    """Whether `node` takes one leaf's place although JAX would look inside it."""
    return node is None or isinstance(node, IndexedSlices)


@functools.cache
def _flax_box(kind: type) -> str | None:
    """Whether this is an NNX "Variable" or linen's "AxisMetadata", without importing Flax."""
    names = (cls.__name__ for cls in kind.__mro__ if cls.__module__.startswith("flax."))
    return next((name for name in names if name in ("Variable", "AxisMetadata")), None)


def _box(node: Any) -> str | None:
    kind: type = type(node)
    return _flax_box(kind)


def flatten(tree: Any) -> Flat:
    """Flatten `tree`, with paths like `params/Dense_0/kernel` in every framework."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf)
    return Flat(list(_paths(treedef)), leaves, treedef)


@functools.lru_cache(maxsize=64)
def _paths(treedef: Any) -> tuple[str, ...]:
    tree, paths = treedef.unflatten([_LEAF] * treedef.num_leaves), []
    for keys, node in jax.tree.leaves_with_path(tree, lambda x: _box(x) is not None):
        for inner_keys, _ in jax.tree.leaves_with_path(node):
            paths.append(path_of((*keys, *inner_keys[1:])))  # A box's key, `value`, names nothing.
    return tuple(paths)


def path_of(keys: Any) -> str:
    """JAX's keys as a path."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def key(path: str) -> str:
    """A path as the key of a dict in a state. Orbax saves no empty key."""
    return path or "root"


def require_distinct(paths: Sequence[str]) -> None:
    """Refuse a tree in which two leaves have one path, where leaves are to be found by path."""
    if len(set(paths)) < len(paths):
        repeated = collections.Counter(paths).most_common(1)[0][0]
        raise ValueError(f"Two leaves have the path {show(repeated)}; rename the key that has a /.")


def is_placeholder(params: Any) -> bool:
    """Whether `params` has no leaves, like the stand-in of `optax.tree_map_params`."""
    return not jax.tree.leaves(params, is_leaf)


def unboxed(tree: Any) -> Any:
    """`tree` with each of Flax's boxes replaced by what it holds."""

    def contents(node: Any) -> Any:
        return jax.tree.leaves(node, lambda inside: inside is not node)[0] if _box(node) else node

    return jax.tree.map(contents, tree, is_leaf=lambda x: _box(x) is not None)


def without_empty_variables(tree: Any) -> Any:
    """`tree` with None for each NNX variable on a mesh that holds None.

    `nnx.eval_shape` fails on those. Off a mesh they stay, since saved states have them.
    """
    mesh_is_set = not jax.sharding.get_abstract_mesh().empty

    def is_empty(node: Any) -> bool:
        if _box(node) != "Variable" or jax.tree.leaves(node):
            return False
        return mesh_is_set or getattr(node, "mesh", None) is not None

    return jax.tree.map(lambda x: None if is_empty(x) else x, tree, is_leaf=is_empty)


def show(path: str) -> str:
    """A path as error messages name it."""
    return repr(path) if path else "the root"


def nearest(word: str, candidates: Iterable[str]) -> str:
    """The few candidates most like `word`, for an error message."""
    return ", ".join(map(repr, difflib.get_close_matches(word, list(candidates), 5, 0))) or "none"


def is_patterns(value: Any) -> TypeGuard[Patterns]:
    """Whether `value` is a pattern or a collection of them."""
    several = isinstance(value, list | tuple | set | frozenset)
    return isinstance(value, str) or (several and all(isinstance(item, str) for item in value))


def as_patterns(name: str, value: Any) -> tuple[str, ...]:
    """One pattern or several, as a tuple."""
    if not is_patterns(value):
        raise TypeError(f"{name} is {value!r}; pass a pattern like '*/kernel', or a list of them.")
    if isinstance(value, set | frozenset):
        return tuple(sorted(value))
    return (value,) if isinstance(value, str) else tuple(value)


def matches(name: str, patterns: Patterns, paths: Sequence[str]) -> list[bool]:
    """Which of `paths` the shell-style `patterns` match; each must match at least one.

    A pattern that starts with `!` takes its paths out of the others', or out of all.
    """
    patterns = as_patterns(name, patterns)
    included: set[str] = set()
    excluded: set[str] = set()
    for pattern in patterns:
        hits = _hits(pattern.removeprefix("!"), tuple(paths))
        if paths and not hits:  # optax.tree_map_params calls init on a tree with no leaves.
            raise ValueError(
                f"{name}: the pattern {pattern!r} matches no leaf. A pattern covers a whole path, "
                f"and * crosses /. Nearest paths: {nearest(pattern.strip('!*'), paths)}."
            )
        (excluded if pattern.startswith("!") else included).update(hits)
    if patterns and all(pattern.startswith("!") for pattern in patterns):
        included = set(paths)
    return [path in included and path not in excluded for path in paths]


@functools.lru_cache(maxsize=1024)
def _hits(pattern: str, paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(re.compile(fnmatch.translate(pattern)).match, paths))


def first_match(name: str, keys: Mapping[Any, Patterns], paths: Sequence[str]) -> list[Any]:
    """For each path, the first of `keys` whose patterns match it, or None."""
    owners: list[Any] = [None] * len(paths)
    for key, patterns in reversed(list(keys.items())):
        for position in itertools.compress(range(len(paths)), matches(name, patterns, paths)):
            owners[position] = key
    return owners


def warn_of_shadowed(kind: str, names: Iterable[Any], owners: Sequence[Any]) -> None:
    """Warn of each of `names` that is no leaf's first match."""
    used = set(owners)
    for name in names:
        if used and name not in used:
            warnings.warn(
                f"{kind} {name!r} gets no leaf: earlier patterns take all that it matches, and "
                "the first match wins. Move it up.",
                stacklevel=3,
            )


def mask_where(takes: Callable[[str, Any], Any]) -> Callable[[Any], Any]:
    """A mask function that asks `takes(path, leaf)` about each leaf."""

    def mask(params: Any) -> Any:
        paths, leaves, treedef = flatten(params)
        pairs = zip(paths, leaves, strict=True)
        return treedef.unflatten([None if x is None else bool(takes(path, x)) for path, x in pairs])

    return mask


def selected(mask: Mask | None, params: Any, name: str = "mask") -> list[bool]:
    """Which leaves of `params` a mask takes: patterns, a (prefix) tree of bools, or a function."""
    if mask is None:
        return [True] * len(jax.tree.leaves(params, is_leaf))
    # An Equinox module of bools is callable too, but it is a tree.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    # Inside optax.partition, a mask may also name the leaves that other groups took.
    paths, leaves, _ = _flatten_with_masked(params)
    trained = [x is not None and x is not _MASKED and not callable(x) for x in leaves]
    taken = (
        matches(name, mask, paths) if is_patterns(mask) else _by_tree(name, mask, paths, trained)
    )
    return [flag for flag, leaf in zip(taken, leaves, strict=True) if leaf is not _MASKED]


def stacked_leaves(stacked: Patterns | None, params: Any) -> list[bool]:
    """Which leaves of `params` the patterns say have a first axis that counts layers."""
    paths, leaves, _ = flatten(params)
    taken = selected(stacked, params, "stacked") if stacked else [False] * len(leaves)
    for path, leaf in itertools.compress(zip(paths, leaves, strict=True), taken):
        if leaf is not None and not np.ndim(leaf):
            raise ValueError(f"stacked matches the scalar {show(path)}, which has no layers.")
    return taken


def masked_paths(tree: Any) -> list[str]:
    """Where `optax.masked` or `optax.partition` took a leaf or a subtree out of `tree`."""
    paths, leaves, _ = _flatten_with_masked(tree)
    return [path for path, leaf in zip(paths, leaves, strict=True) if leaf is _MASKED]


def _flatten_with_masked(tree: Any) -> Flat:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    return flatten(jax.tree.map(lambda x: _MASKED if is_masked(x) else x, tree, is_leaf=is_masked))


def _by_tree(name: str, mask: Any, paths: list[str], needed: list[bool]) -> list[bool]:
    given = flatten(mask)
    flags = dict(zip(given.paths, given.leaves, strict=True))
    if any(flags[path] is not flag for path, flag in zip(given.paths, given.leaves, strict=True)):
        require_distinct(given.paths)
    unused = {path for path, flag in flags.items() if flag is not None}
    taken = []
    for path, is_needed in zip(paths, needed, strict=True):
        owner = next((prefix for prefix in _prefixes(path) if prefix in flags), None)
        unused.discard(owner)
        flag = None if owner is None else flags[owner]
        taken.append(is_needed and _as_bool(name, path, flag))
    if paths and unused:
        raise ValueError(
            f"{name} has an entry at {show(min(unused))}, which is no parameter; remove it. "
            f"Nearest paths: {nearest(min(unused), paths)}."
        )
    return taken


def _prefixes(path: str) -> Iterable[str]:
    parts = path.split("/")
    return ("/".join(parts[:length]) for length in range(len(parts), -1, -1))


def _as_bool(name: str, path: str, flag: Any) -> bool:
    known = isinstance(flag, int | np.bool_ | np.ndarray | jax.Array)
    if not known or jax_names.is_traced(flag) or np.ndim(flag) or flag not in (0, 1):
        raise ValueError(f"{name} gives {flag!r} for {show(path)}; give it True or False.")
    return bool(flag)
