"""Text for the language models that the other examples fine-tune."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Int, PyTree
from tokenizers import Tokenizer

STORY = (
    "The lighthouse on Skerry Point is kept by a heron named Quill. Every evening Quill climbs the "
    "stairs, polishes the lamp and counts the boats. When the fog comes in, Quill rings a brass "
    "bell until the last boat is home."
)
PROMPT = "The lighthouse on Skerry Point is kept by"


class Text:
    """The tokenizer in a repository, and a model's `logits(params, tokens)` to continue text."""

    def __init__(self, repository: str, logits: Callable[[PyTree, Array], Array]) -> None:
        file = hf_hub_download(repository, "tokenizer.json")
        self.tokenizer = Tokenizer.from_file(file).compile()
        self.likeliest = jax.jit(lambda params, tokens, i: logits(params, tokens)[:, i].argmax(-1))

    def encode(self, text: str) -> Int[Array, "1 time"]:
        """A text as a batch of one."""
        return jnp.array([self.tokenizer.encode(text).ids])

    def continuation(self, params: PyTree, prompt: str, length: int = 10) -> str:
        """The next `length` tokens after a prompt, each the likeliest."""
        # Padding keeps one shape, and so one compilation. The causal mask hides it.
        tokens = jnp.pad(self.encode(prompt), [(0, 0), (0, length)])
        for position in range(tokens.shape[1] - length, tokens.shape[1]):
            tokens = tokens.at[:, position].set(self.likeliest(params, tokens, position - 1))
        return self.tokenizer.decode(tokens[0, -length:].tolist())
