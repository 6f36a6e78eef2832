"""One optimizer's section: its clip, its penalty, and the optimizer itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

from optx import pieces, wrappers
from optx.base.values import Transformation
from optx.compat.arguments import in_order
from optx.config import calls, names, paddleocr_optimizers
from optx.config.calls import Call
from optx.config.names import Target
from optx.config.rate_arguments import check_takes_schedule, rate_arguments
from optx.config.sections import Entry, Run, Section
from optx.pieces.scaling import record_rate

DECAY_KEYS = ("weight_decay", "regularizer")
CLIP_KEYS = ("clip_norm", "clip_norm_global")
EXEMPTION_KEYS = ("no_weight_decay_name", "one_dim_param_no_weight_decay")
_GRADIENT_STAGES = ("maximize", "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor")


class Chain(NamedTuple):
    """A transformation, its calls in the order that a gradient meets them, and its rate."""

    tx: Transformation
    calls: list[Call]
    rate: Call

    def after(self, piece: Call | None) -> "Chain":
        """This chain with `piece` in front."""
        if piece is None:
            return self
        return Chain(in_order(piece.result, self.tx), [piece, *self.calls], self.rate)

    def inside(self, wrapper: Any, entry: Entry | None, run: Run) -> "Chain":
        """This chain in `wrapper`, if `take_wrapper` found an entry for it."""
        if entry is None:
            return self
        target = _own(wrapper)
        if isinstance(entry.value, Call):  # The argument comes ready from elsewhere in the file.
            section, given = Section(entry, {}), {_main_argument(target): entry.value}
        elif isinstance(entry.value, dict) and "name" not in entry.value:
            section, given = entry.section(), {}
        else:
            section, given = (
                Section(entry, {key: entry} if (key := _main_argument(target)) else {}),
                {},
            )
        made = calls.call(target, section, run, {"tx": self.tx, **given})
        return Chain(made.result, [made, *self.calls], self.rate)

    def scaled_by_path(self, factors: Entry, run: Run) -> "Chain":
        """This chain with `scale_by_path` after it."""
        made = calls.call(_own(pieces.scale_by_path), Section(factors, {"factors": factors}), run)
        return Chain(in_order(self.tx, made.result), [*self.calls, made], self.rate)


def _own(function: Callable[..., Any]) -> Target:
    return Target(f"optx.{function.__name__}", function)


def _main_argument(wrapper: Target) -> str:
    """The argument that a wrapper needs beside `tx`, such as `every`, or "" if it needs none."""
    required = (key for key, x in wrapper.parameters.items() if x.default is x.empty)
    return next((key for key in required if key != "tx"), "")


def take_wrapper(section: Section, wrapper: Callable[..., Any]) -> Entry | None:
    """A wrapper's entry, unless it is false. It is a section, the main argument, or true."""
    entry, has_argument = section.take(wrapper.__name__), _main_argument(_own(wrapper))
    if entry is None or (isinstance(entry.value, dict) and "name" not in entry.value):
        return entry
    if has_argument:
        return None if entry.parsed() is False else entry
    return entry if entry.flag() else None


def clip(section: Section, run: Run) -> Call | None:
    """The section's clip, if it has one."""
    each, together = (section.take(key) for key in CLIP_KEYS)
    if each and together:
        run.ignore(together, "clip_norm is given too, and wins")
    entry = each or together
    if entry is None:
        return None
    function = pieces.clip_by_norm if each else pieces.clip_by_global_norm
    arguments: dict[str, Any] = {"max_norm": entry.number("(0, inf]")}
    if each and (stacked := section.entries.get("stacked")):
        arguments["stacked"] = stacked.texts()
        section.shared.add("stacked")
    return Call(f"optx.{function.__name__}", entry.path, arguments, function(**arguments))


def optimizer(section: Section, run: Run, other_keys: tuple[str, ...]) -> Chain:
    """clip → penalty → pack(optimizer). `other_keys` are the rest of what the section may hold."""
    name = section.take("name")
    if name is None:
        old = " (PaddleOCR 1.x configs aren't read)" if "function" in section.entries else ""
        raise section.missing("name", f"give an optimizer, such as Adam, AdamW or Momentum{old}")
    target = names.resolve(name, "optimizer")
    if target.family == "paddleocr":
        _paddleocr_specials(target, section)
    if target.family in ("paddleocr", "paddle") and (entry := section.take("grad_clip")):
        raise entry.refusal("use clip_norm for each tensor, or clip_norm_global for all together")
    front, packing = clip(section, run), take_wrapper(section, wrappers.pack)
    rate, given = rate_arguments(target, section, run)
    penalty, decay = _decay(target, section, run)
    keys = ("lr", *DECAY_KEYS, *CLIP_KEYS, "pack", *other_keys)
    if _takes_exemptions(target):
        keys += EXEMPTION_KEYS
    if "stacked" in section.shared and _stacks_only_if_cautious(target, section):
        given["stacked"] = None  # It is the clip's.
    made = calls.call(target, section, run, given | decay, keys)
    if penalty:
        _check_penalty_can_go_first(made, penalty)
    if packing:
        _check_packable(made, packing)
    # Optax keeps no rate for `metrics`. Several of its contributed optimizers find their own.
    is_stock = target.name.rpartition(".")[0] == "optax"
    tx = in_order(made.result, record_rate(rate.result) if is_stock else None)
    chain = Chain(tx, [made], rate).inside(wrappers.pack, packing, run)
    return chain.after(penalty).after(front)


