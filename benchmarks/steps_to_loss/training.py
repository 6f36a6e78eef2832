"""Training runs. The gradient compiles once a task, and each optimizer once for all settings."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import optax

import optx

WARM_UP = 0.1
TIMED_STEPS, TIMINGS = 50, 3


def trapezoid(peak, steps, cool_down=0.6, floor=0.0):
    """A rate that rises, holds, and falls to `floor` times its peak at the end of the run."""

    def schedule(count):
        rising, left = (count + 1) / (WARM_UP * steps), (steps - count) / (cool_down * steps)
        return peak * jnp.minimum(1, jnp.minimum(rising, floor + (1 - floor) * left))

    return schedule


class Trainer:
    """Trains a task with `optimizer(schedule, settings)`, after clipping the gradient."""

    def __init__(self, task, optimizer):
        def recipe(at, steps, averaged):
            tx = optx.chain(
                optx.clip_by_global_norm(1.0),
                optimizer(trapezoid(at.rate, steps, at.cool_down, at.floor), at),
                optx.scale_by_path({key: getattr(at, part) for part, key in task.parts.items()}),
            )
            return optx.average_weights(tx, 1 - 1 / (at.average * steps)) if averaged else tx

        @functools.partial(jax.jit, static_argnames="averaged")
        def init(params, settings, steps, averaged):
            return recipe(settings, steps, averaged).init(params)

        @functools.partial(jax.jit, static_argnames="averaged", donate_argnums=(0, 1))
        def step(params, state, grads, settings, steps, averaged):
            updates, state = recipe(settings, steps, averaged).update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.task, self._init, self._step = task, init, step

    def train(self, settings, steps, seed):
        params, run = self.task.params(seed), jax.device_put((settings, steps))
        averaged = settings.average > 0
        state = self._init(params, *run, averaged)
        for batch in self.task.batches(seed)[:steps]:
            _, grads = self.task.loss_and_gradient(params, *batch)
            params, state = self._step(params, state, grads, *run, averaged)
        return jax.block_until_ready(optx.eval_params(state, params) if averaged else params)

    def final_loss(self, settings, steps, seed):
        return self.task.validation_loss(self.train(settings, steps, seed))


def seconds_per_step(runs):
    """The median cost of a step for each pair of a trainer and its settings, timed in turns."""

    def timed(trainer, settings, steps):
        start = time.perf_counter()
        trainer.train(settings, steps, seed=0)
        return (time.perf_counter() - start) / steps

    for run in runs:
        timed(*run, steps=2)  # Compiles.
    timings = [[timed(*run, TIMED_STEPS) for run in runs] for _ in range(TIMINGS)]
    return [statistics.median(samples) for samples in zip(*timings, strict=True)]
