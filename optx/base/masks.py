"""Select leaves by patterns over their paths, by a tree of bools, or by a function."""

import fnmatch
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from optx.arrays import jax_names
from optx.base.trees import (
    MASKED,
    flatten,
    flatten_with_masked,
    is_leaf,
    nearest,
    require_distinct,
    show,
)

Patterns: TypeAlias = str | Sequence[str]


Mask: TypeAlias = Patterns | Callable[[Any], Any] | Any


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
    paths, leaves, _ = flatten_with_masked(params)
    trained = [x is not None and x is not MASKED and not callable(x) for x in leaves]
    taken = (
        matches(name, mask, paths) if is_patterns(mask) else _by_tree(name, mask, paths, trained)
    )
    return [flag for flag, leaf in zip(taken, leaves, strict=True) if leaf is not MASKED]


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
