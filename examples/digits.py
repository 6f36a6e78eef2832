"""Train a Flax network with batch normalization on scikit-learn's handwritten digits.

python examples/digits.py [--optimizer adam] [--epochs 30]
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import optx

BATCH = 64
MATRIX_OPTIMIZERS = {"muon": optx.muon, "soap": optx.soap, "soap_muon": optx.soap_muon}


def directions(steps):
    """Each optimizer's piece and its peak rate."""
    return {
        "addsign": (optx.scale_by_addsign(sign_decay=optx.sign_decay.linear(steps)), 0.3),
        "powersign": (optx.scale_by_powersign(sign_decay=optx.sign_decay.cosine(steps)), 0.3),
        "sgd": (optx.scale_by_momentum(0.9), 0.05),
        "adam": (optx.scale_by_adam(), 5e-3),
        "adamw": (optx.scale_by_adam(), 5e-3),
        "amsgrad": (optx.scale_by_amsgrad(), 5e-3),
        "adabound": (optx.scale_by_adabound(base_learning_rate=5e-3), 5e-3),
        "adagrad": (optx.scale_by_adagrad(), 0.2),
        "adadelta": (optx.scale_by_adadelta(), 1.0),
        "rmsprop": (optx.scale_by_rmsprop(), 3e-3),
    }


def make_optimizer(name, steps):
    clip = optx.clip_by_global_norm(1.0)
    if name in MATRIX_OPTIMIZERS:
        # They take AdamW's rate and decay, and find the hidden matrices themselves.
        rate = optax.cosine_decay_schedule(5e-3, steps)
        return optx.chain(clip, MATRIX_OPTIMIZERS[name](rate, weight_decay=0.1, mask="*/kernel"))
    direction, peak = directions(steps)[name]
    # Decay before the direction is an L2 penalty; after it, it is decoupled as in AdamW.
    # Either way only kernels decay, not biases or the norms' scales.
    if name == "adamw":
        middle = [direction, optx.add_decayed_weights(0.1, mask="*/kernel")]
    else:
        middle = [optx.add_decayed_weights(1e-3, mask="*/kernel"), direction]
    rate = optax.cosine_decay_schedule(peak, steps)
    return optx.chain(clip, *middle, optx.scale_by_learning_rate(rate))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(2):
            x = nn.Dense(256)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(10)(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--optimizer", choices=[*directions(1), *MATRIX_OPTIMIZERS], default="addsign"
    )
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        np.float32(images / 16), labels, test_size=0.2, stratify=labels, random_state=0
    )
    batches = len(x) // BATCH
    model, tx = Network(), make_optimizer(args.optimizer, args.epochs * batches)
    variables = model.init(jax.random.key(args.seed), x[:1], train=False)
    state = tx.init(variables["params"])

    @jax.jit
    def step(variables, state, x, y):
        def loss_of(params):
            logits, stats = model.apply(
                {**variables, "params": params}, x, True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats

        (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
        updates, state = tx.update(grads, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **stats}, state, loss

    @jax.jit
    def accuracy(variables):
        return (model.apply(variables, x_test, False).argmax(-1) == y_test).mean()

    rng = np.random.default_rng(args.seed)
    for _ in (bar := trange(args.epochs, desc=args.optimizer, unit="epoch")):
        for batch in rng.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH):
            variables, state, loss = step(variables, state, x[batch], y[batch])
        rate = optx.metrics(state)["learning_rate"]
        bar.set_postfix(loss=f"{loss:.3f}", held_out=f"{accuracy(variables):.1%}", lr=f"{rate:.1e}")
    print(f"held-out accuracy: {accuracy(variables):.1%}")


if __name__ == "__main__":
    main()