def _stacks_only_if_cautious(target: Target, section: Section) -> bool:
    """Whether `target` is elementwise as configured, though `cautious` would make it use layers."""
    cautious, keys = section.entries.get("cautious"), target.parameters
    return "cautious" in keys and "matrices" not in keys and not (cautious and cautious.flag())


def _paddleocr_specials(target: Target, section: Section) -> None:
    """The keys that PaddleOCR neither ignores nor reads as arguments."""
    if target.name.endswith(("Adam", "AdamW")) and (entry := section.take("lazy_mode", "lazy")):
        section.entries["lazy"] = entry
    step, grouped = section.entries.get("training_step"), section.entries.get("group_lr")
    if (
        target.name.endswith("Adam")
        and grouped
        and step
        and step.value == "LF_2"
        and grouped.flag()
    ):
        raise step.refusal(
            "with group_lr, PaddleOCR then picks out layers of its VisionLAN model and multiplies "
            "two rates by mistake. Remove group_lr and give those layers their rate under groups"
        )


def _decay(target: Target, section: Section, run: Run) -> tuple[Call | None, dict[str, Any]]:
    """The decay as arguments of the optimizer, or as a piece where the optimizer has none."""
    parameters, is_regularizer = target.parameters, "regularizer" in section.entries
    entry = section.take(*DECAY_KEYS)
    order, strength = 2, None
    if entry and is_regularizer:
        order, strength = _regularizer(entry, run)
    elif entry:
        strength = calls.schedule(entry, run)
    if entry and order == 1 and target.function is paddleocr_optimizers.AdamW:
        raise entry.refusal("AdamW takes only L2 and CosineL2, as its decoupled decay; use Adam")

    if entry and (order == 1 or "weight_decay" not in parameters):
        function = pieces.add_l1_decay if order == 1 else pieces.add_decayed_weights
        lazy = section.entries.get("lazy")
        given = {
            "weight_decay": strength,
            "mask": _mask(target, section),
            "lazy": bool(lazy and lazy.flag()),
        }
        return calls.call(_own(function), Section(entry, {}), run, given), {}

    if entry and callable(calls.unwrapped(strength)):
        check_takes_schedule(target, "weight_decay", entry)
    given = {"weight_decay": strength} if entry else {}
    key = next((key for key in ("mask", "weight_decay_mask") if key in parameters), None)
    if key and (mask := _mask(target, section)):
        given[key] = mask
    elif "weight_decay" not in parameters and _mask(target, section):
        raise section.missing("weight_decay", "a mask or an exemption needs a decay to act on")
    elif not key and target.family != "paddleocr":
        for masking in filter(None, map(section.take, ("mask", *EXEMPTION_KEYS))):
            raise masking.refusal(
                f"{target.name} decays every leaf. Put the exempt ones in a group, as in "
                "groups: {'*/bias': {weight_decay: 0}}"
            )
    return None, given


def _regularizer(entry: Entry, run: Run) -> tuple[int, Call]:
    section = entry.section()
    name = section.take("name")
    if name is None:
        raise section.missing("name", "choose from L1, L2, CosineL2")
    made = calls.call(names.resolve(name, "regularizer"), section, run)
    return made.result.order, Call(made.name, made.path, made.arguments, made.result.strength)


def _takes_exemptions(target: Target) -> bool:
    if target.family == "paddleocr":
        return target.function is paddleocr_optimizers.AdamW
    keys = target.parameters.keys()
    return "weight_decay" not in keys or bool(keys & {"mask", "weight_decay_mask"})


def _mask(target: Target, section: Section) -> Call | None:
    """The leaves to decay, from `mask` or from PaddleOCR's two exemptions."""
    patterns = section.take("mask")
    words, vectors = map(section.take, EXEMPTION_KEYS) if _takes_exemptions(target) else [None] * 2
    exempt = " ".join(words.texts()).split() if words else []
    no_vectors = bool(vectors and vectors.flag())
    if not (exempt or no_vectors):
        return calls.mask(patterns) if patterns else None
    if patterns:
        raise patterns.refusal(f"{' or '.join(EXEMPTION_KEYS)} is given too; keep one or the other")
    arguments = dict(zip(EXEMPTION_KEYS, (exempt, no_vectors), strict=True))
    return Call("all_but", "", arguments, paddleocr_optimizers.all_but(exempt, no_vectors))


def _check_penalty_can_go_first(made: Call, penalty: Call) -> None:
    for key in filter(made.arguments.get, _GRADIENT_STAGES):
        entry = Entry(made.path, None).child(key, made.arguments[key])
        raise entry.refusal(
            f"{made.name} would apply that to the penalty in {penalty.path} as well. Remove one "
            "of the two; clip_norm and clip_norm_global act before a penalty"
        )


def _check_packable(made: Call, packing: Entry) -> None:
    """Say now, and in the config's terms, what `pack` would say at `init`."""
    if made.arguments.get("state_dtype") == "int8":
        raise packing.refusal("8-bit blocks would span leaves; use bfloat16 state, or remove pack")
    if any(key.endswith("mask") and value for key, value in made.arguments.items()):
        raise packing.refusal(
            "packed leaves can't be told apart, and the decay has a mask or exempts some. "
            "Put the exempt leaves in a group with weight_decay: 0, or remove pack"
        )
