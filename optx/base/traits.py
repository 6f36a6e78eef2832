"""What each type of state declares about the transformation that keeps it.

A chain of Optax's hides its stages, but their states lie open. A wrapper therefore learns what it
wraps from the state.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

Kind = TypeVar("Kind", bound=type)


class SlotTraits(NamedTuple):
    """One slot of a rule: whether its tree mirrors the parameters, and what its `Slot` says."""

    name: str
    mirrors: bool
    meaning: str | None
    nonnegative: bool


@dataclasses.dataclass(frozen=True)
class Traits:
    """The arguments of `declare`, which describes them."""

    native: bool = False
    scope: str | None = None
    lazy: bool = False
    gated: bool = False
    delays: bool = False
    rounds: bool = False
    has_rate: bool = False
    own_shapes: bool = False
    inner: tuple[str, ...] | None = ()
    grouped: bool = False
    buffers: tuple[str, ...] | None = ()
    slots: tuple[SlotTraits, ...] = ()
    recipe: Any = None
    metrics: Callable[[Any], Mapping[str, Any]] | None = None
    revise: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None
    rate_factor: Callable[[Any], Any] | None = None
    stepped: Callable[[Any], Any] | None = None
    evaluate: Callable[[Any, Any], Any] | None = None
    restore_leaves: Callable[[Any, Any, Mapping[str, Any]], Any] | None = None


def _count(state: Any) -> dict[str, Any]:
    return {"step": state.count} if "count" in getattr(state, "_fields", ()) else {}


FOREIGN = Traits(inner=None, buffers=None, metrics=_count)
"""What is assumed of a state that declares nothing. None stands for "any field"."""


@functools.singledispatch
def traits_of(state: Any) -> Traits:
    """What the type of `state` has declared."""
    return FOREIGN


def declare(**traits: Any) -> Callable[[Kind], Kind]:
    """A decorator with which a state's `NamedTuple` tells wrappers what its transformation is.

    Args:
        **traits: Any of the following. Fields are given by name.

    | Trait | Default | Meaning |
    |---|---|---|
    | `native` | False | It takes None, sparse and 16-bit gradients as they are |
    | `scope` | None | "element" if leaves may be joined; else "row", "matrix" or "tensor" |
    | `lazy` | False | It acts on only the listed rows, so rows must stay sparse |
    | `gated` | False | It reads the gate among its extra arguments |
    | `delays` | False | An update may come on a later call than its gradient |
    | `rounds` | False | It has to see 16-bit parameters as they are |
    | `has_rate` | False | It takes `rate_scale` |
    | `own_shapes` | False | Its gradients don't have the structure of its parameters |
    | `inner` | () | The fields that hold a wrapped state |
    | `grouped` | False | Those fields map the names of groups to their states |
    | `buffers` | () | The fields whose arrays grow with the model, and can be sharded |
    | `metrics` | None | `state ↦ {key: scalar}` for `optx.metrics` |
    | `revise` | None | `(state, metrics of the inner states) ↦ metrics` |
    | `rate_factor` | None | `state ↦` what it multiplies the rate of its chain by |
    | `stepped` | None | `state ↦` whether the last call was a real step |
    | `evaluate` | None | `(state, params) ↦` the weights for `optx.eval_params` |
    | `restore_leaves` | None | `(new, old, {path: keep}) ↦` the state with some leaves undone |

    Examples:
        >>> from typing import Any, NamedTuple
        >>> import optx
        >>> @optx.declare(inner=("inner",), metrics=lambda state: {"calls": state.calls})
        ... class CountingState(NamedTuple):
        ...     calls: Any
        ...     inner: Any
        >>> optx.metrics(CountingState(3, ()))
        {'calls': 3}
    """
    declared = Traits(**traits)

    def register(kind: Kind) -> Kind:
        for field in (*(declared.inner or ()), *(declared.buffers or ())):
            if field not in getattr(kind, "_fields", ()):
                raise ValueError(f"{kind.__name__} has no field {field!r}; name one that it has.")
        traits_of.register(kind, lambda state: declared)
        return kind

    return register


declare_own = functools.partial(declare, native=True, scope="element")
"""`declare`, with the defaults that hold for nearly all of optx's states."""


def redeclared(kind: Kind, **changes: Any) -> Kind:
    """A state type with the fields of `kind`, for traits that depend on a part's arguments."""
    usual = traits_of.dispatch(kind)(None)
    different = {name: value for name, value in changes.items() if getattr(usual, name) != value}
    return _subclass(kind, tuple(sorted(different.items()))) if different else kind


