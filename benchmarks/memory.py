"""Compile a whole training step of a 7B Llama-shaped model for 32 H100s or TPUs, without them.

Each chip has one sequence of 2,048 tokens. The figures are the compiler's, in GB on each chip. The
optimizer's collectives are the size of their results, in a step that updates the weights.
"""

import argparse
import contextlib
import math

import jax
import jax.numpy as jnp

import optx
from benchmarks import compilers
from benchmarks.accelerators import adamw, failure_as_row, matching, require
from benchmarks.child import Child
from benchmarks.harness import header, row
from examples.will_it_fit import Llama

FULL, HALF = jnp.float32, jnp.bfloat16
OPTIONS = {
    "float32": (FULL, adamw),
    "float32, `accumulate`": (FULL, lambda: optx.accumulate(adamw(), 8)),
    "bfloat16 state": (FULL, lambda: adamw(state_dtype="bfloat16")),
    "8-bit state": (FULL, lambda: adamw(state_dtype="int8")),
    "bfloat16 weights": (HALF, adamw),
    "bfloat16 weights, 8-bit state": (HALF, lambda: adamw(state_dtype="int8")),
    "bfloat16 weights, `kahan`": (HALF, lambda: optx.kahan(adamw())),
    "`kahan` and 8-bit state": (HALF, lambda: optx.kahan(adamw(state_dtype="int8"))),
}
LAYOUTS = {"sharded": "Sharded parameters", "shard_state": "`shard_state`"}


def measure(platform, option, layout, chips):
    """The estimate for the whole step."""
    (dtype, build), model, mesh = OPTIONS[option], Llama(), compilers.mesh(platform, (chips,))
    tx = build() if layout == "sharded" else optx.shard_state(build(), mesh, "data")
    tokens = compilers.placed(jax.ShapeDtypeStruct((chips, 2049), jnp.int32), mesh, ("data",))
    params = model.shapes(tokens, mesh, dtype, sharded=layout == "sharded")
    whole = compilers.compile_step(tx, params, mesh, tokens, jax.grad(model.apply), quick=True)
    return compilers.estimate(whole)


def listed(collectives):
    def size(n):
        power = min(int(math.log10(n)) // 3, 3)
        return f"{n / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"

    return ", ".join(f"{kind} {size(n)}" for kind, n in sorted(collectives.items())) or "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=compilers.PLATFORMS, default="h100")
    parser.add_argument("--match", nargs="+", default=["*"], help="globs for the options")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--chips", type=int, choices=[8, 16, 32, 64, 128, 256], default=32)
    args = parser.parse_args()
    options = matching(parser, OPTIONS, args.match)
    require(parser, args.platform)
    with contextlib.closing(Child()) as child:
        for layout in args.layouts:
            header(
                LAYOUTS[layout], "Weights and state", "Whole step", "The optimizer's collectives"
            )
            for option in options:
                with failure_as_row(option):
                    whole = child(measure, args.platform, option, layout, args.chips)
                    sizes = whole.memory - whole.temporaries, whole.memory
                    row(
                        option,
                        *(f"{x / 1e9:.2f}" for x in sizes),
                        listed(whole.optimizer_collectives),
                    )


if __name__ == "__main__":
    main()
