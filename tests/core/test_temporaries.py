"""Compiled scratch memory for a GPT-shaped tree of 12M parameters, from shapes alone."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optx
from benchmarks.harness import gpt_shapes
from tests.catalog import OPTIMIZERS, nbytes, optimizer, stepper, temporaries

PARAMS = {k: jax.ShapeDtypeStruct(s, jnp.float32) for k, s in gpt_shapes(layers=3).items()}
ADAMW = optx.adamw(1e-3)
IN_PLACE = {
    **{name: optimizer(name) for name in OPTIMIZERS},
    "schedule-and-mask": optx.adamw(optax.cosine_decay_schedule(1e-3, 9), mask="*kernel"),
    "clip": optax.chain(optx.clip_by_global_norm(1.0), ADAMW),
    "accumulate": optx.accumulate(ADAMW, 8),
    "bfloat16": optx.adamw(1e-3, state_dtype="bfloat16"),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_updates_in_place(name):
    assert temporaries(IN_PLACE[name], PARAMS, PARAMS) < 0.3e6


def test_the_guard_copies_no_slot():
    assert temporaries(optx.skip_nonfinite(ADAMW), PARAMS, PARAMS) < nbytes(PARAMS) / 4


def test_8_bit_state_needs_less_scratch_than_it_saves():
    tx = optx.adamw(1e-3, state_dtype="int8")
    saved = nbytes(jax.eval_shape(ADAMW.init, PARAMS)) - nbytes(jax.eval_shape(tx.init, PARAMS))
    assert temporaries(tx, PARAMS, PARAMS) < saved / 4


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only the CPU has the fences.")
@pytest.mark.parametrize("tx", [optx.adam(0.1), optx.pack(optx.adam(0.1))])
def test_equal_leaves_share_their_kernels(tx):
    def distinct_kernels(leaves):
        params = [jax.ShapeDtypeStruct((7, 9), jnp.float32)] * leaves
        text = (
            stepper(tx).lower(params, jax.eval_shape(tx.init, params), params).compile().as_text()
        )
        kernels = re.findall(r"^%fused.*?^}", text, re.DOTALL | re.MULTILINE)
        nameless = (
            re.sub(r"%?[a-z_]+[\w-]*\.[\d.]+|%[\w-]+|, metadata=.*", "", k) for k in kernels
        )
        return len({kernel for kernel in nameless if "[7,9]" in kernel})

    assert 0 < distinct_kernels(12) <= distinct_kernels(4)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_the_guard_copies_no_small_slot(state_dtype):
    params = jax.ShapeDtypeStruct((2048, 3072), jnp.float32)
    tx = optx.skip_nonfinite(optx.adamw(1e-3, state_dtype=state_dtype))
    assert temporaries(tx, params, params) < 0.5 * params.size
