"""Checkpoints of `nnx.Optimizer`, as Orbax restores them with no template. Never rewrite the files.

Format 2 has one layout with a mesh set and another without, and format 3 has one for both.
`python nnx_optimizers.py NAME`, with a release's `optx` on the path, writes
`nnx_optimizers/NAME.msgpack`. Each entry has a state after three steps, and the fourth update.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optx

FOLDER = Path(__file__).resolve().with_suffix("")
RECIPES = {
    "muon": optx.muon(0.1, matrices={"kernel": "matrix"}),
    "groups": optx.groups({"bias": optx.sgd(0.1, 0.9), "scale": None}, optx.adam(0.1)),
    "kahan": optx.kahan(optx.adam(0.1)),
}
PLACES = ("no mesh", "a mesh")


class Model(nnx.Module):
    def __init__(self):
        self.kernel, self.bias = nnx.Param(jnp.ones((2, 3))), nnx.Param(jnp.ones(3))
        self.scale = nnx.Param(jnp.ones(3, jnp.bfloat16))


def on(place):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    return jax.set_mesh(mesh) if place == "a mesh" else contextlib.nullcontext()


def gradient(params, step):
    def wave(p):
        return jnp.asarray(np.sin(step + np.arange(p.size) ** 2).reshape(p.shape), p.dtype)

    return jax.tree.map(wave, params)


def record(tx):
    model = Model()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for step in range(3):
        optimizer.update(model, gradient(nnx.state(model), step))
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "state"), nnx.state(optimizer))
        checkpointer.wait_until_finished()
        saved = {"state": checkpointer.restore(Path(folder, "state"))}
    saved["params"] = nnx.to_pure_dict(nnx.state(model))
    optimizer.update(model, gradient(nnx.state(model), 3))
    return jax.device_get(saved | {"next": nnx.to_pure_dict(nnx.state(model))})


if __name__ == "__main__":
    runs = {}
    for place in PLACES:
        with on(place):
            runs[place] = {name: record(tx) for name, tx in RECIPES.items()}
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{sys.argv[1]}.msgpack").write_bytes(serialization.msgpack_serialize(runs))
