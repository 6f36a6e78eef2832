"""Turn a section into a call. The function's signature gives the keys and their types."""

import inspect
import itertools
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import get_origin

import jax
import jax.numpy as jnp

from optx.base import values
from optx.base.checks import Scalar, ScalarOrSchedule, Schedule
from optx.compat import curves
from optx.compat.torch.scheduler import Cycle
from optx.config import masks, names
from optx.config.names import Target
from optx.config.sections import ConfigError, Data, Entry, Run, Section, closest
from optx.storage.formats import FORMATS

_ALIASES = {"lr": "learning_rate", "initial_learning_rate": "learning_rate"}
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_RANGES = {
    **dict.fromkeys(["b1", "b2"], "[0, 1)"),
    **dict.fromkeys(["momentum", "decay"], "[0, 1]"),
    **dict.fromkeys(["eps", "eps_root", "peak_value", "end_value"], "[0, inf)"),
}
_MOST = {"ns_steps": 99, "memory_size": 10_000, "seed": 2**32 - 1}
_NUMBER_OR_SECTION = "a number, or a section with a schedule's name and its arguments"
_BY_PATH = ("matrices", "factors", "tuned_on")
_ASCENDING = ("milestones", "boundaries", "decay_epochs")
_MANY_BOUNDARIES = 64
_FAULTS = (TypeError, ValueError, ArithmeticError, LookupError, AssertionError)


def call(
    target: Target,
    section: Section,
    run: Run,
    given: Mapping[str, Data] | None = None,
    other_keys: Collection[str] = (),
) -> Data:
    """Call `target` with `given` and the entries of `section`, all of which must be its keys.

    `other_keys` are those that the caller has dealt with, to be named among the choices.
    """
    parameters, given = target.parameters, {"run": run, **(given or {})}
    entries = {
        key: entry
        for key in target.keys
        if key not in given and (entry := section.take(*filter(None, (key, _ALIASES.get(key)))))
    }
    arguments: dict[str, Data] = {}
    for key, parameter in parameters.items():
        if key in entries:
            arguments[key] = argument(entries[key], parameter, run, arguments.get("lr"))
        elif key in given:
            arguments[key] = given[key]
        elif parameter.default is parameter.empty:
            raise section.missing(_ALIASES.get(key, key), f"{target.name} needs it")
        elif key in section.nulls:
            check_null(section.nulls[key], parameter)
    _refuse_leftovers(target, section, list(dict.fromkeys([*other_keys, *target.keys])), run)
    try:
        first = [arguments.pop(k) for k, p in parameters.items() if p.kind is p.POSITIONAL_ONLY]
        return target.function(*first, **arguments)
    except _FAULTS as error:
        # optx's own checks start with the argument's name, which then gets its whole path.
        key, rest = re.split(r"(?=\W|$)", str(error), maxsplit=1)
        if key in parameters and rest.startswith((" ", "[")):
            place = entries.get(key) or section.source.child(key)
            raise ConfigError(place.path + rest) from None
        raise ConfigError(f"{section.source.path or 'name'} ({target.name}): {error}") from None


def check_null(entry: Entry, parameter: inspect.Parameter) -> None:
    """Refuse a null that could mean either "the default" or "none of that"."""
    default = parameter.default
    takes_none = re.search("None|Optional", str(parameter.annotation))
    can_be_off = takes_none or re.search("decay|momentum|warmup|clip|^factor$", parameter.name)
    if parameter.name == "adam_weight_decay":
        raise entry.refusal("write 0 for no decay, or leave the key out to share weight_decay")
    if default is True:
        raise entry.refusal("the default is true. Write that, or false")
    if default and can_be_off:
        off = ".inf for no limit" if "clip" in parameter.name else "0 for none of it"
        raise entry.refusal(f"the default is {default}. Write that, or {off}")


