"""Recognize another tool's config, so that it is never read as PaddleOCR's."""

import re
from collections.abc import Iterator, Mapping

from optx.config import translations
from optx.config.files import NULLS, Document
from optx.config.sections import ConfigError, Entry
from optx.config.translations import CLASS_KEYS, Translation

_SCHEDULER = re.compile(r"(lr_?|param_)?scheduler?s?|lr_config|learningrate", re.I)
_TRAINING_SETTING = re.compile(
    r"(lr_?|param_)?scheduler?s?(_type)?|lr_config|learningrate|(\w*_)?warmup_\w+|weight_decay"
    r"|\w*(grad\w*_clip|clip_grad)\w*|max_(grad_)?norm|\w*accumul\w*|update_freq|ema"
    r"|paramwise_cfg|regularizer",
    re.I,
)
_PADDLECLAS_KEYS = (("lr", "warmup_start_lr"), ("lr", "by_epoch"), ("regularizer", "coeff"))
_TORCHTITAN_KEYS = {"warmup_steps", "decay_ratio", "decay_type", "lr_min", "min_lr_factor"}
_PATTERN_SECTIONS = ("groups", "scale_by_path", "matrices")


def check(document: Document, step_each_epoch: int | None) -> list[str]:
    """Refuse a known dialect. Return warnings about settings outside the optimizer's section."""
    whole, section = document.whole, document.section
    strays = list(_strays(whole, document)) if section.path else []
    if key := translations.class_key(section.value):
        scheduler = next((x for x in strays if _SCHEDULER.fullmatch(x.path.split(".")[-1])), None)
        found = translations.of_class(section, key, "optimizer", scheduler)
        raise _class_refusal(section, key, found, strays)
    if "." in section.path:
        raise section.refusal("move this section to the top of the file, under Optimizer")
    _check_inner_sections(section)

    name = section.value.get("name") if isinstance(section.value, dict) else None
    is_plain_name = isinstance(name, str) and "." not in name  # Only optx's dialect has families.
    if is_plain_name and (sign := _torchtitan_sign(document)):
        raise _refusal("torchtitan", sign, translations.of_torchtitan(document), strays)
    if is_plain_name and (sign := _paddleclas_sign(document)):
        found = translations.of_paddleclas(document, step_each_epoch)
        raise _refusal("PaddleClas", f"{sign}, and no Global.epoch_num", found, strays)
    if is_plain_name and document.get("LRScheduler", "name") and document.get("Global"):
        raise ConfigError(
            "This is an OpenOCR or PytorchOCR config (it has LRScheduler), not a PaddleOCR one, "
            f"and its optimizer is PyTorch's. Write name: torch.{name}, and move LRScheduler under "
            "lr as a torch schedule that counts in steps, such as {name: torch.OneCycleLR, ...}."
        )
    return [_stray_warning(strays, section, name if is_plain_name else None)] if strays else []


def _check_inner_sections(entry: Entry, holds_patterns: bool = False) -> None:
    """Refuse a class key in a schedule, a regularizer or a group."""
    if not isinstance(entry.value, dict | list):
        return
    pairs = entry.value.items() if isinstance(entry.value, dict) else enumerate(entry.value)
    for name, value in pairs:
        child, has_patterns = entry.child(name, value), name in _PATTERN_SECTIONS
        if not has_patterns and (key := translations.class_key(value)):
            kind = "regularizer" if name == "regularizer" else "schedule"
            found = translations.of_class(child, key, "optimizer" if holds_patterns else kind)
            raise _class_refusal(child, key, found, [])
        _check_inner_sections(child, has_patterns)


def _torchtitan_sign(document: Document) -> str | None:
    if document.get("Global") or isinstance(document.section.value.get("lr"), dict):
        return None
    scheduler = document.get("lr_scheduler")
    if isinstance(scheduler, Mapping) and scheduler and scheduler.keys() <= _TORCHTITAN_KEYS:
        return f"lr_scheduler.{next(iter(scheduler))}"
    return None if document.get("training", "max_norm") is None else "training.max_norm"


def _paddleclas_sign(document: Document) -> str | None:
    if document.get("Global", "epoch_num") is not None:
        return None
    if document.get("Global", "epochs") is not None:
        return "Global.epochs"
    for outer, inner in _PADDLECLAS_KEYS:
        value = document.section.value.get(outer)
        if isinstance(value, dict) and inner in value:
            return f"{outer}.{inner}"
    return None


def _strays(entry: Entry, document: Document, depth: int = 0) -> Iterator[Entry]:
    """The settings outside the optimizer's section that look as if they steer training."""
    is_paddleocr = document.get("Global", "epoch_num") is not None
    for key, value in entry.value.items():
        child = entry.child(key, value)
        if child.path == document.section.path or _is_off(child):
            continue
        if _TRAINING_SETTING.fullmatch(str(key)[:100]):
            yield child
        # In a PaddleOCR file the other sections describe the model and the data.
        elif isinstance(value, Mapping) and not depth and (not is_paddleocr or key == "Global"):
            yield from _strays(child, document, depth + 1)


def _is_off(entry: Entry) -> bool:
    value = entry.parsed()
    if isinstance(value, str):
        return value.strip().lower() in NULLS
    neutral = 1 if re.search("accumul|update_freq", entry.path) else 0
    return value is None or (isinstance(value, int | float) and value in (0, neutral))


def _class_refusal(entry: Entry, key: str, found: Translation, strays: list[Entry]) -> ConfigError:
    return entry.child(key, entry.value[key]).refusal(
        f"{key} is how {CLASS_KEYS[key]} names a class, but optx reads name. "
        + _advice(entry, found, strays)
    )


def _refusal(dialect: str, sign: str, found: Translation, strays: list[Entry]) -> ConfigError:
    return ConfigError(
        f"This is a {dialect} config (it has {sign}), and read as PaddleOCR's it would train "
        f"differently. {_advice(None, found, strays)}."
    )


def _advice(entry: Entry | None, found: Translation, strays: list[Entry]) -> str:
    left = [x.path for x in strays if x.path not in found.covers]
    notes = [*found.notes, f"Carry over {', '.join(left)} by hand"] if left else found.notes
    place = entry.path if entry and entry.path else "the optimizer's section"
    return ". ".join([*notes, f"Write {place} as {found}"] if found.section else notes)


def _stray_warning(strays: list[Entry], section: Entry, plain_name: str | None) -> str:
    family = (
        f" This looks like another tool's file, but name: {plain_name} is read as PaddleOCR's or "
        "optx's optimizer; for another framework's, put torch. or keras. before it."
    )
    return (
        f"Only {section.path} is read, so there is no effect from "
        f"{', '.join(x.path for x in strays[:10])}. In {section.path}, write a schedule or a "
        "warm-up under lr, a clip as clip_norm_global and accumulation as accumulate."
        + (family if plain_name else "")
    )
