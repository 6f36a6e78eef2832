"""An optimizer's learning rate, and the other arguments that follow from its schedule."""

from typing import Any

from optx.compat.torch.scheduler import cycled
from optx.compat.transformers.optimizers import relative_rate
from optx.config import calls
from optx.config.calls import Call
from optx.config.names import Target
from optx.config.paddleocr_schedules import Curve
from optx.config.sections import Entry, Run, Section

RATE_KEYS = ("lr", "learning_rate")
_MOMENTUM_KEYS = ("momentum", "betas", "b1", "beta1", "beta_1", "beta")


def rate_arguments(target: Target, section: Section, run: Run) -> tuple[Call, dict[str, Any]]:
    """The rate, and every argument of `target` that it decides."""
    key, parameter = next(iter(target.parameters.items()))
    entry = section.take(*dict.fromkeys([*RATE_KEYS, key]))
    if entry is None and target.name == "transformers.Adafactor":
        warms = section.entries.get("warmup_init")
        own = relative_rate(bool(warms and warms.flag()))
        return Call("relative_step", section.source.child("lr").path, {}, own), {}
    if entry is None:
        if not isinstance(parameter.default, int | float):
            raise section.missing(
                "lr", "give a number, or a section such as {learning_rate: 0.001}"
            )
        entry = section.source.child("lr", parameter.default)
    rate = calls.schedule(entry, run)
    if callable(rate.result):
        check_takes_schedule(target, key, entry)
    given: dict[str, Any] = {key: rate}
    if isinstance(rate.result, Curve) and rate.result.warmup:  # AdaBound's base rate can't be 0.
        if target.family == "adabound":
            raise entry.refusal(f"{target.name} can't warm up from 0, but name: AdaBound can")
        if "base_learning_rate" not in section.entries:
            given["base_learning_rate"] = rate.result.peak
    if (momentum := cycled(rate.result, None)) is not None:
        cycle = Call(f"{rate.name}.momentum", rate.path, {}, momentum)
        given |= _cycled_momentum(target, section, run, entry, cycle)
    return rate, given


def check_takes_schedule(target: Target, key: str, entry: Entry) -> None:
    """Refuse a schedule where `target` takes only a number."""
    if not calls.takes_schedule(target.parameters[key]):
        raise entry.refusal(f"{target.name} takes no schedule for {key}; give a constant")


def _cycled_momentum(
    target: Target, section: Section, run: Run, entry: Entry, cycle: Call
) -> dict[str, Any]:
    """As in torch, the cycle replaces whatever momentum the optimizer was given."""
    key = next((key for key in _MOMENTUM_KEYS if key in target.parameters), None)
    if key is None or not calls.takes_schedule(target.parameters[key]):
        raise entry.refusal(
            f"that also cycles momentum, which {target.name} can't; add cycle_momentum: false"
        )
    parameter, own = target.parameters[key], section.take(key)
    if key != "betas":
        return {key: cycle}
    betas = parameter.default if own is None else calls.argument(own, parameter, run, None)
    return {key: [cycle, *betas[1:]]}
