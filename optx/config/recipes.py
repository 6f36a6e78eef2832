"""Read a transformation's calls, in the form that a config's are described in."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optx import pieces, wrappers
from optx.base import masks
from optx.base.values import Value
from optx.config.building import Groups
from optx.config.calls import Call
from optx.config.rate_arguments import RATE_KEYS
from optx.config.stages import Chain
from optx.wrappers.grouping import DEFAULT, group_name

_NO_RATE = Call("none", "", {}, 1.0)


def stages(tx: optax.GradientTransformation, path: str = "") -> list[Call]:
    """The calls that made `tx`, with chains flattened. A call's arguments hold those inside it."""
    call = tx.call if isinstance(tx, Value) else None
    if call is None:
        library = getattr(tx.update, "__module__", "").partition(".")[0]
        return [Call(f"{library}.{_kind(tx.update)} (arguments unknown)", path, {}, tx)]
    if call.function is pieces.chain:
        return [stage for inner in call.args for stage in stages(inner, path)]
    if call.function is wrappers.groups:
        return [Call(call.name, path, {}, _groups(path, **call.arguments))]
    where = f"{path}{call.name}"
    arguments = {key: _argument(key, x, path, where) for key, x in call.arguments.items()}
    return [Call(call.name, where, arguments, tx)]


def rates(calls: list[Call]) -> Iterator[Call]:
    """The learning rate of each optimizer among `calls`, however deep."""
    for made in calls:
        if isinstance(made.result, Groups):
            for chain in filter(None, made.result.chains.values()):
                yield from rates(chain.calls)
        for key, value in made.arguments.items():
            if key in RATE_KEYS and isinstance(value, Call):
                yield value
            elif key == "tx":
                yield from rates(value)


def _chain(tx: optax.GradientTransformation, path: str) -> Chain:
    calls = stages(tx, path)
    return Chain(optax.with_extra_args_support(tx), calls, next(rates(calls), _NO_RATE))


def _groups(path: str, transforms: Mapping[Any, Any], default: Any) -> Groups:
    patterns = {group_name(key): key for key in transforms}
    chosen = {name: transforms[key] for name, key in patterns.items()}
    if default is None or isinstance(default, optax.GradientTransformation):
        chosen[DEFAULT] = default
    chains = {name: tx and _chain(tx, f"{path}{name}: ") for name, tx in chosen.items()}
    return Groups(patterns, chains)


def _argument(key: str, value: Any, path: str, where: str) -> Any:
    if isinstance(value, optax.GradientTransformation):
        inner = stages(value, path)
        return inner if key == "tx" or len(inner) != 1 else inner[0]
    if key.endswith("mask") and value is not None:
        patterns = masks.is_patterns(value) and {"patterns": masks.as_patterns(key, value)}
        return Call("only", where, patterns or {"chosen_by": _kind(value)}, value)
    value = _plain(value)
    if key not in RATE_KEYS or value is None:
        return value
    rate = value if isinstance(value, Call) else Call(_kind(value), "", {}, value)
    return dataclasses.replace(rate, path=where)


def _plain(value: Any) -> Any:
    """`value` with Python's numbers for arrays, and with calls for schedules."""
    if isinstance(value, Value) and value.call:
        arguments = {key: _plain(item) for key, item in value.call.arguments.items()}
        return Call(value.call.name, "", arguments, value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def _kind(value: Any) -> str:
    """What to call a function or a tree that has no call to show."""
    name = getattr(value, "__qualname__", type(value).__name__)
    return name.rpartition(".")[2] if name.endswith("<lambda>") else name.partition(".")[0]
