"""Everything in Optax and its contrib, inside every wrapper: it works, or is refused with a reason.

Each is only traced. The suite tries it in one wrapper, and the other pairs are `exhaustive`.
"""

import inspect
import re

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optx
from tests.catalog import mesh

PARAMS = {"a": jnp.linspace(1, 2, 8), "w": jnp.linspace(-1, 1, 24).reshape(8, 3)}
MASK = {"a": True, "w": False}
MATRIX_MUON = optax.contrib.scale_by_muon(
    weight_dimension_numbers=lambda tree: jax.tree.map(
        lambda _: optax.contrib.MuonDimensionNumbers(), tree
    )
)
ARGUMENTS = {
    **dict.fromkeys(
        ["base_optimizer", "inner", "fast_optimizer", "optimizer", "opt"], optax.sgd(0.1)
    ),
    **dict.fromkeys(["sync_period", "every_k_schedule", "max_consecutive_errors", "k"], 2),
    **dict.fromkeys(["step_size_fn", "schedule"], optax.constant_schedule(0.1)),
    **dict.fromkeys(["should_transform_fn"], lambda step, **extra: step > 0),
    "adv_optimizer": optax.sgd(0.1),
    "max_backtracking_steps": 2,
    "max_linesearch_steps": 2,
    **dict.fromkeys(["key", "seed"], 0),
    "mask": MASK,
    "freeze_mask": MASK,
    "transforms": {True: optax.sgd(0.1), False: optax.adam(0.1)},
    "param_labels": MASK,
    "measure_name": "norm",
    "measure": lambda updates: {"norm": optax.tree.norm(updates)},
    "measures": {"norm": optax.tree.norm},
    "f": lambda g, p: g,
}
WRAPPERS = {
    "accumulate": lambda tx: optx.accumulate(tx, 2),
    "average_weights": lambda tx: optx.average_weights(tx, 0.9),
    "groups": lambda tx: optx.groups({}, tx),
    "kahan": optx.kahan,
    "log_norms": lambda tx: optx.log_norms(tx, "*"),
    "offload": optx.offload,
    "pack": optx.pack,
    "shard_state": lambda tx: optx.shard_state(tx, mesh(), "data"),
    "skip_nonfinite": optx.skip_nonfinite,
    "skip_spikes": optx.skip_spikes,
    "stochastic_rounding": optx.stochastic_rounding,
}
REASONS = "pack would change the result|takes them in different shapes|needs an update for each"


def makers():
    found = {}
    for module in (optax.contrib, optax):
        for name, make in inspect.getmembers(module, inspect.isfunction):
            if "GradientTransformation" in str(inspect.signature(make).return_annotation):
                found[make] = name
    unannotated = {
        "MultiSteps": optax.MultiSteps,
        "dpsgd": optax.contrib.dpsgd,
        "scale_by_muon": lambda: optax.masked(MATRIX_MUON, {"a": False, "w": True}),
        "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
        "chain": lambda: optax.chain(optax.clip(1.0), optax.adam(0.1)),
    }
    found.pop(optax.inject_stateful_hyperparams)
    return {name: make for make, name in found.items()} | unannotated


def made(make):
    needed = (
        p.name
        for p in inspect.signature(make).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and (p.default is p.empty or p.name == "key")
    )
    if make is optax.with_extra_args_support:
        return make(optax.sgd(0.1))
    return make(**{name: ARGUMENTS.get(name, 0.5) for name in needed})


def loss(params):
    return optax.tree.sum(jax.tree.map(jnp.square, params))


def two_steps(tx, name):
    params = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    state = tx.init(params)
    for _ in range(2):
        value, grad = jax.value_and_grad(loss)(getattr(params, "fast", params))
        extra = {}
        if "linesearch" in name or name == "lbfgs":
            extra = {"value": value, "grad": grad, "value_fn": loss}
        elif name in ("momo", "momo_adam", "polyak_sgd", "scale_by_polyak", "reduce_on_plateau"):
            extra = {"value": value}
        elif name == "sophia":
            extra = {"obj_fn": loss}
        if name in ("dpsgd", "differentially_private_aggregate"):
            grad = jax.tree.map(lambda g: jnp.stack([g, g]), grad)
        updates, state = tx.update(grad, state, params, **extra)
        params = optax.apply_updates(params, updates)
    return params


MAKERS = makers()
PAIRS = [
    pytest.param(name, wrapper, marks=() if j == i % len(WRAPPERS) else pytest.mark.exhaustive)
    for i, name in enumerate(sorted(MAKERS))
    for j, wrapper in enumerate(WRAPPERS)
]


@pytest.mark.parametrize(("name", "wrapper"), PAIRS)
def test_works_or_is_refused(name, wrapper):
    tx = made(MAKERS[name])
    try:
        got = jax.eval_shape(lambda: two_steps(WRAPPERS[wrapper](tx), name))
    except (TypeError, ValueError) as error:
        if not re.search(REASONS, str(error)):
            raise
    else:
        chex.assert_trees_all_equal_shapes_and_dtypes(getattr(got, "fast", got), PARAMS)


@pytest.mark.parametrize("name", ["lookahead", "dpsgd"])
def test_a_guard_takes_gradients_that_are_not_shaped_as_the_parameters(name):
    tx = made(MAKERS[name])
    got, expected = (
        jax.jit(lambda tx=tx: two_steps(tx, name))() for tx in (optx.skip_nonfinite(tx), tx)
    )
    chex.assert_trees_all_close(got, expected, rtol=1e-6)


def test_a_line_search_in_a_group_holds_the_other_leaves_fixed():
    got = jax.jit(lambda: two_steps(optx.groups({"a": None}, optax.lbfgs()), "lbfgs"))()
    chex.assert_trees_all_close(got, {"a": PARAMS["a"], "w": 0 * PARAMS["w"]}, atol=1e-5)
