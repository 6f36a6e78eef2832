"""More states in format 1: of Equinox and NNX models, as Orbax restores them with no template.

Only commit 4043d41 can write them: `python format1_models.py`, with that `optx` on the path.
"""

import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optx

FILE = Path(__file__).resolve().with_suffix(".msgpack")


class Fields(eqx.Module):
    """Its order isn't the alphabet's, and its shapes have each kind of 8-bit block."""

    wide: jax.Array
    twin: jax.Array
    narrow: jax.Array
    conv: jax.Array
    bias: jax.Array


class Layers(nnx.Module):
    """More leaves than a buffer takes, of two dtypes, and one too large to pack."""

    def __init__(self):
        dtypes = [jnp.float32] * 34 + [jnp.bfloat16] * 2
        self.layers = nnx.List([nnx.Param(jnp.ones(2, dtype)) for dtype in dtypes])
        self.large = nnx.Param(jnp.ones(9))


FIELDS = Fields(*map(jnp.ones, [(8, 512), (8, 512), (1024, 4), (3, 3, 16, 32), (3,)]))
SMALL = Fields(*map(jnp.ones, [2, 2, 9, 2, 3]))


def gradient(params):
    leaves, treedef = jax.tree.flatten(params)
    waves = (np.sin(np.arange(p.size) + i).reshape(p.shape) * 1.2**i for i, p in enumerate(leaves))
    waves = (wave * np.linspace(0.1, 9, wave.size).reshape(wave.shape) for wave in waves)
    return treedef.unflatten(
        jnp.asarray(x.astype(p.dtype)) for x, p in zip(waves, leaves, strict=True)
    )


def stepped(tx, params):
    return jax.jit(tx.update)(gradient(params), tx.init(params), params)[1]


def plain(state):
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "state"), state)
        checkpointer.wait_until_finished()
        return jax.device_get(checkpointer.restore(Path(folder, "state")))


def decoded_samples(state, slot):
    from optx.base.storage import Stored, format_of

    codes = jax.tree.leaves(state.slots[slot])
    stored = (Stored(x, state.scales[slot].get(str(i))) for i, x in enumerate(codes))
    return [np.ravel(format_of(x).decode(x, np.float32))[::37] for x in stored]


if __name__ == "__main__" and not FILE.exists():
    coded = stepped(optx.adam(0.1, state_dtype="int8"), FIELDS)
    model = Layers()
    optimizer = nnx.Optimizer(model, optx.pack(optx.adam(0.1), 8), wrt=nnx.Param)
    optimizer.update(model, gradient(nnx.state(model)))
    saved = {
        "int8": plain(coded),
        "int8 decoded": {slot: decoded_samples(coded, slot) for slot in ("mu", "nu")},
        "lazy bfloat16": plain(stepped(optx.adam(0.1, state_dtype="bfloat16", lazy=True), SMALL)),
        "pack": plain(stepped(optx.groups({"conv": None}, optx.pack(optax.adam(0.1), 8)), SMALL)),
        "nnx pack": plain(nnx.state(optimizer)),
    }
    FILE.write_bytes(serialization.msgpack_serialize(saved))
