"""Sweep the rate of a small GPT at several widths, with and without `tuned_on`.

python -m benchmarks.widths /usr/share/doc/python3.11/html/_sources --plot widths.png

Debian's python3.11-doc installs that folder.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import optx
from benchmarks.transformer import Transformer

ALPHABET, CONTEXT, BATCH, LAYERS, HEAD_SIZE, HELD_OUT = 128, 32, 16, 2, 8, 512
WEIGHT_DECAY = 0.01


def read_text(folder, steps):
    """Batches in which no byte repeats, and the held-out rows."""
    data = b"".join(file.read_bytes() for file in sorted(Path(folder).rglob("*.txt")))
    rows = np.frombuffer(data, np.uint8, len(data) - len(data) % (CONTEXT + 1))
    rows = np.random.default_rng(0).permutation(rows.reshape(-1, CONTEXT + 1))
    if len(rows) < HELD_OUT + steps * BATCH:
        raise SystemExit(f"{folder} has too little in .txt files for {steps} steps.")
    rows = rows[: HELD_OUT + steps * BATCH].astype(np.int32).clip(max=ALPHABET - 1)
    return rows[HELD_OUT:].reshape(steps, BATCH, -1), rows[:HELD_OUT]


def model_of(width):
    model = Transformer(ALPHABET, width, LAYERS, heads=width // HEAD_SIZE)
    return model, lambda key: model.init(key, np.zeros((1, CONTEXT), np.int32))


def sweep(name, width, tuned_on, rates, batches, held_out, seed):
    """The held-out loss after a run at each of `rates`."""
    model, init = model_of(width)
    steps = len(batches)

    @jax.jit  # The rate is traced, so all the runs share one program.
    def run(rate):
        def schedule(step):  # Up over the first tenth, and then down to zero.
            return rate * jax.numpy.minimum((step + 1) / (steps / 10), (1 - step / steps) / 0.9)

        tx = getattr(optx, name)(schedule, weight_decay=WEIGHT_DECAY, tuned_on=tuned_on)

        def step(carry, batch):
            params, state = carry
            updates, state = tx.update(jax.grad(model.loss)(params, batch), state, params)
            return (optax.apply_updates(params, updates), state), None

        params = init(jax.random.key(seed))
        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        return model.loss(params, held_out)

    return np.nan_to_num([float(run(rate)) for rate in rates], nan=np.inf)


def plot(curves, rates, path):
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for name, _, _ in curves))
    figure = Figure(figsize=(8, 3 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), 2, sharex=True, sharey="row", squeeze=False)
    for (name, carried, width), losses in curves.items():
        ax = panels[names.index(name), int(carried)]
        (line,) = ax.plot(rates, losses, marker="o", markersize=3, label=f"width {width}")
        ax.plot(rates[losses.argmin()], losses.min(), "*", markersize=12, color=line.get_color())
        ax.set_title(f"{name}, {'with' if carried else 'without'} tuned_on")
        ax.set_xscale("log", base=2)
    figure.supxlabel("rate")
    figure.supylabel("held-out loss")
    panels[0, 0].legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a folder of .txt files")
    choices = ["adamw", "muon", "soap", "soap_muon"]
    parser.add_argument("--optimizers", nargs="+", choices=choices, default=choices[:2])
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 48, 128])
    parser.add_argument("--powers", nargs="+", type=float, default=range(-9, -2), help="of 2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="the image to write; needs matplotlib")
    args = parser.parse_args()

    data, rates = read_text(args.folder, args.steps), 2.0 ** np.array(args.powers)
    narrow = jax.eval_shape(model_of(args.widths[0])[1], jax.random.key(0))
    print("| Optimizer | tuned_on | Width |", *(f"2^{power:g} |" for power in args.powers))
    curves = {}
    for name in args.optimizers:
        for carried in False, True:
            for width in args.widths:
                if carried and width == args.widths[0]:
                    losses = curves[name, False, width]
                else:
                    losses = sweep(
                        name, width, narrow if carried else None, rates, *data, args.seed
                    )
                curves[name, carried, width] = losses
                cells = name, "yes" if carried else "no", width, *(f"{x:.3f}" for x in losses)
                print("|", *(f"{cell} |" for cell in cells), flush=True)
    if args.plot:
        plot(curves, rates, args.plot)


if __name__ == "__main__":
    main()
