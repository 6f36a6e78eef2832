"""Training runs. The gradient compiles once a task, and each optimizer once for all settings."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import optax

import optx

WARM_UP, COOL_DOWN = 0.1, 0.6
TIMED_STEPS, TIMINGS = 50, 3


def trapezoid(peak, steps):
    """A rate that rises, holds, and falls to zero at the end of the run."""

    def schedule(count):
        rising, falling = (count + 1) / (WARM_UP * steps), (steps - count) / (COOL_DOWN * steps)
        return peak * jnp.minimum(1, jnp.minimum(rising, falling))

    return schedule


class Trainer:
    """Trains a task with `optimizer(schedule, momentum, decay)`, after clipping the gradient."""

    def __init__(self, task, optimizer):
        def recipe(settings, steps):
            tx = optimizer(trapezoid(settings.rate, steps), settings.momentum, settings.decay)
            return optx.chain(optx.clip_by_global_norm(1.0), tx)

        @jax.jit
        def init(params, settings, steps):
            return recipe(settings, steps).init(params)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state, grads, settings, steps):
            updates, state = recipe(settings, steps).update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.task, self._init, self._step = task, init, step

    def train(self, settings, steps, seed):
        params, run = self.task.params(seed), jax.device_put((settings, steps))
        state = self._init(params, *run)
        for batch in self.task.batches(seed)[:steps]:
            _, grads = self.task.loss_and_gradient(params, *batch)
            params, state = self._step(params, state, grads, *run)
        return jax.block_until_ready(params)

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
