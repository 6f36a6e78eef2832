"""The whole section: groups, and the wrappers round them."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from optx import wrappers
from optx.base import checks, masks, trees, values
from optx.base.values import Transformation
from optx.config import dialects, files, paddleocr_averaging, stages
from optx.config.calls import Call, as_schedule
from optx.config.rate_arguments import RATE_KEYS
from optx.config.sections import ConfigWarning, Entry, Run, Section
from optx.config.stages import DECAY_KEYS, EXEMPTION_KEYS, Chain
from optx.engine.gradients import line_up
from optx.wrappers.grouping import DEFAULT, assign, group_name

_WRAPPERS: dict[str, Callable[..., Any]] = {  # From the inside out.
    "log_norms": wrappers.log_norms,
    "kahan": wrappers.kahan,
    "stochastic_rounding": wrappers.stochastic_rounding,
    "average_weights": wrappers.average_weights,
    "skip_nonfinite": wrappers.skip_nonfinite,
    "skip_spikes": wrappers.skip_spikes,
    "accumulate": wrappers.accumulate,
}
_TOP_KEYS = ("groups", "scale_by_path", *_WRAPPERS)
_MASK_KEYS = ("mask", *EXEMPTION_KEYS)


def build_optimizer(
    config: files.Config, epochs: int | None = None, step_each_epoch: int | None = None
) -> tuple[Transformation, checks.Schedule]:
    """Build the optimizer that a config describes. A PaddleOCR config works unchanged.

    Args:
        config: A mapping, which is never modified, or the path of a YAML, JSON or TOML file. It is
            the optimizer section alone, or a whole file with an `Optimizer` section.
        epochs: The length of training, for a schedule that spans it. The default is the file's
            `Global.epoch_num`.
        step_each_epoch: Optimizer steps in an epoch, for a schedule that counts in epochs. Under
            `accumulate`, a step is a window.

    Returns:
        The transformation, and its learning rate as a function of the 0-based step. With `groups`,
        that is the rate of the leaves that no pattern takes, or else of the first unfrozen group.

    Raises:
        ConfigError: A `ValueError` with the key's path, its value and the choices. A key that
            has no effect gives a `ConfigWarning` instead.

    Examples:
        >>> import optx
        >>> lr = {"name": "Cosine", "learning_rate": 0.5, "warmup_epoch": 1}
        >>> tx, schedule = optx.build_optimizer({"name": "Adam", "lr": lr}, 10, 100)
        >>> [round(float(schedule(step)), 3) for step in (0, 50, 100, 600)]
        [0.0, 0.25, 0.5, 0.25]
    """
    document = files.read(config)
    chain, run = build(document, epochs, step_each_epoch)
    for message in run.warnings:
        warnings.warn(message, ConfigWarning, stacklevel=2)
    tx: Transformation = Transformation(*chain.tx)
    rate = as_schedule(chain.rate.result)
    rate = rate if isinstance(rate, values.Value) else values.ScheduleValue(rate)
    # A config may name parts of Optax, which aren't values, so the config itself is the call.
    recipe = (document.essentials(), run.epochs, run.step_each_epoch)
    vars(tx)["call"] = values.Call(optimizer_of, recipe, {})
    vars(rate)["call"] = values.Call(rate_of, recipe, {})
    return tx, rate


def optimizer_of(
    config: files.Config, epochs: int | None, step_each_epoch: int | None
) -> Transformation:
    """The first result of `build_optimizer`, which prints and pickles as this call."""
    return build_optimizer(config, epochs, step_each_epoch)[0]


def rate_of(
    config: files.Config, epochs: int | None, step_each_epoch: int | None
) -> checks.Schedule:
    """The second result of `build_optimizer`, which prints and pickles as this call."""
    return build_optimizer(config, epochs, step_each_epoch)[1]


def build(
    document: files.Document, epochs: int | None, step_each_epoch: int | None
) -> tuple[Chain, Run]:
    """The chain that `document` describes, and the run with its warnings."""
    run = run_of(epochs, step_each_epoch, document.setting("epoch_num") if epochs is None else None)
    run.warnings += dialects.check(document, run.step_each_epoch)

    section = document.section.section()
    if entry := section.take("shard_state"):
        raise entry.refusal("a config holds no mesh, so call optx.shard_state on the result")
    outer = {key: stages.take_wrapper(section, wrapper) for key, wrapper in _WRAPPERS.items()}
    if (entry := outer["kahan"]) and outer["stochastic_rounding"]:
        raise entry.refusal("stochastic_rounding is on too, and weights are rounded once; keep one")
    if decay := paddleocr_averaging.ema_decay(document, run):
        if entry := outer["average_weights"]:
            raise entry.refusal("Global.use_ema is on too; keep one")
        outer["average_weights"] = Entry("Global.use_ema", decay)
    listed, factors = section.take("groups"), section.take("scale_by_path")
    if listed is None or not listed.value:
        chain, groups = stages.optimizer(section, run, _TOP_KEYS), None
    else:
        front, groups = stages.clip(section, run), Groups.read(listed, section, run)
        chain = groups.chain(listed).after(front)
    if factors:
        _check_updates_may_be_scaled(chain, groups)
        chain = chain.scaled_by_path(factors, run)
    for key, wrapper in _WRAPPERS.items():
        chain = chain.inside(wrapper, outer[key], run)
    if groups and None in groups.chains.values():
        chain = chain._replace(tx=groups.without_frozen(chain.tx))
    return chain, run


def _check_updates_may_be_scaled(chain: Chain, groups: "Groups | None") -> None:
    """Refuse an optimizer that follows the weights, and would miss a later change of its steps."""
    chains = filter(None, groups.chains.values()) if groups else [chain]
    for made in (made for inner in chains for made in inner.calls):
        section, reason = Entry(made.path, None), "that would miss what scale_by_path does"
        if "schedule_free" in made.name:
            raise section.child("name", made.name).refusal(f"{reason}; use groups instead")
        for key, instead in {"multi_precision": "kahan", "use_ema": "average_weights"}.items():
            if made.arguments.get(key):
                raise section.child(key, True).refusal(f"{reason}; use {instead} instead")


def run_of(epochs: int | None, step_each_epoch: int | None, epoch_num: Entry | None = None) -> Run:
    """The checked length of training. A file's `epoch_num` stands in for `epochs`."""
    length = epoch_num or files.copied(Entry("epochs", epochs))
    per_epoch = files.copied(Entry("step_each_epoch", step_each_epoch))
    run = Run(_count(length), _count(per_epoch))
    if (run.epochs or 1) * (run.step_each_epoch or 1) >= 2**31:
        raise per_epoch.refusal(f"with {run.epochs} epochs that overflows the 32-bit step count")
    return run


