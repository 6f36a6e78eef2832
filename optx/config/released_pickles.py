"""Load the pickles that name `optx.config.building`.

They hold their configs, with any keys that their release passed over and that are now refused.
"""

import itertools

from optx.base.checks import Schedule
from optx.base.values import Transformation
from optx.config import build, decay, names, optimizers
from optx.config.sections import Data, Entry


def optimizer_of(config: Data, epochs: int | None, step_each_epoch: int | None) -> Transformation:
    """The transformation that was pickled."""
    return build.optimizer_of(_whole(config), epochs, step_each_epoch)


def rate_of(config: Data, epochs: int | None, step_each_epoch: int | None) -> Schedule:
    """The learning rate that was pickled."""
    return build.rate_of(_whole(config), epochs, step_each_epoch)


def _whole(config: Data) -> Data:
    key = next((key for key in config if str(key).lower() == "optimizer"), None)
    if key is None:
        return _optimizer(config, None)
    return {
        "Global": {"use_ema": False} | config.get("Global", {}),
        key: _optimizer(config[key], None),
    }


def _optimizer(section: Data, inherited_name: str | None) -> Data:
    if not isinstance(section, dict):
        return "frozen"
    kept = {k: _value(k, x) for k, x in section.items() if x is not None and k != "groups"}
    if inherited_name and section.keys() & decay.KEYS and not kept.keys() & decay.KEYS:
        kept["weight_decay"] = 0
    if "clip_norm" in kept:
        kept.pop("clip_norm_global", None)
    name = kept.get("name", inherited_name)
    if listed := section.get("groups"):
        kept["groups"] = {key: _optimizer(group, name or "-") for key, group in listed.items()}
    target = names.find(str(name).strip(), "optimizer")
    if target is None or target.family != "paddleocr":
        return kept
    known = {"name", *target.keys, *optimizers.KEYS, *build.TOP_KEYS}
    known |= {"lazy_mode"} if "Adam" in target.name else set()
    known |= {"stacked"} if "clip_norm" in kept else set()
    known -= set() if target.name == "paddleocr.AdamW" else set(decay.EXEMPTION_KEYS)
    return {key: x for key, x in kept.items() if key in known}


def _value(key: Data, value: Data) -> Data:
    if isinstance(value, list):
        return [_value(key, item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {k: _value(k, x) for k, x in value.items() if x is not None}
    name = kept.get("name", "Const" if "learning_rate" in kept else "")
    target = names.find(str(name).strip(), "schedule")
    if target is None or target.family != "paddleocr":
        return kept
    if target.name == "paddleocr.Piecewise":
        marks = [entry.number() for entry in Entry("", kept["decay_epochs"]).items()]
        kept["decay_epochs"] = list(itertools.accumulate(marks, max))
        kept["values"] = [*kept["values"][: len(marks)], kept["values"][-1]]
    return {key: x for key, x in kept.items() if key in ("name", *target.keys)}
