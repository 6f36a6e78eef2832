"""An order of stages that would give a wrong result is refused, and so is what would be ignored."""

import collections
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import optx
from tests.catalog import train

pytestmark = pytest.mark.quick
PARAMS = {"a": jnp.ones(2), "b": jnp.ones((3, 2))}
ADAM, FACTOR = optx.adam(1.0), optx.scale_by_path({"a": 0.1})
WRONG = {
    "schedule-free": (optx.schedule_free_adamw(0.1), FACTOR),
    "stock-schedule-free": (optax.contrib.schedule_free_sgd(0.1), FACTOR),
    "kahan": (optx.kahan(optx.scale_by_adam()), optx.scale_by_learning_rate(1e-3)),
    "in-a-group": (optx.groups({"a": optx.stochastic_rounding(ADAM)}, ADAM), FACTOR),
    "average": (optx.average_weights(ADAM, 0.9), optx.clip(1.0)),
    "guard": (optx.skip_nonfinite(optx.clip(1.0)), ADAM),
    "stock-guard": (optax.apply_if_finite(optax.clip(1.0), 9), ADAM),
    "window": (optx.accumulate(optx.scale(1.0), 2), optx.clip(1.0), ADAM),
    "decay": (optx.skip_spikes(ADAM), optx.add_decayed_weights(0.1)),
    "bias": (optx.accumulate(ADAM, 2), optx.scale(1.0, bias=0.1)),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_order_is_refused_wherever_it_shows(name):
    bare = optax.chain(*WRONG[name])
    for attempt in (
        optx.chain(*WRONG[name]).init,
        optx.groups({}, bare).init,
        optx.skip_nonfinite(optax.inject_hyperparams(lambda unused: bare)(1.0)).init,
        lambda params: optx.metrics(bare.init(params)),
        lambda params: optx.eval_params(bare.init(params), params),
    ):
        with pytest.raises(ValueError, match="Move the stage inside"):
            jax.eval_shape(attempt, PARAMS)


def test_what_keeps_zero_may_follow_a_window():
    got, _ = train(optx.chain(optx.accumulate(optx.sgd(1.0), 2), FACTOR), PARAMS, [PARAMS] * 3)
    assert_allclose(got["a"], 0.9)


def test_masked_stages_may_be_for_other_leaves():
    first = optax.masked(optx.kahan(optx.sgd(0.5)), {"a": True, "b": False})
    tx = optx.chain(first, optax.masked(optx.sgd(0.25), {"a": False, "b": True}))
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS, rate_scale=2.0)
    assert (updates["a"][0], updates["b"][0, 0]) == (-1, -0.5)


def test_a_dense_penalty_before_a_lazy_optimizer():
    grads = {**PARAMS, "b": optx.IndexedSlices(jnp.ones((1, 2)), [0], (3, 2))}

    def step(**options):
        tx = optx.chain(optx.add_decayed_weights(1e-4, **options), optx.adam(1.0, lazy=True))
        return train(tx, PARAMS, [grads])[0]["b"]

    with pytest.raises(ValueError, match=r"'b' dense.*lazy=True"):
        step()
    assert_array_equal(step(lazy=True)[1:], 1)
    assert_array_equal(step(mask="a")[1:], 1)


@pytest.mark.parametrize("make", [optx.groups, optx.scale_by_path])
def test_a_shadowed_pattern_is_refused(make):
    value = ADAM if make is optx.groups else 1.0
    with pytest.raises(ValueError, match="'b' gets no leaf"):
        make({"*": value, "b": value}).init(PARAMS)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optx.skip_nonfinite(optax.sgd(1.0)), "no rate"),
        (optx.chain(optx.clip(1.0), optax.adam(1.0)), "no rate"),
        (optx.groups({"a": optax.sgd(1.0)}, ADAM), "no rate"),
        (optx.chain(ADAM, optx.scale_by_learning_rate(0.5, flip_sign=False)), "2 times"),
        (optx.accumulate(optax.chain(ADAM, ADAM), 2), "2 times"),
    ],
)
def test_rate_scale_applies_once_or_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS, rate_scale=0.5))


def test_rate_scale_passes_the_stages_that_have_no_rate():
    stock = optx.chain(optax.sgd(1.0), optx.scale_by_learning_rate(1.0, flip_sign=False))
    tx = optx.chain(optx.log_norms(optx.clip(9.0), "a"), stock)
    assert tx.update(PARAMS, tx.init(PARAMS), PARAMS, rate_scale=0.5)[0]["a"][0] == -0.5


