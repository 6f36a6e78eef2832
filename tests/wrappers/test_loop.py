"""What a training loop passes to `update`, and reads back."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx
from tests.catalog import train, updates_of

pytestmark = pytest.mark.quick
ONE = jnp.ones(1)


def run(tx, grads, params=ONE, state=None, **columns):
    """Each call's update and the last state. A keyword gives an extra argument for each call."""

    def step(state, inputs):
        return tx.update(inputs[0], state, params, **inputs[1])[::-1]

    grads = jnp.array(grads, float).reshape(len(grads), -1) if isinstance(grads, list) else grads
    columns = {name: jnp.array(column) for name, column in columns.items()}
    state, updates = jax.lax.scan(
        step, tx.init(params) if state is None else state, (grads, columns)
    )
    return np.ravel(updates), state


class TestAccumulate:
    @pytest.mark.parametrize("every", [1, 2])
    def test_resumes_with_a_shorter_window(self, every):
        _, state = run(optx.accumulate(optx.sgd(1.0), 8), [1] * 5)
        updates, _ = run(optx.accumulate(optx.sgd(1.0), every), [7, 4, 6], state=state)
        assert_allclose(updates, [-2, 0, -5] if every == 2 else [-2, -4, -6], 1e-6)

    def test_a_longer_window_needs_sums(self):
        with pytest.raises(ValueError, match="migrate"):
            run(
                optx.accumulate(optx.sgd(1.0), 2),
                [1],
                state=optx.accumulate(optx.sgd(1.0), 1).init(ONE),
            )

    def test_nested_windows_keep_their_weights(self):
        tx = optx.accumulate(optx.accumulate(optx.sgd(1.0), 2), 2)
        updates, _ = run(tx, [1, 1, 9, 9], weight=[100, 100, 1, 1])
        assert_allclose(updates, [0, 0, 0, -218 / 202], 1e-6)
        sum_of_means = optx.accumulate(optx.accumulate(optx.sgd(1.0), 2, "sum"), 2)
        assert run(sum_of_means, [1, 1, 9, 9])[0][-1] == -10

    @pytest.mark.parametrize("every", [1, 2])
    @pytest.mark.parametrize("reduce", ["mean", "sum"])
    def test_a_window_of_no_weight_takes_no_step(self, every, reduce):
        tx = optx.accumulate(optx.sgd(1.0, 0.9, weight_decay=0.5), every, reduce)
        _, before = run(tx, [1, 1])
        updates, after = run(tx, [5, np.nan], state=before, weight=[0, 0])
        assert not updates.any()
        chex.assert_trees_all_equal(after.inner, before.inner)

    def test_weighted_float16_sums_do_not_overflow(self):
        tx, half = optx.accumulate(optx.adam(0.5), 1, "sum"), ONE.astype("float16")
        updates, _ = tx.update(20 * half, tx.init(half), half, weight=4096)
        assert_array_equal(updates, -half / 2, strict=True)

    def test_flush_ends_a_short_window(self):
        tx = optx.accumulate(optx.sgd(1.0), 4)
        updates, _ = run(tx, [2, 4, 1, 1, 1, 1], flush=[False, True, False, False, False, False])
        assert_array_equal(updates, [0, -3, 0, 0, 0, -1])

    def test_a_schedule_of_the_window(self):
        tx = optx.accumulate(optx.sgd(1.0), lambda step: step + 1)
        assert_allclose(run(tx, [1, 2, 4, 3, 6, 9])[0], [-1, 0, -3, 0, 0, -6], 1e-6)

    def test_eager_calls_compile_nothing_new(self, caplog):
        tx = optx.accumulate(optx.adam(0.1), 2)
        state = tx.init(ONE)
        for call in range(6):
            with jax.log_compiles(call >= 4):
                _, state = tx.update(ONE, state, ONE)
        assert "Compiling" not in caplog.text

    @pytest.mark.parametrize("wrap", [optx.kahan, optx.stochastic_rounding])
    def test_rounding_follows_a_window_that_ends_on_none(self, wrap):
        weights = jnp.ones(4096, jnp.bfloat16)
        tx = wrap(optx.accumulate(optx.sgd(2e-3), 2))
        got, _ = train(tx, weights, [weights, None] * 100)
        assert_allclose(np.float32(got).mean(), 0.9, atol=2**-9)

    def test_two_leaves_with_one_path(self):
        params = {"a": {"b": ONE}, "a/b": ONE}
        with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
            train(optx.accumulate(optx.sgd(1.0), 2), params, [{**params, "a/b": None}])
        with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
            optx.adamw(1.0, mask={"a": {"b": True}, "a/b": False}).init(params)


