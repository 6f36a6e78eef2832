"""Other tools' configs, and settings that stand outside the optimizer's section."""

import pytest

import optx
from optx.config import ConfigError

pytestmark = pytest.mark.filterwarnings("error::optx.config.ConfigWarning")

TITAN = (
    "{optimizer: {name: AdamW, lr: 1}, lr_scheduler: {warmup_steps: 9}, training: {max_norm: 1}}"
)
OCR = "Global: {epoch_num: 2}\nOptimizer: {name: AdamW, lr: 1}\n"


@pytest.fixture
def build(tmp_path):
    def build(text):
        (path := tmp_path / "config.yml").write_text(text, "utf-8")
        return optx.build_optimizer(path, 20, 10)

    return build


@pytest.mark.parametrize(
    ("text", "key", "dialect"),
    [
        (TITAN, "lr_scheduler.warmup_steps", "torchtitan"),
        (OCR.replace("epoch_num", "epochs"), "Global.epochs", "PaddleClas"),
        ("{name: Adam, lr: {name: Step, by_epoch: true}}", "lr.by_epoch", "PaddleClas"),
        (OCR + "LRScheduler: {name: X}", "LRScheduler", "OpenOCR"),
        ("{name: AdamW, _target_: torch.optim.AdamW, lr: 3e-4}", "_target_", "Hydra"),
        ("optimizer: {_component_: torch.optim.AdamW}", "optimizer._component_", "torchtune"),
        ("optimizer: {class_path: AdamW}", "optimizer.class_path", "Lightning"),
        ("{class_name: Adam, config: {name: adam}}", "class_name", "Keras"),
        ("optim_wrapper: {optimizer: {type: AdamW}}", "optim_wrapper.optimizer.type", "MMEngine"),
        ("optimizer: {type: Muon, params: {lr: 3e-4}}", "optimizer.type", "DeepSpeed"),
        ("{name: Adam, lr: {type: StepLR, learning_rate: 1}}", "lr.type", "MMEngine"),
        ("{name: SGD, lr: 1, groups: {w: {type: Adam}}}", "groups.w.type", "MMEngine"),
    ],
)
def test_a_refusal_names_the_key_the_dialect_and_the_page(text, key, dialect, build):
    with pytest.raises(ConfigError, match=f"^{key} marks .*{dialect}.*docs/config.md"):
        build(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OCR + "clip_norm_global: 1", "so clip_norm_global would have no effect"),
        (OCR + "groups: {'*/bias': frozen}", "so groups would"),
        (OCR + "beta2: 0.9\nskip_spikes: true", "so beta2, skip_spikes would"),
        (OCR + "weight_decay: 0", "so weight_decay would"),
        (OCR + "use_ema: true", "so use_ema would"),
        (OCR + "lr: 2", "so lr would"),
        (OCR + "'*/bias': frozen", r"so \['\*/bias'\] would"),
        (OCR + "weight_decy: 0.1\nlazy_mode: true", "so weight_decy, lazy_mode would"),
        (OCR.replace("1}", "{name: Linear, lr: 1}}") + "end_lr: 0.1", "so end_lr would"),
        (OCR.replace("1}", "1, groups: {w: {lr: 2}}}") + "lr: 2", "so lr would"),
        (OCR.replace("AdamW", "lars") + "momentum: 0", "so momentum would"),
        (OCR.replace("2}", "2, kahan: true}"), "so Global.kahan would"),
        (OCR.replace("2}", "2, clip_norm: 1}"), "so Global.clip_norm would"),
        (OCR.replace("2}", "2, ema_decay: 0.9}"), "Global.ema_decay is 0.9; add use_ema"),
        (OCR + "\N{NO-BREAK SPACE}\N{NO-BREAK SPACE}kahan: true", "invisible characters"),
        (TITAN.replace("AdamW", "torch.AdamW"), "so lr_scheduler, training.max_norm would"),
        ("{model: {optimizer: {name: Adam, lr: 1}}}", "^model.optimizer .*top of the file"),
    ],
)
def test_a_setting_outside_the_section_is_refused(text, message, build):
    with pytest.raises(ConfigError, match=message):
        build(text)


@pytest.mark.parametrize(
    "text",
    [
        "{Global: {epoch_num: 2, epochs: 2}, H: {weight_decay: 1}, Optimizer: {name: SGD, lr: 1}}",
        "{optimizer: {name: SGD, lr: 1}, clip_grad_norm: null, gradient_accumulation_steps: 1}",
        "{name: run, model: {groups: 32}, learning_rate: &r 1, optimizer: {name: SGD, lr: *r}}",
        "{epochs: 20, optimizer: {name: SGD, lr: {name: torch.OneCycleLR, max_lr: 25}}}",
        "{name: SGD, lr: 1, groups: {type: frozen, optimizer: frozen}}",
    ],
)
def test_what_only_resembles_either_builds(text, build):
    assert build(text)[1](0) == pytest.approx(1)
