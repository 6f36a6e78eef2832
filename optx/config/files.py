"""Read a file or a mapping into plain data, within limits, and find the optimizer's section."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optx.config.sections import ConfigError, Entry

Config: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000

_TOO_DEEP = f"nesting goes past the limit of {MAX_DEPTH} levels; flatten it"
_TOO_MANY = f"with aliases expanded, the config passes the limit of {MAX_VALUES:,} values"
EMA_KEYS = ("ema_decay", "ema_decay_type", "ema_gamma")
_GLOBAL_KEYS = ("epoch_num", "use_ema", *EMA_KEYS)
NULLS = ("", "~", "null", "none")
_DATA_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
# tomllib takes quadratic time on a long dotted key.
_DEEP_TOML_KEY = re.compile(rf"""(\.[ \t]*([\w-]++|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


class _Unusable(NamedTuple):
    """Stands for a faulty value. Other sections of a training config may hold anything."""

    problem: str


class Document(NamedTuple):
    """A config as it was given, and a checked copy of its optimizer section."""

    whole: Entry
    section: Entry

    def get(self, name: str, key: str | None = None) -> Any:
        """The unchecked section `name`, in any letter case, or its `key`. None if it is absent."""
        found = _find(self.whole.value, name) if self.section.path else None
        if found is None or key is None:
            return found and found.value
        return found.value.get(key) if isinstance(found.value, Mapping) else None

    def setting(self, key: str) -> Entry | None:
        """A key of the `Global` section, if it is given. The others are none of our business."""
        settings = _find(self.whole.value, "Global")
        if settings is None:
            return None
        if isinstance(settings.value, Mapping):
            settings = Entry(settings.path, {key: settings.value.get(key)})
        settings = copied(settings)
        return None if settings.value is None else settings.section().take(key)

    def essentials(self) -> Any:
        """The parts that describe the optimizer, as a config of plain data."""
        if not self.section.path:
            return self.section.value
        given = {key: self.get("Global", key) for key in _GLOBAL_KEYS}
        settings = {key: x for key, x in given.items() if isinstance(x, str | int | float)}
        return {self.section.path: self.section.value} | ({"Global": settings} if settings else {})


def read(config: Config) -> Document:
    """Load `config` if it is a path, and find its optimizer section."""
    document = _load(Path(config)) if isinstance(config, str | os.PathLike) else config
    whole = Entry("", document)
    if not isinstance(document, Mapping):
        raise whole.refusal(
            "give a mapping with the keys name and lr, or a YAML, JSON or TOML file that holds one"
        )
    section = _find(document, "Optimizer")
    if section is None and _find(document, "Global"):
        raise ConfigError("The config has a Global section but no Optimizer section; add one.")
    if not (section or document.keys() & {"name", "groups"}):
        for key, value in document.items():  # MMEngine, for one, nests it.
            if isinstance(value, Mapping) and "optimizer" in value:
                section = whole.child(key).child("optimizer", value["optimizer"])
    return Document(whole, copied(section or whole))


def _find(document: Mapping[Any, Any], name: str) -> Entry | None:
    found = [Entry(k, v) for k, v in document.items() if str(k).lower() == name.lower()]
    if len(found) > 1:
        raise ConfigError(f"{found[0].path} is repeated as {found[1].path}; keep one.")
    return found[0] if found else None


def copied(root: Entry) -> Entry:
    """`root` as dicts, lists, strings, numbers and None."""
    budget = iter(range(MAX_VALUES))

    def copy(entry: Entry, depth: int) -> Any:
        value = entry.value
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise ConfigError(
                f"{entry.path[:60]}: {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}."
            )
        if isinstance(value, _Unusable):
            raise ConfigError(f"{entry.path} {value.problem}.")
        if isinstance(value, np.generic | np.ndarray | jnp.ndarray):
            value = value.tolist()
        if isinstance(value, str):
            if "\N{REPLACEMENT CHARACTER}" in value:
                raise entry.refusal("save the file as UTF-8")
            return None if value.strip().lower() in NULLS else value
        if isinstance(value, Mapping):
            return {k: copy(entry.child(k, v), depth + 1) for k, v in value.items()}
        if isinstance(value, Sequence):
            return [copy(entry.child(i, v), depth + 1) for i, v in enumerate(value)]
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, np.dtype) or isinstance(getattr(value, "dtype", None), np.dtype):
            return jnp.dtype(value).name
        raise entry.refusal("a config holds only numbers, text, true, false, lists and sections")

    return Entry(root.path, copy(root, 0))


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    parse = {".json": _parse_json, ".toml": _parse_toml}.get(path.suffix.lower(), _parse_yaml)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError("the file is larger than the limit of 1 MiB; pass the section alone")
        document = parse(_decoded(data))
    except RecursionError:
        raise ConfigError(f"{path}: {_TOO_DEEP}.") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}.") from None
    if isinstance(document, _Unusable):
        raise ConfigError(f"{path} {document.problem}.")
    if not document:
        raise ConfigError(f"{path} is empty; give it at least the keys name and lr.")
    return document


