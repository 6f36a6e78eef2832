"""What MaxText, Levanter and Tunix demand of an optimizer, without the trainers themselves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from tests.catalog import EVERYTHING, sample

PARAMS = {**sample(), "table": sample(dtype=jnp.bfloat16)["table"]}


def named_tuples(tree):
    for node in jax.tree.leaves(tree, lambda x: hasattr(x, "_fields")):
        if hasattr(node, "_fields"):
            yield node
            yield from named_tuples(list(node))


@pytest.mark.parametrize("name", EVERYTHING)
def test_levanter_and_tunix_can_walk_the_state(name):
    model, tx = jax.tree.map(nnx.Param, PARAMS), EVERYTHING[name]
    state = jax.eval_shape(lambda: nnx.Optimizer(model, tx, wrt=nnx.Param).opt_state)
    # Levanter knows a named tuple by its one base, and rebuilds it from keywords.
    for part in named_tuples(state):
        assert type(part).__bases__ == (tuple,)
        assert type(part)(**part._asdict())._fields == part._fields
    # Tunix reads the dtype of every variable.
    variables = jax.tree.leaves(state, lambda x: isinstance(x, nnx.Variable))
    assert [x for x in variables if len(jax.tree.leaves(x)) != 1] == []


@pytest.mark.parametrize("wrap", [lambda tx: tx, optx.kahan, optx.stochastic_rounding])
def test_levanter_adds_updates_without_widening_the_weights(wrap):
    tx = wrap(optx.adamw(0.1))

    def step(params):
        return eqx.apply_updates(params, tx.update(params, tx.init(params), params)[0])

    assert jax.eval_shape(step, PARAMS)["table"].dtype == jnp.bfloat16


def test_an_injected_rate_is_where_levanter_and_tunix_read_it():
    def recipe(learning_rate):
        return optx.kahan(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(learning_rate)))

    schedule, params = optax.linear_schedule(0.001, 0.002, 1), jnp.zeros(1, jnp.bfloat16)
    tx = optax.inject_hyperparams(recipe, hyperparam_dtype=jnp.float32)(learning_rate=schedule)
    # Levanter passes these two to every optimizer.
    update = jax.jit(lambda state: tx.update(params + 1, state, params, obj_fn=jnp.sum, loss=1.0))
    state = tx.init(params)
    for rate in (0.001, 0.002):
        updates, state = update(state)
        np.testing.assert_allclose(state.hyperparams["learning_rate"], rate, rtol=1e-6)
        np.testing.assert_allclose(updates.astype(float), -rate, rtol=2**-7)


def test_maxtext_s_layers_on_axis_1_step_as_separate_matrices():
    def model(params, x):
        layers = jnp.moveaxis(params["w"], 1, 0)
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0] @ params["head"]

    def step(tx, grads):
        return jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])(grads)

    rng = np.random.default_rng(0)
    grads = {"w": rng.normal(size=(8, 2, 8)), "head": rng.normal(size=(8, 3))}
    grads = jax.tree.map(jnp.float32, grads)
    roles = optx.read_model(model, grads, jnp.ones((1, 8)))
    together = step(optx.muon(0.1, matrices=roles), grads)["w"]
    for layer in range(2):
        alone = step(optx.muon(0.1), grads["w"][:, layer])
        np.testing.assert_allclose(together[:, layer], alone, atol=1e-5)
