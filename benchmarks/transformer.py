"""A small GPT in Flax."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax


class Transformer(nn.Module):
    vocabulary: int
    width: int
    layers: int
    heads: int
    param_dtype: Any = jnp.float32
    dtype: Any = jnp.float32
    """That of the layers' arithmetic, whatever the weights are. The residual stream is float32."""

    @nn.compact
    def __call__(self, tokens):
        types = {"param_dtype": self.param_dtype, "dtype": self.dtype}
        stream = {**types, "dtype": jnp.float32}
        length = tokens.shape[1]
        x = nn.Embed(self.vocabulary, self.width, **stream)(tokens)
        x += nn.Embed(length, self.width, **stream)(jnp.arange(length))
        causal = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(self.heads, **types)
            x += attention(nn.LayerNorm(**types)(x), mask=causal)
            hidden = nn.Dense(4 * self.width, **types)(nn.LayerNorm(**types)(x))
            x += nn.Dense(self.width, **types)(nn.gelu(hidden))
        return nn.Dense(self.vocabulary, **types)(nn.LayerNorm(**types)(x))

    @nn.nowrap
    def loss(self, params, tokens):
        logits = self.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
