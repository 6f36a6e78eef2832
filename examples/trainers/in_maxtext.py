"""optx in MaxText. resume.py runs this."""

import json
from pathlib import Path

import jax.numpy as jnp
import maxtext
from flax import nnx
from maxtext.common import checkpointing
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train as pre_train
from maxtext.utils import train_utils

import optx


def adamw(config, schedule, model=None, mesh=None):
    return optx.adamw(
        schedule,
        b1=config.adam_b1,
        b2=config.adam_b2,
        eps=config.adam_eps,
        weight_decay=config.adam_weight_decay,
    )


def muon(config, schedule, model, mesh=None):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    tokens = jnp.zeros((config.micro_batch_size_to_train_on, config.max_target_length), int)

    def logits(params, rest):
        return nnx.merge(graph, params, rest)(tokens, tokens, enable_dropout=False)

    roles = optx.read_model(logits, params, rest)
    decay = config.muon_weight_decay
    return optx.muon(schedule, weight_decay=decay, matrices=roles, state_dtype="int8")


RECIPES = {"optax": optimizers.get_optimizer, "adamw": adamw, "muon": muon}


def arguments(run_name, steps=100):
    """The command line for a tiny Llama on synthetic data."""
    base = Path(maxtext.__file__).parent / "configs/decoupled_base_test.yml"
    settings = f"""
        run_name={run_name} base_output_directory={Path.cwd()} metrics_file=metrics.jsonl
        steps={steps} learning_rate=0.01 learning_rate_schedule_steps=10
        enable_checkpointing=True enable_tensorboard=False skip_jax_distributed_system=True
        dataset_type=synthetic vocab_size=128 max_target_length=16 dtype=float32
        base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2
        base_num_query_heads=4 base_num_kv_heads=2 head_dim=16
    """
    return ["train", str(base), *settings.split()]


def train(recipe, run_name, steps):
    """Train or resume up to `steps`, and return the losses and the rates that were logged."""
    log = Path("metrics.jsonl")
    log.write_text("")
    optimizers.get_optimizer = RECIPES[recipe]
    pre_train.main(arguments(run_name, steps))
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    return [[row[f"learning/{key}"] for row in rows] for key in ("loss", "current_learning_rate")]


def take_over(old_name, new_name):
    """Start the run `new_name` on optx from the last checkpoint of `old_name` on Optax."""
    optimizers.get_optimizer = RECIPES["optax"]
    old_config, _ = pre_train.initialize(arguments(old_name))
    config, _ = pre_train.initialize(arguments(new_name))

    *_, model, mesh, schedule, data, _, _, _, state = train_utils.setup_train_loop(old_config, None)
    optimizer = nnx.Optimizer(model, adamw(config, schedule), wrt=state.optimizer.wrt)
    optx.migrate_nnx(state.optimizer, optimizer, model, previous=adamw(old_config, schedule))
    state.optimizer = optimizer
    manager = train_utils.create_checkpoint_manager(config, mesh, None)
    last_step = int(optimizer.step[...]) - 1
    checkpointing.save_checkpoint(manager, last_step, state, config, data, force=True)
    checkpointing.wait_until_finished(manager)
