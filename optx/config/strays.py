"""Refuse a setting that is meant for the optimizer, but stands outside its section."""

import re
from collections.abc import Collection, Iterator, Mapping

from optx.config import names
from optx.config.documents import NULLS, Document
from optx.config.sections import ConfigError, Data, Entry

_STEERS_TRAINING = re.compile(
    r"lr|learning_?rate|(lr_?|param_)?scheduler?s?(_type)?|lr_config|(\w*_)?warmup_\w+"
    r"|weight_decay|\w*(grad\w*_clip|clip_grad|clip_norm)\w*|max_(grad_)?norm|\w*accumul\w*"
    r"|update_freq|ema|paramwise_cfg|regularizer",
    re.I,
)


def check(document: Document, section_keys: Collection[str]) -> None:
    """Raise if `document` has such settings. `section_keys` are those that any optimizer takes."""
    section = document.section
    if not (section.path and isinstance(section.value, dict)):
        return
    target = names.find(str(section.value.get("name")), "optimizer")
    misplaced = {*section_keys, *(target.keys if target else ()), "use_ema"}
    inside = list(_settings(section.value))
    found = [
        entry.path
        for key, entry in _candidates(document, misplaced)
        if not (_is_off(key, entry) or _is_among(key, entry, inside))
    ]
    if found:
        raise ConfigError(
            f"Only {section.path} is read, so {', '.join(found[:10])} would have no effect. Move "
            f"that into {section.path}: a schedule or a warm-up under lr, a clip as "
            "clip_norm_global, and accumulation as accumulate. If your own code reads it, pass "
            f"{section.path} alone."
        )


def _candidates(document: Document, misplaced: set[str]) -> Iterator[tuple[str, Entry]]:
    """The keys beside the section, and one level further in, that look like the optimizer's."""
    is_paddleocr = document.get("Global", "epoch_num") is not None
    for key, value in document.whole.value.items():
        entry = document.whole.child(key, value)
        if entry.path == document.section.path:
            continue
        if key in misplaced or _STEERS_TRAINING.fullmatch(str(key)[:100]):
            yield key, entry
        # In a PaddleOCR file the other sections describe the model and the data.
        elif isinstance(value, Mapping) and (not is_paddleocr or str(key).lower() == "global"):
            for inner, item in value.items():
                if _STEERS_TRAINING.fullmatch(str(inner)[:100]):
                    yield inner, entry.child(inner, item)


def _is_off(key: str, entry: Entry) -> bool:
    value = entry.parsed()
    if isinstance(value, str):
        return value.strip().lower() in NULLS
    if re.search("accumul|update_freq", key):
        return value in (None, 0, 1)
    # A decay of 0 would still switch off the optimizer's default.
    return value is None or (isinstance(value, int | float) and not value and "decay" not in key)


def _settings(data: Data) -> Iterator[tuple[str, Data]]:
    if isinstance(data, dict):
        for key, value in data.items():
            yield key, Entry("", value).parsed()
            yield from _settings(value)


def _is_among(key: str, entry: Entry, settings: list[tuple[str, Data]]) -> bool:
    """Whether the section says the same, as it does when it takes the value by a YAML alias."""
    spellings = names.RATE_KEYS if key in names.RATE_KEYS else (key,)
    return any((spelling, entry.parsed()) in settings for spelling in spellings)
