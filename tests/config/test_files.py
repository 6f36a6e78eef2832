"""Files as people save them, and files that must be refused."""

import json

import pytest

import optx
from optx.config import ConfigError

SECTION = {"name": "Adam", "beta1": 0.8, "lr": {"name": "Cosine", "learning_rate": 0.0001}}
WHOLE = {"Global": {"epoch_num": 4}, "Optimizer": SECTION}
YAML = """\
Global:
  epoch_num: 4
Optimizer:
  name: Adam
  beta1: 0.8
  lr:
    name: Cosine
    learning_rate: 1e-4
"""
TOML = """\
Global.epoch_num = 4
[Optimizer]
name = "Adam"
beta1 = 0.8
lr = { name = "Cosine", learning_rate = 1e-4 }
"""
ANCHORS = """\
Global: {epoch_num: &epochs 4, rate: &rate 1.0E-04}
base: &base {name: Adam, beta1: 0.5}
Optimizer: {<<: *base, beta1: 0.8, lr: {name: Cosine, learning_rate: *rate}}
"""
MULTISTEP = "{name: SGD, lr: {name: torch.MultiStepLR, lr: 1, milestones: %s}}"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))

SAME = {
    "clean.yml": YAML,
    "clean.toml": TOML,
    "clean.json": json.dumps(WHOLE),
    "no-suffix": json.dumps(WHOLE),
    "bom.JSON": "\ufeff" + json.dumps(WHOLE),
    "windows.toml": "\ufeff" + TOML.replace("\n", "\r\n"),
    "windows.yaml": "\ufeff" + YAML.replace("\n", "\r\n"),
    "utf16.yml": YAML.encode("utf-16"),
    "utf16.json": json.dumps(WHOLE).encode("utf-16"),
    "accents.yml": "# 学习率, réglé\n" + YAML + "Train: {données: café}\n",
    "leading-zero.yml": YAML.replace(": 4", ": 04").replace("1e-4", "1e-04"),
    "tuples.yml": YAML + "Train: {shape: !!python/tuple [3, 32], a: &x 1, b: &x 2}\n",
    "lower.yml": YAML.lower(),
    "quoted.yml": YAML.replace("0.8", "'0.8'").replace(": 4", ': "4"'),
    "underscores.yml": YAML.replace("1e-4", "0.000_1").replace("0.8", ".8_0"),
    "anchors.yml": ANCHORS,
    "nulls.yml": YAML + "    warmup_epoch: ~\n  regularizer:\n  clip_norm: null\n  beta2: None\n",
    "markers.yml": f"---\n{YAML}---\n",
    "other-sections.yml": YAML + "Train: {a: 1, a: 2, b: !custom 3, c: 2024-13-45}\n",
}
REFUSED = {
    "repeated.yml": (YAML + "    name: Linear\n", "Optimizer.lr.name is repeated"),
    "repeated-section.yml": (YAML + "Optimizer: {}\n", "Optimizer is repeated"),
    "repeated-merged.yml": (ANCHORS.replace("0.5", "0.5, name: SGD"), "name is repeated"),
    "repeated.json": ('{"name": "Adam", "lr": 1, "lr": 2}', "lr is repeated"),
    "repeated.toml": (TOML + "beta1 = 0.5\n", "repeated.*line 6.*beta1"),
    "tag.yml": (YAML + "  beta2: !!python/object/apply:os.getpid []\n", "beta2 has the tag"),
    "star.yml": (YAML + "  groups:\n    */bias: frozen\n", "line 10.*quote a pattern"),
    "indent.yml": (YAML.replace("  ", "\t"), "line 2.*tabs with spaces"),
    "tabs.yml": (YAML.replace(": ", ":\t"), "line 2.*tabs with spaces"),
    "pasted.yml": (YAML.replace(" ", "\N{NO-BREAK SPACE}"), "no-break spaces"),
    "pasted-once.yml": (YAML.replace("name: A", "name:\N{NO-BREAK SPACE}A"), "no-break spaces"),
    "gbk.yml": (("# 学习率\n" + YAML).encode("gbk"), "as UTF-8"),
    "latin1.toml": (("# réglé\n" + TOML).encode("latin1"), "as UTF-8"),
    "bang.yml": (YAML + "  mask: !bias\n", "mask has the tag '!bias'.*quote a pattern"),
    "bang-key.yml": (
        YAML + "  groups:\n    !bias : frozen\n",
        "key of Optimizer.groups has the tag",
    ),
    "bool.yml": (YAML + "  lazy: !!bool maybe\n", "isn't plain YAML"),
    "decimal-comma.yml": ("{name: Adam, lr: {learning_rate: 0,001}}", "^lr is .*comma has split"),
    "global-comma.yml": ("{Global: {use_ema: 1, ema_gamma: 2,000}, Optimizer: {}}", "comma has"),
    "thousands.yml": (MULTISTEP % "[30,000]", r"milestones\[0\] is 30,000, which reads as two"),
    "thousands-rising.yml": (MULTISTEP % "[1,050]", "is 1,050"),
    "thousands-falling.yml": (MULTISTEP % "[2,500, 7,500]", "no comma inside a number"),
    "repeated-beside-merge.yml": (ANCHORS.replace("0.8", "0.8, beta1: 0.7"), "beta1 is repeated"),
    "merge-bomb.yml": (
        BOMB.replace("[x, x]", "{x: 1}").replace("[*", "{<<: [*").replace("]\n", "]}\n"),
        "20,000 values",
    ),
    "broken.yml": ("name: [Adam\nlr: 1\n", "broken.yml: line 2"),
    "broken.json": ('{"name": }', "broken.json: .*line 1"),
    "binary.yml": (bytes(range(256)), "binary.yml"),
    "empty.yml": ("# nothing\n", "is empty"),
    "empty.json": ("", "is empty"),
    "list.yml": ("- name: Adam\n", "give a mapping"),
    "two.yml": (f"{YAML}---\n{YAML}", "2 YAML documents"),
    "no-optimizer.yml": ("Global: {epoch_num: 4}\n", "no Optimizer section"),
    "large.yml": (YAML + "#" * 2**20, "1 MiB"),
    "bomb.yml": (BOMB + YAML, "20,000 values"),
    "cycle.yml": ("Optimizer: &a {lr: *a}\n", "32 levels"),
    "deep.yml": ("a: " + "[" * 100_000, "32 levels"),
    "deep.json": ('{"lr": ' + "[" * 100_000, "32 levels"),
    "deep.toml": ("a" + ".a" * 100_000 + " = 1", "32 levels"),
}


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAME)
def test_reads_the_same(name, tmp_path):
    described = optx.explain(saved(tmp_path / name, SAME[name]), step_each_epoch=5)
    assert (described.steps, described.warnings) == (20, [])
    assert described.chain == optx.explain(SECTION, 4, 5).chain


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name, tmp_path):
    content, message = REFUSED[name]
    path = saved(tmp_path / name, content)
    with pytest.raises(ConfigError, match=message):
        optx.build_optimizer(str(path), 4, 5)


@pytest.mark.parametrize("written", ["[010, 20]", "[10,20]", "!!python/tuple [1e1, 2_0]"])
def test_numbers_in_a_list_are_decimal(written, tmp_path):
    _, rate = optx.build_optimizer(saved(tmp_path / "config.yml", MULTISTEP % written))
    assert [float(rate(k)) for k in (9, 10, 19, 20)] == pytest.approx([1, 0.1, 0.1, 0.01])


def test_the_argument_overrides_epoch_num():
    assert optx.explain(WHOLE, 7, 5).steps == 35


def test_a_mapping_that_holds_itself():
    config = dict(SECTION)
    config["lr"] = config
    with pytest.raises(ConfigError, match="32 levels"):
        optx.build_optimizer(config)
