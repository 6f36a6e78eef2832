"""Ask the TPU compiler whether a training step fits in a slice's memory. It needs no TPU.

    pip install flax "jax[tpu]"
    python examples/will_it_fit.py --topology v5e:4x8 --state-dtype int8

Put your own model and optimizer in place of these. Nothing is allocated, so any size will do.
"""

import argparse
import functools
import os
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import NamedSharding, P
from jax.experimental import topologies

import optx

dense = functools.partial(nn.Dense, use_bias=False, dtype=jnp.bfloat16)
norm = functools.partial(nn.RMSNorm, dtype=jnp.bfloat16)


class Block(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x, _):
        x = jax.lax.with_sharding_constraint(x, P("data"))
        width, y = x.shape[-1], norm()(x)
        q, k, v = (dense(width)(y).reshape(*x.shape[:2], -1, 128) for _ in range(3))
        x += dense(width)(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        y = norm()(x)
        return x + dense(width)(nn.silu(dense(self.hidden)(y)) * dense(self.hidden)(y)), None


class Llama(nn.Module):
    """Llama 2 7B's shapes, less its rotary embedding, which has no weights."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    vocabulary: int = 32000

    @nn.compact
    def __call__(self, tokens):
        """The loss of predicting each next token."""
        x = nn.Embed(self.vocabulary, self.width, dtype=jnp.bfloat16)(tokens[:, :-1])
        stack = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.layers,
        )
        x, _ = stack(self.hidden, name="layers")(x, None)
        logits = dense(self.vocabulary, name="head")(norm()(x)).astype(jnp.float32)
        logits = jax.lax.with_sharding_constraint(logits, P("data"))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @nn.nowrap
    def shapes(self, tokens, mesh, dtype, sharded=True):
        """The weights' shapes, each split along an axis of the model's width, or replicated."""

        def place(x):
            spec = P(*[None] * x.shape.index(self.width), "data") if sharded else P()
            return jax.ShapeDtypeStruct(x.shape, dtype, sharding=NamedSharding(mesh, spec))

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.tree.map(place, jax.eval_shape(self.init, jax.random.key(0), tokens))


def compile_only_mesh(topology):
    # Without these, libtpu asks a cloud metadata server which machine it is on.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    jax.config.update("jax_platforms", "cpu")
    devices = topologies.get_topology_desc(topology, "tpu").devices
    # libtpu's own handlers would offer a crash to a reporting service.
    for name in ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTERM"):
        signal.signal(signal.Signals[name], signal.SIG_DFL)
    return jax.sharding.Mesh(devices, ("data",))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--topology", default="v5e:4x8", help="or v6e:2x4, v5p:2x2x4 and so on")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--length", type=int, default=2048, help="tokens on each chip")
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "int8"], default="float32")
    args = parser.parse_args()

    mesh, model = compile_only_mesh(args.topology), Llama(args.layers)
    tx = optx.adamw(3e-4, weight_decay=0.1, state_dtype=args.state_dtype)
    batch = NamedSharding(mesh, P("data"))
    tokens = jax.ShapeDtypeStruct((mesh.size, args.length + 1), jnp.int32, sharding=batch)
    params = model.shapes(tokens, mesh, jnp.float32)

    def step(params, state, tokens):
        updates, state = tx.update(jax.grad(model.apply)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        try:
            placed = jax.jit(tx.init).lower(params).compile().output_shardings
            jitted = jax.jit(step, in_shardings=(None, placed, None), donate_argnums=(0, 1))
            compiled = jitted.lower(params, jax.eval_shape(tx.init, params), tokens).compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise SystemExit(f"It doesn't fit. {str(error).splitlines()[0]}") from None
    memory = compiled.memory_analysis()
    print(
        f"It fits. Each of {mesh.size} chips holds {memory.argument_size_in_bytes / 1e9:.1f} GB of "
        f"weights and state, and {memory.temp_size_in_bytes / 1e9:.1f} GB more during a step."
    )


if __name__ == "__main__":
    main()