@functools.cache
def _subclass(kind: type, changes: tuple[tuple[str, Any], ...]) -> Any:
    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__reduce__": lambda state: (_unpickled, (kind, changes, tuple(state))),
    }
    traits = vars(traits_of.dispatch(kind)(None)) | dict(changes)
    return declare(**traits)(type(kind.__name__, (kind,), members))


def _unpickled(kind: type, changes: tuple[tuple[str, Any], ...], fields: tuple[Any, ...]) -> Any:
    return _subclass(kind, changes)(*fields)


def is_part(node: Any) -> bool:
    """Whether `node` is one transformation's state, and not a container of several."""
    return hasattr(node, "_fields") or (type(node) is tuple and not node)


def stages(state: Any) -> list[Any]:
    """The states of the stages of a chain, named or not, or just `state`."""
    if not (type(state) is tuple or isinstance(state, dict | list)):
        return [state]
    items = state.values() if isinstance(state, dict) else state
    return [stage for item in items for stage in stages(item)] or [state]


def wrapped(part: Any) -> list[tuple[str | None, Any]]:
    """The states that `part` wraps, each with the name of its group if it has groups."""
    declared = traits_of(part)
    if declared.inner is None:
        contents = list(part) if is_part(part) else part
        return [(None, node) for node in jax.tree.leaves(contents, is_part) if is_part(node)]
    fields = [getattr(part, field) for field in declared.inner]
    if declared.grouped:
        return [group for groups in fields for group in groups.items()]
    return [(None, state) for state in fields]


def parts(state: Any) -> Iterator[Any]:
    """Every transformation's state in `state`, from the outside in."""
    for part in stages(state):
        yield part
        for _, inner in wrapped(part):
            yield from parts(inner)


def any_part(state: Any, *traits: str) -> bool:
    """Whether any part of `state` declares one of `traits`."""
    return any(getattr(traits_of(part), trait) for part in parts(state) for trait in traits)


def stepped(state: Any) -> jax.Array | None:
    """Whether the call that gave `state` was a real step; None if every call is."""
    flags = []
    for part in stages(state):
        if own := traits_of(part).stepped:
            flags.append(own(part))
        inside = [stepped(inner) for _, inner in wrapped(part)]
        known = [flag for flag in inside if flag is not None]
        if not traits_of(part).grouped:
            flags += known
        elif known and len(known) == len(inside):  # A step of any group is a step.
            flags.append(jnp.any(jnp.array(known)))
    return jnp.all(jnp.array(flags)) if flags else None


def evaluated(state: Any, params: Any) -> Any:
    """`params` as each part of `state` would have them evaluated."""
    for part in stages(state):
        if evaluate := traits_of(part).evaluate:
            params = evaluate(part, params)
            continue
        for _, inner in wrapped(part):
            params = evaluated(inner, params)
    return params


def _schedule_free_point(state: Any, params: Any) -> Any:
    """Optax's own function, on the leaves that the optimizer has if it is one group's."""

    def point(z: Any, param: Any) -> Any:
        if is_absent(z):
            return param
        return optax.contrib.schedule_free_eval_params(state._replace(z=z), param)

    def is_absent(z: Any) -> bool:
        return z is None or isinstance(z, optax.MaskedNode)

    return jax.tree.map(point, state.z, params, is_leaf=is_absent)


def _injected_rate(state: Any, inside: dict[str, Any]) -> dict[str, Any]:
    rate = state.hyperparams.get("learning_rate")
    return inside if rate is None else {"learning_rate": rate} | inside


# The states of Optax's about which more is known than FOREIGN says.
_STOCK: dict[type, dict[str, Any]] = {
    optax.PartitionState: {"inner": ("inner_states",), "grouped": True},
    optax.InjectHyperparamsState: {"revise": _injected_rate},
    optax.InjectStatefulHyperparamsState: {"revise": _injected_rate},
    optax.MultiStepsState: {"stepped": lambda state: state.mini_step == 0},
    optax.ApplyIfFiniteState: {"stepped": lambda state: state.last_finite},
    optax.LookaheadState: {"own_shapes": True},
    optax.contrib.DifferentiallyPrivateAggregateState: {"own_shapes": True},
    optax.contrib.ReduceLROnPlateauState: {"rate_factor": lambda state: state.scale},
    optax.contrib.ScheduleFreeState: {"evaluate": _schedule_free_point},
}
for _kind, _known in _STOCK.items():
    declare(**vars(FOREIGN) | _known)(_kind)
