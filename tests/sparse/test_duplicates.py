"""The accelerators' way to merge rows, run on the CPU, and what a GPU is asked to scatter."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx
from optx.arrays import duplicate_rows

pytestmark = pytest.mark.numerical

COUNT = 9


@pytest.mark.parametrize(("length", "row"), [(1, (2,)), (4, ()), (17, (2, 3)), (200, (2,))])
def test_shifts_give_each_rows_total(length, row):
    rng = np.random.default_rng(length)
    rows = np.minimum(rng.zipf(1.5, length) - 1, COUNT).astype(np.int32)
    values = rng.standard_normal((length, *row)).astype(np.float32)
    values[rows == COUNT] = np.nan
    values[rows == 2] = np.inf
    table = np.zeros((COUNT + 1, *row))
    np.add.at(table, rows, values)
    table[COUNT] = 0
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        totals, distinct = jax.jit(duplicate_rows.by_shifts)(values, rows, COUNT)
    assert_array_equal(distinct, duplicate_rows.merge(values, rows, COUNT)[1])
    assert_allclose(totals, table[distinct], rtol=1e-6, atol=1e-6)


def test_shifts_pass_a_gradient_to_every_duplicate():
    def weighted(values):
        totals, distinct = duplicate_rows.by_shifts(values, jnp.array([3, COUNT, 1, 3, 3]), COUNT)
        return totals @ distinct

    assert_array_equal(jax.jit(jax.grad(weighted))(jnp.ones(5)), [3, 0, 1, 3, 3])


def test_padding_is_distinct_and_dropped():
    rows = duplicate_rows.spread_padding(jnp.array([3, 0, 3, 3, 2]), 3)
    assert len(set(rows.tolist())) == 5
    assert_array_equal(jnp.zeros(3).at[rows].set(1, **duplicate_rows.UNIQUE), [1, 0, 1])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_gpu_gets_no_scatter_with_duplicates(lazy, dtype):
    tx, table = optx.accumulate(optx.adam(0.1, lazy=lazy), 2), jnp.ones((COUNT, 2), dtype)

    def step(table, state, rows):
        grads = optx.IndexedSlices(jnp.ones((3, 2), dtype), rows, table.shape)
        updates, state = tx.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    traced = jax.jit(step).trace(table, jax.eval_shape(tx.init, table), jnp.array([1, 1, 2]))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"unique_indices = (\w+)", text)) == {"true"}