def _count(entry: Entry | None) -> int | None:
    return None if entry is None or entry.value is None else entry.whole(least=1)


class Groups(NamedTuple):
    """Each group's patterns and its chain, or None if it is frozen, by the group's name."""

    patterns: dict[str, masks.Patterns]
    chains: dict[str, Chain | None]

    @classmethod
    def read(cls, listed: Entry, shared: Section, run: Run) -> "Groups":
        """The groups under `listed`. The rest of the section, `shared`, is for the other leaves."""
        if not isinstance(listed.value, dict):
            raise listed.refusal("give a mapping from each pattern to a section, or to frozen")
        patterns, chains = {}, {}
        unused = {k: v for k, v in shared.entries.items() if k not in shared.shared}
        for key, value in listed.value.items():
            key = str(key) if isinstance(key, int) else key
            if not masks.is_patterns(key):
                raise Entry(f"A key of {listed.path}", key).refusal("give a pattern like '*/bias'")
            name = DEFAULT if key == DEFAULT else group_name(key)
            if name != DEFAULT:
                patterns[name] = key
            section = _inheriting(listed.child(key, value), shared)
            if section is not None:
                unused = {k: v for k, v in unused.items() if section.entries.get(k) is not v}
            chains[name] = None if section is None else stages.optimizer(section, run, ())
        if DEFAULT in chains:
            chains[DEFAULT] = chains.pop(DEFAULT)  # It comes last wherever it was written.
        elif "name" in shared.entries:
            chains[DEFAULT], unused = stages.optimizer(shared, run, _TOP_KEYS), {}
        for entry in unused.values():
            remedy = "move it into a group" if DEFAULT in chains else "add a name beside it"
            raise entry.refusal(f"no group inherits this key; {remedy}, or remove it")
        return cls(patterns, chains)

    def chain(self, listed: Entry) -> Chain:
        """The groups as one transformation."""
        main = self.chains.get(DEFAULT) or next(filter(None, self.chains.values()), None)
        if main is None:
            raise listed.refusal("that freezes every leaf; give the others a name and an lr")
        txs = {name: chain and chain.tx for name, chain in self.chains.items()}
        default = {"default": txs[DEFAULT]} if DEFAULT in txs else {}
        tx = wrappers.groups({key: txs[name] for name, key in self.patterns.items()}, **default)
        return Chain(tx, [Call("optx.groups", listed.path, {}, self)], main.rate)

    def only(self, names: set[str], tree: Any) -> Any:
        """`tree` with None for the leaves outside the groups in `names`."""
        paths, leaves, treedef = trees.flatten(tree)
        pairs = zip(assign(self.patterns, paths), leaves, strict=True)
        return treedef.unflatten([leaf if name in names else None for name, leaf in pairs])

    def without_frozen(self, tx: Transformation) -> Transformation:
        """Hide frozen leaves from all of `tx`: from its clip, its check for NaN and its buffers."""
        live = {DEFAULT, *self.chains} - {name for name, c in self.chains.items() if c is None}

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            leaves, places = line_up(updates, params)
            grads = self.only(live, places.unflatten([leaf.as_passed for leaf in leaves]))
            own = None if params is None else self.only(live, params)
            steps, state = tx.update(grads, state, own, **extra)
            pairs = zip(leaves, places.flatten(steps), strict=True)
            return places.unflatten([x.no_update() if s is None else s for x, s in pairs]), state

        return Transformation(lambda params: tx.init(self.only(live, params)), update)


def _inheriting(entry: Entry, shared: Section) -> Section | None:
    """A group's section with what it takes from the top level, or None if it is frozen."""
    if entry.value is None or str(entry.value).strip().lower() == "frozen":
        return None
    if not isinstance(entry.value, dict):
        raise entry.refusal("give a section, such as {lr: 0.01}, or frozen")
    own = entry.section().entries
    for key in own.keys() & {*_TOP_KEYS, "shard_state"}:
        raise own[key].refusal("this key covers all groups, so move it to the top level")
    if "name" not in own and "name" not in shared.entries:
        raise shared.missing("name", f"give an optimizer there, or in {entry.path}")
    if entry.value.keys() & set(DECAY_KEYS) and not own.keys() & set(DECAY_KEYS):
        own["weight_decay"] = entry.child("weight_decay", 0)  # A null here says "no decay".
    inherited = [*RATE_KEYS, "pack"] if "name" in own else list(shared.entries)
    for alike in (RATE_KEYS, DECAY_KEYS, _MASK_KEYS, ("lazy", "lazy_mode")):
        if own.keys() & set(alike):
            inherited = [key for key in inherited if key not in alike]
    return Section(
        entry, {k: v for k, v in shared.entries.items() if k in inherited} | own, set(shared.shared)
    )
