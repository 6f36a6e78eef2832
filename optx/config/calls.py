"""Turn a section into a call. The function's signature gives the keys and their types."""

import dataclasses
import inspect
import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_origin

import jax
import jax.numpy as jnp

from optx.base import checks, masks, trees
from optx.compat import curves
from optx.config import names, paddleocr_schedules
from optx.config.names import Target
from optx.config.sections import ConfigError, Entry, Run, Section, closest

_ALIASES = {"lr": "learning_rate", "initial_learning_rate": "learning_rate"}
_DTYPES = ("float32", "float64", "bfloat16", "float16", "int8")
_RANGES = {"b1": "[0, 1)", "b2": "[0, 1)", "eps": "[0, inf)", "eps_root": "[0, inf)"}
_NUMBER_OR_SECTION = "a number, or a section with a schedule's name and its arguments"
_PATTERN_MAPPINGS = ("matrices", "factors")
_MANY_BOUNDARIES = 64
_FAULTS = (TypeError, ValueError, ArithmeticError, LookupError, AssertionError)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A call that was made, with every argument, and its result. An argument may be a `Call`."""

    name: str
    path: str
    arguments: dict[str, Any]
    result: Any


def call(
    target: Target,
    section: Section,
    run: Run,
    given: Mapping[str, Any] | None = None,
    other_keys: Iterable[str] = (),
) -> Call:
    """Call `target` with `given` and the entries of `section`, all of which must be its keys.

    `other_keys` are those that the caller has dealt with, to be named among the choices.
    """
    parameters, given = target.parameters, {"run": run, **(given or {})}
    keys = [key for key, parameter in parameters.items() if _is_key(parameter)]
    entries = {
        key: entry
        for key in keys
        if key not in given and (entry := section.take(*filter(None, (key, _ALIASES.get(key)))))
    }
    arguments: dict[str, Any] = {}
    for key, parameter in parameters.items():
        if key in entries:
            arguments[key] = argument(entries[key], parameter, run, arguments.get("lr"))
        elif key in given:
            arguments[key] = given[key]
        elif parameter.default is parameter.empty:
            raise section.missing(_ALIASES.get(key, key), f"{target.name} needs it")
    choices = list(dict.fromkeys([*other_keys, *keys]))
    _leftovers(target, section, run, choices)
    try:
        values = {key: unwrapped(value) for key, value in arguments.items()}
        first = [values.pop(k) for k, p in parameters.items() if p.kind is p.POSITIONAL_ONLY]
        result = target.function(*first, **values)
    except _FAULTS as error:
        # optx's own checks start with the argument's name, which then gets its whole path.
        key, rest = re.split(r"(?=\W|$)", str(error), maxsplit=1)
        if key in parameters and rest.startswith((" ", "[")):
            place = entries.get(key) or section.source.child(key)
            raise ConfigError(place.path + rest) from None
        raise ConfigError(f"{section.source.path or 'name'} ({target.name}): {error}") from None
    shown = {key: arguments.get(key, parameters[key].default) for key in keys}
    return Call(target.name, section.source.path, shown, result)


def unwrapped(value: Any) -> Any:
    """`value` with each call replaced by its result."""
    if isinstance(value, list):
        return [unwrapped(item) for item in value]
    return value.result if isinstance(value, Call) else value


def as_schedule(rate: checks.ScalarOrSchedule) -> checks.Schedule:
    """`rate` as a function of the step."""
    return rate if callable(rate) else lambda step: jnp.full(jnp.shape(step), rate, float)


def takes_schedule(parameter: inspect.Parameter) -> bool:
    """Whether an argument may be a function of the step."""
    return bool(re.search("Callable|Schedule", str(parameter.annotation)))


def _is_key(parameter: inspect.Parameter) -> bool:
    """Whether a config can give this argument: it must be data, not an object or a function."""
    if parameter.name in ("name", "run", "tx"):
        return False
    if parameter.default is parameter.empty or "dtype" in parameter.name:
        return True
    return not any(map(callable, jax.tree.leaves(parameter.default)))


def _leftovers(target: Target, section: Section, run: Run, choices: list[str]) -> None:
    # PaddleOCR passes over unknown keys, except in a regularizer.
    lenient = target.family == "paddleocr" and (
        target.function not in paddleocr_schedules.REGULARIZERS
    )
    for key, entry in section.entries.items():
        if key in section.shared:
            continue
        guess = closest(str(key), choices, cutoff=0.6)
        nearest = f"the nearest real key is {guess!r}" if guess else ""
        listed = f"the real keys are {', '.join(choices)}" if choices else "it takes no keys"
        if not lenient:
            raise entry.refusal(
                "; ".join(filter(None, [f"{target.name} has no such key", nearest, listed]))
            )
        if key in ("epochs", "step_each_epoch"):
            run.ignore(entry, f"the argument {key} (--{key.replace('_', '-')}) decides")
        else:
            takers = " or ".join(names.namesakes(target, key))
            remedy = f"; for the optimizer that takes it, write name: {takers}" if takers else ""
            word = target.name.partition(".")[2]
            run.ignore(entry, f"{word} doesn't use it; {nearest or listed}{remedy}")


def argument(entry: Entry, parameter: inspect.Parameter, run: Run, base_rate: Any) -> Any:
    """`entry` as the type that `parameter` has. Optax checks none of its arguments itself."""
    key, default = parameter.name, parameter.default
    hint = inspect.formatannotation(parameter.annotation)

    def mentions(words: str) -> bool:
        return bool(re.search(rf"\b({words})\b", hint))

    if key.endswith("mask"):
        return entry.flag() if isinstance(entry.parsed(), bool) else mask(entry)
    if key in ("exclude", "axis_name", "stacked", "patterns"):
        return tuple(entry.texts())
    if key in _PATTERN_MAPPINGS:
        return {str(k): _as_written(item) for k, item in entry.section().entries.items()}
    if "dtype" in key:
        if entry.word() not in _DTYPES:
            known = [name for name in _DTYPES if key != "state_dtype" or name != "float16"]
            raise entry.refusal(f"choose from {', '.join(known)}")
        return entry.word()
    if isinstance(default, bool) or hint == "bool | None":
        return entry.flag()
    if isinstance(default, str) or hint in ("str", "str | None"):
        return entry.word()

    def value(entry: Entry) -> Any:
        if entry.value is None and re.search(r"Sequence\[.*None\]$", hint):  # An optional item.
            return None
        if isinstance(entry.value, list) and mentions("Sequence|Iterable|[Tt]uple|[Ll]ist"):
            return [value(item) for item in entry.items()]
        if isinstance(entry.value, dict) and mentions("dict"):  # Steps or names, to numbers.
            entries = entry.section().entries.items()
            return {
                k
                if str(k).isidentifier()
                else Entry(f"A key of {entry.path}", k).whole(): v.number()
                for k, v in entries
            }
        is_stage = key in ("schedules", "schedulers")  # Even a constant one must be a function.
        if takes_schedule(parameter) and (is_stage or isinstance(entry.value, dict)):
            kind = "sign decay" if key.startswith("sign_decay") else "schedule"
            made = schedule(entry, run, kind, base_rate)
            return dataclasses.replace(made, result=as_schedule(made.result))
        if mentions("int") and not mentions("float"):
            return entry.whole()
        interval = _RANGES.get(key, "[-inf, inf]")
        if takes_schedule(parameter):
            return entry.number(interval, _NUMBER_OR_SECTION)
        return entry.number(interval)

    if get_origin(parameter.annotation) in (Sequence, Iterable):
        return [value(item) for item in entry.items()]
    return value(entry)


def _as_written(entry: Entry) -> Any:
    return (
        list(map(_as_written, entry.items())) if isinstance(entry.value, list) else entry.parsed()
    )


def mask(entry: Entry) -> Call:
    """A mask from patterns, as a function, which Optax's optimizers take too."""
    patterns = entry.texts()

    def select(params: Any) -> Any:
        paths, leaves, treedef = trees.flatten(params)
        pairs = zip(masks.matches(entry.path, patterns, paths), leaves, strict=True)
        return treedef.unflatten([None if leaf is None else hit for hit, leaf in pairs])

    return Call("only", entry.path, {"patterns": patterns}, select)