def _decoded(data: bytes) -> str:
    encoding = "utf-8"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    # Text in a legacy encoding does no harm in comments and other sections.
    text = data.decode(encoding, "replace").lstrip("\N{BYTE ORDER MARK}")
    return re.sub(r"\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        found[key] = _Unusable("is repeated; keep one") if key in found else value
    return found


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_mapping) if text.strip() else None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise ValueError(
            f"line {error.lineno}: {error.msg}, near {near!r}; JSON allows no comments or "
            "trailing commas"
        ) from None


def _parse_toml(text: str) -> Any:
    if _DEEP_TOML_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        source = text.split("\n")[int(line[1]) - 1] if line else text.rstrip().rpartition("\n")[2]
        repeated = "a key is repeated: " if re.search("overwrite|twice|Dupl", str(error)) else ""
        raise ValueError(f"{repeated}{error}, in {source.strip()[:80]!r}") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    # YAML allows tabs anywhere but in an indent, and PyYAML only inside quotes.
    text = "\n".join(map(_without_tabs, text.split("\n")))
    try:
        documents = _YamlReader(yaml.parse(text, yaml.SafeLoader)).documents()
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; quote a pattern that starts with *" if "alias" in (error.context or "") else ""
        hint = "; indent with spaces" if "'\\t'" in (error.problem or "") else hint
        raise ValueError(f"{where}{error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    if len(documents) > 1:
        raise ValueError(f"the file holds {len(documents)} YAML documents; keep one")
    return documents[0] if documents else None


def _without_tabs(line: str) -> str:
    content = line.lstrip(" \t")
    indent = 0 if content[:1] in ("", "#") else len(line) - len(content)
    return line[:indent] + line[indent:].replace("\t", " ")


class _YamlReader:
    """Data from YAML's events. No tag constructs anything, and each scalar stays text."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each with its expanded size.
        self._size = 0

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if _kind(event) == "DocumentStart")
        return [value for _ in starts if (value := self._value(next(self._events), 0))]

    def _value(self, event: Any, depth: int) -> Any:
        where, before = f"line {event.start_mark.line + 1}", self._size
        value: Any
        if _kind(event) != "Alias":
            value, size = getattr(event, "value", None), 1
        elif event.anchor in self._anchors:
            value, size = self._anchors[event.anchor]
        else:
            raise ValueError(f"{where}: the alias *{event.anchor} has no finished anchor above it")
        self._size += size
        if depth > MAX_DEPTH or self._size > MAX_VALUES:
            raise ValueError(f"{where}: {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}")
        if _kind(event) == "Alias":
            return value
        if _kind(event) != "Scalar":
            value = []
            while not _kind(inner := next(self._events)).endswith("End"):
                value.append(self._value(inner, depth + 1))
        if _kind(event) == "MappingStart":
            value = _merged(value[::2], value[1::2], where)
        if event.tag and event.tag.removeprefix("tag:yaml.org,2002:") not in _DATA_TAGS:
            value = _Unusable(
                f"has the tag {event.tag!r}, but a config is plain data; remove it, or quote a "
                "pattern that starts with !"
            )
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value


def _kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")


def _merged(keys: list[Any], values: list[Any], where: str) -> dict[str, Any]:
    """A YAML mapping. Its own keys override those that `<<` brings in."""
    if not all(isinstance(key, str) for key in keys):
        raise ValueError(f"{where}: a key is a list or a mapping; quote it to make it text")
    own = _mapping(zip(keys, values, strict=True))
    bases = own.pop("<<", [])
    inherited: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise ValueError(f"{where}: << takes one mapping, or one list of them")
        inherited |= {key: value for key, value in base.items() if key not in inherited}
    return inherited | own
