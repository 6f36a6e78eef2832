"""Training loops in linen, NNX and Equinox, with dense and sparse gradients."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optx
from optx.base.trees import flatten
from tests.catalog import EVERYTHING
from tests.models import IDS, Equinox, Linen, Nnx, loss_of

LAZY = optx.adamw(0.01, mask="*head*", lazy=True)
RECIPES = {
    "sgd": optx.sgd(0.01),
    "int8": optx.skip_nonfinite(optx.adam(0.01, state_dtype="int8", lazy=True)),
    "groups": optx.groups({"*bias": None, "*embed/*": LAZY}, default=optax.adam(0.01)),
    "accumulate": optx.accumulate(optx.kahan(LAZY), 2),
    "pack": optx.pack(optx.adam(0.01, lazy=True), exclude="*embed/*"),
}


def gradient(sparse):
    return (lambda fun: optx.sparse_grad(fun, "*embed/*")) if sparse else jax.grad


def in_linen(tx, sparse):
    model = Linen()
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), IDS), tx=tx
    )
    grad = gradient(sparse)(lambda params: loss_of(model.apply(params, IDS)))
    step = jax.jit(lambda state: state.apply_gradients(grads=grad(state.params)))
    for _ in range(5):
        yield loss_of(model.apply(state.params, IDS)), state.opt_state
        state = step(state)


def in_nnx(tx, sparse):
    model = Nnx()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        graph, params = nnx.split(model)
        optimizer.update(
            model, gradient(sparse)(lambda p: loss_of(nnx.merge(graph, p)(IDS)))(params)
        )

    for _ in range(5):
        yield loss_of(model(IDS)), nnx.clone(optimizer).opt_state
        step(model, optimizer)


def in_equinox(tx, sparse):
    params, static = eqx.partition(Equinox(), eqx.is_inexact_array)
    state = tx.init(params)

    @eqx.filter_jit
    def step(params, state):
        grads = gradient(sparse)(lambda p: loss_of(eqx.combine(p, static)(IDS)))(params)
        updates, state = tx.update(grads, state, params)
        return (optax if sparse else eqx).apply_updates(params, updates), state

    for _ in range(5):
        yield loss_of(eqx.combine(params, static)(IDS)), state
        params, state = step(params, state)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("loop", [in_linen, in_nnx, in_equinox])
def test_training_lowers_the_loss(loop, recipe, sparse):
    losses, states = zip(*loop(RECIPES[recipe], sparse), strict=True)
    assert losses[-1] < losses[2] < losses[0]
    assert optx.metrics(states[-1])["step"] == (2 if recipe == "accumulate" else 4)


@pytest.mark.parametrize("name", EVERYTHING)
def test_everything_steps_twice_in_an_nnx_optimizer(name):
    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jnp.ones((32, 128), jnp.bfloat16))
            self.dense = nnx.Linear(8, 3, rngs=nnx.Rngs(0))

    def two_steps():
        model = Model()
        optimizer = nnx.Optimizer(model, EVERYTHING[name], wrt=nnx.Param)
        first = jax.tree.leaves(nnx.state((model, optimizer)))
        for _ in range(2):
            optimizer.update(model, nnx.state(model))
        return first, jax.tree.leaves(nnx.state((model, optimizer)))

    chex.assert_trees_all_equal_shapes_and_dtypes(*jax.eval_shape(two_steps))


def test_paths_read_the_same_everywhere():
    linen = Linen().init(jax.random.key(0), IDS)["params"]
    expected = ["embed/embedding", "head/bias", "head/kernel"]
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), linen)
    for tree in (linen, boxed, nnx.state(Nnx()), nnx.to_pure_dict(nnx.state(Nnx())), Nnx()):
        assert flatten(tree).paths == expected
    assert {"embed/weight", "head/layers/0/bias", "value"} < set(flatten(Equinox()).paths)


def test_equinox_with_an_unfiltered_model_and_a_module_for_a_mask():
    model = Equinox()
    params = eqx.filter(model, eqx.is_array)
    tx = optx.sgd(1.0, weight_decay=0.5, mask=jax.tree.map(lambda x: x.ndim > 1, params))
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), model)
    new = eqx.apply_updates(model, updates)
    np.testing.assert_array_equal(new.embed.weight, model.embed.weight / 2)
    np.testing.assert_array_equal(new.value, model.value)


@pytest.mark.parametrize("tx", [optx.sgd(0.1), optx.adam(0.1), optx.accumulate(optx.adam(0.1), 2)])
def test_equinox_settings_stay_python_values(tx):
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.25)])
    state = tx.init(eqx.filter(model, eqx.is_array))
    grads = eqx.filter_grad(lambda m: m(jnp.ones(2), key=jax.random.key(1)).sum())(model)
    updates, _ = eqx.filter_jit(tx.update)(grads, state, model)
    dropout = eqx.apply_updates(model, updates).layers[1]
    assert (type(dropout.p), dropout.p, type(dropout.inference)) == (float, 0.25, bool)


def test_optax_partition_on_an_nnx_state():
    params = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    labels = jax.tree.map(lambda x: x.ndim, params)
    tx = optax.partition({1: optx.sgd(1.0, 0.9), 2: optx.sgd(2.0, 0.9)}, labels)
    updates, _ = tx.update(optax.tree.ones_like(params), tx.init(params), params)
    assert [x.mean() for x in jax.tree.leaves(updates)] == [-1, -2]
