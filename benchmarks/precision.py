"""Validation loss and memory of each precision option, on a character model of real text.

The text is the Python reference manual that ships with CPython, so it varies with the version.
On a CPU, `--steps 300 --seeds 1 --match 8-bit` is a quick check.
"""

import argparse
import functools
import platform
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks.harness import header, machine, nbytes, row
from benchmarks.transformer import Transformer

BATCH, CONTEXT = 16, 64


def options(rate):
    """Each option's weight dtype and optimizer."""

    def adamw(**options):
        return optx.adamw(rate, weight_decay=0.01, **options)

    full, half = jnp.float32, jnp.bfloat16
    return {
        "float32": (full, adamw()),
        "bfloat16 weights, Optax's AdamW": (half, optax.adamw(rate, weight_decay=0.01)),
        "bfloat16 weights, optx's AdamW": (half, adamw()),
        "bfloat16 weights, `kahan`": (half, optx.kahan(adamw())),
        "bfloat16 weights, `stochastic_rounding`": (half, optx.stochastic_rounding(adamw())),
        "bfloat16 state": (full, adamw(state_dtype="bfloat16")),
        "8-bit state": (full, adamw(state_dtype="int8")),
        "`stochastic_rounding` and 8-bit state": (
            half,
            optx.stochastic_rounding(adamw(state_dtype="int8")),
        ),
    }


def read_text():
    """Training and validation windows, and the size of the alphabet."""
    lines = dict.fromkeys(
        " ".join(line.split()) for line in "\n".join(topics.values()).splitlines()
    )
    alphabet, ids = np.unique(list("\n".join(lines)), return_inverse=True)  # Topics repeat lines.
    windows = ids[: len(ids) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    windows = np.random.default_rng(0).permutation(windows)
    return windows[400:], windows[:400], len(alphabet)


def train(gradient, tx, params, batches):
    """Train all seeds at once. The optimizer compiles apart from the model, which compiles once."""

    @functools.partial(jax.jit, donate_argnums=1)
    @jax.vmap
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(jax.vmap(tx.init))(params)
    for batch in batches:
        params, state = step(params, state, gradient(params, batch))
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 32")
    parser.add_argument("--match", default="", help="run float32 and the options with this text")
    args = parser.parse_args()
    training, validation, alphabet = read_text()
    model = Transformer(alphabet, width=args.width, layers=2, heads=args.width // 32)
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, args.steps // 20, args.steps, 1e-4)
    keys = jax.random.split(jax.random.key(0), args.seeds)
    starts = jax.jit(jax.vmap(model.init, (0, None)))(keys, training[:1, :-1])
    batches = np.random.default_rng(0).choice(training, (args.steps, args.seeds, BATCH))
    gradient = jax.jit(jax.vmap(jax.grad(model.loss)))
    evaluate = jax.jit(jax.vmap(model.loss, (0, None)))
    size = optax.tree.size(starts) // args.seeds
    print(f"{machine()}, Python {platform.python_version()}; {size} parameters")
    header("Option", "Loss by seed", "Mean", "Against float32", "Bytes a parameter")
    baseline = None
    for label, (dtype, tx) in options(rate).items():
        if label != "float32" and args.match not in label:
            continue
        params = train(gradient, tx, optax.tree.cast(starts, dtype), batches)
        losses = np.asarray(evaluate(optax.tree.cast(params, jnp.float32), validation))
        baseline = baseline or losses.mean()
        held = nbytes((params, jax.eval_shape(jax.vmap(tx.init), params))) / args.seeds
        row(
            label,
            ", ".join(f"{loss:.3f}" for loss in losses),
            f"{losses.mean():.3f}",
            f"{losses.mean() / baseline - 1:+.2%}",
            f"{held / size:.2f}",
        )


if __name__ == "__main__":
    main()
