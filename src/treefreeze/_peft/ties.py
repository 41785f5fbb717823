"""Tied weights, which PyTorch has at several places and a checkpoint stores at one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from treefreeze._errors import quoted
from treefreeze._peft.modules import is_head, is_token_table, module_of
from treefreeze._tree.leaves import is_array, is_traced, on_host, shape_of


def readers(name: str, names: Collection[str]) -> list[str]:
    """The places through which a model reads a leaf, if it never uses the leaf's own module.

    These are the embeddings that are tied to the `shared` table of T5 or BART, and the bias that
    is tied to that of BERT's prediction head. What PEFT does to such a leaf's module has no effect.
    """
    if match := re.fullmatch(r"(.*\.)?shared\.weight", name):
        parent = re.escape(match[1] or "")
        stack = re.compile(rf"({parent}(text_)?(en|de)coder)\.(embed_|(block|layers?)\.\d)")
        return sorted({f"{m[1]}.embed_tokens.weight" for m in map(stack.match, names) if m})
    is_head_bias = name.endswith(("predictions.bias", "lm_head.bias"))
    if is_head_bias and f"{module_of(name)}.weight" not in names:
        return [f"{module_of(name)}.decoder.bias"]
    return []


def left_out(names: Collection[str]) -> dict[str, str]:
    """The `readers` that are not among `names`, each with the leaf that it reads."""
    return {place: name for name in names for place in readers(name, names) if place not in names}


def is_shared_table(name: str, names: Collection[str]) -> bool:
    return name.endswith(".weight") and bool(readers(name, names))


def copies(name: str, leaves: Mapping[str, Any]) -> list[str]:
    """The leaves that have the values of a token table or output layer, since PyTorch ties them."""
    if not (is_head(name) or is_token_table(name) or is_shared_table(name, leaves)):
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


def untied_head(table: str, leaves: Mapping[str, Any]) -> str | None:
    """An output layer with values of its own, to which PEFT still gives a `shared` table's rows."""
    heads = filter(is_head, leaves) if is_shared_table(table, leaves) else ()
    return next((head for head in heads if not same_values(leaves[head], leaves[table])), None)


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