def _refuse_leftovers(target: Target, section: Section, choices: list[str], run: Run) -> None:
    known = {*choices, *target.parameters, "name", *names.RATE_KEYS}
    nulls = {key: entry for key, entry in section.nulls.items() if key not in known}
    for key, entry in (section.entries | nulls).items():
        if key in section.shared:
            continue
        remedies = [f"{target.name} has no such key"]
        if guess := closest(str(key), choices, cutoff=0.6):
            remedies.append(f"the nearest real key is {guess!r}")
        if takers := " or ".join(names.namesakes(target, key)):
            remedies.append(f"for the optimizer that takes it, write name: {takers}")
        remedies.append(f"the real keys are {', '.join(choices) or 'none'}")
        run.refuse_idle(entry, "; ".join(remedies))


def takes_schedule(parameter: inspect.Parameter) -> bool:
    """Whether an argument may be a function of the step."""
    return bool(re.search("Callable|Schedule", str(parameter.annotation)))


def argument(
    entry: Entry, parameter: inspect.Parameter, run: Run, base_rate: float | None = None
) -> Data:
    """`entry` as the type that `parameter` has. Optax checks none of its arguments itself."""
    key, default = parameter.name, parameter.default
    hint = inspect.formatannotation(parameter.annotation)

    def mentions(words: str) -> bool:
        return bool(re.search(rf"\b({words})\b", hint))

    if key.endswith("mask"):
        return entry.flag() if isinstance(entry.parsed(), bool) else masks.only(entry.texts())
    if key in _BY_PATH or (key == "stacked" and isinstance(entry.value, dict)):
        return {str(k): _as_written(item) for k, item in entry.pairs().items()}
    if key in ("exclude", "axis_name", "stacked", "patterns"):
        return tuple(entry.texts())
    if "dtype" in key:
        known = FORMATS if key == "state_dtype" else _DTYPES
        if entry.word() not in known:
            raise entry.refusal(f"choose from {', '.join(known)}")
        return entry.word()
    if isinstance(default, bool) or hint == "bool | None":
        return entry.flag()
    if isinstance(default, str) or hint in ("str", "str | None"):
        return entry.word()

    def value(entry: Entry) -> Data:
        if entry.value is None and re.search(r"Sequence\[.*None\]$", hint):  # An optional item.
            return None
        if isinstance(entry.value, list) and mentions("Sequence|Iterable|[Tt]uple|[Ll]ist"):
            return [value(item) for item in entry.items()]
        if isinstance(entry.value, dict) and mentions("dict"):  # Steps or names, to numbers.
            return {_step_or_name(k, entry): item.number() for k, item in entry.pairs().items()}
        is_stage = key in ("schedules", "schedulers")  # Even a constant one must be a function.
        if takes_schedule(parameter) and (is_stage or isinstance(entry.value, dict)):
            kind: names.Kind = "sign decay" if key.startswith("sign_decay") else "schedule"
            return as_schedule(schedule(entry, run, kind, base_rate))
        if key in _MOST or (mentions("int") and not mentions("float")):
            least = 0 if key.endswith("steps") else -(2**31)
            return entry.whole(least, _MOST.get(key, 2**31 - 1))
        interval = _RANGES.get(key, "[-inf, inf]")
        if takes_schedule(parameter):
            return entry.number(interval, _NUMBER_OR_SECTION)
        return entry.number(interval)

    if get_origin(parameter.annotation) not in (Sequence, Iterable):
        return value(entry)
    items = [value(item) for item in entry.items()]
    if key in _ASCENDING and items != sorted(items):
        raise entry.refusal("give numbers that increase, with no comma inside a number")
    return items


def _as_written(entry: Entry) -> Data:
    if isinstance(entry.value, list):
        return [_as_written(item) for item in entry.items()]
    return entry.parsed()


def _step_or_name(key: Data, parent: Entry) -> str | int:
    return key if str(key).isidentifier() else Entry(f"A key of {parent.path}", key).whole()


