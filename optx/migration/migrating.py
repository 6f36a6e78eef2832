"""`migrate`, and the steps that it shares with imports from other frameworks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from optx.arrays import jax_names
from optx.base import checks, masks, trees
from optx.migration import conversions, counters, nested, writing
from optx.migration.context import Model
from optx.migration.matching import Matcher
from optx.migration.portable import Part
from optx.migration.reading import read
from optx.migration.report import Report


def migrate(
    state: Any,
    tx: optax.GradientTransformation,
    params: Any,
    *,
    previous: optax.GradientTransformation | None = None,
    renamed: Mapping[str, str] | None = None,
    strict: bool = False,
    afresh: masks.Patterns = (),
    trust: str | Sequence[str] = (),
    step: int | None = None,
) -> Any:
    """The state of `tx` for `params`, holding all of the old `state` that still applies.

    Slots are matched by their leaf's path and their name, across any change of pieces, wrappers,
    groups and storage. The schedule's step and each leaf's own count carry over. A new leaf starts
    afresh, and one that grew along an axis keeps its old rows. A `MigrationWarning` says what was
    dropped or started afresh. The result is sharded as `tx.init(params)` is. Call it outside `jit`.

    Args:
        state: optx's or Optax's, live or as Orbax or Flax restores it with no template.
        tx: The new transformation, optx's or Optax's.
        params: The parameters from now on.
        previous: The transformation that made `state`, in optx's names.
        renamed: Old paths to new ones, each of a leaf or of a whole subtree.
        strict: Whether to raise an error in place of the warning.
        afresh: Names of slots, or patterns of leaves, whose old values are to be left behind.
        trust: Names of slots to carry over although their meaning seems to change.
        step: The step at which schedules go on, in place of the old state's.

    Examples:
        >>> import jax.numpy as jnp, optax, optx
        >>> params, old = {"w": jnp.ones(2)}, optax.adam(0.1)
        >>> _, state = old.update(params, old.init(params))
        >>> tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), optx.adam(0.1)))
        >>> state = optx.migrate(state, tx, params, strict=True)
        >>> print(optx.metrics(state)["step"], state.inner[1].slots["mu"]["w"])
        1 [0.1 0.1]
    """
    renamed = _checked_renames(renamed, trees.flatten(params).paths)
    if state is None or nested.is_array(state) or isinstance(state, str | bytes) or callable(state):
        raise TypeError(f"state is a {type(state).__name__}; pass the optimizer's old state first.")
    if trees.flatten(state).paths == trees.flatten(params).paths != []:
        raise TypeError("state has the structure of params; call migrate(state, tx, params).")

    def olds(news: list[Part]) -> list[Part]:
        old_path = _renamer({new: old for old, new in renamed.items()})
        held = [(old_path(k), x) for part in news for k, x in part.leaves.items()]
        packed = (k for k, slots in held if any(x.offset is not None for x in slots.values()))
        model = Model.of(params, old_path)
        parts = read(state, model._replace(trained=frozenset(dict(held)), packed=frozenset(packed)))
        _rename(parts, renamed)
        return parts

    options = masks.as_patterns("afresh", afresh), masks.as_patterns("trust", trust)
    return filled(olds, tx, params, strict, step, Report(), *options)


def filled(
    olds_for: Callable[[list[Part]], list[Part]],
    tx: optax.GradientTransformation,
    params: Any,
    strict: bool,
    step: int | None,
    report: Report,
    afresh: tuple[str, ...] = (),
    trust: tuple[str, ...] = (),
) -> Any:
    """`tx.init(params)`, filled from the parts that `olds_for` gives for its own."""
    strict, decay = checks.flag("strict", strict), conversions.corrected_decay(tx)
    step = None if step is None else checks.whole("step", step, least=0)
    model = Model.of(params)
    if any(jax_names.is_traced(x) for x in model.params.values()):
        raise TypeError("params is traced, but a migration reads values; call it outside jit.")
    cells = writing.in_cells(checks.init_and_update("tx", tx).init(params))
    news = read(cells, model)
    olds = olds_for(news)
    links = Matcher(olds, news, model.params, report, afresh, trust, decay).links()
    counters.carry(olds, news, links, step, report)
    report.deliver(strict)
    writing.write([link.move() for link in links])
    return writing.contents(cells)


def _checked_renames(renamed: Any, paths: list[str]) -> dict[str, str]:
    renamed = {} if renamed is None else renamed
    if not isinstance(renamed, Mapping) or not masks.is_patterns([*renamed, *renamed.values()]):
        raise TypeError(f"renamed is {renamed!r}; pass {{old path: new path}}.")
    for old, new in renamed.items():
        if not any(_is_under(path, new) for path in paths):
            raise ValueError(
                f"renamed maps {old!r} to {new!r}, which params doesn't have. "
                f"Nearest paths: {trees.nearest(new, paths)}."
            )
    return dict(renamed)


def _is_under(path: str, prefix: str) -> bool:
    return not prefix or f"{path}/".startswith(f"{prefix}/")


def _renamer(renamed: Mapping[str, str]) -> Callable[[str], str]:
    def rename(path: str) -> str:
        prefix = max((x for x in renamed if _is_under(path, x)), key=len, default=None)
        if prefix is None:
            return path
        return "/".join(filter(None, (renamed[prefix], path.removeprefix(prefix).lstrip("/"))))

    return rename


def _rename(parts: list[Part], renamed: Mapping[str, str]) -> None:
    paths, new_path = {path for part in parts for path in part.leaves}, _renamer(renamed)
    for old in renamed:
        if paths and not any(_is_under(path, old) for path in paths):
            raise ValueError(
                f"renamed has {old!r}, for which the old state has no slots; remove it. "
                f"Nearest paths: {trees.nearest(old, paths)}."
            )
    sources: dict[str, str] = {}
    for path in sorted(paths):
        if (first := sources.setdefault(new_path(path), path)) != path:
            raise ValueError(
                f"renamed takes both {first!r} and {path!r} to {new_path(path)!r}; map only one."
            )
    for part in parts:
        part.leaves = {new_path(path): slots for path, slots in part.leaves.items()}
        part.counts = {new_path(path): count for path, count in part.counts.items()}
