"""Data-parallel training over any number of processes, with sharded state and Orbax checkpoints.

On a TPU pod or under Slurm, run this on every host; JAX finds the others:

    python examples/distributed.py --cluster --checkpoints gs://bucket/run

Elsewhere, say where process 0 listens and which process this is:

    python examples/distributed.py --coordinator localhost:9876 --processes 2 --process-id 0

With neither, it runs as one process. A run resumes from its last checkpoint, on any mesh.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath
from jax import NamedSharding, P

import optx

BATCH, FEATURES, HIDDEN = 256, 32, 256


def initial_params():
    first, second = jax.random.split(jax.random.key(0))
    return {
        "hidden": {
            "kernel": jax.random.normal(first, (FEATURES, HIDDEN)) / FEATURES**0.5,
            "bias": jnp.zeros(HIDDEN),
        },
        "output": {"kernel": jax.random.normal(second, (HIDDEN,)) / HIDDEN**0.5},
    }


def loss_of(params, x):
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return jnp.mean((hidden @ params["output"]["kernel"] - jnp.sin(x[:, 0] + x[:, 1])) ** 2)


def global_batch(step, sharding):
    """The step's batch, of which each process makes only the rows that its devices hold."""

    def rows(index):
        examples = range(BATCH)[index[0]]
        return np.float32(
            [np.random.default_rng([step, i]).normal(size=FEATURES) for i in examples]
        )

    return jax.make_array_from_callback((BATCH, FEATURES), sharding, rows)


def train(steps, checkpoints):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    inner = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(3e-3, mask="*/kernel"))
    tx = optx.shard_state(optx.skip_nonfinite(inner), mesh, "data")
    params = jax.jit(initial_params, out_shardings=NamedSharding(mesh, P()))()
    run, start = {"params": params, "state": tx.init(params)}, 0

    manager = checkpoints and ocp.CheckpointManager(epath.Path(checkpoints).resolve())
    if manager and manager.latest_step() is not None:
        start = manager.latest_step()
        run = manager.restore(start, args=ocp.args.StandardRestore(run))

    @jax.jit(donate_argnums=0)
    def train_step(run, x):
        loss, grads = jax.value_and_grad(loss_of)(run["params"], x)
        updates, state = tx.update(grads, run["state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "state": state}, loss

    for step in range(start + 1, steps + 1):
        run, loss = train_step(run, global_batch(step, NamedSharding(mesh, P("data"))))
        loss = float(loss)
        if step % 20 == 0 or step == steps:
            if manager:
                manager.save(step, args=ocp.args.StandardSave(run))
            if jax.process_index() == 0:
                print(f"step {step}: loss {loss:.4f} on {jax.device_count()} devices")
    if manager:
        manager.close()
    return run["params"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cluster", action="store_true", help="detect the cluster's settings")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoints", help="a folder that every process can reach")
    parser.add_argument("--output", help="an .npy file for the final parameters, flattened")
    args = parser.parse_args()
    by_hand = [args.coordinator, args.processes, args.process_id]
    if not args.cluster and by_hand.count(None) in (1, 2):
        parser.error("--coordinator, --processes and --process-id go together")
    if args.cluster or args.coordinator:
        detection = None if args.cluster else "deactivate"
        jax.distributed.initialize(*by_hand, cluster_detection_method=detection)
    params = train(args.steps, args.checkpoints)
    if args.output and jax.process_index() == 0:
        np.save(
            args.output, np.concatenate([np.ravel(np.asarray(p)) for p in jax.tree.leaves(params)])
        )


if __name__ == "__main__":
    main()
