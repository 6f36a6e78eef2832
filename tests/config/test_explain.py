"""`optx.explain` and the command line."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import optx
from optx import cli
from optx.compat import torch

SAMPLES = Path(__file__).with_name("samples")
DETECTOR = str(SAMPLES / "detector.json")


def turns(lr, *run):
    (rate,) = optx.explain({"name": "Adam", "lr": lr}, *run).rates
    return [point["step"] for point in rate["points"]], rate["complete"]


@pytest.mark.parametrize(
    ("lr", "run", "expected"),
    [
        (0.1, (10, 10), [0, 99]),
        ({"name": "Cosine", "learning_rate": 0.1, "warmup_epoch": 2}, (10, 10), [0, 20, 99]),
        ({"name": "DecayLearningRate", "learning_rate": 0.1}, (10, 10), [0, 99]),
        ({"name": "OneCycle", "max_lr": 0.1}, (1000, 10_000), [0, 2_999_999, 9_999_999]),
        (
            {"name": "Piecewise", "decay_epochs": [7], "values": [0.1, 0.01], "warmup_epoch": 1},
            (500, 20_011),
            [0, 20_011, 160_087, 160_088, 10_005_499],
        ),
        (
            {"name": "optax.piecewise_constant_schedule", "init_value": 0.1}
            | {"boundaries_and_scales": {5000: 0.1}},
            (),
            [0, 4999, 5000, 9999],
        ),
    ],
)
def test_turning_points(lr, run, expected):
    assert turns(lr, *run) == (expected, True)


def test_many_turning_points_are_cut_short():
    steps, complete = turns({"name": "CyclicalCosine", "learning_rate": 1, "cycle": 1}, 100, 10)
    assert (steps[:5], steps[-1], complete) == ([0, 9, 10, 19, 20], 999, False)


def test_leaves_and_state_size():
    shapes = {"stem": (50, 2), "bias": (10,), "kernel": (10, 10), "head": (4, 5)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    groups = {"stem": "frozen", "head": {"name": "SGD"}}
    config = {"name": "AdamW", "lr": 0.1, "one_dim_param_no_weight_decay": True, "groups": groups}
    described = optx.explain(config, params=params)
    found = described.chain[0]["groups"]
    assert {group["pattern"]: group["leaves"] for group in found} == {
        "stem": ["stem"],
        "head": ["head"],
        "default": ["bias", "kernel"],
    }
    assert found[2]["chain"][0]["arguments"]["mask"]["leaves"] == ["kernel"]
    assert described.parameters == 230
    assert 0 <= described.state_bytes - 110 * 8 < 64  # Two moments, and a few counters.
    assert "stem: frozen" in str(described)


def test_a_transformation_shows_its_nested_calls():
    params = {"stem": jnp.ones(3), "bias": jnp.ones(2), "kernel": jnp.ones(5), "head": jnp.ones(1)}
    body = torch.AdamW(torch.StepLR(0.1, 60), mask="kernel")
    head = optx.sgd(optax.linear_schedule(0.5, 0, 9), weight_decay=0.1, mask=lambda params: True)
    inner = optx.chain(optax.clip(1.0), optx.groups({"stem": None, "head": head}, default=body))
    tx = optx.chain(optx.accumulate(inner, 2), optx.scale(jnp.float32(0.5)))
    described = optx.explain(tx, params=params)
    accumulate, scale = json.loads(json.dumps(described.as_dict()))["chain"]
    assert (accumulate["arguments"]["every"], scale["name"]) == (2, "optx.scale")
    clip, groups = accumulate["arguments"]["tx"]
    assert "clip" in clip["name"]
    assert [group["leaves"] for group in groups["groups"]] == [
        ["stem"],
        ["head"],
        ["bias", "kernel"],
    ]
    assert groups["groups"][2]["chain"][0]["arguments"]["mask"]["leaves"] == ["kernel"]
    assert {
        rate["key"]: [point["step"] for point in rate["points"]] for rate in described.rates
    } == {
        "head: optx.sgd": [0, 9, 119],
        "default: optx.compat.torch.AdamW": [0, 59, 60, 119],
    }
    assert described.state_bytes == sum(x.nbytes for x in jax.tree.leaves(tx.init(params)))
    assert "step_size: 60" in str(described)


def test_a_matrix_optimizer_shows_each_leafs_treatment():
    shapes = {"embedding": (9, 4), "layers/kernel": (3, 4, 12), "out/kernel": (4, 9)}
    params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
    options = {"stacked": "layers/*", "matrices": {"layers/*": 3, "out/*": "adamw"}}
    config = {"name": "muon", "lr": 0.1, **options, "matrices": {"layers/*": "3", "out/*": "adamw"}}
    for recipe in (config, optx.muon(0.1, **options)):
        described = optx.explain(recipe, params=params)
        treatments = described.chain[0]["treatments"]
        assert treatments["layers/kernel"] == "9 matrices of 4 x 4"
        assert treatments["embedding"].startswith("elementwise")
        assert treatments["out/kernel"].startswith("elementwise")
        assert "layers/kernel: 9 matrices" in str(described)


def test_what_a_config_built_is_explained_as_the_config():
    tx, _ = optx.build_optimizer(DETECTOR, step_each_epoch=10)
    assert optx.explain(tx) == optx.explain(DETECTOR, step_each_epoch=10)
    inner = optx.explain(optx.accumulate(tx, 2)).chain[0]["arguments"]["tx"]
    assert inner == optx.explain(tx).chain


def test_json_has_every_resolved_value(capsys):
    path = str(SAMPLES / "recognizer.yml")
    assert cli.main(["explain", path, "--step-each-epoch", "100", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    clip, adamw = data["chain"]
    assert (clip["name"], clip["arguments"]["max_norm"]) == ("optx.clip_by_global_norm", 5)
    rate = adamw["arguments"]["learning_rate"]
    assert rate["arguments"] == {"learning_rate": 5e-4, "warmup_epoch": 2, "last_epoch": -1}
    assert rate["in_steps"] == {"warmup_steps": 200, "decay_steps": 2000}
    assert data["rates"][0]["points"][1] == {"step": 200, "rate": 5e-4}


def test_text_is_in_order_and_the_plot_is_drawn(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    path, picture = SAMPLES / "finetune.toml", tmp_path / "rate.png"
    options = ["--step-each-epoch", "100", "--epochs", "20", "--plot", str(picture)]
    assert cli.main(["explain", str(path), *options]) == 0
    out = capsys.readouterr().out
    words = ["accumulate", "skip_nonfinite", "global_norm", "groups", "torch.AdamW", "addsign"]
    assert sorted(words, key=out.index) == words
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yml"], "absent.yml: No such file"),
        ([str(SAMPLES)], "samples"),
        ([DETECTOR], "--step-each-epoch"),
        ([DETECTOR, "--step-each-epoch", "-1"], "step_each_epoch is -1"),
        ([DETECTOR, "--step-each-epoch", "many"], "invalid int value"),
        ([DETECTOR, "--step-each-epoch", "1", "--plot", "absent/rate.png"], "absent/rate.png"),
        ([DETECTOR, "--step-each-epoch", "1", "--plot", "rate.doc"], "end it in .png"),
    ],
)
def test_an_error_is_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(cli.main(["explain", *arguments]))
    out, err = capsys.readouterr()
    assert stopped.value.code and not out
    assert err.count("\n") == 1 and message in err


def test_python_dash_m_loads_no_library_that_it_does_not_need():
    python = [sys.executable, "-X", "importtime", "-m", "optx"]
    command = [*python, "explain", DETECTOR, "--step-each-epoch", "10"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "boundary_steps: [100, 200]" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "optax" in imported and not imported & {"ruamel.yaml", "matplotlib", "flax"}


def test_treatments_follow_the_rule_that_is_given():
    def treatments(rule):
        explained = optx.explain(optx.optimizer(rule, 0.1), params={"bias": jnp.ones(4)})
        return explained.chain[0].get("treatments")

    assert treatments(optx.rules.adam()) is None
    assert treatments(optx.rules.muon()) == {"bias": "1 matrix of 1 x 4"}


def test_roles_widths_and_a_second_rate():
    def model(params, x):
        return jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]) @ params["c"]

    params = {"a": jnp.ones((3, 8)), "b": jnp.ones((8, 8)), "c": jnp.ones((8, 2))}
    narrow = {"a": [3, 4], "b": [4, 4], "c": [4, 2]}
    roles = optx.read_model(model, params, jnp.ones((5, 3)))
    second = torch.StepLR(0.2, 60)
    tx = optx.muon(0.1, matrices=roles, tuned_on=narrow, adam_learning_rate=second)
    described = optx.explain(tx, params=params)
    (muon,) = json.loads(json.dumps(described.as_dict()))["chain"]
    assert muon["treatments"]["b"] == "1 matrix of 8 x 8"
    assert muon["arguments"]["matrices"] == "the roles of 3 leaves"
    assert muon["arguments"]["tuned_on"] == "the shapes of 3 leaves"
    assert [rate["key"] for rate in described.rates] == [
        "optx.muon",
        "optx.muon.adam_learning_rate",
    ]
