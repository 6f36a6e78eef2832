"""The `groups` key: each pattern's section, with what it inherits from the top level."""

from collections.abc import Collection, Mapping

from optx import wrappers
from optx.base import masks, trees
from optx.base.types import Params, State, Tree, Updates
from optx.base.values import Transformation, transformation
from optx.config import decay, optimizers
from optx.config.names import RATE_KEYS
from optx.config.optimizers import Built
from optx.config.sections import Data, Entry, Run, Section
from optx.engine.gradients import line_up
from optx.wrappers.grouping import DEFAULT, assign, group_name

_ALIKE = (RATE_KEYS, decay.KEYS, ("mask", *decay.EXEMPTION_KEYS), ("lazy", "lazy_mode"))
"""Keys that say the same thing, so that a group's own replaces all of the top level's."""


def read(
    listed: Entry, shared: Section, run: Run, top_keys: tuple[str, ...]
) -> dict[masks.Patterns, Built | None]:
    """Each group by its patterns, None if frozen. The rest of the section is for other leaves."""
    if not isinstance(listed.value, dict):
        raise listed.refusal("give a mapping from each pattern to a section, or to frozen")
    groups: dict[masks.Patterns, Built | None] = {}
    unused = {k: v for k, v in shared.entries.items() if k not in shared.shared}
    for key, value in listed.value.items():
        key = str(key) if isinstance(key, int) else key
        if not masks.is_patterns(key):
            raise Entry(f"A key of {listed.path}", key).refusal("give a pattern like '*/bias'")
        section = _inheriting(listed.child(key, value), shared, top_keys)
        if section is not None:
            unused = {k: v for k, v in unused.items() if section.entries.get(k) is not v}
        groups[key] = None if section is None else optimizers.optimizer(section, run)
    if DEFAULT not in groups and "name" in shared.entries:
        groups[DEFAULT], unused = optimizers.optimizer(shared, run, top_keys), {}
    for entry in unused.values():
        remedy = "move it into a group" if DEFAULT in groups else "add a name beside it"
        raise entry.refusal(f"no group inherits this key; {remedy}, or remove it")
    if not any(groups.values()):
        raise listed.refusal("that freezes every leaf; give the others a name and an lr")
    return groups


def joined(groups: Mapping[masks.Patterns, Built | None]) -> Built:
    """The groups as one transformation, with the default group's rate or else the first."""
    main = groups.get(DEFAULT) or next(filter(None, groups.values()))
    txs = {key: built and built.tx for key, built in groups.items()}
    default = {"default": txs.pop(DEFAULT)} if DEFAULT in txs else {}
    return Built(wrappers.groups(txs, **default), main.rate)


def _inheriting(entry: Entry, shared: Section, top_keys: tuple[str, ...]) -> Section | None:
    """A group's section with what it takes from the top level, or None if it is frozen."""
    if str(entry.value).strip().lower() == "frozen":
        return None
    if not isinstance(entry.value, dict):
        raise entry.refusal("give a section, such as {lr: 0.01}, or frozen")
    own = entry.section()
    for key in own.entries.keys() & {*top_keys, "shard_state"}:
        raise own.entries[key].refusal("this key covers all groups, so move it to the top level")
    if "name" not in own.entries and "name" not in shared.entries:
        raise shared.missing("name", f"give an optimizer there, or in {entry.path}")
    if own.nulls.keys() & set(decay.KEYS) and not own.entries.keys() & set(decay.KEYS):
        own.entries["weight_decay"] = entry.child("weight_decay", 0)  # A null says "no decay".

    written = own.entries.keys() | own.nulls.keys() - {"name", *RATE_KEYS}
    replaced = written.union(*(keys for keys in _ALIKE if written & set(keys)))
    offered = {*RATE_KEYS, "pack"} if "name" in own.entries else {*shared.entries, *shared.nulls}
    inherited = offered - replaced - set(top_keys)
    entries = {key: x for key, x in shared.entries.items() if key in inherited}
    nulls = {key: x for key, x in shared.nulls.items() if key in inherited}
    return Section(entry, entries | own.entries, nulls | own.nulls, set(shared.shared))


def members(keys: Collection[masks.Patterns], names: Collection[str], tree: Tree) -> Tree:
    """`tree` with None for each leaf whose group, among those of `keys`, isn't one of `names`."""
    paths, leaves, treedef = trees.flatten(tree)
    pairs = zip(assign({group_name(key): key for key in keys}, paths), leaves, strict=True)
    return treedef.unflatten([leaf if name in names else None for name, leaf in pairs])


@transformation
def without_frozen(tx: Transformation, frozen: Mapping[masks.Patterns, bool]) -> Transformation:
    """Hide the frozen groups from all of `tx`: from its clip, its check for NaN and its buffers.

    An outer `groups` would hide them too, but would put its own state around that of `tx`.
    """
    keys = [key for key in frozen if key != DEFAULT]
    live = {group_name(key) for key in keys if not frozen[key]}
    live |= set() if frozen.get(DEFAULT) else {DEFAULT}

    def update(
        updates: Updates, state: State, params: Params = None, **extra: Data
    ) -> tuple[Updates, State]:
        leaves, places = line_up(updates, params)
        grads = members(keys, live, places.unflatten([leaf.as_passed for leaf in leaves]))
        own = None if params is None else members(keys, live, params)
        steps, state = tx.update(grads, state, own, **extra)
        pairs = zip(leaves, places.flatten(steps), strict=True)
        return places.unflatten([x.no_update() if s is None else s for x, s in pairs]), state

    return Transformation(lambda params: tx.init(members(keys, live, params)), update)
