"""A slot goes on only where it means the same, and under another bias correction it is rescaled."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.marks import thorough_except
from tests.migration.runs import RATE, plain, run, tree

PARAMS = tree()
ONES = jax.tree.map(jnp.ones_like, PARAMS)
MATRIX = {"matrices": {"kernel": "matrix"}}
ADAM = optx.adam(1.0)


def steady(tx, steps=50):
    """The state after gradients of 1, at which every step of Adam's relatives is 1."""
    return jax.lax.fori_loop(0, steps, lambda _, s: tx.update(ONES, s, PARAMS)[1], tx.init(PARAMS))


def own_adam(g, slots, step, fast, slow):
    slots.mu = fast * slots.mu + (1 - fast) * g
    slots.nu = slow * slots.nu + (1 - slow) * g * g
    return step.debias(slots.mu, fast) / jnp.sqrt(step.debias(slots.nu, slow))


def users(mu, nu):
    slots = {"mu": optx.Slot(debiased_by=mu), "nu": optx.Slot(nonnegative=True, debiased_by=nu)}
    return optx.optimizer(optx.Rule(own_adam, slots, fast=0.99, slow=0.9), 1.0)


RELATIVES = {
    "b2": optx.adam(1.0, b2=0.95),
    "b1": optx.adam(1.0, b1=0.99),
    "scheduled": optx.adam(1.0, b2=lambda step: 0.99),
    "injected": optax.inject_hyperparams(optx.adam)(1.0, b2=0.95),
    "soap": optx.soap(1.0, b2=0.99, weight_decay=0.0, max_precondition_size=0, **MATRIX),
    "raw amsgrad": optx.compat.torch.Adam(1.0, betas=(0.9, 0.95), amsgrad=True),
    "uncorrected": optx.amsgrad(1.0, b2=0.8, bias_correction_nu=False),
    "a user's": users("fast", "slow"),
}


@pytest.mark.parametrize("name", thorough_except(RELATIVES, "b2", "injected", "soap", "a user's"))
def test_another_bias_correction_keeps_the_size_of_the_step(name):
    for old, new in ((ADAM, RELATIVES[name]), (RELATIVES[name], ADAM)):
        state = optx.migrate(plain(steady(old)), new, PARAMS, previous=old)
        updates, _ = jax.jit(new.update)(ONES, state, PARAMS)
        np.testing.assert_allclose(updates["kernel"], -1, rtol=1e-3)


def test_schedule_free_starts_its_average_where_it_joins():
    new = optx.schedule_free_adamw(1.0, b2=0.9)
    state = optx.migrate(steady(ADAM), new, PARAMS, previous=ADAM)
    chex.assert_trees_all_equal(optx.eval_params(state, PARAMS), PARAMS)
    np.testing.assert_allclose(jax.jit(new.update)(ONES, state, PARAMS)[0]["bias"], -1, rtol=1e-3)


def test_a_lower_step_keeps_the_size_of_the_step():
    state = steady(ADAM)
    migrated = optx.migrate(state, ADAM, PARAMS, previous=ADAM, step=1)
    assert migrated.leaf_counts.tolist() == [1, 1]
    np.testing.assert_allclose(migrated.slots["nu"]["bias"], 1 - 0.999, rtol=1e-4)
    with pytest.raises(ValueError, match="would restart at step=0"):
        optx.migrate(state, ADAM, PARAMS, previous=ADAM, step=0)


def test_a_slot_that_does_not_declare_its_correction_is_refused():
    silent = users("fast", None)
    state = silent.init(PARAMS)
    chex.assert_trees_all_equal(optx.migrate(state, silent, PARAMS, previous=silent), state)
    with pytest.raises(ValueError, match="give its Slot debiased_by"):
        optx.migrate(state, ADAM, PARAMS, previous=silent)
    with pytest.raises(ValueError, match="debiased_by='b2', which"):
        optx.migrate(ADAM.init(PARAMS), users("fast", "b2"), PARAMS, previous=ADAM)
    with pytest.raises(TypeError, match="debiased_by of slot nu is"):
        users("fast", 0.9)


SGD = optx.sgd(RATE, 0.9)


@pytest.mark.parametrize(
    ("old", "new", "slot"),
    [
        (optx.adamax(RATE), ADAM, "nu"),
        (ADAM, optx.adamax(RATE), "nu"),
        (optx.lars(RATE), SGD, "trace"),
        (SGD, optx.compat.keras.SGD(0.01, 0.9), "trace"),
        (optx.rmsprop(RATE, momentum=0.9), SGD, "trace"),
        (optx.compat.torch.RMSprop(momentum=0.9), SGD, "trace"),
        (optx.scale_by_rmsprop(momentum=0.9), optx.rmsprop(0.1, momentum=0.9), "trace"),
        (optx.chain(optx.scale_by_learning_rate(0.1), optx.scale_by_momentum()), SGD, "trace"),
    ],
)
def test_refuses_to_change_a_meaning(old, new, slot):
    state = plain(jax.tree.map(jnp.ones_like, old.init(PARAMS)))
    with pytest.raises(ValueError, match=f"would restart, since (the meaning of )?{slot}"):
        optx.migrate(state, new, PARAMS, previous=old)
    assert not optx.migrate(state, new, PARAMS, previous=old, afresh=slot).slots[slot]["bias"].any()
    assert optx.migrate(state, new, PARAMS, previous=old, trust=slot).slots[slot]["bias"].all()