def schedule(entry: Entry, run: Run, kind: str = "schedule", base_rate: Any = None) -> Call:
    """A schedule's section, or a number. `base_rate` is that of an enclosing `SequentialLR`."""
    if not isinstance(entry.value, dict):
        rate = float(entry.number("[0, inf)", _NUMBER_OR_SECTION))
        return Call("paddleocr.Const", entry.path, {"learning_rate": rate}, rate)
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
    is_unrolled = target.name == "optax.piecewise_constant_schedule"
    if is_unrolled and len(made.arguments["boundaries_and_scales"] or ()) > _MANY_BOUNDARIES:
        made = _tabulated(made)
    if target.family == "optax":
        _probe(made)
    if target.function is paddleocr_schedules.Piecewise:
        surplus = made.arguments["values"][len(made.arguments["decay_epochs"]) : -1]
        if surplus:
            run.ignore(
                entry.child("values", surplus), "after the last boundary comes the last value"
            )
    return made


def _torch_defaults(target: Target, section: Section, run: Run, base_rate: Any) -> dict[str, Any]:
    """What a torch scheduler would get from its optimizer and from the training script."""
    implied: dict[str, Any] = {}
    keys = section.entries.keys()
    if not keys & {"lr", "learning_rate"}:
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


def _tabulated(made: Call) -> Call:
    """Optax's `piecewise_constant_schedule` as a table. Optax's adds code for each boundary."""
    marks, scales = zip(*sorted(made.arguments["boundaries_and_scales"].items()), strict=True)
    levels = list(itertools.accumulate(scales, operator.mul, initial=made.arguments["init_value"]))
    return dataclasses.replace(
        made, result=curves.of_step(lambda k: curves.level(k, marks, levels))
    )


def _probe(made: Call) -> None:
    """Find now what an Optax schedule would find only at the first step."""
    try:
        with jax.ensure_compile_time_eval():
            first = float(made.result(0))
    except _FAULTS as error:
        raise ConfigError(f"{made.path} ({made.name}): {error}") from None
    if not 0 <= first < math.inf:
        raise ConfigError(f"{made.path} ({made.name}) starts at {first:g}; start it in [0, inf).")
