"""optx in Tunix. resume.py runs this."""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import checkpoint_manager, peft_trainer

import optx

TOKENS = np.random.default_rng(0).integers(0, 128, (8, 16), np.int32)
POSITIONS = np.broadcast_to(np.arange(16), (8, 16))
CAUSAL = np.broadcast_to(np.tri(16, dtype=bool), (8, 16, 16))
BATCH = {
    "input_tokens": TOKENS,
    "input_mask": np.ones_like(TOKENS),
    "positions": POSITIONS,
    "attention_mask": CAUSAL,
}
schedule = optax.cosine_decay_schedule(0.01, 10)


def logged(recipe):
    return optax.inject_hyperparams(recipe, hyperparam_dtype=jnp.float32)(learning_rate=schedule)


def stock(model, wrt):
    return logged(lambda learning_rate: optax.adamw(learning_rate))


def adamw(model, wrt):
    return logged(lambda learning_rate: optx.adamw(learning_rate))


def muon(model, wrt):
    graph, params, rest = nnx.split(model, wrt, ...)

    def logits(params, rest):
        return nnx.merge(graph, params, rest)(TOKENS, POSITIONS, None, CAUSAL)[0]

    options = {"matrices": optx.read_model(logits, params, rest), "state_dtype": "int8"}
    return logged(lambda learning_rate: optx.muon(learning_rate, **options))


RECIPES = {"optax": stock, "adamw": adamw, "muon": muon}


@contextlib.contextmanager
def tiny_qwen(lora):
    """A model and the kind of variable to train, on a mesh if there are several devices."""
    sizes = {"vocab_size": 128, "embed_dim": 64, "hidden_dim": 128, "head_dim": 16}
    config = qwen3.ModelConfig(
        num_layers=1, num_heads=4, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-6, **sizes
    )
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp"))
    with mesh if mesh.size > 1 else contextlib.nullcontext():
        model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
        if lora:
            provider = qwix.LoraProvider(module_path=".*(q|up|down)_proj", rank=32, alpha=32.0)
            inputs = TOKENS, POSITIONS, None, CAUSAL
            model = qwix.apply_lora_to_model(model, provider, *inputs, rngs=nnx.Rngs(1))
        if mesh.size > 1:
            state = nnx.state(model)
            nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
        yield model, nnx.LoRAParam if lora else nnx.Param


def train(recipe, folder, steps, lora=False):
    """Train or resume up to `steps`, and return the losses and the rates that were logged."""
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        checkpoint_root_directory=str(Path(folder).resolve()),
    )
    with tiny_qwen(lora) as (model, wrt):
        tx = RECIPES[recipe](model, wrt)
        trainer = peft_trainer.PeftTrainer(model, tx, config)
        trainer.train([BATCH] * steps)
    history = trainer.metrics_logger.get_metric_history
    return [history("", key, "train").tolist() for key in ("loss", "learning_rate")]


def take_over(old_folder, new_folder, lora=False):
    """Start `new_folder` on optx from the last checkpoint that Optax left in `old_folder`."""
    old_folder, new_folder = (str(Path(x).resolve()) for x in (old_folder, new_folder))
    with tiny_qwen(lora) as (model, wrt):
        old_tx, tx = stock(model, wrt), adamw(model, wrt)

        old, new = nnx.Optimizer(model, old_tx, wrt=wrt), nnx.Optimizer(model, tx, wrt=wrt)
        source = checkpoint_manager.CheckpointManager(old_folder)
        step, _ = source.maybe_restore(model, old, restore_only_lora_params=lora)
        optx.migrate_nnx(old, new, model, previous=optx.adamw(schedule))
        target = checkpoint_manager.CheckpointManager(new_folder)
        target.save(step, model, new, save_only_lora_params=lora, force=True)
        target.close()
