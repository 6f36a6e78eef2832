"""Say what a config builds, or what a transformation is made of."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from optx.arrays.numerics import is_inexact
from optx.base import masks, trees
from optx.base.checks import Schedule
from optx.base.values import Value
from optx.config import files, printing, rates, recipes
from optx.config.building import Groups, build, optimizer_of, run_of
from optx.config.calls import Call, as_schedule
from optx.config.paddleocr_schedules import Curve
from optx.config.stages import Chain
from optx.model import matrices


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What a config or a transformation does. Print it, or read its fields, which are plain data.

    Attributes:
        epochs: As given, or from the file; None if neither.
        step_each_epoch: As given.
        steps: The steps that `rates` covers: the run's, or a guess if its length is unknown.
        chain: Each stage's `name` and `arguments`, in the order that a gradient meets them. A
            config's wrapper covers the stages after it; a transformation's has its own under the
            argument `tx`. `optx.groups` has `groups`, each with a `pattern` and a `chain` (None
            if frozen). Given parameters, groups and masks have `leaves`, and a matrix optimizer
            has `treatments`, by path.
        rates: For each learning rate, its `key` in the config, its turning `points` (`step` and
            `rate`), and whether those are `complete`.
        warnings: The keys that have no effect.
        parameters: Given parameters, how many numbers they hold.
        state_bytes: Given parameters, the size of the optimizer's state.
    """

    epochs: int | None
    step_each_epoch: int | None
    steps: int
    chain: list[dict[str, Any]]
    rates: list[dict[str, Any]]
    warnings: list[str]
    parameters: int | None
    state_bytes: int | None
    _schedules: dict[str, Schedule] = dataclasses.field(compare=False)

    def as_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw the learning rates into `file`, whose suffix picks the format. Needs matplotlib."""
        curves = {
            rate["key"]: (self._schedules[rate["key"]], [point["step"] for point in rate["points"]])
            for rate in self.rates
        }
        rates.plot(file, curves, self.steps, self.step_each_epoch)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if self.epochs and self.step_each_epoch:
            yield f"Run: {self.epochs:,} epochs of {self.step_each_epoch:,}, {self.steps:,} steps"
        else:
            yield f"Run: length not given; showing {self.steps:,} steps"
        yield from ("", "Chain, in the order that a gradient meets it:")
        yield from printing.chain_lines(self.chain, "  ")
        for rate in self.rates:
            yield from ("", f"Rate at its turning points ({rate['key']}):")
            yield f"  {'step':>11}  {'epoch' if self.step_each_epoch else '':>9}  rate"
            for point in rate["points"]:
                if point is rate["points"][-1] and not rate["complete"]:
                    yield f"  {'...':>11}"
                step = point["step"]
                epoch = f"{step / self.step_each_epoch:.2f}" if self.step_each_epoch else ""
                yield f"  {step:>11,}  {epoch:>9}  {point['rate']:.6g}"
        if self.state_bytes is not None and self.parameters:
            each = f"{self.state_bytes / self.parameters:.2f} for each of {self.parameters:,}"
            yield from ("", f"State: {self.state_bytes:,} bytes, {each} parameters")
        if self.warnings:
            yield from ("", "Warnings:", *(f"  {warning}" for warning in self.warnings))


def explain(
    config: files.Config | optax.GradientTransformation,
    epochs: int | None = None,
    step_each_epoch: int | None = None,
    params: Any = None,
) -> Explanation:
    """Describe a transformation, or what `build_optimizer` makes of a config.

    Given `params`, which may be shapes from `jax.eval_shape`, it also shows the leaves that each
    group and mask took, how a matrix optimizer treats each leaf, and the size of the state,
    without allocating it. Parts of Optax keep no arguments, so only their names show.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> config = {"name": "AdamW", "lr": 0.001, "no_weight_decay_name": "bias"}
        >>> params = {"bias": jnp.zeros(10), "kernel": jnp.zeros((99, 10))}
        >>> described = optx.explain(config, params=params)
        >>> described.chain[0]["arguments"]["mask"]["leaves"], described.state_bytes
        (['kernel'], 8016)
        >>> tx = optx.chain(optx.clip(1.0), optx.adamw(0.001))
        >>> [stage["name"] for stage in optx.explain(tx).chain]
        ['optx.clip', 'optx.adamw']
    """
    if isinstance(config, Value) and config.call and config.call.function is optimizer_of:
        config, *length = config.call.args
        epochs, step_each_epoch = epochs or length[0], step_each_epoch or length[1]
    if isinstance(config, optax.GradientTransformation):
        tx, calls, run = config, recipes.stages(config), run_of(epochs, step_each_epoch)
        found = _by_unique_path(recipes.rates(calls))
    else:
        chain, run = build(files.read(config), epochs, step_each_epoch)
        tx, calls, found = chain.tx, chain.calls, {rate.path: rate for rate in _rates(chain)}
    schedules = {key: as_schedule(rate.result) for key, rate in found.items()}
    steps = (run.epochs or 0) * (run.step_each_epoch or 0) or _horizon(list(found.values()))
    size = None if params is None else _state_bytes(tx, params)
    count = sum(math.prod(np.shape(x)) for x in jax.tree.leaves(params) if is_inexact(x))
    return Explanation(
        epochs=run.epochs,
        step_each_epoch=run.step_each_epoch,
        steps=steps,
        chain=_data(calls, params),
        rates=[{"key": key, **_points(schedule, steps)} for key, schedule in schedules.items()],
        warnings=run.warnings,
        parameters=None if params is None else count,
        state_bytes=size,
        _schedules=schedules,
    )


def _rates(chain: Chain) -> Iterator[Call]:
    yield chain.rate
    for made in chain.calls:
        if isinstance(made.result, Groups):
            yield from (inner.rate for inner in made.result.chains.values() if inner)


def _by_unique_path(calls: Iterable[Call]) -> dict[str, Call]:
    found: dict[str, Call] = {}
    for made in calls:
        found[f"{made.path} ({len(found) + 1})" if made.path in found else made.path] = made
    return found


def _horizon(schedules: list[Call]) -> int:
    """Twice the largest number in the schedules, which is usually their last turn."""
    data = _data(schedules, None)
    numbers = [x for x in jax.tree.leaves(data) if isinstance(x, int | float)]
    numbers += [int(k[-1].key) for k, _ in jax.tree.leaves_with_path(data) if _is_step(k[-1])]
    return int(min(max(100, 2 * max(numbers, default=0)), 2**31 - 1))


def _is_step(key: Any) -> bool:
    return str(getattr(key, "key", "")).isdigit()


def _points(schedule: Schedule, steps: int) -> dict[str, Any]:
    turns, complete = rates.turning_points(schedule, steps)
    values = rates.sample(schedule, np.array(turns))
    points = [{"step": k, "rate": float(f"{x:.12g}")} for k, x in zip(turns, values, strict=True)]
    return {"points": points, "complete": complete}


def _state_bytes(tx: optax.GradientTransformation, params: Any) -> int:
    # Only arrays can be traced, and a model may hold other leaves too.
    _, leaves, treedef = trees.flatten(params)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}

    def init(arrays: dict[int, Any]) -> Any:
        return tx.init(treedef.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)]))

    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(init, arrays)))


def _data(value: Any, params: Any) -> Any:
    """An argument or a call as JSON can hold it."""
    if isinstance(value, list | tuple):
        return [_data(item, params) for item in value]
    if isinstance(value, dict):
        return {str(key): _data(item, params) for key, item in value.items()}
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if not isinstance(value, Call):
        plain = value is None or isinstance(value, int | str)
        return value if plain else getattr(value, "__name__", str(value))
    if isinstance(value.result, int | float):  # A constant says all that there is to say.
        return _data(value.result, params)
    data = {"name": value.name, "arguments": _data(value.arguments, params)}
    if isinstance(value.result, Curve):
        data["in_steps"] = _data(value.result.in_steps, params)
    if isinstance(value.result, Groups):
        data["groups"] = [_group(value.result, name, params) for name in value.result.chains]
    for key, argument in value.arguments.items():
        if key.endswith("mask") and isinstance(argument, Call) and params is not None:
            taken = masks.selected(argument.result, params)
            data["arguments"][key]["leaves"] = _paths(params, taken)
    if "matrices" in value.arguments and params is not None:
        data |= _treatments(value.arguments, params)
    return data


def _treatments(arguments: dict[str, Any], params: Any) -> dict[str, Any]:
    rule = arguments.get("rule")  # The named matrix optimizers all have a rule for other leaves.
    if rule is not None and rule.scope != "matrix":
        return {}
    texts = matrices.describe(
        params,
        stacked=arguments["stacked"],
        matrices=arguments["matrices"],
        others=rule is None or rule.otherwise is not None,
    )
    pairs = zip(trees.flatten(params).paths, texts, strict=True)
    return {"treatments": {path: text for path, text in pairs if text}}


def _group(groups: Groups, name: str, params: Any) -> dict[str, Any]:
    chain, own = groups.chains[name], None if params is None else groups.only({name}, params)
    data = {"pattern": name, "chain": None if chain is None else _data(chain.calls, own)}
    return data if params is None else data | {"leaves": _paths(own)}


def _paths(params: Any, taken: list[bool] | None = None) -> list[str]:
    paths, leaves, _ = trees.flatten(params)
    return [p for i, p in enumerate(paths) if is_inexact(leaves[i]) and (not taken or taken[i])]