def schedule(
    entry: Entry, run: Run, kind: names.Kind = "schedule", base_rate: float | None = None
) -> ScalarOrSchedule:
    """A schedule's section, or a number. `base_rate` is that of an enclosing `SequentialLR`."""
    if not isinstance(entry.value, dict):
        return float(entry.number("[0, inf)", _NUMBER_OR_SECTION))
    section = entry.section()
    name = section.take("name")
    if name is None and kind == "sign decay":
        raise section.missing("name", "choose from linear, cosine, restart")
    if name is None and (alike := closest("name", map(str, section.entries), cutoff=0.75)):
        raise section.entries[alike].refusal("spell this key 'name', or the rate stays constant")
    target = names.resolve(name or Entry("name", "Const"), kind)
    is_torch = target.family in ("torch", "transformers")
    implied = _torch_defaults(target, section, run, base_rate) if is_torch else {}
    made = call(target, section, run, implied)
    if target.name == "paddleocr.Const" and not made.warmup:
        return made.peak  # A few of Optax's optimizers take only a number.
    if target.name == "optax.piecewise_constant_schedule":
        made = _tabulated(made)
    if target.name == "optax.join_schedules":
        _check_stages(entry, run, **made.call.arguments)
    if target.family == "optax":
        _probe(made, f"{entry.path} ({target.name})")
    return made


def as_schedule(rate: ScalarOrSchedule) -> Schedule:
    """`rate` as a function of the step."""
    return rate if callable(rate) else constant(rate)


@values.schedule
def constant(value: Scalar) -> Schedule:
    """`value` at every step."""
    return lambda step: jnp.full(jnp.shape(step), value, float)


def _torch_defaults(
    target: Target, section: Section, run: Run, base_rate: float | None
) -> dict[str, float | None]:
    """What a torch scheduler would get from its optimizer and from the training script."""
    implied: dict[str, float | None] = {}
    keys = section.entries.keys()
    if not keys & set(names.RATE_KEYS):
        own = section.entries.get("base_lr") or section.entries.get("max_lr")
        if base_rate is not None or own:
            implied["lr"] = own.number("[0, inf)") if own and base_rate is None else base_rate
    if "total_steps" in target.parameters and "total_steps" not in keys:
        known = {"epochs": run.epochs, "steps_per_epoch": run.step_each_epoch}
        implied |= {key: value for key, value in known.items() if key not in keys}
    spans_run = "num_training_steps" in target.parameters and run.epochs and run.step_each_epoch
    if spans_run and not keys & {"num_training_steps", "num_stable_steps"}:
        implied["num_training_steps"] = run.total()
    return implied


def _check_stages(
    entry: Entry, run: Run, schedules: Sequence[Schedule], boundaries: Sequence[int]
) -> None:
    """Refuse what Optax's `join_schedules` would drop."""
    if len(schedules) != len(boundaries) + 1:
        remedy = f"give one fewer than the {len(schedules)} schedules"
        run.refuse_idle(entry.child("boundaries", boundaries), remedy)
    for i, stage in enumerate(schedules):
        if isinstance(stage, Cycle):
            remedy = "its momentum's cycle would be lost; add cycle_momentum: false"
            run.refuse_idle(entry.child("schedules").child(i, stage), remedy)


def _tabulated(made: values.ScheduleValue) -> values.ScheduleValue:
    """Optax's `piecewise_constant_schedule` as a table. Optax's adds code for each boundary."""
    arguments = made.call.arguments if made.call else {}
    if len(arguments["boundaries_and_scales"] or ()) > _MANY_BOUNDARIES:
        marks, scales = zip(*sorted(arguments["boundaries_and_scales"].items()), strict=True)
        levels = list(itertools.accumulate(scales, operator.mul, initial=arguments["init_value"]))
        made.function = curves.of_step(lambda k: curves.level(k, marks, levels))
    return made


def _probe(made: Schedule, place: str) -> None:
    """Find now what an Optax schedule would find only at the first step."""
    try:
        with jax.ensure_compile_time_eval():
            first = float(made(0))
    except _FAULTS as error:
        raise ConfigError(f"{place}: {error}") from None
    if not 0 <= first < math.inf:
        raise ConfigError(f"{place} starts at {first:g}; start it in [0, inf).")
