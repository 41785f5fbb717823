"""SmolLM2-135M-Instruct in plain JAX, with its layers stacked for `scan`.

Other examples import this model. It computes in the dtype of its weights, which is bfloat16 in
the checkpoint, and it knows nothing of what trains.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, Int

import treefreeze as tfz

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_WIDTH, ROPE_BASE, EPSILON = 64, 100_000.0, 1e-5

# The table that embeds the input also scores the output.
EMBEDDING = "model.embed_tokens.weight"

Params = dict[str, Any]
Tokens = Int[Array, "batch time"]
Hidden = Float[Array, "batch time width"]
Heads = Float[Array, "batch time heads head_width"]


def load() -> Params:
    """The pretrained weights, under names such as "model.layers.0.mlp.up_proj.weight"."""
    return tfz.load(hf_hub_download(REPOSITORY, "model.safetensors"))


def stack(flat: Params) -> Params:
    """The checkpoint's dict, with the layers under "layers" as one array for each name."""
    layers: dict[int, Params] = {}
    others = {}
    for name, value in flat.items():
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
            layers.setdefault(int(found[1]), {})[found[2]] = value
        else:
            others[name] = value
    in_order = [layers[i] for i in range(len(layers))]
    return {**others, "layers": jax.tree.map(lambda *each: jnp.stack(each), *in_order)}


def unstack(stacked: Params) -> Params:
    """The inverse of `stack`. Both also take the `params` of a split in which all layers train."""
    flat = {name: value for name, value in stacked.items() if name != "layers"}
    for i in range(len(jax.tree.leaves(stacked["layers"])[0])):
        layer = jax.tree.map(lambda x, i=i: x[i], stacked["layers"])
        flat |= {f"model.layers.{i}.{name}": value for name, value in layer.items()}
    return flat


def rms_norm(weight: Float[Array, " width"], x: Hidden) -> Hidden:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + EPSILON)
    return weight * wide.astype(x.dtype)


def rotate(x: Heads) -> Heads:
    """Rotary position embedding."""
    rates = ROPE_BASE ** -(jnp.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    angles = jnp.arange(x.shape[1])[:, None, None] * rates
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], axis=-1)


def layer(x: Hidden, weights: Params) -> tuple[Hidden, None]:
    def linear(name: str, h: Array) -> Array:
        return h @ weights[f"{name}_proj.weight"].T

    h = rms_norm(weights["input_layernorm.weight"], x)
    q, k, v = (linear(f"self_attn.{n}", h).reshape(*x.shape[:2], -1, HEAD_WIDTH) for n in "qkv")
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += linear("self_attn.o", mixed.reshape(x.shape))
    h = rms_norm(weights["post_attention_layernorm.weight"], x)
    return x + linear("mlp.down", jax.nn.silu(linear("mlp.gate", h)) * linear("mlp.up", h)), None


def scores(params: Params, x: Hidden) -> Float[Array, "batch time vocabulary"]:
    return (rms_norm(params["model.norm.weight"], x) @ params[EMBEDDING].T).astype(jnp.float32)


def logits(params: Params, tokens: Tokens) -> Float[Array, "batch time vocabulary"]:
    """At each position, the scores for the next token. `params` is from `stack`."""
    x, _ = jax.lax.scan(layer, params[EMBEDDING][tokens], params["layers"])
    return scores(params, x)


def loss(params: Params, tokens: Tokens) -> Float[Array, ""]:
    """The mean cross-entropy of each token after the first, in nats."""
    predicted = logits(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(predicted, tokens[:, 1:]).mean()
