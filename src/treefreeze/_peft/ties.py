"""Tied weights, which PyTorch has at several places and a checkpoint stores at one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from treefreeze._errors import quoted
from treefreeze._peft.modules import is_head, is_token_table, module_of
from treefreeze._tree.leaves import is_array, is_traced, on_host, shape_of

INSTEAD_OF_ROWS = 'Train all of the table, and an "lm_head.weight" of its own or `tied` to it.'


def readers(name: str, names: Collection[str]) -> list[str]:
    """The places through which a model reads a leaf, if it never uses the leaf's own module.

    These are the embeddings that are tied to the `shared` table of T5 or BART, and the bias that
    is tied to that of BERT's prediction head. What PEFT does to such a leaf's module has no effect.
    """
    if match := re.fullmatch(r"(.*\.)?shared\.weight", name):
        parent = re.escape(match[1] or "")
        stack = re.compile(rf"({parent}(text_)?(en|de)coder)\.(embed_|(block|layers?)\.\d)")
        return sorted({f"{m[1]}.embed_tokens.weight" for m in map(stack.match, names) if m})
    if f".{name}".endswith((".predictions.bias", ".lm_head.bias")):
        head = module_of(name)  # A plain linear layer has no modules inside it.
        if any(module_of(other).startswith(f"{head}.") for other in names):
            return [f"{head}.decoder.bias"]
    return []


def left_out(names: Collection[str]) -> dict[str, str]:
    """The `readers` that are not among `names`, each with the leaf that it reads."""
    return {place: name for name in names for place in readers(name, names) if place not in names}


def is_shared_table(name: str, names: Collection[str]) -> bool:
    return name.endswith(".weight") and bool(readers(name, names))


def may_have_copies(name: str, names: Collection[str]) -> bool:
    return is_head(name) or is_token_table(name) or is_shared_table(name, names)


def copies(name: str, leaves: Mapping[str, Any]) -> list[str]:
    """The leaves that have the values of a token table or output layer, since PyTorch ties them."""
    if not may_have_copies(name, leaves):
        return []
    shared = [table for table in leaves if is_shared_table(table, leaves)]
    groups = ([table, *readers(table, leaves)] for table in shared)
    # Other tables can be equal and not tied, as those of two towers from one checkpoint are.
    kin = next((group for group in groups if name in group), [])
    if is_head(name):
        kin = [*shared, *filter(is_token_table, leaves)]
    else:
        kin += filter(is_head, leaves)
    kin = [other for other in kin if other != name and other in leaves]
    return [other for other in kin if same_values(leaves[other], leaves[name])]


def why_no_rows(table: str, leaves: Mapping[str, Any]) -> str | None:
    """A clause on why PEFT would put rows of a `shared` table in the wrong places, if it would."""
    if not is_shared_table(table, leaves):
        return None
    for head in filter(is_head, leaves):
        if not same_values(leaves[head], leaves[table]):
            return f"PEFT would give its rows to {quoted(head)} too, though the two are not tied"
    if not passes_rows_on(table, leaves):
        return "PEFT does not pass its rows on to the layers of a Marian model"
    return None


def passes_rows_on(name: str, names: Collection[str]) -> bool:
    """Whether rows of this place reach those tied to it. Only the input embedding's do."""
    for table in (table for table in names if is_shared_table(table, names)):
        if name == table or name in readers(table, names):
            # Marian's input embedding is the encoder's. It is BART with norms only in its layers.
            encoder = f"{table.removesuffix('shared.weight')}encoder."
            norms = [x for x in names if x.startswith(encoder) and "norm" in x]
            is_marian = norms and all(x.startswith(f"{encoder}layers.") for x in norms)
            return name == (f"{encoder}embed_tokens.weight" if is_marian else table)
    return not is_head(name)


def same_values(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if not all(is_array(x) and hasattr(x, "astype") and not is_traced(x) for x in (left, right)):
        return False
    return shape_of(left) == shape_of(right) and np.array_equal(on_host(left), on_host(right))


def one_sided(table: str) -> str:
    """The message for a table that may be tied, which PEFT changes only as an embedding."""
    return (
        f"PEFT changes {quoted(table)} only where it embeds the input. This model has no output "
        "layer of its own, so if it also scores tokens with that table, the two will disagree. To "
        "change a tied embedding on both sides, train rows of it. To untie it, give the model an "
        '"lm_head.weight" of its own.'
    )