@pytest.mark.parametrize(
    "slip", ["weights", "sample_weight", "learning_rate", "flsuh", "lr_scale", "losses"]
)
@pytest.mark.parametrize("tx", [ADAM, optx.accumulate(optax.sgd(1.0), 1)])
def test_a_slip_for_a_keyword_is_refused(tx, slip):
    with pytest.raises(TypeError, match=f"{slip}=.*did you mean"):
        tx.update(PARAMS, tx.init(PARAMS), **{slip: 1.0})


def test_other_libraries_keywords_pass_by():
    names = ["value", "grad", "value_fn", "obj_fn", "loss_fn", "loss_value", "height", "rng"]
    tx = optx.accumulate(optx.sgd(1.0), 1)
    assert tx.update(PARAMS, tx.init(PARAMS), **dict.fromkeys(names, 1.0))[0]["a"][0] == -1


def test_plain_data_is_not_taken_for_a_state():
    tx, model = optx.average_weights(ADAM, 0.5), nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    assert optx.metrics(optimizer.opt_state)["step"] == 0
    restored = flax.serialization.to_state_dict(optx.chain(tx).init(PARAMS))
    for state in (restored, list(restored.values()), nnx.state(optimizer)):
        for read in (optx.metrics, lambda state: optx.eval_params(state, PARAMS)):
            with pytest.raises(TypeError, match="plain data"):
                read(state)


def test_a_state_whose_slots_mean_something_else_is_refused():
    with pytest.raises(TypeError, match="'nu' is of the kind 'infinity norm'"):
        ADAM.update(PARAMS, optx.adamax(1.0).init(PARAMS))


def test_a_value_keeps_no_reference_to_its_arguments():
    chosen = collections.OrderedDict(a=optx.sgd(1.0))
    first = optx.groups(chosen, None)
    chosen["a"] = optx.sgd(2.0)
    assert first != optx.groups(chosen, None)
    assert first == pickle.loads(pickle.dumps(first))


def test_pickles_name_only_public_modules():
    tx = optx.chain(optx.clip(1.0), optx.skip_spikes(optx.schedule_free_adamw(0.1, lazy=True)))
    text = pickle.dumps((tx, tx.init(PARAMS)), protocol=0)
    assert {x for x in text.split(b"\n") if b"optx." in x} <= {b"coptx.states", b"(coptx.states"}


def test_every_state_is_a_direct_subclass_of_tuple():
    state = optx.skip_nonfinite(optx.adam(1.0, lazy=True)).init(PARAMS)
    assert type(state).__bases__ == type(state.inner).__bases__ == (tuple,)
    assert isinstance(state.inner, optx.RuleState)


@pytest.mark.parametrize("stock", [optax.adam(1.0), optax.MultiSteps(optax.sgd(1.0), 2)])
def test_a_stock_part_with_one_count_can_t_skip_a_leaf(stock):
    tx = optx.skip_nonfinite(stock)
    with pytest.raises(ValueError, match=r"'b' is None.*one count"):
        tx.update({**PARAMS, "b": None}, tx.init(PARAMS), PARAMS)
    frozen, _ = train(optx.groups({"b": None}, stock), PARAMS, [{**PARAMS, "b": None}] * 2)
    assert (frozen["a"][0] < 1, frozen["b"][0, 0]) == (True, 1)


def test_an_nnx_filter_is_refused_by_name():
    for mask in (nnx.PathContains("kernel"), nnx.Param, (nnx.Not(nnx.Param),)):
        with pytest.raises(TypeError, match="an NNX filter"):
            optx.adamw(1.0, mask=mask).init(PARAMS)


def test_an_exclusion_may_be_optional():
    with pytest.raises(ValueError, match=r"write '\?!\*/embedding'"):
        optx.adamw(1.0, mask="!*/embedding").init(PARAMS)
    tx = optx.add_decayed_weights(1.0, mask=["?!*/embedding", "?!a"])
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert (updates["a"][0], updates["b"][0, 0]) == (1, 2)


def test_freezing_changes_no_log():
    inner = optx.accumulate(optx.sgd(0.5), 2)
    alone, frozen = (
        optx.metrics(train(tx, PARAMS, [PARAMS] * 5)[1])
        for tx in (inner, optx.groups({"a": None}, inner))
    )
    assert alone == {key: frozen[key] for key in alone}
    assert (frozen["step"], frozen["default/learning_rate"]) == (2, 0.5)


def test_a_window_has_a_limit():
    with pytest.raises(ValueError, match="every is 10000000000"):
        optx.accumulate(ADAM, 10**10)
