"""Small models with PyTorch's names, and PEFT's files as read and written by hand."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy

import treefreeze as tfz

KEY, ROOT = jax.random.key(0), "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def from_manual(name):
    """What a block of the page on adapters defines as `name`. That block must stand alone."""
    page = (Path(__file__).parents[1] / "docs/adapters.md").read_text("utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (code,) = (block for block in blocks if re.search(rf"^(def )?{name}\b", block, re.MULTILINE))
    namespace = {"jax": jax, "jnp": jnp, "optax": optax, "tfz": tfz}
    exec(code, namespace)
    return namespace[name]


def llama(layers=2, width=4, head=True):
    shapes = {"model.embed_tokens.weight": (10, width), "model.norm.weight": (width,)}
    shapes |= {"model.norm.bias": (width,), **({"lm_head.weight": (10, width)} if head else {})}
    for i in range(layers):
        own = {"q.weight": (width, width), "q.bias": (width,), "up.weight": (6, width)}
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items()}
    return {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def gpt2():
    shapes = {"c_attn.weight": (4, 12), "c_attn.bias": (12,), "c_proj.weight": (4, 4)}
    layer = {f"h.0.attn.{name}": normal(*shape) for name, shape in shapes.items()}
    return {**layer, "lm_head.weight": normal(10, 4)}


def lora(spec, rank=2, in_axis=-1, **options):
    return tfz.low_rank(spec, rank, in_axis=in_axis, key=KEY, **options)


def moved(model, trainable, via=()):
    """A split as training leaves it."""
    params, rest = tfz.split(model, trainable=trainable, via=via)
    return jax.tree.map(lambda x: jnp.asarray(normal(*x.shape, seed=9) + np.array(x)), params), rest


def read(folder):
    tensors = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    assert all(key.startswith(ROOT) for key in tensors)
    config = json.loads((folder / "adapter_config.json").read_text("utf-8"))
    return config, {key.removeprefix(ROOT): value for key, value in tensors.items()}


def write(folder, tensors, **config):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, **config}
    (folder / "adapter_config.json").write_text(json.dumps(config), "utf-8")
    tensors = {ROOT + key: np.ascontiguousarray(value) for key, value in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def factors(module, outputs=4, inputs=4, rank=2, embedding=False):
    a, b = ("embedding_A", "embedding_B") if embedding else ("A.weight", "B.weight")
    return {
        f"{module}.lora_{a}": normal(rank, inputs, seed=1),
        f"{module}.lora_{b}": normal(outputs, rank, seed=2),
    }


def product(tensors, module):
    a, b = (tensors[key] for key in sorted(tensors) if key.startswith(f"{module}.lora_"))
    return b @ a


def merged(folder, model):
    return tfz.combine(*tfz.load_peft(folder, model))


Q0, Q1 = "model.layers.0.q", "model.layers.1.q"
TABLE = "model.embed_tokens"
BOTH_Q = {**factors(Q0), **factors(Q1)}
