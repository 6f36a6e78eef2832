"""Make an optimizer or a piece from a rule."""

from typing import Any, Literal, TypeAlias, get_args

from optx.base import checks, masks
from optx.base.checks import checked_dtype
from optx.base.values import Transformation, transformation
from optx.engine.decay import check_mask
from optx.engine.init import initial_state
from optx.engine.rule import Rule
from optx.engine.settings import Settings
from optx.engine.state import RuleState
from optx.engine.step_tree import step_tree
from optx.model.matrices import Overrides, checked_overrides

Decay: TypeAlias = Literal["coupled", "decoupled", "unscaled"]


@transformation
def optimizer(
    rule: Rule,
    learning_rate: checks.ScalarOrSchedule | None,
    *,
    weight_decay: checks.ScalarOrSchedule | None = None,
    mask: masks.Mask | None = None,
    decay: Decay = "coupled",
    lazy: bool = False,
    state_dtype: checks.StateDtype = None,
    shared_count: bool = False,
    stacked: masks.Patterns | None = None,
    matrices: Overrides | None = None,
    cautious: bool = False,
    cautious_decay: bool = False,
) -> Transformation[RuleState]:
    """Make a complete optimizer from a rule.

    With d(g) the rule's direction, the update is

        -lr · d(g + wd·p)     if decay is "coupled" (an L2 penalty)
        -lr · (d(g) + wd·p)   if decay is "decoupled" (as in AdamW)
        -lr · d(g) - wd·p     if decay is "unscaled"
        -lr · d(g)            if the rule `applies_decay` itself

    `update(..., rate_scale=x)` multiplies lr by x for that step.

    Args:
        rule: The algorithm.
        learning_rate: lr, a number or a schedule of the 0-based step. As in Optax, None leaves the
            direction unscaled and its sign unflipped.
        weight_decay: wd, a number or a schedule.
        mask: The leaves to decay: patterns, a tree of bools, or a function from params to either.
        decay: How decay enters; see above.
        lazy: Whether a sparse gradient changes only its rows and their slots. Otherwise the result
            is that of the dense gradient.
        state_dtype: How slots are stored: None (at least float32), `"bfloat16"` or `"int8"`.
        shared_count: Whether a leaf's step count advances even when its gradient is None, as in
            TensorFlow and Keras.
        stacked: Patterns for the leaves whose first axis counts layers, so that what looks at a
            whole tensor or matrix sees one layer at a time.
        matrices: For a matrix rule, patterns to how their leaves are read; see `muon`.
        cautious: Keep d only where d·g > 0, and divide it by the share of the leaf that is kept
            (Liang et al., "Cautious Optimizers", 2024).
        cautious_decay: Decay only where d·p ≥ 0 (Chen et al., "Cautious Weight Decay", 2025).

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> sign_descent = optx.Rule(lambda g, slots, step: jnp.sign(g))
        >>> tx = optx.optimizer(sign_descent, 0.5, weight_decay=0.25, decay="decoupled")
        >>> params = jnp.array([2.0, 0.0])
        >>> print(tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)[0])
        [-0.75  0.5 ]
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule is {rule!r}; pass an optx.Rule.")
    if learning_rate is not None:
        learning_rate = checks.scheduled("learning_rate", learning_rate)
    if weight_decay is not None:
        weight_decay = checks.scheduled("weight_decay", weight_decay)
    check_mask(mask, weight_decay, *rule.hyperparameters.values())
    checked_overrides(matrices)
    settings = Settings(
        rule,
        learning_rate,
        None if checks.is_zero(weight_decay) else weight_decay,
        mask,
        checks.choice("decay", decay, get_args(Decay)),
        checks.flag("lazy", lazy),
        checked_dtype("state_dtype", state_dtype, ("float32", "float64", "bfloat16", "int8")),
        checks.flag("shared_count", shared_count),
        None if stacked is None else masks.as_patterns("stacked", stacked) or None,
        matrices,
        checks.flag("cautious", cautious),
        checks.flag("cautious_decay", cautious_decay),
    )
    _check_scope(settings)
    if rule.applies_decay and decay != "coupled":
        raise ValueError(f"decay is {decay!r}, but the rule applies its own; leave decay out.")
    if cautious_decay and (weight_decay is None or decay == "coupled"):
        raise ValueError(
            f"cautious_decay is True, but weight_decay is {weight_decay} and decay is {decay!r}; "
            "it needs a decay that is 'decoupled' or 'unscaled'."
        )

    def init(params: Any) -> RuleState:
        return initial_state(settings, params)

    def update(
        updates: Any, state: RuleState, params: Any = None, **extra: Any
    ) -> tuple[Any, RuleState]:
        return step_tree(settings, updates, state, params, extra)

    return Transformation(init, update)


def _check_scope(settings: Settings) -> None:
    """Refuse the options that the rule's scope would make wrong, or would leave with no effect."""
    scope = settings.rule.scope
    sees_tensors = scope in ("matrix", "tensor")
    if settings.lazy and (settings.cautious or (sees_tensors and not settings.rule.otherwise)):
        reader = "cautious=True" if settings.cautious else f"a rule of scope {scope!r}"
        raise ValueError(
            f"lazy is True, but {reader} looks at more than a sparse gradient's rows; leave lazy "
            "out, or give the tables another optimizer with optx.groups."
        )
    if settings.stacked and not (sees_tensors or settings.cautious):
        raise ValueError(
            f"stacked is {settings.stacked}, but a rule of scope {scope!r} treats stacked layers "
            "as it would separate ones; leave stacked out."
        )
    if settings.matrices and scope != "matrix":
        raise ValueError(f"matrices is given, but the rule's scope is {scope!r}; leave it out.")


@transformation
def scale_by_rule(
    rule: Rule,
    *,
    lazy: bool = False,
    state_dtype: checks.StateDtype = None,
    stacked: masks.Patterns | None = None,
    matrices: Overrides | None = None,
) -> Transformation[RuleState]:
    """Make a piece from a rule: g ↦ d(g), with no rate and no change of sign.

    A None gradient stays None, so that later pieces skip the leaf too. The other arguments
    are as in `optimizer`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = optx.scale_by_rule(optx.Rule(lambda g, slots, step: jnp.sign(g)))
        >>> print(tx.update(jnp.array([3.0, -3.0]), tx.init(jnp.zeros(2)))[0])
        [ 1. -1.]
    """
    return optimizer(
        rule, None, lazy=lazy, state_dtype=state_dtype, stacked=stacked, matrices=matrices
    )
