"""Other tools' configs are refused with an equivalent section, which builds and means the same."""

import re
import warnings

import numpy as np
import pytest
import yaml

import optx
from optx.config import ConfigError, ConfigWarning

TORCHTITAN = """
optimizer: {name: AdamW, lr: 1e-3}
lr_scheduler: {warmup_steps: 50}
training: {max_norm: 1.0, steps: 150}
"""
PADDLECLAS = """
Global: {epochs: 20}
Optimizer:
  name: Momentum
  momentum: 0.9
  lr: {name: Cosine, learning_rate: 0.8, warmup_epoch: 5}
  regularizer: {name: L2, coeff: 0.00003}
"""


@pytest.fixture
def build(tmp_path):
    def build(text):
        (path := tmp_path / "config.yml").write_text(text)
        return optx.build_optimizer(path, 20, 10)

    return build


@pytest.fixture
def advice(build):
    """The refusal's message, and the section that it says to write."""

    def advice(text):
        with pytest.raises(ConfigError) as refused:
            build(text)
        message = str(refused.value)
        return message, yaml.safe_load(re.search(r"Write .* as (\{.*\})\.$", message)[1])

    return advice


def test_torchtitan_gets_its_warm_up_its_clip_and_its_defaults(advice):
    message, section = advice(TORCHTITAN)
    assert "torchtitan" in message
    clip, adamw = optx.explain(section).chain
    assert (clip["arguments"], adamw["name"]) == ({"max_norm": 1}, "torch.AdamW")
    assert (adamw["arguments"]["betas"], adamw["arguments"]["weight_decay"]) == ([0.9, 0.95], 0.1)
    _, rate = optx.build_optimizer(section)
    np.testing.assert_allclose([rate(k) for k in (25, 50, 100, 150)], [5e-4, 1e-3, 5e-4, 0], 1e-6)


@pytest.mark.parametrize(("name", "third"), [("Cosine", 0.6), ("Linear", 0.8 * 2 / 3)])
def test_paddleclas_decays_over_the_steps_after_the_warm_up(name, third, advice):
    message, section = advice(PADDLECLAS.replace("Cosine", name))
    assert "PaddleClas" in message and "Global.epochs" in message
    assert optx.explain(section).chain[0]["arguments"]["weight_decay"] == 3e-5
    _, rate = optx.build_optimizer(section)
    np.testing.assert_allclose([rate(k) for k in (25, 50, 100, 200)], [0.4, 0.8, third, 0], 1e-6)


ADAMW = {"name": "torch.AdamW", "lr": 3e-4}
COSINE = {"name": "transformers.get_cosine_schedule_with_warmup", "lr": 3e-4, "num_warmup_steps": 9}


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("_target_", "{_target_: torch.optim.AdamW, _partial_: true, lr: 3e-4}", ADAMW),
        ("_target_", "{name: AdamW, _target_: torch.optim.AdamW, lr: 3e-4}", ADAMW),
        ("class_path", "optimizer: {class_path: AdamW, init_args: {lr: 3e-4}}", ADAMW),
        ("type", "optim_wrapper: {type: OptimWrapper, optimizer: {type: AdamW, lr: 3e-4}}", ADAMW),
        ("type", "optimizer: {type: Adam, params: {lr: 3e-4}}", ADAMW | {"weight_decay": 0}),
        ("type", "OptimizerBuilder: {optimizer: {type: AdamW}}", {"name": "paddle.AdamW"}),
        (
            "_component_",
            "optimizer: {_component_: torch.optim.AdamW, lr: 3e-4}\n"
            "lr_scheduler: {_component_: x.get_cosine_schedule_with_warmup, num_warmup_steps: 9}",
            ADAMW | {"lr": COSINE},
        ),
        (
            "class_name",
            "{module: keras.optimizers, class_name: Adam, config: {name: adam, clipnorm: null, "
            "learning_rate: {class_name: CosineDecay, config: {initial_learning_rate: 1, "
            "decay_steps: 9}}}}",
            {
                "name": "keras.Adam",
                "learning_rate": {"name": "keras.CosineDecay"}
                | {"initial_learning_rate": 1, "decay_steps": 9},
            },
        ),
    ],
)
def test_a_class_key_is_named_with_the_frameworks_own_optimizer(key, text, expected, advice):
    message, section = advice(text)
    assert f"{key} is how" in message
    assert section == expected
    optx.build_optimizer(section, 20, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{name: Adam, lr: {type: StepLR, learning_rate: 1}}", "^lr.type .*name: torch.StepLR"),
        ("{name: Adam, lr: 1, regularizer: {type: L2}}", "^regularizer.type .*{name: L2}"),
        ("{name: SGD, lr: 1, groups: {w: {type: Adam}}}", "^groups.w.type .*name: torch.Adam"),
        ("{_target_: bitsandbytes.optim.Lion8bit}", "^_target_ .*no optimizer called"),
        ("{optimizer: {type: SGD}, gradient_clipping: 1}", "Carry over gradient_clipping"),
        ("{name: Adam, lr: {name: Step, by_epoch: true}}", "PaddleClas .*lr.by_epoch"),
        ("{model: {optimizer: {name: Adam, lr: 1}}}", "^model.optimizer .*top of the file"),
        (
            "{Global: {epoch_num: 2}, Optimizer: {name: AdamW, lr: 1}, LRScheduler: {name: X}}",
            "OpenOCR.*torch.AdamW",
        ),
    ],
)
def test_refusals(text, message, build):
    with pytest.raises(ConfigError, match=message):
        build(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "{optimizer: {name: adamw, lr: 1}, scheduler: {name: cosine}, run: {max_grad_norm: 1}}",
            "no effect from scheduler, run.max_grad_norm.*another tool's file",
        ),
        (TORCHTITAN.replace("AdamW", "torch.AdamW"), "no effect from lr_scheduler, training.max"),
        ("{name: AdamW, lr: 1, betas: [0.9, 0.95]}", "^betas .*write name: torch.AdamW"),
    ],
)
def test_an_unknown_dialect_warns(text, message, build):
    with pytest.warns(ConfigWarning, match=message):
        build(text)


@pytest.mark.parametrize(
    "text",
    [
        "{Global: {epoch_num: 2, epochs: 2}, H: {weight_decay: 1}, Optimizer: {name: SGD, lr: 1}}",
        "{optimizer: {name: SGD, lr: 1}, clip_grad_norm: null, gradient_accumulation_steps: 1}",
        "{name: SGD, lr: 1, groups: {type: frozen, optimizer: frozen}}",
    ],
)
def test_what_only_resembles_a_dialect_builds_quietly(text, build):
    with warnings.catch_warnings(action="error"):
        assert build(text)[1](0) == 1
