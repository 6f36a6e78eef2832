"""Write another dialect's section in optx's, to show in the error that refuses it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from optx.config import files, names
from optx.config.files import Document
from optx.config.sections import Entry

CLASS_KEYS = {
    "_target_": "Hydra",
    "_component_": "torchtune",
    "class_path": "Lightning",
    "class_name": "Keras",
    "type": "MMEngine, DeepSpeed or PaddleDetection",
}
_ARGUMENT_HOLDERS = ("init_args", "config", "params", "args")
_BOOKKEEPING = ("name", "module", "registered_name", "_partial_", "_convert_", "_recursive_")
_FAMILIES = ("keras", "paddle", "transformers", "optax", "torch")


class Translation(NamedTuple):
    """An equivalent section, what to know about it, and the outside keys that it accounts for."""

    section: dict[str, Any]
    notes: tuple[str, ...] = ()
    covers: tuple[str, ...] = ()

    def __str__(self) -> str:
        import yaml

        text = yaml.dump(self.section, default_flow_style=True, sort_keys=False, width=math.inf)
        return text.strip()


def class_key(section: Any) -> str | None:
    """The key under which `section` names a class in another dialect's way, if it does."""
    keys = CLASS_KEYS if isinstance(section, Mapping) else ()
    return next((key for key in keys if isinstance(section.get(key), str)), None)


def of_class(entry: Entry, key: str, kind: str, scheduler: Entry | None = None) -> Translation:
    """A section that names its class under `key`, with the `scheduler` that stands beside it."""
    written = entry.value[key]
    usual = "keras" if key == "class_name" else "torch"
    usual = "paddle" if entry.path.startswith("OptimizerBuilder") else usual
    family = next((name for name in _FAMILIES if name in written.lower().split(".")), usual)
    word, section = written.rpartition(".")[2], _arguments(entry.value, key)
    if key == "type" and "params" in entry.value and word.lower() in ("adam", "adamw"):
        # DeepSpeed's Adam decouples its decay unless told not to, and decays by 0 by default.
        word = "AdamW" if section.pop("adam_w_mode", True) else word
        section = {"weight_decay": 0} | section
    name = _preset(word, family, kind)
    if name is None:
        return Translation({}, (f"optx has no {kind} called {family}.{word}; see docs/config.md",))

    found = Translation({"name": name, **section})
    for place, value in section.items():
        if inner := _nested(entry.child(place, value)):
            found.section[place] = inner
    if scheduler is None or not (rate := _nested(scheduler)):
        return found
    base = found.section.pop("lr", None)
    found.section["lr"] = {"name": rate["name"]} | ({"lr": base} if base else {}) | rate
    note = "A schedule counts optimizer steps, so convert any length that was in epochs"
    return Translation(found.section, (note,), (scheduler.path,))


def _nested(entry: Entry) -> dict[str, Any]:
    """The schedule at `entry`, or nothing if it isn't one that optx has."""
    key = class_key(entry.value)
    return {} if key is None else of_class(files.copied(entry), key, "schedule").section


def _arguments(section: dict[str, Any], key: str) -> dict[str, Any]:
    merged = {k: v for k, v in section.items() if k not in (key, *_ARGUMENT_HOLDERS)}
    for holder in _ARGUMENT_HOLDERS:
        if isinstance(section.get(holder), dict):
            merged |= section[holder]
    return _typed({k: v for k, v in merged.items() if k not in _BOOKKEEPING})


def _preset(word: str, family: str, kind: str) -> str | None:
    """The full name of `word` in `family`, or else in the framework that does have it."""
    others = ("paddle",) if kind == "optimizer" else ("transformers", "paddleocr")
    found = (names.find(f"{prefix}.{word}", kind) for prefix in (family, *others))
    target = names.find(word, kind) if kind == "regularizer" else next(filter(None, found), None)
    return target and target.name.removeprefix("paddleocr.")


