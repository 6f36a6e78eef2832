"""Runs saved in format 2, which every release must open. Add to the files; never rewrite them.

`python -m tests.checkpoints.format2` writes any that are missing. What format 1 has unchanged isn't
repeated here.
"""

from pathlib import Path

import optax
import orbax.checkpoint as ocp
from flax import serialization

import optx
from tests.checkpoints import format1

FOLDER = Path(__file__).resolve().with_suffix("")
MATRIX = {"matrices": {"dense/kernel": "matrix"}}
SMALL = {
    "adafactor": optx.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
    "lars": optx.lars(0.1),
    "lion": optx.lion(0.1),
    "muon": optx.muon(0.1, **MATRIX),
    # These gradients have rank 2, and a small eps would blow up the rounding in the third axis.
    "soap": optx.soap(0.1, eps=0.1, **MATRIX),
    "rowwise_adagrad": optx.rowwise_adagrad(0.1),
    "schedule_free_adamw": optx.schedule_free_adamw(0.1),
    "pack": optx.pack(optx.adam(0.1), max_size=4),
    "new-wrappers": optx.average_weights(
        optx.accumulate(optx.skip_spikes(optx.log_norms(optx.adam(0.1), "*")), lambda step: 2), 0.9
    ),
}
RECIPES = {
    **{name: optx.groups({"dense/*": tx}, None) for name, tx in SMALL.items()},
    "amsgrad-int8": optx.amsgrad(0.1, state_dtype="int8"),
    "bfloat16-lazy": optx.sgd(0.1, 0.9, state_dtype="bfloat16", lazy=True),
    "wrappers": format1.RECIPES["wrappers"],
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, tx in RECIPES.items():
        if (file := FOLDER / f"{name}.msgpack").exists():
            continue
        after, next_state = format1.PARAMS, tx.init(format1.PARAMS)
        for step in range(4):
            params, state = after, next_state
            updates, next_state = tx.update(format1.gradient(step), state, params)
            after = optax.apply_updates(params, updates)
        file.write_bytes(serialization.to_bytes({"params": params, "state": state, "next": after}))
        if name == "wrappers":
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(FOLDER / "orbax", state)
            (FOLDER / "orbax" / "commit_success.txt").write_text("")  # It names the local path.
