"""Take over a run from a PyTorch optimizer's `state_dict()`, without importing torch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optx import rules
from optx.base import trees
from optx.migration import conversions
from optx.migration.migrating import filled
from optx.migration.portable import INFINITY_NORM, Count, Held, Part, host
from optx.migration.report import Report, listed
from optx.storage.formats import Stored

Convert = Callable[[dict[str, Any]], Any]

# torch's name for a slot, with optx's and its meaning. `_renamed` has the exceptions.
_SLOTS = {
    "exp_avg": ("mu", None),
    "exp_avg_sq": ("nu", None),
    "max_exp_avg_sq": ("nu_max", rules.adam(amsgrad="raw").slots["nu_max"].meaning),
    "exp_inf": ("nu", INFINITY_NORM),
    "momentum_buffer": ("trace", None),
    "sum": ("sum_of_squares", None),
    "square_avg": ("nu", None),
    "grad_avg": ("mu", None),
    "acc_delta": ("e_x", None),
    "variance": ("v", None),
}
_LAST_AXES = rules.adafactor(axes="last").slots["v_row"].meaning


def import_state(
    tx: optax.GradientTransformation,
    params: Any,
    state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    names: Sequence[str],
    convert: Convert,
    *,
    step: int | None = None,
    strict: bool = False,
) -> Any:
    """The state of `tx` for `params` that goes on from a PyTorch optimizer's.

    What can't be carried over is reported as by `optx.migrate`. Hyperparameters are those of `tx`.

    Args:
        tx: The port of the optimizer, inside any wrappers.
        params: The converted weights.
        state_dict: `optimizer.state_dict()`, of tensors or NumPy arrays, or a list of several.
        names: The parameters' names in the optimizer's order, one parameter group after another.
        convert: The function that turns a dict of named weights into `params`. It is applied to
            each slot, so it may rename, transpose, reshape, split and join, but not compute.
        step: Where the schedule goes on: `scheduler.last_epoch`. It is needed for `SGD` and `Muon`,
            which count no steps. The default is the largest count of any parameter.
        strict: Whether to raise an error in place of the warning.

    Examples:
        >>> import numpy as np, optx
        >>> from optx.compat import torch
        >>> moments = {"exp_avg": np.ones((2, 3)), "exp_avg_sq": np.ones((2, 3))}
        >>> saved = {"state": {0: {"step": 7, **moments}}, "param_groups": [{"params": [0]}]}
        >>> def convert(weights):
        ...     return {"kernel": weights["fc.weight"].T}
        >>> params = convert({"fc.weight": np.zeros((2, 3), np.float32)})
        >>> state = torch.import_state(torch.Adam(), params, saved, ["fc.weight"], convert)
        >>> print(state.count, state.slots["mu"]["kernel"].shape)
        7 (3, 2)
    """
    if not callable(convert):
        raise TypeError(f"convert is {convert!r}; pass a function from named weights to params.")
    report, groups = Report(), _groups(state_dict)
    saved = _by_name(groups, names)

    def olds(news: list[Part]) -> list[Part]:
        if step is None and not any(x.step for x in saved.values()) and _is_scheduled(groups, news):
            report.add("restarted the schedule, since torch kept no step; pass step=")
        return [_part(saved, convert, news, step, report)]

    return filled(olds, tx, params, strict, step, report)


class _Saved(NamedTuple):
    """One parameter's state."""

    step: int
    mu_product: float
    slots: dict[tuple[str, str | None], Any]

    @property
    def kind(self) -> Hashable:
        return self.step, self.mu_product, frozenset(self.slots)


def _groups(state_dict: Any) -> list[tuple[Mapping[str, Any], dict[str, Any]]]:
    """Each parameter group, with the state in which its parameters are."""
    several = state_dict if isinstance(state_dict, list | tuple) else [state_dict]
    if not all(isinstance(x, Mapping) and {"state", "param_groups"} <= x.keys() for x in several):
        raise TypeError("state_dict lacks state or param_groups; pass optimizer.state_dict().")
    return [
        (group, {str(index): own for index, own in saved["state"].items()})
        for saved in several
        for group in saved["param_groups"]
    ]


def _by_name(groups: list[Any], names: Sequence[str]) -> dict[str, _Saved]:
    states = [(group, state.get(str(i), {})) for group, state in groups for i in group["params"]]
    names = [names] if isinstance(names, str) else list(names)
    if not len(set(names)) == len(names) == len(states):
        raise ValueError(
            f"names has {len(set(names))} different names, but the optimizer has {len(states)} "
            "parameters; name each once, in the order of its param_groups."
        )
    saved = {name: _renamed(*both) for name, both in zip(names, states, strict=True)}
    return {name: own for name, own in saved.items() if own.slots}


