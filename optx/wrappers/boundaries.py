"""Whether a transformation that declares no scope cares where leaves end.

Stock Optax can't declare one, so for its parts `pack` reads the traced program instead.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optx.arrays.jax_names import is_literal, jaxprs_in_params
from optx.arrays.numerics import dtype_of, is_inexact
from optx.wrappers import inner

_RESHAPING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "real"}
_REDUCING = {"dot_general", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
_COMBINING = _RESHAPING | _REDUCING | {"add", "and", "concatenate", "max", "min", "or", "stack"}
_COMBINING |= {"is_finite", "select_n"}
_NOT_ELEMENTWISE = ("cum", "fft", "gather", "rev", "scan", "scatter", "sort", "top_k", "while")
_PROBE_SIZES = (251, 257)  # Each probe leaf is recognized by its length.


def dependence(tx: Any, params: Any, buffer_size: int) -> str | None:
    """Why `tx` would give other results on flat buffers than on `params`; None if it wouldn't."""

    def abstract(x: Any) -> Any:
        matters = is_inexact(x) and 0 not in jnp.shape(x)
        return jax.ShapeDtypeStruct(jnp.shape(x), dtype_of(x)) if matters else None

    named = jax.tree.map(abstract, params)
    if not (leaves := jax.tree.leaves(named)):
        return None
    nameless = [jax.ShapeDtypeStruct((buffer_size,), dtype_of(x)) for x in leaves]
    probe = [jax.ShapeDtypeStruct((size,), dtype_of(leaves[0])) for size in _PROBE_SIZES]
    try:
        arithmetic = list(_arithmetic(_trace(tx, named)))
    except (TypeError, ValueError, NameError) as error:
        return f"can't be checked without its extra arguments or mapped axes ({error})"
    try:
        flat_arithmetic, probe_jaxpr = list(_arithmetic(_trace(tx, nameless))), _trace(tx, probe)
    except (ValueError, TypeError, LookupError, AttributeError):
        flat_arithmetic = None  # It ran on the real tree, so it relies on that structure.
    if arithmetic != flat_arithmetic:
        return "treats leaves by their path, rank or size (a mask, groups or 8-bit state, say)"
    try:
        _follow(probe_jaxpr, [frozenset()] * len(probe_jaxpr.invars))
    except _PerTensorError as error:
        return f"computes on each tensor as a whole ({error}; a per-tensor norm, say)"
    return None


def _trace(tx: Any, params: Any) -> Any:
    state = jax.eval_shape(lambda params: inner.init(tx, params), params)
    return jax.make_jaxpr(lambda g, s, p: inner.run(tx, g, s, p, {}))(params, state, params).jaxpr


def _arithmetic(jaxpr: Any) -> Iterator[tuple[Any, ...]]:
    """The floating-point operations and their constants, in order, whatever the shapes."""
    for eqn in jaxpr.eqns:
        for body in jaxprs_in_params(eqn.params):
            yield from _arithmetic(body)
        name, floating = eqn.primitive.name, any(is_inexact(v.aval) for v in eqn.outvars)
        if name in _REDUCING and 1 < eqn.outvars[0].aval.size < eqn.invars[0].aval.size:
            yield (name,)  # Along some axes only, which a flat buffer doesn't have.
        if floating and name not in _RESHAPING | _REDUCING:
            yield name, *(str(v.val) for v in eqn.invars if is_literal(v))


class _PerTensorError(Exception):
    pass


def _follow(jaxpr: Any, inputs: list[frozenset[int]]) -> list[frozenset[int]]:
    """For each output, the probe leaves that it summarizes, while that is only some of them.

    A global norm adds up every leaf's summary before it does anything else with one.
    """
    partial = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> frozenset[int]:
        return frozenset() if is_literal(var) else partial.get(var, frozenset())

    for eqn in jaxpr.eqns:
        name, given = eqn.primitive.name, list(map(read, eqn.invars))
        bodies = [] if name.startswith(_NOT_ELEMENTWISE) else list(jaxprs_in_params(eqn.params))
        if bodies:
            results = [_follow(body, given[len(given) - len(body.invars) :]) for body in bodies]
            outputs = [frozenset().union(*column) for column in zip(*results, strict=True)]
        else:
            sizes_in, sizes_out = _leaves_in(eqn.invars), _leaves_in(eqn.outvars)
            summary = frozenset().union(*given, sizes_in - sizes_out)
            mixes = sizes_in and name.startswith(_NOT_ELEMENTWISE)
            if mixes or (summary and (sizes_out or name not in _COMBINING)):
                raise _PerTensorError(name)
            outputs = [frozenset() if len(summary) > 1 else summary] * len(eqn.outvars)
        partial.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _leaves_in(variables: Any) -> frozenset[int]:
    return frozenset(
        n for v in variables for n in getattr(v.aval, "shape", ()) if n in _PROBE_SIZES
    )
