"""The 8-bit code, and what small state does with outliers, maxima and rare rows."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx
from optx.arrays.rounding import random_bits
from optx.storage import formats, int8_peaks
from optx.storage.int8 import LogCode
from tests.catalog import train, updates_of

pytestmark = pytest.mark.numerical


def recoded(x, dtype, bits):
    code = LogCode(dtype)
    scales = code.scales(x, (len(x), 1))
    return code.decode(code.encode(x, scales, bits), scales)


def distance(tx, gradient, steps, shape):
    """The sum of the updates for `gradient(t)`."""

    def step(carry, t):
        update, state = tx.update(gradient(t), carry[1])
        return (carry[0] + update, state), None

    zeros = jnp.zeros(shape)
    return jax.jit(lambda: jax.lax.scan(step, (zeros, tx.init(zeros)), jnp.arange(steps))[0][0])()


@pytest.mark.parametrize(("dtype", "sign", "power"), [("int8", -1, 1), ("uint8", 1, 2)])
def test_codes_are_neighbours_without_bias(dtype, sign, power):
    row = sign * np.float32([1, 0.97, 0.3, 1e-2, 1.3e-3, 1e-4, 1e-5, 0]) ** power
    x = np.float32([1e-12, 1, 1e30])[:, None] * row
    many = jnp.repeat(x, 4096, 0)
    got = jax.jit(recoded, static_argnums=1)(many, dtype, random_bits(jnp.uint32(1), many.shape))
    assert_allclose(got, many, rtol=0.25)
    assert_allclose(got[:, :3], many[:, :3], rtol=1 / 16)
    assert_allclose(np.float64(got).reshape(3, 4096, -1).mean(1), x, rtol=0.007)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16"])
def test_every_code_encodes_to_itself(dtype):
    code, info = LogCode(dtype), np.iinfo(dtype)
    codes = np.arange(info.min, info.max + 1, dtype=dtype)
    scales = np.uint16([[100 << 8 | 100], [200 << 8 | 60]])
    again = jax.jit(lambda bits: code.encode(code.decode(codes[None], scales), scales, bits))
    for bits in (0, 2**32 - 1):
        assert_array_equal(again(np.uint32(bits)), [codes, codes])


def test_what_is_not_finite_stays_so_and_stays_alone():
    x = jnp.array([[np.inf, -np.inf, np.nan, 0.5, -0.375, 0]])
    got = jax.jit(recoded, static_argnums=1)(x, "int8", formats.to_nearest())
    assert_array_equal(got, [[np.inf, -np.inf, np.inf, 0.5, -0.375, 0]])


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 601), 1), ((513, 2), 0), ((2, 5), 1), ((70, 3), 0), ((2, 34), 1)]
)
def test_the_platforms_find_the_same_peaks(shape, axis, monkeypatch):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32) >> 3
    halves = (np.take(words, range(side, shape[axis], 2), axis) for side in (0, 1))
    expected = [half.max(axis, keepdims=True, initial=0) >> 23 for half in halves]
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **by: [f(x) for f in by.values()])
    for got in jax.jit(lambda x: int8_peaks.peak_exponents(x, (axis,)))(words):
        assert_array_equal(got, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_or_columns_may_differ_by_1e4(axis):
    sizes = np.expand_dims(np.logspace(0, -4, 64, dtype=np.float32), 1 - axis)
    grads = sizes * np.random.default_rng(0).normal(0.5, 1, (300, 64, 64)).astype(np.float32)
    exact, small = (updates_of(optx.adam(1.0, state_dtype=d), grads).sum(0) for d in (None, "int8"))
    assert_allclose(small.mean(1 - axis), exact.mean(1 - axis), rtol=0.05)
    assert np.linalg.norm(small - exact) < 0.08 * np.linalg.norm(exact)


@pytest.mark.parametrize(("shape", "lazy"), [((64, 64), False), ((64, 64), True), ((4096,), False)])
def test_a_huge_gradient_spares_its_neighbours(shape, lazy):
    grads = np.random.default_rng(0).normal(1, 0.3, (100, 4096)).astype(np.float32)
    tx = optx.adam(1.0, lazy=lazy, state_dtype="int8")

    @jax.jit
    def moved(grads):
        def step(state, g):
            g = optx.IndexedSlices(g, jnp.arange(len(g)), shape) if lazy else g
            update, state = tx.update(g, state)
            return state, jnp.zeros(shape) + update

        return jax.lax.scan(step, tx.init(jnp.zeros(shape)), grads.reshape(-1, *shape))[1].sum(0)

    exact = updates_of(optx.adam(1.0), grads).sum(0)
    for when in (0, 20):
        for size in (1e3, 1e6, 1e15, -1e21):
            spiked = grads.copy()
            spiked[when, 70] = size
            ratios = np.delete(moved(spiked).ravel() / exact, 70)
            assert_allclose(ratios, 1, atol=1 / 3)  # Neighbours have coarse codes while it lasts.
            assert_allclose(ratios.mean(), 1, atol=0.02)


@pytest.mark.parametrize(("state_dtype", "spread"), [("bfloat16", 0.03), ("int8", 0.2)])
def test_a_lazy_row_moves_as_far_at_any_period(state_dtype, spread):
    values = jnp.linspace(0.5, 1, 64)[None]

    @jax.jit
    def moved(period):
        def run(tx):
            def step(state, t):
                # The steps in between list other rows, and only advance the counts.
                state = state._replace(count=t, leaf_counts=jnp.full_like(state.leaf_counts, t))
                update, state = tx.update(optx.IndexedSlices(values, [5], (64, 64)), state)
                return state, update.values[0]

            return jax.lax.scan(step, tx.init(jnp.zeros((64, 64))), period * jnp.arange(100))[1]

        exact, small = (run(optx.adam(1.0, lazy=True, state_dtype=d)) for d in (None, state_dtype))
        return small.sum(0) / exact.sum(0)

    for period in (1, 2, 34, 144, 377, 987, 4096, 6765):
        ratios = moved(period)
        assert_allclose(ratios, 1, atol=spread)
        assert_allclose(ratios.mean(), 1, atol=spread / 10)


@pytest.mark.parametrize(
    "make",
    [optx.amsgrad, lambda rate, **kw: optx.optimizer(optx.rules.adam(amsgrad="raw"), rate, **kw)],
    ids=["corrected", "raw"],
)
@pytest.mark.usefixtures("long_run")
def test_a_running_maximum_collects_no_noise(make):
    sizes = jnp.linspace(0.5, 1, 4096)

    def gradient(t):
        return sizes * (0.5 + random_bits(t.astype(jnp.uint32) << 12, (4096,)) / 2.0**32)

    exact, small = (
        distance(make(1.0, state_dtype=d), gradient, 5000, (4096,)) for d in (None, "int8")
    )
    assert_allclose(np.mean(small / exact), 1, atol=0.003)
    assert_allclose(small / exact, 1, atol=0.03)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_skipped_step_leaves_small_state_as_it_was(state_dtype):
    grads = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32)
    grads[0, 3, 3], grads[2, 0, 0] = 1e15, np.nan
    tx = optx.skip_nonfinite(optx.amsgrad(1.0, state_dtype=state_dtype))
    params, before = train(tx, jnp.zeros((64, 64)), grads[:2])
    chex.assert_trees_all_equal(train(tx, params, grads[2:], before)[1].inner, before.inner)


def test_integers_without_their_side_array_are_refused():
    with pytest.raises(ValueError, match=r"optx\.migrate"):
        formats.format_of(formats.Stored(jnp.zeros(3, jnp.int8), {}))
