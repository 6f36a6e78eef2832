"""optx in Levanter. resume.py runs this."""

import collections
import dataclasses
import functools
from unittest import mock

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from levanter import checkpoint, tracker
from levanter.data.dataset import ListAsyncDataset
from levanter.data.text.datasets import DirectDatasetComponent, LmDataConfig
from levanter.data.text.examples import GrugLmExample
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.models.llama import LlamaConfig
from levanter.optim.config import AdamConfig, InvSqrtLrSchedule, OptimizerConfig
from levanter.tracker.tracker import NoopConfig, NoopTracker
from levanter.trainer import TrainerConfig
from levanter.trainer_state import TrainerState

import optx

MODEL = LlamaConfig(
    max_seq_len=16, hidden_dim=64, intermediate_dim=128, num_layers=2, num_heads=4, num_kv_heads=2
)
VOCAB = hax.Axis("vocab", 128)


@OptimizerConfig.register_subclass("optx_adamw")
@dataclasses.dataclass(frozen=True)
class AdamW(OptimizerConfig):
    def recipe(self, learning_rate):
        mask = self.build_weight_decay_mask()
        adamw = optx.adamw(learning_rate, b2=0.95, weight_decay=self.weight_decay, mask=mask)
        return optx.chain(optx.clip_by_global_norm(1.0), adamw)

    def build(self, num_train_steps):
        logged = optax.inject_hyperparams(self.recipe, hyperparam_dtype=jnp.float32)
        return logged(learning_rate=self.lr_scheduler(num_train_steps))


@functools.cache
def roles():
    model = eqx.filter_eval_shape(MODEL.build, VOCAB, key=jax.random.key(0))
    tokens = hax.zeros({"batch": jax.device_count(), "position": MODEL.max_seq_len}, int)
    return optx.read_model(lambda model, tokens: model(tokens).array, model, tokens)


@OptimizerConfig.register_subclass("optx_muon")
@dataclasses.dataclass(frozen=True)
class Muon(AdamW):
    def recipe(self, learning_rate):
        decay = {"weight_decay": self.weight_decay, "mask": self.build_weight_decay_mask()}
        muon = optx.muon(learning_rate, matrices=roles(), state_dtype="int8", **decay)
        return optx.chain(optx.clip_by_global_norm(1.0), muon)


# This schedule doesn't depend on the run's length, so a run can be stopped by shortening it.
RATE = {"learning_rate": 0.01, "warmup": 2, "lr_schedule": InvSqrtLrSchedule(timescale=2)}
RECIPES = {"optax": AdamConfig(**RATE), "adamw": AdamW(**RATE), "muon": Muon(**RATE)}


def trainer_config(run_id, steps=100):
    return TrainerConfig(
        id=run_id,
        num_train_steps=steps,
        train_batch_size=8,
        tracker=NoopConfig(),
        distributed=DistributedConfig(initialize_jax_distributed=False),
        require_accelerator=False,
        log_jaxprs=False,
        log_xla_hlo=False,
    )


def train(recipe, run_id, steps):
    """Train or resume up to `steps`, and return the losses and the rates that were logged."""
    tokens = np.random.default_rng(0).integers(0, VOCAB.size, (12, MODEL.max_seq_len), np.int32)
    examples = ListAsyncDataset([GrugLmExample.causal(jnp.asarray(row)) for row in tokens])
    components = {"random": DirectDatasetComponent({"train": examples})}
    data = LmDataConfig(components=components, tokenizer="passthrough", vocab_size=VOCAB.size)
    config = train_lm.TrainLmConfig(
        data, trainer_config(run_id, steps), MODEL, None, RECIPES[recipe]
    )
    logs = collections.defaultdict(dict)
    with (
        mock.patch.object(LlamaConfig, "hf_checkpoint_converter"),  # It would fetch a tokenizer.
        mock.patch.object(NoopTracker, "log", lambda _, row, step, **__: logs[step].update(row)),
    ):
        train_lm.main(config)
    rows = [row for row in logs.values() if "train/loss" in row]
    return [[row[key] for row in rows] for key in ("train/loss", "optim/learning_rate")]


def take_over(old_id, new_id):
    """Start the run `new_id` on optx from the last checkpoint of `old_id` on Optax."""
    config, key = trainer_config(new_id), jax.random.PRNGKey(0)
    old_tx, tx = (RECIPES[name].build(config.num_train_steps) for name in ("optax", "adamw"))
    old_folder, new_folder = map(config.checkpointer.expanded_path, (old_id, new_id))
    with config.use_device_mesh(), tracker.current_tracker(NoopTracker()):
        model = eqx.filter_eval_shape(MODEL.build, VOCAB, key=key)

        state = eqx.filter_eval_shape(TrainerState.init, old_tx, model, key=key)
        path = checkpoint.latest_checkpoint_path(old_folder)
        state = checkpoint.load_checkpoint(state, path, axis_mapping=config.parameter_axis_mapping)
        previous = optx.adamw(0.01, b2=0.95)
        opt_state = optx.migrate(state.opt_state, tx, state.model, previous=previous)
        state, step = dataclasses.replace(state, opt_state=opt_state), int(state.step) - 1
        checkpoint.save_checkpoint(state, step, f"{new_folder}/step-{step}", is_temporary=False)
