"""Hand the leaves that have gradients to their rules, alone or in batches."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax

from optx.arrays.numerics import dtype_of, wide_dtype
from optx.base.schedules import value_at
from optx.engine.gradients import Leaf, missing_params
from optx.engine.layout import Treatment
from optx.engine.rule import Rule
from optx.engine.settings import Settings
from optx.engine.step import MissingParamsError
from optx.engine.step_leaf import Inputs, Outputs, Plan, Shared, step_elements
from optx.engine.step_matrices import step_batch


class Job(NamedTuple):
    """A leaf that has a gradient."""

    leaf: Leaf
    treatment: Treatment
    inputs: Inputs
    flags: tuple[tuple[str, bool], ...]
    """Its values of the rule's `ByLeaf` hyperparameters."""

    @property
    def batch(self) -> Hashable:
        """What the leaves that are stepped together have in common."""
        view, shape = self.treatment.view, self.leaf.grad.shape
        if view is None or self.treatment.rule.scope != "matrix":
            return self.leaf.position
        dtypes = wide_dtype([self.leaf.grad]), jax.tree.map(dtype_of, self.leaf.param)
        return view.shape(shape), dtypes, self.treatment.stacked, self.flags


def run_jobs(
    settings: Settings, jobs: list[Job], shared: Shared, count: jax.Array
) -> Iterator[tuple[Leaf, Outputs]]:
    """Each leaf with its update and its new slots."""
    batches: dict[Hashable, list[Job]] = {}
    for job in jobs:
        batches.setdefault(job.batch, []).append(job)
    rules = filter(None, (settings.rule, settings.rule.otherwise))
    plans = {id(rule): _plan(settings, rule, shared, count) for rule in rules}
    for batch in batches.values():
        first = batch[0]
        plan, own_shared = plans[id(first.treatment.rule)]
        plan = plan._replace(lazy=first.treatment.lazy, stacked=first.treatment.stacked)
        if first.treatment.rule is settings.rule:
            plan = plan._replace(constants=tuple(dict(plan.constants + first.flags).items()))
        try:
            outputs = _step(plan, own_shared, batch)
        except MissingParamsError:
            reader = "This rule" if settings.weight_decay is None else "Weight decay"
            raise missing_params(first.leaf, reader) from None
        yield from zip((job.leaf for job in batch), outputs, strict=True)


def _step(plan: Plan, shared: Shared, batch: list[Job]) -> list[Outputs]:
    if plan.scope == "element":
        return [step_elements(plan, shared, job.inputs) for job in batch]
    views = tuple(job.treatment.view for job in batch)
    return step_batch(plan, views, shared, [job.inputs for job in batch])


def _plan(settings: Settings, rule: Rule, shared: Shared, count: jax.Array) -> tuple[Plan, Shared]:
    """Split the rule's settings into those known while tracing and those that are arrays."""
    values = {name: value_at(value, count) for name, value in rule.hyperparameters.items()}
    arrays = {name: value for name, value in values.items() if isinstance(value, jax.Array)}
    plan = Plan(
        rule.update,
        rule.scope,
        # An initial value may be a tracer, which can't be hashed.
        tuple((k, dataclasses.replace(v, initial=0.0)) for k, v in rule.slots.items()),
        tuple((name, value) for name, value in values.items() if name not in arrays),
        rule.applies_rate,
        None if rule.applies_decay else settings.decay,
        settings.lazy,
        settings.cautious,
        settings.cautious_decay,
        stacked=False,
        first=rule.first,
        coarse=rule.coarse,
        idle_steps=rule.idle_steps,
    )
    return plan, shared._replace(hyperparameters=arrays)
