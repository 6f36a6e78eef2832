"""Walk the tree: give each leaf its rule, count steps, and skip missing gradients."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.base import checks, matrices, trees
from optx.base.fences import fenced_indices
from optx.base.numerics import dtype_of, is_inexact, real_dtype, wide_dtype
from optx.base.placement import replicated, zero_count
from optx.base.traits import SlotTraits, redeclared
from optx.engine import extras
from optx.engine.batches import step_batch
from optx.engine.decay import decayed_leaves, value_at
from optx.engine.gates import Gate
from optx.engine.gradients import (
    Leaf,
    Places,
    leaf_count,
    line_up,
    per_leaf_shape,
    require_params,
    trained,
)
from optx.engine.layout import Treatment
from optx.engine.leaf import Inputs, Outputs, Plan, Shared, step_elements
from optx.engine.rule import ByLeaf, Rule
from optx.engine.state import Evaluate, RuleState, SlotTable
from optx.engine.step import MissingParamsError
from optx.engine.views import Layers


class _Job(NamedTuple):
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


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    """The `init` and `update` of `optx.optimizer`, whose checked arguments these are."""

    rule: Rule
    learning_rate: checks.ScalarOrSchedule | None
    weight_decay: checks.ScalarOrSchedule | None
    mask: Any
    decay: str
    lazy: bool
    state_dtype: np.dtype | None
    shared_count: bool
    stacked: trees.Patterns | None
    matrices: matrices.Overrides | None
    cautious: bool
    cautious_decay: bool

    def init(self, params: Any) -> RuleState:
        paths, leaves, _ = trees.flatten(params)
        trees.selected(self.mask, params)  # Refuse a bad mask now, not at the first step.
        self._flags(params)
        positions = [i for i, leaf in enumerate(leaves) if leaf is not None and is_inexact(leaf)]
        treatments = self._treatments(params, positions)
        count, rate = zero_count(params), None
        if self.learning_rate is not None:
            dtype = real_dtype(wide_dtype(leaves[i] for i in positions))
            rate = replicated(jnp.array(value_at(self.learning_rate, count), dtype), params)
        leaf_counts = zero_count(params, per_leaf_shape(len(positions)))
        blank = jax.tree.map(lambda _: None, params, is_leaf=trees.is_leaf)
        slots = {k: {} if slot.shape else blank for k, slot in self.rule.all_slots.items()}
        state = self._state_type(leaves, positions)(count, leaf_counts, rate, slots, {})
        if trees.is_placeholder(params):
            return self._outline(state)
        table = SlotTable(state)
        for i, treatment in treatments.items():
            table.write(i, paths[i], treatment.new_slots(paths[i], leaves[i]))
        state = table.state()
        if state.scales or any(slot.shape for slot in self.rule.all_slots.values()):
            trees.require_distinct(paths)
        return state._replace(slots=trees.without_empty_variables(state.slots))

    def _outline(self, state: RuleState) -> RuleState:
        """The state for `optax.tree_map_params`, to which one array says "not the parameters"."""
        slots = {
            k: state.count if self.rule.all_slots[k].shape else v for k, v in state.slots.items()
        }
        return state._replace(slots=slots, scales=state.count if self.state_dtype else {})  # type: ignore[arg-type]

    def _state_type(self, leaves: list[Any], positions: list[int]) -> type[RuleState]:
        slots = self.rule.all_slots
        scope = self.rule.scope if self.rule.declares_scope else None
        by_tensor = self.mask is not None or self.cautious or self.state_dtype == jnp.int8
        own_shapes = (
            slot.shape(*np.shape(leaves[i]))
            for slot in slots.values()
            if slot.shape
            for i in positions
        )
        if self.rule.scope == "element" and (by_tensor or any(own_shapes)):
            scope = "tensor"
        return redeclared(
            RuleState,
            scope=scope,
            lazy=self.lazy,
            has_rate=self.learning_rate is not None,
            slots=tuple(
                SlotTraits(k, s.shape is None, s.meaning) for k, s in sorted(slots.items())
            ),
            evaluate=self.rule.evaluate and Evaluate(self.rule.evaluate),
        )

    def _treatments(self, params: Any, positions: list[int]) -> dict[int, Treatment]:
        """The treatment of the leaves of `params` at `positions`."""
        rule = self.rule
        plain = Treatment(rule, None, False, self.lazy, self.state_dtype)
        if rule.scope != "matrix" and self.stacked is None:
            return dict.fromkeys(positions, plain)
        stacked = trees.stacked_leaves(self.stacked, params)
        if rule.scope != "matrix":
            view = Layers() if rule.scope == "tensor" else None
            layers = plain._replace(view=view, stacked=True)
            return {i: layers if stacked[i] else plain for i in positions}
        views = matrices.views(
            params, stacked=self.stacked, matrices=self.matrices, others=bool(rule.otherwise)
        )
        return {
            i: plain._replace(rule=rule.otherwise or rule, stacked=stacked[i])
            if views[i] is None
            else plain._replace(view=views[i], stacked=stacked[i], lazy=False)
            for i in positions
        }

    def update(
        self, updates: Any, state: RuleState, params: Any = None, **extra: Any
    ) -> tuple[Any, RuleState]:
        old, gate = state, Gate.of(extra)
        state = self._checked(state, updates if params is None else params)
        buffer = self._buffer(state)
        leaves, places = line_up(updates, params, buffer)
        own = trained(leaves, leaf_count(state.leaf_counts))
        # A count that was set back, by optax.tree.set say, takes the leaves' counts with it.
        counts = jnp.minimum(state.leaf_counts, state.count)
        rate = None
        if self.learning_rate is not None:
            rate = extras.scaled_rate(value_at(self.learning_rate, state.count), extra)
        shared = Shared(optax.safe_increment(counts), rate, {})

        results = {leaf.position: self._skipped(leaf) for leaf in leaves if leaf.grad is None}
        if own:
            table = SlotTable(state)
            shapes = next(x for x in (params, buffer, updates) if x is not None)
            jobs = self._jobs(own, places, shapes, params, table, state.count, gate)
            for leaf, (update, stored) in self._run(jobs, shared, state.count):
                results[leaf.position] = update.astype(leaf.update_dtype)
                table.write(leaf.position, leaf.path, stored)
            state = table.state()
        results |= {x.position: self._skipped(x, own=True) for x in own if x.grad is None}
        updates = places.unflatten(results.get(x.position, x.as_passed) for x in leaves)

        counters = (
            optax.safe_increment(state.count),
            jnp.where(self._advanced(own, gate), shared.counts, counts),
            None if state.last_rate is None else jnp.array(rate, dtype_of(state.last_rate)),
        )
        count, counts, rate = gate.select(counters, (old.count, old.leaf_counts, old.last_rate))
        state = state._replace(count=count, leaf_counts=counts, last_rate=rate)
        return gate.without_missing(updates), gate.settle(state, old)

    def _checked(self, state: Any, params: Any) -> RuleState:
        slots = self.rule.all_slots
        if not isinstance(state, RuleState) or state.slots.keys() != slots.keys():
            raise TypeError(
                f"state is not this transformation's, which has the slots {list(slots)}; call "
                "update(gradients, state, params) with the state that its init returned, or "
                "convert another recipe's with optx.migrate."
            )
        numbers = {k: x for k, x in state.slots.items() if _is_number(x) and not slots[k].shape}
        if not numbers or _is_number(params):
            return state
        # optax.tree.set(state, mu=0) puts one number in place of a slot's tree.
        refilled = {k: dataclasses.replace(slots[k], initial=x) for k, x in numbers.items()}
        fresh = dataclasses.replace(self, rule=self.rule.with_slots(refilled)).init(params)
        scales = {k: x for k, x in fresh.scales.items() if k.rpartition("_")[0] in numbers}
        filled = {name: fresh.slots[name] for name in numbers}
        return state._replace(slots=state.slots | filled, scales=state.scales | scales)

    def _buffer(self, state: RuleState) -> Any:
        """A tree of the state that has an array for every trained leaf, if there is one."""
        rules = [self.rule, self.rule.otherwise or self.rule]
        for name, slot in self.rule.slots.items():
            if slot.shape is None and all(name in rule.slots for rule in rules):
                return state.slots[name]
        return None

    def _jobs(
        self,
        own: list[Leaf],
        places: Places,
        shapes: Any,
        params: Any,
        table: SlotTable,
        count: jax.Array,
        gate: Gate,
    ) -> list[_Job]:
        treatments = self._treatments(shapes, [leaf.position for leaf in own])
        decays = decayed_leaves(self.mask, params, places.treedef.num_leaves)
        weight_decay = value_at(self.weight_decay, count)
        flags = self._flags(shapes)
        jobs = []
        for leaf, index in zip(own, fenced_indices(len(own), count), strict=True):
            if leaf.grad is None:
                continue
            treatment, stored = treatments[leaf.position], table.read(leaf.position, leaf.path)
            treatment.check(leaf.path, leaf.grad, stored)
            treatment.check_rows(leaf.path, leaf.grad, stored)
            decay = weight_decay if decays[leaf.position] else None
            inputs = Inputs(index, leaf.grad, leaf.param, stored, decay, gate.for_leaf(leaf.path))
            own_flags = tuple((name, taken[leaf.position]) for name, taken in flags.items())
            jobs.append(_Job(leaf, treatment, inputs, own_flags))
        return jobs

    def _flags(self, params: Any) -> dict[str, list[bool]]:
        return {
            name: trees.selected(value.mask, params, name)
            for name, value in self.rule.hyperparameters.items()
            if isinstance(value, ByLeaf)
        }

    def _run(self, jobs: list[_Job], shared: Shared, count: Any) -> list[tuple[Leaf, Outputs]]:
        batches: dict[Hashable, list[_Job]] = {}
        for job in jobs:
            batches.setdefault(job.batch, []).append(job)
        rules = filter(None, (self.rule, self.rule.otherwise))
        plans = {id(rule): self._plan(rule, shared, count) for rule in rules}
        results = []
        for batch in batches.values():
            leaves, treatments, inputs, flags = zip(*batch, strict=True)
            plan, shared = plans[id(treatments[0].rule)]
            plan = plan._replace(lazy=treatments[0].lazy, stacked=treatments[0].stacked)
            if treatments[0].rule is self.rule:
                plan = plan._replace(constants=tuple(dict(plan.constants + flags[0]).items()))
            try:
                if plan.scope == "element":
                    outputs = [step_elements(plan, shared, inputs[0])]
                else:
                    views = tuple(treatment.view for treatment in treatments)
                    outputs = step_batch(plan, views, shared, list(inputs))
            except MissingParamsError:
                outputs = None
            if outputs is None:
                require_params(
                    leaves[0], "Weight decay" if self.weight_decay is not None else "This rule"
                )
            results += zip(leaves, outputs, strict=True)
        return results

    def _plan(self, rule: Rule, shared: Shared, count: jax.Array) -> tuple[Plan, Shared]:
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
            self.decay,
            self.lazy,
            self.cautious,
            self.cautious_decay,
            stacked=False,
            first=rule.first,
            coarse=rule.coarse,
            idle_steps=rule.idle_steps,
        )
        return plan, shared._replace(hyperparameters=arrays)

    def _advanced(self, own: list[Leaf], gate: Gate) -> Any:
        """For each trained leaf, whether its count moves on."""
        flags = [
            self.shared_count or (leaf.grad is not None and gate.keep_leaf.get(leaf.path, True))
            for leaf in own
        ]
        known = all(isinstance(flag, bool) for flag in flags)
        return np.array(flags or False, bool) if known else jnp.array(flags)

    def _skipped(self, leaf: Leaf, own: bool = False) -> Any:
        if self.learning_rate is None:
            return leaf.as_passed
        update = leaf.no_update()
        # With neither params nor slots the shape is unknown, and a scalar adds to any.
        return jnp.asarray(0.0) if update is None and own else update


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, jax.Array) and not x.ndim)
