import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.migration.runs import RATE, assert_goes_on, plain, run, tree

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
        assert_goes_on(old, state, new, optx.migrate(given, new, PARAMS, strict=True), PARAMS)


@pytest.mark.parametrize(("name", "options"), [SHARED[0], SHARED[12]], ids=str)
def test_hands_back_to_optax(name, options):
    old, new = (getattr(library, name)(RATE, **options) for library in (optx, optax))
    state = run(old, PARAMS)
    assert_goes_on(old, state, new, optx.migrate(plain(state), new, PARAMS, strict=True), PARAMS)


def test_crosses_the_wrappers_of_optax_in_an_open_window():
    parts = {"a": optax.inject_hyperparams(optax.adam)(RATE), "b": optax.sgd(RATE, 0.9)}
    inside = optax.apply_if_finite(optax.partition(parts, {"bias": "b", "kernel": "a"}), 3)
    old = optax.MultiSteps(inside, 3).gradient_transformation()
    groups = optx.groups({"bias": optx.sgd(RATE, 0.9)}, optx.adam(RATE))
    new = optx.accumulate(optx.skip_nonfinite(groups), 3)
    state = run(old, PARAMS, 8)
    migrated = optx.migrate(plain(state), new, PARAMS, strict=True)
    assert_goes_on(old, state, new, migrated, PARAMS)
    assert_goes_on(old, state, old, optx.migrate(migrated, old, PARAMS, strict=True), PARAMS)


def test_takes_over_the_average_of_a_schedule_free_run():
    old, new = optax.contrib.schedule_free_adamw(0.1), optx.schedule_free_adamw(0.1)
    state = run(old, PARAMS)
    migrated = optx.migrate(plain(state), new, PARAMS, strict=True)
    expected = optax.contrib.schedule_free_eval_params(state, PARAMS)["kernel"]
    np.testing.assert_allclose(optx.eval_params(migrated, PARAMS)["kernel"], expected, rtol=1e-5)
    assert_goes_on(old, state, new, migrated, PARAMS, rtol=2e-4)  # Optax subtracts weights near 1.


@pytest.mark.parametrize("restore", [plain, lambda state: state])
@pytest.mark.parametrize(
    ("old", "new", "slot"),
    [
        (optax.adamax(RATE), optx.adam(RATE), "nu"),
        (optax.adam(RATE), optx.adamax(RATE), "nu"),
        (optx.adamax(RATE), optx.adam(RATE), "nu"),
        (optax.lars(RATE), optx.sgd(RATE, 0.9), "trace"),
        (optx.rmsprop(RATE, momentum=0.9), optx.sgd(RATE, 0.9), "trace"),
    ],
)
def test_refuses_to_change_a_meaning(old, new, slot, restore):
    state = restore(run(old, PARAMS))
    with pytest.raises(ValueError, match=f"'{slot}' at .* afresh='{slot}'.* trust='{slot}'"):
        optx.migrate(state, new, PARAMS)
    with pytest.warns(optx.MigrationWarning, match=f"started .*{slot} afresh"):
        assert not optx.migrate(state, new, PARAMS, afresh=slot).slots[slot]["bias"].any()


def test_adam_is_not_taken_for_adamax_when_its_gradients_are_large():
    ones = {"w": jnp.ones(3)}
    state = optax.ScaleByAdamState(jnp.int32(5000), ones, ones)
    assert optx.migrate(state, optx.adam(0.1), ones, strict=True).leaf_counts == 5000
    died_down = state._replace(mu={"w": jnp.zeros(3)})
    assert optx.migrate(died_down, optx.adam(0.1), ones, trust="nu").slots["nu"]["w"].all()


def test_other_parts_carry_over_whole_or_are_reported():
    old = optax.chain(optax.zero_nans(), optax.scale_by_adan())
    state = run(old, PARAMS)
    new = optx.skip_nonfinite(old)
    assert_goes_on(old, state, new, optx.migrate(state, new, PARAMS, strict=True), PARAMS)
    with pytest.warns(optx.MigrationWarning, match="dropped a part with g, m, n, t, v"):
        optx.migrate(state, optx.sgd(0.1), PARAMS)
    with pytest.raises(ValueError, match="ScaleByBeliefState"):
        optx.migrate(optax.adabelief(0.1).init(PARAMS), optx.adam(0.1), PARAMS)


def test_injected_hyperparameters_are_those_of_the_new_recipe():
    old, new = (optax.inject_hyperparams(optx.sgd)(rate) for rate in (0.5, 0.25))
    with pytest.warns(optx.MigrationWarning, match="learning_rate, which was 0.5"):
        state = optx.migrate(run(old, PARAMS), new, PARAMS)
    assert (state.hyperparams["learning_rate"], state.count) == (0.25, 3)
