import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.migration.runs import RATE, assert_goes_on, plain, remedy, run, tree

PARAMS = tree()
SHARED = [
    *((name, {}) for name in ["adamw", "amsgrad", "adamax", "nadam", "radam", "lion", "lamb"]),
    *((name, {}) for name in ["lars", "adagrad", "adadelta", "rmsprop"]),
    ("sgd", {"momentum": 0.9}),
    ("rmsprop", {"centered": True, "momentum": 0.9}),
    ("rmsprop", {"centered": True, "bias_correction": True}),
    ("adafactor", {"min_dim_size_to_factor": 2, "momentum": 0.9}),
]


@pytest.mark.parametrize(("name", "options"), SHARED, ids=str)
def test_takes_over_from_optax(name, options):
    old, new = (getattr(library, name)(RATE, **options) for library in (optax, optx))
    state = run(old, PARAMS)
    for given in (state, plain(state)):
        assert_goes_on(old, state, new, optx.migrate(given, new, PARAMS, previous=new), PARAMS)


@pytest.mark.parametrize(("name", "options"), [SHARED[0], SHARED[12]], ids=str)
def test_hands_back_to_optax(name, options):
    old, new = (getattr(library, name)(RATE, **options) for library in (optx, optax))
    state = run(old, PARAMS)
    trust = remedy("trust", optx.migrate, plain(state), new, PARAMS, previous=old)
    migrated = optx.migrate(plain(state), new, PARAMS, previous=old, trust=trust)
    assert_goes_on(old, state, new, migrated, PARAMS)


def test_crosses_the_wrappers_of_optax_in_an_open_window():
    parts = {"a": optax.inject_hyperparams(optax.adam)(RATE), "b": optax.sgd(RATE, 0.9)}
    inside = optax.apply_if_finite(optax.partition(parts, {"bias": "b", "kernel": "a"}), 3)
    old = optax.MultiSteps(inside, 3).gradient_transformation()
    groups = optx.groups({"bias": optx.sgd(RATE, 0.9)}, optx.adam(RATE))
    new = optx.accumulate(optx.skip_nonfinite(groups), 3)
    state = run(old, PARAMS, 8)
    migrated = optx.migrate(plain(state), new, PARAMS, previous=new)
    assert_goes_on(old, state, new, migrated, PARAMS)
    back = optx.migrate(migrated, old, PARAMS, previous=new, trust=["mu", "nu", "trace", "window"])
    assert_goes_on(old, state, old, back, PARAMS)


def test_previous_tells_a_window_of_sums_from_one_of_means():
    old = optax.MultiSteps(optax.sgd(RATE), 3, use_grad_mean=False).gradient_transformation()
    new, state = optx.accumulate(optx.sgd(RATE), 3, "sum"), run(old, PARAMS, 2)
    assert_goes_on(old, state, new, optx.migrate(state, new, PARAMS, previous=new), PARAMS)


def test_takes_over_the_average_of_a_schedule_free_run():
    old, new = optax.contrib.schedule_free_adamw(0.1), optx.schedule_free_adamw(0.1)
    state = run(old, PARAMS)
    migrated = optx.migrate(plain(state), new, PARAMS, previous=new)
    expected = optax.contrib.schedule_free_eval_params(state, PARAMS)["kernel"]
    np.testing.assert_allclose(optx.eval_params(migrated, PARAMS)["kernel"], expected, rtol=1e-5)
    assert_goes_on(old, state, new, migrated, PARAMS, rtol=2e-4)  # Optax subtracts weights near 1.


def test_takes_over_muon():
    old, new = optax.contrib.muon(RATE), optx.muon(RATE, matrices={"kernel": "matrix"})
    state = run(old, PARAMS)
    migrated = optx.migrate(plain(state), new, PARAMS, previous=new)
    mu = state.inner_states["muon"].inner_state[0].mu["kernel"]
    np.testing.assert_array_equal(migrated.slots["mu"]["kernel"], mu)
    assert (migrated.count, migrated.leaf_counts.tolist()) == (3, [3, 3])


def test_adam_is_not_taken_for_adamax_when_its_gradients_have_died_down():
    ones, tx = {"w": jnp.ones(3)}, optx.adam(0.1)
    state = optax.ScaleByAdamState(jnp.int32(5000), {"w": jnp.zeros(3)}, ones)
    assert optx.migrate(plain(state), tx, ones, previous=tx).slots["nu"]["w"].tolist() == [1, 1, 1]


