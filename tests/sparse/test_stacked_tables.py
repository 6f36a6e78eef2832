"""Tables stacked along a first axis give the same results as one flat table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optx
from tests.catalog import temporaries, train

TABLES = jax.random.normal(jax.random.key(0), (3, 50, 32))
FEATURES = jnp.arange(3)
WILD = jnp.array([[0, 49, -1], [0, 50, -51], [7, 49, 99]])

READS = {
    "index": lambda t: t[FEATURES, WILD],
    "wild-feature": lambda t: t[WILD[:, ::-1] - 48, WILD],
    "one-feature": lambda t: t[1, WILD],
    "clip": lambda t: t.at[FEATURES + 1, WILD].get(mode="clip"),
    "vmap": lambda t: jax.vmap(lambda table, ids: table[ids], (0, 1))(t, WILD),
    "scaled": lambda t: (t * jnp.linspace(1, 2, 32)).at[FEATURES, WILD].get(fill_value=2.0),
}


@pytest.mark.parametrize("name", READS)
def test_gradient(name):
    def fun(t):
        return jnp.sin(READS[name](t)).sum()

    grad = jax.jit(optx.sparse_grad(fun, "*"))(TABLES)
    assert grad.values.shape == (9, 32)
    assert_allclose(grad.to_dense(), jax.jit(jax.grad(fun))(TABLES), atol=1e-6)


def test_rows_add_to_whole_tables():
    def fun(t):
        return jnp.sin(t[FEATURES, WILD]).sum() + jnp.cos(t[1]).sum()

    grad = jax.jit(lambda t: optx.sparse_grad(fun, "*")(t).to_dense())(TABLES)
    assert_allclose(grad, jax.jit(jax.grad(fun))(TABLES), atol=1e-6)


def stacked_and_flat_gradients():
    rng = np.random.default_rng(0)
    for _ in range(4):
        values, indices = rng.normal(size=(6, 32)), rng.integers(0, 3, (6, 2))
        yield (
            optx.IndexedSlices(values, indices, (3, 50, 32)),
            optx.IndexedSlices(values, indices @ [50, 1], (150, 32)),
        )


LAZY = {
    "adamw": optx.adamw(0.1, weight_decay=0.1, lazy=True, state_dtype="bfloat16"),
    "8-bit": optx.adam(0.1, lazy=True, state_dtype="int8"),
    "pieces": optx.chain(
        optx.add_decayed_weights(0.1, lazy=True), optx.clip_by_norm(1.0), optx.sgd(1, lazy=True)
    ),
    "accumulate": optx.accumulate(optx.adam(0.1, lazy=True), 2),
}


@pytest.mark.parametrize("name", LAZY)
@pytest.mark.numerical
def test_lazy_steps(name):
    stacked, flat = zip(*stacked_and_flat_gradients(), strict=True)
    expected, _ = train(LAZY[name], TABLES.reshape(150, 32), flat)
    assert_allclose(train(LAZY[name], TABLES, stacked)[0].reshape(150, 32), expected, atol=1e-6)


def test_pieces_that_treat_each_table_on_its_own():
    tx = optx.chain(optx.scale_by_path({"*": [1, 2, 3]}), optx.clip_by_norm(9.0, stacked="*"))
    (grad, _), *_ = stacked_and_flat_gradients()
    sparse, dense = (jax.jit(tx.update)(g, tx.init(TABLES))[0] for g in (grad, grad.to_dense()))
    assert_allclose(sparse.to_dense(), dense, atol=1e-6)


def test_state_that_rows_share_is_refused():
    (grad, _), *_ = stacked_and_flat_gradients()
    with pytest.raises(ValueError, match="Store the tables as one matrix"):
        train(optx.rowwise_adagrad(0.1), TABLES, [grad])


def test_a_step_builds_nothing_table_sized():
    grad = optx.IndexedSlices(np.ones((256, 64)), np.ones((256, 2), int), (8, 100_000, 64))
    tables = jax.ShapeDtypeStruct(grad.shape, jnp.float32)
    assert temporaries(optx.adam(0.1, lazy=True), tables, grad) < 1e6
