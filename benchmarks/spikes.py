"""What `skip_spikes` saves when a few batches of a transformer's text are garbage.

python -m benchmarks.spikes /usr/share/doc/python3.11/html/_sources
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks.harness import header, machine, row
from benchmarks.steps_to_loss import tasks
from benchmarks.steps_to_loss.training import trapezoid

RATE, POISONED, SEEDS = 5e-3, 0.02, (1, 2, 3)


def recipes(steps):
    adamw = optx.adamw(trapezoid(RATE, steps), b2=0.95, weight_decay=0.1, mask="*/kernel")
    clipped = optx.chain(optx.clip_by_global_norm(1.0), adamw)
    return {
        "AdamW with clipping": clipped,
        "The same inside `skip_spikes`": optx.skip_spikes(clipped),
    }


def poisoned(batches, seed):
    """`batches`, with a few of them replaced by runs of one random character."""
    rng, batches = np.random.default_rng(seed), list(batches)
    for step in rng.choice(len(batches), round(POISONED * len(batches)), replace=False):
        batches[step] = [jnp.full_like(batches[step][0], rng.integers(tasks.ALPHABET))] * 2
    return batches


@functools.partial(jax.jit, static_argnums=0)
def step(tx, params, state, loss, grads):
    updates, state = tx.update(grads, state, params, loss=loss)
    return optax.apply_updates(params, updates), state


def train(task, tx, batches, seed):
    """The final validation loss, and the number of skipped steps."""
    params = task.params(seed)
    state = tx.init(params)
    for batch in batches:
        params, state = step(tx, params, state, *task.loss_and_gradient(params, *batch))
    return task.validation_loss(params), optx.metrics(state).get("skipped", 0)


def cells(runs):
    losses, skips = zip(*runs, strict=True)
    return ", ".join(f"{loss:.3f}" for loss in losses), ", ".join(map(str, skips))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of .txt files")
    parser.add_argument("--size", choices=tasks.SIZES, default="full", help="small suits a CPU")
    args = parser.parse_args()
    task = tasks.text(args.folder, **tasks.SIZES[args.size]["text"])
    print(f"{machine()}; {round(POISONED * task.steps)} of {task.steps} batches poisoned")
    header("Recipe", "Loss of each seed, clean", "Skips", "Loss of each seed, poisoned", "Skips")
    for label, tx in recipes(task.steps).items():
        clean = [train(task, tx, task.batches(seed), seed) for seed in SEEDS]
        spoilt = [train(task, tx, poisoned(task.batches(seed), seed), seed) for seed in SEEDS]
        row(label, *cells(clean), *cells(spoilt))


if __name__ == "__main__":
    main()
