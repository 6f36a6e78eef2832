"""Read a PyTorch optimizer's `state_dict()`: whose each state is, and what its tensors mean."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optx import rules
from optx.engine import Rule

Tensor: TypeAlias = Any
"""A tensor of torch's, or a NumPy array."""
StateDict: TypeAlias = Mapping[str, Any]
Group: TypeAlias = Mapping[str, Any]
"""One of `param_groups`."""


class Saved(NamedTuple):
    """One parameter's state."""

    group: Group
    step: int
    slots: dict[str, Tensor]
    """By optx's names, each in the parameter's shape."""
    rule: Rule | None
    """optx's rule for the same slots, with the group's decays."""
    unknown: dict[str, Tensor]
    """What optx has no name for, by torch's."""
    mu_product: float


def groups_of(state_dict: StateDict | Sequence[StateDict]) -> list[tuple[Group, StateDict]]:
    """Each parameter group, with the states among which its parameters' are."""
    several: Any = state_dict if isinstance(state_dict, list | tuple) else [state_dict]
    if not all(isinstance(x, Mapping) and {"state", "param_groups"} <= x.keys() for x in several):
        raise TypeError("state_dict lacks state or param_groups; pass optimizer.state_dict().")
    return [
        (group, {str(index): own for index, own in saved["state"].items()})
        for saved in several
        for group in saved["param_groups"]
    ]


def saved_names(group: Group) -> list[str | None]:
    """The names of a group's parameters, where torch kept them."""
    keys = group.get("param_names", group["params"])
    return [key if isinstance(key, str) and not key.isdecimal() else None for key in keys]


def by_name(groups: list[tuple[Group, StateDict]], names: Sequence[str] | None) -> dict[str, Saved]:
    """The state of each parameter that has one."""
    states = [(group, state.get(str(i), {})) for group, state in groups for i in group["params"]]
    own = _names([name for group, _ in groups for name in saved_names(group)], names)
    saved = {name: _read(*both) for name, both in zip(own, states, strict=True)}
    return {name: x for name, x in saved.items() if x.slots or x.unknown}


def _names(saved: list[str | None], given: Sequence[str] | None) -> list[str]:
    known = [name for name in saved if name is not None]
    if given is None and len(known) < len(saved):
        raise ValueError(
            "The state_dict doesn't name its parameters; pass names, in the order of its "
            "param_groups."
        )
    names = known if given is None else [given] if isinstance(given, str) else list(given)
    if not len(set(names)) == len(names) == len(saved):
        raise ValueError(
            f"names has {len(set(names))} different names, but the optimizer has {len(saved)} "
            "parameters; name each once, in the order of its param_groups."
        )
    if strange := [name for name in known if name not in names]:
        raise ValueError(
            f"torch saved a parameter as {strange[0]!r}, which names doesn't have. Leave names "
            "out, and let convert take the names that torch saved."
        )
    others = (name for name in names if name not in known)
    return [name or next(others) for name in saved]


def _read(group: Group, state: StateDict) -> Saved:
    values = {k: x.to_dense() if getattr(x, "is_sparse", False) else x for k, x in state.items()}
    step, mu_product = int(values.pop("step", group.get("k", 0))), values.pop("mu_product", 1.0)
    rule, names = _rule(group, values)
    if "row_var" in values:
        values["variance"] = _product(values.pop("row_var"), values.pop("col_var"))
    if "exp_avg_sq_row" in values:
        rows, columns = values.pop("exp_avg_sq_row"), values.pop("exp_avg_sq_col")
        values["variance"] = _product(rows[..., None], columns[..., None, :])
    known = {key: x for key, x in values.items() if key in names and _is_inexact(x)}
    unknown = {
        key: x
        for key, x in values.items()
        if key not in known and (isinstance(x, Mapping) or len(getattr(x, "shape", ())))
    }
    return Saved(
        group, step, {names[k]: x for k, x in known.items()}, rule, unknown, float(mu_product)
    )


def _is_inexact(x: Tensor) -> bool:
    return any(kind in str(getattr(x, "dtype", "")) for kind in ("float", "complex"))


def _product(rows: Tensor, columns: Tensor) -> Tensor:
    """Adafactor's estimate in full. It has the weight's shape, so `convert` can move it."""
    rows, columns = _widened(rows), _widened(columns)
    mean = rows.mean(-2)[..., None]
    return rows * (columns / (mean + (mean == 0)))


def _widened(x: Tensor) -> Tensor:
    if x.itemsize >= 4:
        return x
    return x.float() if hasattr(x, "float") else x.astype(np.float32)


def _rule(group: Group, state: StateDict) -> tuple[Rule | None, dict[str, str]]:
    """optx's rule for a parameter's state, and its name for each of torch's."""
    betas = [float(beta) for beta in group.get("betas", ())[:2]]
    if "z" in state and "weight_sum" in group:
        return rules.schedule_free_adamw(*betas), {"z": "z", "exp_avg_sq": "nu"}
    if state.keys() & {"RMS", "row_var", "variance"}:
        names = {"variance": "v", "exp_avg_sq": "v", "exp_avg": "ema"}
        return rules.adafactor(momentum=0.9, axes=None), names
    if "exp_inf" in state:
        return rules.adamax(*betas), {"exp_avg": "mu", "exp_inf": "nu"}
    if "exp_avg" in state:
        names = {"exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "nu_max"}
        return rules.adam(*betas, amsgrad="raw"), names
    if "acc_delta" in state:
        return rules.adadelta(), {"square_avg": "e_g", "acc_delta": "e_x"}
    if "square_avg" in state:
        rule = rules.rmsprop(centered="grad_avg" in state, momentum=0.9, rate_inside=False)
        return rule, {"square_avg": "nu", "grad_avg": "mu", "momentum_buffer": "trace"}
    momentum = "mu" if "ns_steps" in group else "trace"
    return None, {"sum": "sum_of_squares", "momentum_buffer": momentum}
