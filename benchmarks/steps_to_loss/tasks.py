"""The two tasks: a transformer on text, and a convolutional network on images."""

import functools
import gzip
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.transformer import Transformer

ALPHABET = 128  # The rare bytes beyond ASCII share its last code.
HELD_OUT_BYTES, VALIDATION_PARTS = 2**16, 16
SIZES = {
    "full": {
        "text": {"steps": 600, "batch": 128, "context": 128, "width": 128, "layers": 3},
        "images": {"steps": 600, "batch": 256, "width": 32},
    },
    "small": {
        "text": {"steps": 300, "batch": 48, "context": 32, "width": 64, "layers": 2},
        "images": {"steps": 300, "batch": 64, "width": 8},
    },
}


class Task:
    """A model and its examples. `steps` is the length of AdamW's run, and no other is longer.

    `parts` has the patterns of the leaves that get their own rates, by the names in `Settings`.
    """

    def __init__(self, model, parts, training, validation, batch, steps):
        def loss(params, inputs, labels):
            logits = model.apply(params, inputs).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        self.training, self.validation, self.batch, self.steps = training, validation, batch, steps
        self.parts = parts
        self.loss_and_gradient = jax.jit(jax.value_and_grad(loss))
        self._init, self._loss = jax.jit(model.init), jax.jit(loss)
        self.batches = functools.cache(self._batches)

    def params(self, seed):
        return self._init(jax.random.key(seed), self.training[0][:1])

    def _batches(self, seed):
        """Each step's inputs and labels. No example repeats before all have been seen."""
        rng, count = np.random.default_rng(seed), len(self.training[0])
        needed = self.steps * self.batch
        order = np.concatenate([rng.permutation(count) for _ in range(-(-needed // count))])
        steps = np.split(order[:needed], self.steps)
        return jax.device_put([[x[examples] for x in self.training] for examples in steps])

    def validation_loss(self, params):
        """The mean loss on the held-out examples, or infinity if the run diverged."""
        parts = zip(*(np.split(x, VALIDATION_PARTS) for x in self.validation), strict=True)
        loss = float(np.mean([self._loss(params, *part) for part in parts]))
        return loss if np.isfinite(loss) else np.inf


class ConvNet(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(self.width, (3, 3), dtype=self.dtype)(images[..., None] / 128 - 0.5))
        for _ in range(3):
            x = nn.Conv(2 * self.width, (3, 3), strides=2, dtype=self.dtype)(x)
            x = nn.relu(nn.LayerNorm(dtype=self.dtype)(x))
        x = nn.relu(nn.Dense(4 * self.width, dtype=self.dtype)(x.reshape(len(x), -1)))
        return nn.Dense(10, dtype=self.dtype)(x)


def activation_dtype():
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def text(folder, steps, batch, context, width, layers):
    """Predict the next byte of the .txt files under `folder`, seeing no byte twice."""
    files = sorted(Path(folder).rglob("*.txt"))
    data = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    rows = data[: len(data) - len(data) % (context + 1)].reshape(-1, context + 1)
    held_out = HELD_OUT_BYTES // context
    if len(rows) < held_out + steps * batch:
        raise ValueError(
            f"{folder} has {len(data):,} bytes in .txt files, and a single pass needs "
            f"{(held_out + steps * batch) * (context + 1):,}; give more text or fewer steps."
        )
    rows = np.random.default_rng(0).permutation(rows).astype(np.int32).clip(max=ALPHABET - 1)
    validation, training = ((x[:, :-1], x[:, 1:]) for x in np.split(rows, [held_out]))
    model = Transformer(ALPHABET, width, layers, heads=width // 32, dtype=activation_dtype())
    head, vectors = f"*/Dense_{2 * layers}/*", ("*/bias", "*/scale")
    parts = {"embedding": "*/embedding", "head": head, "vectors": vectors}
    return Task(model, parts, training, validation, batch, steps)


def images(folder, steps, batch, width):
    """Classify Fashion-MNIST, whose four .gz files are in `folder`."""

    def read(name, header):
        data = gzip.decompress((Path(folder) / name).read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    def examples(part):
        pixels = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        return pixels, read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int32)

    model = ConvNet(width, activation_dtype())
    return Task(model, {}, examples("train"), examples("t10k"), batch, steps)