def _renamed(group: Mapping[str, Any], state: Mapping[str, Any]) -> _Saved:
    arrays = {k: x.to_dense() if getattr(x, "is_sparse", False) else x for k, x in state.items()}
    step, mu_product = int(arrays.pop("step", 0)), float(arrays.pop("mu_product", 1.0))
    table = dict(_SLOTS)
    if "acc_delta" in arrays:
        table["square_avg"] = ("e_g", None)
    if "ns_steps" in group:
        table["momentum_buffer"] = ("mu", None)
    if "row_var" in arrays:  # Their product has the weight's shape, so `convert` can transpose it.
        rows, columns = arrays.pop("row_var"), arrays.pop("col_var")
        mean = rows.mean(-2)[..., None]
        arrays["variance"] = rows * (columns / (mean + (mean == 0)))
    slots = {table.get(k, (k, None)): x for k, x in arrays.items() if hasattr(x, "shape")}
    return _Saved(step, mu_product, slots)


def _is_scheduled(groups: list[Any], news: list[Part]) -> bool:
    rates = [host(part.others["last_rate"].array) for part in news if "last_rate" in part.others]
    return any(
        "initial_lr" in group or ("lr" in group and not np.isclose(float(group["lr"]), rates).any())
        for group, _ in groups
    )


def _part(
    saved: dict[str, _Saved], convert: Convert, news: list[Part], step: int | None, report: Report
) -> Part:
    part = Part("rule", steps=[np.array(max((x.step for x in saved.values()), default=0))])
    owners = _owners(saved, convert, report)
    for name, meaning in dict.fromkeys(slot for own in saved.values() for slot in own.slots):
        given = {k: x.slots[name, meaning] for k, x in saved.items() if (name, meaning) in x.slots}
        for path, x in _converted(convert, given).items():
            if path not in owners or (name, meaning) not in owners[path].slots:
                continue  # Zeros that `convert` filled in.
            if x.itemsize < min(4, *(x.itemsize for x in given.values())):
                report.add(f"convert rounded the slots to {x.dtype}", path)
            part.leaves.setdefault(path, {})[name] = _held(x, meaning)
    for path, slots in part.leaves.items():
        wanted = {name for new in news for name in new.leaves.get(path, ())}
        count, mu_product, _ = owners[path]
        part.counts[path] = Count(np.array(count or step or 1))  # A slot shows at least one step.
        if "mu_product" in wanted and "mu" in slots:
            slots["mu_product"] = _held(np.full(slots["mu"].shape, mu_product, np.float32))
        if "variance" in wanted and slots.keys() >= {"mu", "nu"}:
            slots["variance"] = conversions.variance(slots.pop("nu"), slots["mu"])
        if "v_row" in wanted and "v" in slots:
            squares = slots.pop("v").stored.values
            slots["v_row"], slots["v_col"] = (_held(squares.mean(i), _LAST_AXES) for i in (-1, -2))
    return part


def _held(x: Any, meaning: str | None = None) -> Held:
    return Held(Stored(x, {}), x.shape, meaning)


def _owners(saved: dict[str, _Saved], convert: Convert, report: Report) -> dict[str, _Saved]:
    """For each leaf, a state like its parameter's. Converting arrays of labels tells which."""
    examples = {own.kind: own for own in sorted(saved.values(), key=lambda own: own.step)}
    kinds, labels = list(examples), {}
    for name, own in saved.items():
        like, label = next(iter(own.slots.values())), kinds.index(own.kind) + 1
        if hasattr(like, "new_full"):
            labels[name] = like.float().new_full(like.shape, label)
        else:
            labels[name] = np.full(like.shape, label, np.float32)
    owners = {}
    for path, x in _converted(convert, labels).items() if labels else ():
        found = np.unique(x.astype(np.float32))
        if not set(found.tolist()) <= set(range(len(kinds) + 1)):
            raise ValueError(
                f"convert changes the values at {trees.show(path)}, so it can't be applied to a "
                "slot; leave only renaming, transposing, reshaping, splitting and joining in it."
            )
        if np.count_nonzero(found) > 1:
            report.add("took the largest of several parameters' counts", path)
        if found[-1]:
            owners[path] = examples[kinds[int(found[-1]) - 1]]
    return owners


class _Absent:
    """Stands for a weight that has no state, through whatever `convert` does to it."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_") or name in ("dtype", "aval", "sharding", "weak_type"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Absent":
        return self

    __getitem__ = __array_function__ = __call__
    __iter__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.zeros((0, 0), np.float32)


class _Weights(dict[str, Any]):
    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.missed: list[str] = []

    def __missing__(self, name: str) -> _Absent:
        self.missed.append(name)
        return _Absent()


def _converted(convert: Convert, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    weights = _Weights(given)
    try:
        paths, leaves, _ = trees.flatten(convert(weights))
    except Exception as error:
        if not (weights.missed or isinstance(error, KeyError)):
            raise
        raise ValueError(
            f"convert needs {listed(weights.missed) or error}, for which the optimizer has no such "
            "slot. Check names, or fill in zeros: lambda slot: convert({**zeros, **slot})."
        ) from error
    arrays = {
        path: np.asarray(jax.device_get(x))
        for path, x in zip(paths, leaves, strict=True)
        if hasattr(x, "dtype")
    }
    return {path: x for path, x in arrays.items() if x.size}
