import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx

pytestmark = [pytest.mark.quick, pytest.mark.numerical]


def once(tx, grads, params=None):
    return tx.update(grads, tx.init(grads), params)[0]


def test_scale():
    x = jnp.array([3.0, 5.0])
    assert_array_equal(once(optx.scale(2.5, 1.0), x), [8.5, 13.5])
    assert_array_equal(once(optx.scale(2.5, 1.0, False), x), [10, 15])
    assert_array_equal(once(optx.scale(2.0**-30), jnp.float16([2**15])), [2.0**-15])
    assert_array_equal(once(optx.scale_by_learning_rate(2.0, flip_sign=False), x), [6, 10])


def test_penalties_follow_their_schedule():
    params, zeros = jnp.array([-2.0, 0.0, 3.0]), jnp.zeros(3)
    for piece, slope in [(optx.add_decayed_weights, params), (optx.add_l1_decay, np.sign(params))]:
        tx = piece(lambda step: step + 1)
        first, state = tx.update(zeros, tx.init(params), params)
        assert_array_equal([first, tx.update(zeros, state, params)[0]], [slope, 2 * slope])


@pytest.mark.parametrize("clip", [optx.clip_by_norm, optx.clip_by_global_norm])
class TestNorms:
    @pytest.mark.parametrize(
        ("dtype", "unit"),
        [("float16", 1e4), ("float16", 2.0**-20), ("bfloat16", 2.0**120), ("bfloat16", 2.0**-90)],
    )
    def test_squares_outside_the_dtypes_range(self, clip, dtype, unit):
        limit = min(1.0, 2.5 * unit)
        got = once(clip(limit), jnp.array([3 * unit, 4 * unit], dtype))
        assert_array_equal(got, jnp.array([0.6 * limit, 0.8 * limit], dtype), strict=True)

    @pytest.mark.parametrize(("grad", "limit"), [(0.0, 1.0), (0.0, 0.0), (2.0, 0.0), (3e-25, 0.0)])
    def test_zeros(self, clip, grad, limit):
        assert_array_equal(once(clip(limit), jnp.full(2, grad)), [0, 0])

    def test_complex(self, clip):
        assert_allclose(once(clip(1.0), jnp.array([3j, 4])), [0.6j, 0.8], 1e-6)

    def test_within_the_limit_nothing_changes(self, clip):
        assert_array_equal(once(clip(np.inf), jnp.array([0.1, 0.7])), np.float32([0.1, 0.7]))


@pytest.mark.parametrize("shape", [(2**24,), (4096, 4096)])
def test_norm_of_a_large_leaf_is_accurate(shape):
    tx = optx.clip_by_global_norm(1.0)
    _, state = tx.update(jnp.full(shape, 0.1), tx.init(jnp.zeros(())))
    assert_allclose(state.grad_norm, 409.6, rtol=2e-5)


def test_global_norm_spans_leaves_and_per_tensor_norm_does_not():
    grads = {"a": jnp.array([3.0]), "b": jnp.array([4.0]), "c": None}
    chex.assert_trees_all_close(
        once(optx.clip_by_global_norm(1.0), grads), {"a": 0.6, "b": 0.8, "c": None}
    )
    chex.assert_trees_all_close(
        once(optx.clip_by_norm(3.5), grads), {"a": 3.0, "b": 3.5, "c": None}
    )


def test_standardize():
    rng, tx = np.random.default_rng(0), optx.standardize(0.8, 1e-3)
    state, mean, variance = tx.init({"a": jnp.ones(2), "w": jnp.ones((4, 5))}), 0, 1
    for g in rng.normal(3, 2, (3, 4, 5)):
        updates, state = tx.update({"a": None, "w": g}, state)
        assert_allclose(updates["w"], (g - g.mean()) / np.sqrt(g.var() + 1e-3), atol=1e-5)
        mean, variance = 0.8 * mean + 0.2 * g.mean(), 0.8 * variance + 0.2 * g.var()
    for train in (False, jnp.array(False)):
        updates, after = tx.update({"a": jnp.ones(2), "w": g}, state, train=train)
        assert_allclose(updates["w"], (g - mean) / np.sqrt(variance + 1e-3), atol=1e-5)
        assert_allclose(updates["a"], 1 / np.sqrt(1.001), 1e-6)
        chex.assert_trees_all_equal(after, state)


def test_metrics_through_nesting():
    body = optax.inject_hyperparams(optax.sgd)(0.25)
    head = optax.chain(optx.scale_by_adam(), optx.scale_by_learning_rate(lambda k: k + 1.0))
    inner = optax.chain(optx.clip_by_global_norm(1.0), optx.groups({"head": head}, default=body))
    tx = optx.accumulate(optx.skip_nonfinite(optx.kahan(inner)), 2)
    grads = {"head": jnp.array([3.0]), "body": jnp.array([4.0])}
    state = tx.init(grads)
    for _ in range(5):
        _, state = tx.update(grads, state, grads)
    assert optx.metrics(state) == {
        "step": 2,
        "micro_step": 1,
        "grad_norm": 5,
        "skipped": 0,
        "skipped_in_a_row": 0,
        "head/step": 2,
        "head/learning_rate": 2,
        "default/step": 2,
        "default/learning_rate": 0.25,
    }


def test_metrics_number_a_repeated_key():
    state = optax.chain(optx.adam(0.5), optx.scale_by_learning_rate(2.0)).init(jnp.ones(1))
    assert optx.metrics(state) == {"step": 0, "learning_rate": 0.5, "learning_rate_2": 2}
