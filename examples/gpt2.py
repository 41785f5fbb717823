"""distilgpt2 in plain JAX, over the checkpoint's own flat dict of arrays.

Other examples import this model. Run it to score and continue a sentence:

    pip install ".[examples]"
    python examples/gpt2.py

The first run downloads 353 MB from Hugging Face.
"""

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, Int
from text import Text

import treefreeze as tfz

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, EPSILON = 6, 12, 1e-5

# The table that embeds the input also scores the output.
EMBEDDING = "transformer.wte.weight"
# The checkpoint keeps each layer's causal mask as floats, under the name of a bias.
CAUSAL_MASKS = "transformer.h.*.attn.bias"

Params = dict[str, Array]
Tokens = Int[Array, "batch time"]
Hidden = Float[Array, "batch time width"]


def load() -> Params:
    """The pretrained weights, under names such as "transformer.h.0.mlp.c_fc.weight"."""
    return tfz.load(hf_hub_download(REPOSITORY, "model.safetensors"))


def linear(params: Params, name: str, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def layer_norm(params: Params, name: str, x: Hidden) -> Hidden:
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + EPSILON)
    return x * params[f"{name}.weight"] + params[f"{name}.bias"]


def attention(params: Params, name: str, x: Hidden) -> Hidden:
    batch, time, _ = x.shape
    heads = linear(params, f"{name}.c_attn", x).reshape(batch, time, 3 * HEADS, -1)
    query, key, value = jnp.split(heads, 3, axis=2)
    visible = params[f"{name}.bias"][:, :, :time, :time] != 0
    mixed = jax.nn.dot_product_attention(query, key, value, mask=visible)
    return linear(params, f"{name}.c_proj", mixed.reshape(x.shape))


def mlp(params: Params, name: str, x: Hidden) -> Hidden:
    return linear(params, f"{name}.c_proj", jax.nn.gelu(linear(params, f"{name}.c_fc", x)))


def logits(params: Params, tokens: Tokens) -> Float[Array, "batch time vocabulary"]:
    """At each position, the scores for the next token."""
    x = params[EMBEDDING][tokens] + params["transformer.wpe.weight"][: tokens.shape[1]]
    for layer in range(LAYERS):
        name = f"transformer.h.{layer}"
        x += attention(params, f"{name}.attn", layer_norm(params, f"{name}.ln_1", x))
        x += mlp(params, f"{name}.mlp", layer_norm(params, f"{name}.ln_2", x))
    x = layer_norm(params, "transformer.ln_f", x)
    return jnp.einsum("btw,vw->btv", x, params[EMBEDDING])


def loss(params: Params, tokens: Tokens) -> Float[Array, ""]:
    """The mean cross-entropy of each token after the first, in nats."""
    scores = logits(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()


def main() -> None:
    params, text = load(), Text(REPOSITORY, logits)
    tokens = text.encode(
        "The weather was cold, so we stayed at home and watched a film on television."
    )
    forward, backward = (float(jax.jit(loss)(params, t)) for t in (tokens, tokens[:, ::-1]))
    print(f"Loss on an English sentence: {forward:.2f}. On the same, reversed: {backward:.2f}.")
    prompt = "Monday, Tuesday, Wednesday, Thursday,"
    more = text.continuation(params, prompt, 5)
    print(f"{prompt} ->{more}")
    assert forward < 4.5 < backward
    assert more.startswith(" Friday")


if __name__ == "__main__":
    main()