class TestAverageWeights:
    def test_bfloat16_weights(self):
        tx, start = optx.average_weights(optx.sgd(1.0), 0.999), ONE.astype("bfloat16")
        _, state = tx.update(0 * start, tx.init(start), start)
        _, state = run(tx, jnp.zeros((1000, 1), "bfloat16"), 2 * start, state)
        assert_array_equal(
            optx.eval_params(state, 2 * start), start * (2 - 0.999**1000), strict=True
        )

    @pytest.mark.parametrize(
        "nest",
        [
            lambda average, tx: average(optx.accumulate(optx.skip_nonfinite(tx), 2)),
            lambda average, tx: optx.accumulate(optx.skip_spikes(average(tx)), 2),
            lambda average, tx: optx.groups(
                {}, average(optax.MultiSteps(optax.apply_if_finite(tx, 9), 2))
            ),
            lambda average, tx: optx.pack(optx.accumulate(average(optx.skip_nonfinite(tx)), 2)),
        ],
    )
    def test_advances_once_a_real_step(self, nest):
        tx = nest(lambda tx: optx.average_weights(tx, lambda step: 0.5 + step / 4), optx.sgd(1.0))
        params, state = train(tx, {"w": ONE}, [{"w": x * ONE} for x in (1, 1, 2, 2, 1, np.nan, 1)])
        # The weight goes 1, 0, -2, and the average 1, 1/2, 3/4·1/2 - 1/4·2.
        assert optx.eval_params(state, params)["w"] == -0.125

    def test_other_leaves_are_returned_as_they_are(self):
        params = {"a": ONE, "b": ONE, "n": jnp.arange(2)}
        tx = optx.groups({"a": optx.average_weights(optx.sgd(1.0), 0.5)}, optx.sgd(1.0))
        params, state = train(tx, params, [{**params, "n": None}])
        chex.assert_trees_all_equal(optx.eval_params(state, params), {**params, "a": ONE / 2})


class TestSkipSpikes:
    TX = optx.skip_spikes(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(1.0)))
    NOISY = np.exp(0.3 * np.random.default_rng(0).standard_normal(400)) * np.geomspace(10, 1, 400)

    def test_skips_the_spikes_and_nothing_else(self):
        sizes = self.NOISY.copy()
        sizes[[30, 100, 101, 102, 250, 399]] *= [20, 1e6, 30, 20, np.nan, 15]
        updates, state = run(self.TX, list(sizes))
        assert np.flatnonzero(updates == 0).tolist() == [30, 100, 101, 102, 250, 399]
        assert (optx.metrics(state)["skipped"], optx.metrics(state)["step"]) == (6, 394)
        assert_allclose(optx.metrics(state)["grad_norm"], sizes[-1], 1e-6)

    def test_a_spike_of_the_loss(self):
        losses = np.linspace(-2, -3, 50)
        losses[[20, 30]] = 4, np.nan
        updates, _ = run(self.TX, [1] * 50, loss=losses)
        assert np.flatnonzero(updates == 0).tolist() == [20, 30]

    def test_takes_a_lasting_change_but_never_nan(self):
        updates, _ = run(self.TX, [1] * 50 + [1000] * 50 + [np.inf] * 30)
        assert np.flatnonzero(updates[:100] == 0).tolist() == list(range(50, 60))
        assert not updates[100:].any()
        assert run(self.TX, [1] * 50 + [1, 100] * 100)[0][-20:].all()


class TestRateScale:
    @pytest.mark.parametrize(
        "make",
        [
            lambda rate: optx.adamw(rate, weight_decay=0.5),
            lambda rate: optx.rmsprop(rate, momentum=0.5),
            lambda rate: optx.chain(optax.scale_by_adam(), optx.scale_by_learning_rate(rate)),
            lambda rate: optx.skip_nonfinite(optx.groups({}, optx.kahan(optx.sgd(rate)))),
            lambda rate: optx.build_optimizer({"name": "optax.adam", "lr": rate})[0],
        ],
    )
    def test_is_the_optimizer_at_that_rate(self, make):
        got, state = run(make(1.0), [1, -2], rate_scale=[0.25, 0.25])
        assert_allclose(got, run(make(0.25), [1, -2])[0], 1e-6)
        assert optx.metrics(state)["learning_rate"] == 0.25

    def test_is_refused_where_it_would_not_arrive(self):
        with pytest.raises(TypeError, match="takes no keywords, so rate_scale="):
            run(optx.skip_nonfinite(optax.MultiSteps(optx.sgd(1.0), 1)), [1], rate_scale=[0.25])

    def test_metrics_follow_reduce_on_plateau(self):
        tx = optx.chain(optx.sgd(1.0), optax.contrib.reduce_on_plateau(0.5, patience=1))
        updates, state = run(tx, [1, 1, 1], value=[1.0, 1.0, 1.0])
        assert optx.metrics(state)["learning_rate"] == -updates[-1] == 0.25


