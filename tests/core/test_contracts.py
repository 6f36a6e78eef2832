"""The contracts, for everything public."""

import inspect
import re
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.catalog import COMPLETE, EVERYTHING, sample
from tests.marks import thorough_except

USUAL = [
    *("sgd", "adamw", "adamw-int8", "adafactor", "rowwise_adagrad", "muon"),
    *("groups", "accumulate", "skip_nonfinite", "kahan", "pack", "average_weights"),
    *("scale_by_adam", "scale_by_learning_rate", "scale_by_path", "add_decayed_weights"),
    *("add_l1_decay", "clip", "clip_by_norm", "clip_by_global_norm"),
]


@pytest.mark.parametrize("name", thorough_except(EVERYTHING, *USUAL))
def test_contracts(name):
    optx.testing.assert_contracts(EVERYTHING[name])


def test_every_public_transformation_is_in_the_catalog():
    functions = {name: getattr(optx, name) for name in optx.__all__}
    makers = {
        name
        for name, value in functions.items()
        if inspect.isfunction(value)
        and typing.get_origin(inspect.signature(value).return_annotation) is optx.Transformation
    }
    assert len(makers) > 45
    assert makers <= set(EVERYTHING)


@pytest.mark.parametrize("name", COMPLETE)
def test_updates_for_missing_and_integer_leaves_can_be_applied(name):
    tx = COMPLETE[name]
    params = {**sample(), "steps": jnp.arange(3), "seen": jnp.array(True), "absent": None}
    float0 = np.zeros((), jax.dtypes.float0)
    grads = {**sample(1), "table": None, "steps": jnp.ones(3, int), "seen": float0, "absent": None}
    new, state = params, tx.init(params)
    for _ in range(2):
        updates, state = jax.jit(tx.update)(grads, state, new)
        new = optax.apply_updates(new, updates)
    for key in ("table", "steps", "seen"):
        np.testing.assert_array_equal(new[key], params[key], strict=True)
    assert new["absent"] is None
    assert not np.allclose(new["dense"]["kernel"], params["dense"]["kernel"])


@pytest.mark.parametrize("name", EVERYTHING)
def test_lowers_for_accelerators_without_callbacks_or_float64(name):
    tx, params = EVERYTHING[name], sample(dtype=jnp.bfloat16)
    rows = optx.IndexedSlices(params["table"][:4], [0, 5, 5, 99], (32, 128))

    def steps(params, rows):
        dense, state = tx.update(params, tx.init(params), params)
        sparse, state = tx.update({**params, "table": rows}, state, params)
        return (
            optax.apply_updates(params, dense),
            optax.apply_updates(params, sparse),
            jax.tree.leaves(state),
        )

    exported = jax.export.export(jax.jit(lambda p: steps(p, rows)), platforms=["cuda", "tpu"])(
        params
    )
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\w*callback", text)
    assert "f64>" not in text


def test_check_says_what_optax_breaks():
    report = optx.testing.check(optax.adam(1e-3))
    assert not report
    # Whether Optax passes under strict dtype promotion depends on the version of JAX.
    assert set(report.failed) - {"scan_and_vmap"} == {
        "half_precision",
        "none_gradient",
        "integer_leaf",
        "sparse_gradient",
        "differentiable",
        "refuses_wrong_shape",
    }
    assert "FAILED differentiable: the derivative at 'dense/bias' isn't finite" in str(report)
    with pytest.raises(AssertionError, match="none_gradient"):
        optx.testing.assert_contracts(optax.adam(1e-3), only="none_gradient")
    with pytest.raises(ValueError, match="only is 'sparse'"):
        optx.testing.check(optx.sgd(0.1), only=["sparse"])
