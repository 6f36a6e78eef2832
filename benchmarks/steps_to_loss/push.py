"""Stack changes on a tuned optimizer, keeping each that lowers the loss on the tuning seed.

The changes to the update are short forms of those in modded-nanogpt's optimizer records. Each is a
rule that follows the optimizer, so it sees a step that has the rate and the decay in it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.numpy.linalg import norm

import optx
from benchmarks.steps_to_loss.race import TUNING_SEED
from benchmarks.steps_to_loss.tuning import Settings

TINY = 1e-20
PER_COLUMN = optx.Slot(shape=lambda _, columns: (columns,))


def look_ahead(u, slots, step, heat):
    """Go further along the average of past steps, for as long as the rate is high."""
    slots.steps = 0.95 * slots.steps + 0.05 * (u + 0.5 * heat * slots.steps)
    return u + 0.5 * heat * slots.steps


def normuon(u, slots, step, heat):
    """Even out the steps of the outputs."""
    slots.outputs = 0.95 * slots.outputs + 0.05 * (u**2).mean(0) / (norm(u) ** 2 + TINY)
    even = u / (jnp.sqrt(slots.outputs) + 1e-10)
    return even * norm(u) / (norm(even) + TINY)


def radial_damping(u, slots, step, heat):
    """Halve the part of the step that makes the matrix larger."""
    p = step.param
    return u - 0.5 * p * jnp.maximum(jnp.vdot(u, p), 0) / (norm(p) ** 2 + TINY)


def hyperball(u, slots, step, heat):
    """Keep the matrix's norm."""
    p = step.param
    return (p + u) * norm(p) / (norm(p + u) + TINY) - p


def followed_by(update, **slots):
    """A change that passes the hidden matrices' steps through `update`."""
    others = optx.Rule(lambda u, slots, step: u, {}, scope="element")

    def change(optimizer):
        def changed(rate, at, **options):
            def heat(count):
                return rate(count) / at.rate

            rule = optx.Rule(update, slots, scope="matrix", otherwise=others, heat=heat)
            return optx.chain(optimizer(rate, at, **options), optx.scale_by_rule(rule))

        return changed

    return change


def refreshing(optimizer):
    return functools.partial(optimizer, precondition_frequency=1)


class Change(NamedTuple):
    name: str
    settings: dict | None = None
    optimizer: Callable | None = None
    """Gives the new optimizer from the old."""
    only: str | None = None


CHANGES = [
    Change("cool down from the end of the warm-up", {"cool_down": 0.9}),
    Change("average the weights", {"average": 0.03, "floor": 0.15}),
    Change("look-ahead", optimizer=followed_by(look_ahead, steps=0.0)),
    Change("refresh the bases on every step", optimizer=refreshing, only="soap_muon"),
    Change("a third of the rate for vectors", {"vectors": 1 / 3}),
    Change("hyperball", optimizer=followed_by(hyperball)),
    Change("radial damping", optimizer=followed_by(radial_damping), only="soap_muon"),
    Change("NorMuon", optimizer=followed_by(normuon, outputs=PER_COLUMN), only="soap_muon"),
]


def stack(run_of, name, optimizer, settings: Settings, steps):
    """The best stack's `run` and settings, and each change with its loss and whether it was kept.

    `run_of(label, optimizer)` makes a `run`, and the label names the optimizer and its changes.
    """
    label, run = name, run_of(name, optimizer)
    least = run(settings, steps, TUNING_SEED)
    tried = [{"change": "none", "loss": least, "kept": True}]
    for change in CHANGES:
        if change.only not in (None, name):
            continue
        at, new = settings._replace(**change.settings or {}), (label, optimizer, run)
        if change.optimizer:
            named = f"{label} + {change.name}", change.optimizer(optimizer)
            new = *named, run_of(*named)
        loss = new[2](at, steps, TUNING_SEED)
        tried.append({"change": change.name, "loss": loss, "kept": loss < least})
        if loss < least:
            least, settings, (label, optimizer, run) = loss, at, new
    return run, settings, tried
