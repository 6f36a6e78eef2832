"""Seeded property tests: sparse against dense, for every rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx
from optx import rules
from tests.catalog import stepper, temporaries, train

RULES = {
    name: getattr(rules, name)(*([0.1] if name == "adabound" else [])) for name in rules.__all__
}
RULES = {name: rule for name, rule in RULES.items() if rule.scope == "element"}
del RULES["schedule_free_adamw"]  # Its rows share two scalars, which move on every step.
RULES |= {
    "momentum": rules.momentum(0.9, nesterov=True),
    "amsgrad": rules.adam(amsgrad="corrected"),
    "centered": rules.rmsprop(centered=True, momentum=0.5),
}


def random_rows(rng, shape, count=6):
    """Rows with duplicates, negative indices, padding and one row of zeros, and their dense sum."""
    indices = rng.integers(-shape[0], shape[0] + 2, count)
    values = rng.standard_normal((count, *shape[1:])).astype(np.float32)
    values[:1] = 0
    real, dense, listed = indices < shape[0], np.zeros(shape, np.float32), np.zeros(shape, bool)
    np.add.at(dense, indices[real], values[real])
    listed[indices[real]] = True
    return optx.IndexedSlices(values, indices, shape), dense, listed


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.numerical
def test_sparse_follows_dense(name, lazy):
    rng = np.random.default_rng(list(RULES).index(name))
    shape = [(9,), (9, 3), (9, 2, 2)][rng.integers(3)]
    tx = optx.optimizer(RULES[name], 0.1, weight_decay=0.1, lazy=lazy)
    params = {"t": jnp.asarray(rng.standard_normal(shape)), "w": jnp.ones(2), "off": jnp.ones(1)}
    state, step = tx.init(params), stepper(tx)
    for count in [6] * 7 + [0]:
        rows, dense, listed = random_rows(rng, shape, count)
        others = {"w": rng.standard_normal(2), "off": None}
        old = jax.tree.map(np.asarray, (params, state))
        expected = jax.tree.map(np.array, step(params, state, {"t": dense, **others}))
        params, state = step(params, state, {"t": rows, **others})
        for want, was, got in zip(
            *map(jax.tree.leaves, (expected, old, (params, state))), strict=True
        ):
            if lazy and want.shape == shape:
                assert_array_equal(np.asarray(got)[~listed], was[~listed])
                want[~listed] = was[~listed]
            assert_allclose(got, want, rtol=2e-5, atol=1e-6)


def test_lazy_pieces_chain_into_the_lazy_optimizer():
    rng, params = np.random.default_rng(0), jnp.ones((9, 3))
    grads = [random_rows(rng, (9, 3))[0] for _ in range(2)]
    chain = optax.chain(
        optx.scale_by_adam(lazy=True),
        optx.add_decayed_weights(0.1, lazy=True),
        optx.scale_by_learning_rate(0.1),
    )
    whole = optx.adamw(0.1, weight_decay=0.1, lazy=True)
    chex.assert_trees_all_close(train(chain, params, grads)[0], train(whole, params, grads)[0])


def lion(g, slots, step):
    direction = jnp.sign(0.9 * slots.mu + 0.1 * g)
    slots.mu = 0.99 * slots.mu + 0.01 * g
    return direction


LAZY = optx.adamw(0.1, lazy=True)
LAZY_RECIPES = {
    **{
        name: optx.optimizer(rule, 0.1, weight_decay=0.1, lazy=True) for name, rule in RULES.items()
    },
    "reads-its-old-slot": optx.optimizer(optx.Rule(lion, {"mu": 0.0}), 0.1, lazy=True),
    "bfloat16-state": optx.adam(0.1, lazy=True, state_dtype="bfloat16"),
    "int8-state": optx.adam(0.1, lazy=True, state_dtype="int8"),
    "guarded": optx.skip_nonfinite(optax.chain(optx.clip_by_global_norm(1.0), LAZY)),
    "groups": optx.groups({"t": LAZY}),
    "frozen": optx.groups({"t": None}),
    "kahan": optx.kahan(LAZY),
    "stochastic_rounding": optx.stochastic_rounding(LAZY),
}


@pytest.mark.parametrize("name", LAZY_RECIPES)
def test_lazy_temporaries_do_not_follow_the_table(name):
    dtype = jnp.float16 if name in ("kahan", "stochastic_rounding") else jnp.float32
    table = jax.ShapeDtypeStruct((1_000_000, 64), dtype)
    rows = optx.IndexedSlices(jnp.ones((4096, 64), dtype), jnp.arange(4096), table.shape)
    assert temporaries(LAZY_RECIPES[name], {"t": table}, {"t": rows}) < 10e6