PARAMS = {"table": jnp.ones((3, 2)), "dense": {"kernel": jnp.ones(2), "bias": jnp.ones(2)}}
ROWS = {**PARAMS, "table": optx.IndexedSlices(jnp.ones((3, 2)), [2, 0, 2], (3, 2))}


def test_scale_by_path():
    tx = optx.scale_by_path({"table": [1.0, 2.0, 4.0], ("dense/*", "!*bias"): 0.5})
    updates, _ = tx.update(ROWS, tx.init(PARAMS))
    assert_array_equal(updates["table"].to_dense()[:, 0], [1, 0, 8])
    assert (updates["dense"]["kernel"][0], updates["dense"]["bias"][0]) == (0.5, 1)
    with pytest.raises(ValueError, match="2 numbers for 'table'"):
        optx.scale_by_path({"table": [1.0, 2.0]}).init(PARAMS)
    with pytest.raises(ValueError, match=r"'!bias' matches no leaf.*'dense/bias'"):
        optx.scale_by_path({"!bias": 1.0}).init(PARAMS)


def test_a_pattern_may_only_exclude():
    tx = optx.add_decayed_weights(1.0, mask="!*bias")
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert [x.max() for x in jax.tree.leaves(updates)] == [1, 2, 2]


def test_clip_by_norm_takes_layers_one_by_one():
    stack = jnp.array([[3e30, 4e30], [0.3, 0.4], [0, 0]])
    got = updates_of(optx.clip_by_norm(1.0, stacked="w"), {"w": stack[None]})["w"][0]
    assert_allclose(got, [[0.6, 0.8], [0.3, 0.4], [0, 0]], 1e-6)


def test_norms_by_layer():
    params = optax.tree.cast(PARAMS, "bfloat16")
    logged = optx.log_norms(
        optx.chain(optx.clip_by_global_norm(9.0), optx.sgd(1e-4, lazy=True)), ["table", "dense/*"]
    )
    tx = optx.skip_nonfinite(optx.kahan(logged))
    _, state = train(tx, params, [ROWS])
    got = [optx.metrics(state)[f"{kind}_norm/table"] for kind in ("grad", "update", "weight")]
    assert_allclose(got, [10**0.5, 1e-4 * 10**0.5, 6**0.5], 1e-6)
    bad = {**ROWS, "table": ROWS["table"] * np.inf, "dense": optax.tree.scale(3, ROWS["dense"])}
    skipped = optx.metrics(train(tx, params, [bad], state)[1])
    assert (skipped["grad_norm/table"], skipped["grad_norm/dense/*"]) == (np.inf, 6)
    assert skipped["update_norm/table"] == 0
    assert not np.isfinite(skipped["grad_norm"])
    with pytest.raises(ValueError, match="put it inside"):
        optx.log_norms(optx.kahan(optx.sgd(1.0)), "table").init(params)


def test_a_repeated_key_keeps_the_number_in_its_name():
    tx = optx.log_norms(optx.log_norms(optx.sgd(0.1), "Dense_0"), "Dense_0")
    keys = optx.metrics(tx.init({"Dense_0": ONE}))
    assert [x for x in keys if "grad" in x] == ["grad_norm/Dense_0", "grad_norm/Dense_0_2"]


def test_eval_params_finds_optaxs_schedule_free_point_in_a_group():
    stock, params = optax.contrib.schedule_free_sgd(0.5), {"a": ONE, "b": ONE}
    alone, state = train(stock, ONE, [ONE] * 3)
    params, grouped = train(optx.groups({"a": stock}, optx.sgd(0.5)), params, [params] * 3)
    expected = {"a": optax.contrib.schedule_free_eval_params(state, alone), "b": -0.5 * ONE}
    chex.assert_trees_all_close(optx.eval_params(grouped, params), expected)