def test_soap_takes_adams_moments_but_gives_up_no_basis():
    soap = optx.soap(1.0, weight_decay=0.0, **MATRIX)
    state = optx.migrate(plain(steady(ADAM)), soap, PARAMS, previous=ADAM)
    np.testing.assert_allclose(
        jax.jit(soap.update)(ONES, state, PARAMS)[0]["kernel"], -1, rtol=1e-3
    )
    lower = optx.soap(1.0, max_precondition_size=3, **MATRIX)
    for new, message in ((ADAM, "'rotated' in previous"), (lower, "without left_basis")):
        with pytest.raises(ValueError, match=rf"(?s){message}.*afresh=\['kernel'\]"):
            optx.migrate(plain(state), new, PARAMS, previous=soap)
    higher = optx.migrate(lower.init(PARAMS), soap, PARAMS, previous=lower)
    np.testing.assert_array_equal(higher.slots["left_basis"]["kernel"][0], np.eye(4))


@pytest.mark.parametrize("old", [ADAM, optx.soap(1.0, max_precondition_size=8, stacked="w")])
def test_steps_keep_their_size_while_soap_finds_a_basis(old):
    """Each layer, row and column has a scale of its own, and a new basis mixes the last two."""
    rng = np.random.default_rng(0)
    scales = np.einsum("i,j,k->ijk", [1, 100], np.logspace(-4, 0, 8), np.logspace(-4, 0, 16))
    grads = {"w": np.float32(scales * rng.standard_normal((80, *scales.shape)))}
    params, soap = tree(w=scales.shape), optx.soap(1.0, weight_decay=0.0, stacked="w")

    def sizes(tx, state, steps):
        own = {"w": grads["w"][steps]}
        state, updates = jax.lax.scan(lambda s, g: tx.update(g, s, params)[::-1], state, own)
        return state, np.sqrt(np.square(updates["w"]).mean((2, 3)))

    state, before = sizes(old, old.init(params), slice(50))
    _, after = sizes(soap, optx.migrate(state, soap, params, previous=old), slice(50, None))
    assert after.max() < 2 * before[-10:].mean()
    assert after[0].min() > before[-10:].mean() / 3


def test_soap_keeps_no_basis_of_another_cut():
    cuts = ("stack in out", "in stack out")
    params, (old, new) = tree(w=(2, 2, 2)), (optx.soap(1.0, matrices={"w": x}) for x in cuts)
    with pytest.raises(ValueError, match="cut into other matrices"):
        optx.migrate(plain(old.init(params)), new, params, previous=old)


def test_soap_keeps_no_bases_of_unequal_parts_that_change():
    params = tree(w=(2, 7))
    roles = optx.Roles({"w": optx.Role("hidden", ("in", "out"), (3, 4))}, {"w": (2, 7)})
    old, new = (optx.soap(1.0, matrices=roles, max_precondition_size=n) for n in (3, 4))
    state = old.init(params)
    chex.assert_trees_all_equal(optx.migrate(plain(state), old, params, previous=old), state)
    with pytest.raises(ValueError, match="cut along several axes"):
        optx.migrate(plain(state), new, params, previous=old)


def factors(state):
    return {name: state.slots[name]["w"] for name in ("v_row", "v_col")}


def test_adafactor_keeps_each_factor_on_its_axis():
    tx, before = optx.adafactor(0.1, min_dim_size_to_factor=2), tree(w=(8, 4))
    state = run(tx, before)
    grown = optx.migrate(plain(state), tx, tree(w=(8, 6)), previous=tx)
    np.testing.assert_array_equal(factors(grown)["v_row"][:4], factors(state)["v_row"])
    np.testing.assert_array_equal(factors(grown)["v_col"], factors(state)["v_col"])
    square = tree(w=(8, 8))
    with pytest.raises(ValueError, match="unclear without previous_params"):
        optx.migrate(plain(state), tx, square, previous=tx)
    with pytest.raises(ValueError, match="'a mean over axis -1' in previous"):
        optx.migrate(plain(state), tx, square, previous=tx, previous_params=before)
    wide = tree(w=(4, 8))
    state = run(tx, wide)
    grown = optx.migrate(plain(state), tx, square, previous=tx, previous_params=wide)
    np.testing.assert_array_equal(factors(grown)["v_row"][:4], factors(state)["v_row"])


def test_adafactor_refuses_a_leaf_that_grows_into_being_factored():
    tx = optx.adafactor(0.1, min_dim_size_to_factor=6)
    with pytest.raises(ValueError, match="for lack of v_col, v_row: 'w'"):
        optx.migrate(tx.init(tree(w=(8, 4))), tx, tree(w=(8, 6)), previous=tx)
