"""Pretrain a small transformer on text. Stop it, change the recipe, and go on.

    python examples/pretrain.py --folder runs/first --stop 200
    python examples/pretrain.py --folder runs/first --state-dtype int8 --clip 1.0

The default text is the Python reference manual, which comes with Python.
"""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tqdm import tqdm

import optx

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 2, 4, 64, 16
DTYPES = {"param_dtype": jnp.bfloat16, "dtype": jnp.float32}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **DTYPES)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs, **DTYPES)
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs, **DTYPES)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs, **DTYPES)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs, **DTYPES)

    def __call__(self, x):
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(256, WIDTH, rngs=rngs, **DTYPES)
        self.position = nnx.Embed(CONTEXT, WIDTH, rngs=rngs, **DTYPES)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), LAYERS))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **DTYPES)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.position(jnp.arange(CONTEXT))
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.embed.attend(self.norm(x))  # The output layer is the embedding.


def recipe(rate, steps, clip, state_dtype):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    tx = optx.muon(
        schedule, weight_decay=0.1, mask="*/kernel", stacked="blocks/*", state_dtype=state_dtype
    )
    if clip:
        tx = optx.chain(optx.clip_by_global_norm(clip), tx)
    return optx.skip_spikes(optx.average_weights(tx, decay=0.95))


def windows(text, seed, count):
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=(count, 1))
    return text[starts + np.arange(CONTEXT + 1)].astype(np.int32)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="a text file")
    add("--folder", type=Path, help="where to save the run, and to resume it from")
    add("--steps", type=int, default=600, help="the length of the whole run")
    add("--stop", type=int, help="stop early, at this step")
    add("--rate", type=float, default=1e-2)
    add("--clip", type=float, help="a limit for the gradient's norm")
    add("--state-dtype", choices=["float32", "bfloat16", "int8"], default="bfloat16")
    return parser.parse_args()


def main():
    args = parse_arguments()
    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    train, held_out = np.split(np.frombuffer(text, np.uint8), [len(text) * 9 // 10])
    graph, params = nnx.split(Transformer(nnx.Rngs(0)))
    params = nnx.to_pure_dict(params)  # So that they come back from a checkpoint as they went in.
    settings = {name: getattr(args, name) for name in ("rate", "steps", "clip", "state_dtype")}
    tx = recipe(**settings)

    @jax.jit
    def loss_of(params, tokens):
        logits = nnx.merge(graph, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(loss_of)(params, tokens)
        updates, state = tx.update(grads, state, params, loss=loss)
        return optax.apply_updates(params, updates), state, loss

    manager, done = None, 0
    if args.folder:
        options = ocp.CheckpointManagerOptions(max_to_keep=1)
        manager = ocp.CheckpointManager(args.folder.resolve(), options=options)
        done = manager.latest_step() or 0
    if done:
        # With no template, Orbax gives plain data, which migrate fits to the recipe of today.
        saved = manager.restore(done, args=ocp.args.StandardRestore())
        previous = recipe(**manager.metadata(done).custom_metadata or settings)
        params = saved["params"]
        state = optx.migrate(saved["state"], tx, params, previous=previous)
        print(f"resumed at step {done}")
    else:
        state = tx.init(params)

    end = min(args.stop or args.steps, args.steps)
    for number in (bar := tqdm(range(done + 1, end + 1), initial=done, total=args.steps)):
        params, state, loss = step(params, state, windows(train, number, BATCH))
        if number % 10 == 0:
            bar.set_postfix(loss=f"{loss:.3f}", skipped=int(optx.metrics(state)["skipped"]))
        if manager and (number % 100 == 0 or number == end):
            run = ocp.args.StandardSave({"params": params, "state": state})
            manager.save(number, args=run, custom_metadata=settings)  # The recipe goes with it.
    if manager:
        manager.close()

    tokens = windows(held_out, 0, 8 * BATCH)
    averaged = optx.eval_params(state, params)
    print(
        f"validation loss {loss_of(params, tokens):.3f}, averaged {loss_of(averaged, tokens):.3f}"
    )


if __name__ == "__main__":
    main()