def _typed(value: Any) -> Any:
    """`value` without nulls, and with numbers and flags for the text that spells them."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items() if item is not None}
    return list(map(_typed, value)) if isinstance(value, list) else Entry("", value).parsed()


def of_torchtitan(document: Document) -> Translation:
    """torchtitan's `optimizer`, `lr_scheduler` and `training`, with its defaults written out."""

    def setting(section: str, key: str, default: Any) -> Any:
        entry = files.copied(Entry(f"{section}.{key}", document.get(section, key)))
        if entry.value is None:
            return default
        return entry.word() if key == "decay_type" else entry.number("[0, inf)")

    given = _typed(document.section.value)
    given.pop("implementation", None)
    steps, warmup = (
        setting("training", "steps", 10000),
        setting("lr_scheduler", "warmup_steps", 200),
    )
    shape = setting("lr_scheduler", "decay_type", "linear")
    decay = round(steps * setting("lr_scheduler", "decay_ratio", 1))
    rate = {
        "name": "transformers.get_wsd_schedule",
        "lr": given.pop("lr", 8e-4),
        "num_warmup_steps": min(warmup, steps),
        "num_decay_steps": max(min(decay, steps - warmup), 0),
        "num_training_steps": steps,
        "decay_type": "1-sqrt" if shape == "sqrt" else shape,
        "min_lr_ratio": setting(
            "lr_scheduler", "min_lr_factor", setting("lr_scheduler", "lr_min", 0)
        ),
    }
    section = {
        "name": f"torch.{given.pop('name')}",
        "betas": [given.pop("beta1", 0.9), given.pop("beta2", 0.95)],
        "weight_decay": 0.1,
        **given,
        "clip_norm_global": setting("training", "max_norm", 1.0),
        "lr": rate,
    }
    note = (
        "The equivalent below has torchtitan's defaults written out; its warm-up starts a step "
        "later than torchtitan's, and from min_lr_ratio"
    )
    return Translation(section, (note,), ("lr_scheduler", "training.max_norm"))


def of_paddleclas(document: Document, step_each_epoch: int | None) -> Translation:
    """PaddleClas's section, whose `Cosine` and `Linear` span only the steps after the warm-up."""
    section = _typed(document.section.value)
    section["name"] = f"paddle.{section['name']}"
    if isinstance(penalty := section.get("regularizer"), dict) and "coeff" in penalty:
        penalty["factor"] = penalty.pop("coeff")
    rate = section.get("lr")
    if not isinstance(rate, dict) or rate.get("name") not in ("Cosine", "Linear"):
        return Translation(section, ("Give the run's length as Global.epoch_num",))

    def in_steps(entry: Entry) -> int | str:
        if entry.value is None:
            return "epochs * step_each_epoch"
        epochs = entry.number("[0, inf)")
        return round(epochs * step_each_epoch) if step_each_epoch else f"{epochs} * step_each_epoch"

    warmup = in_steps(Entry("lr.warmup_epoch", rate.pop("warmup_epoch", 0)))
    total = in_steps(files.copied(Entry("Global.epochs", document.get("Global", "epochs"))))
    name, peak = rate.pop("name"), rate.pop("learning_rate", None)
    if name == "Cosine":
        curve = {
            "name": "optax.warmup_cosine_decay_schedule",
            "init_value": rate.pop("warmup_start_lr", 0),
            "peak_value": peak,
            "warmup_steps": warmup,
            "decay_steps": total,
            "end_value": rate.pop("eta_min", 0),
        }
    else:
        curve = {
            "name": "transformers.get_polynomial_decay_schedule_with_warmup",
            "lr": peak,
            "num_warmup_steps": warmup,
            "num_training_steps": total,
            "lr_end": rate.pop("end_lr", 0),
        }
    section["lr"] = curve | {key: value for key, value in rate.items() if value}
    return Translation(section, (f"Its {name} spans only the steps after the warm-up",))
