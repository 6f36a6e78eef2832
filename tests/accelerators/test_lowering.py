"""Everything lowers for a TPU. That needs no compiler, and shows nothing of the program's cost."""

import jax
import jax.numpy as jnp
import pytest

from tests.catalog import EVERYTHING, sample, stepper


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_step_lowers_for_a_tpu_with_nothing_of_the_cpu_s(name):
    tx, params = EVERYTHING[name], sample()
    params["table"] = params["table"].astype(jnp.bfloat16)
    traced = stepper(tx).trace(params, jax.eval_shape(tx.init, params), params)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert not [word for word in ("lapack", "callback", "xf64>") if word in program]