def test_a_stock_rule_as_previous_goes_only_to_its_like():
    old = optax.adam(RATE)
    state, new = run(old, PARAMS), optx.skip_nonfinite(old)
    assert_goes_on(old, state, new, optx.migrate(plain(state), new, PARAMS, previous=old), PARAMS)
    with pytest.raises(ValueError, match="write previous in optx's names"):
        optx.migrate(state, optx.adam(RATE), PARAMS, previous=old)
    with pytest.raises(ValueError, match="ScaleByBeliefState"):
        optx.migrate(state, optax.adabelief(RATE), PARAMS, previous=old)


WARM_UP = optax.linear_schedule(0, 1, 200)


@pytest.mark.parametrize(
    "new",
    [
        optx.sgd(WARM_UP, 0.9),
        optx.sgd(1.0, 0.9, weight_decay=WARM_UP),
        optx.chain(optx.scale_by_momentum(0.9), optx.scale_by_learning_rate(WARM_UP)),
        optx.chain(optx.scale_by_momentum(0.9), optax.scale_by_schedule(WARM_UP)),
        optax.inject_hyperparams(optx.sgd)(WARM_UP, 0.9),
    ],
)
def test_a_state_with_no_count_asks_for_the_step_of_a_schedule(new):
    state, previous = run(optax.sgd(1.0, 0.9), PARAMS), optx.sgd(1.0, 0.9)
    with pytest.raises(ValueError, match="Pass step="):
        optx.migrate(state, new, PARAMS, previous=previous)
    assert (
        optx.metrics(optx.migrate(state, new, PARAMS, previous=previous, step=100))["step"] == 100
    )


def test_a_constant_rate_needs_no_step():
    old, new = optax.sgd(1.0, 0.9), optx.sgd(1.0, 0.9)
    state = run(old, PARAMS)
    assert_goes_on(old, state, new, optx.migrate(state, new, PARAMS, previous=new), PARAMS)


def test_other_parts_carry_over_whole_or_are_refused():
    old = optax.chain(optax.zero_nans(), optax.scale_by_adan())
    state, new = run(old, PARAMS), optx.skip_nonfinite(old)
    assert_goes_on(old, state, new, optx.migrate(state, new, PARAMS, previous=old), PARAMS)
    grown = tree(bias=(4,), kernel=(4, 4))
    with pytest.raises(ValueError, match="no part with the fields g, m, n, v"):
        optx.migrate(state, old, grown, previous=old)
    assert optx.migrate(state, old, grown, previous=old, afresh="m")[1].t == 0


def test_lookahead_joins_with_slots_that_mirror_its_fast_weights():
    adam, params = optx.adam(RATE), optax.LookaheadParams.init_synced(PARAMS)
    state, tx = run(adam, PARAMS), optax.lookahead(adam, 2, 0.5)
    migrated = optx.migrate(state, tx, params, previous=adam)
    again = optx.migrate(plain(migrated), tx, params, previous=tx)
    np.testing.assert_array_equal(again.fast_state.slots["nu"]["bias"], state.slots["nu"]["bias"])


def test_a_stock_rule_in_pack_opens_as_optxs():
    old, new = optax.adam(RATE), optx.pack(optx.adam(RATE))
    state = run(old, PARAMS)
    buffers = new.init(PARAMS).inner.slots["mu"]

    def packed(slot):
        return {**buffers, "packed": [jnp.concatenate([slot["bias"], slot["kernel"].ravel()])]}

    adam = state[0]._replace(mu=packed(state[0].mu), nu=packed(state[0].nu))
    saved = new.init(PARAMS)._replace(count=adam.count, inner=(adam, state[1]))
    assert_goes_on(old, state, new, optx.migrate(plain(saved), new, PARAMS, previous=new), PARAMS)


def test_injected_hyperparameters_are_those_of_the_new_recipe():
    old, new = (optax.inject_hyperparams(optx.sgd)(rate) for rate in (0.5, 0.25))
    state = optx.migrate(run(old, PARAMS), new, PARAMS, previous=old)
    assert (state.hyperparams["learning_rate"], state.count) == (0.25, 3)
