"""Run a function for blocks of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treefreeze._elements.region import Block
from treefreeze._jaxprs.parts import arithmetic, axes, control, indexing, pieces, scan  # noqa: F401
from treefreeze._jaxprs.parts.fallbacks import Fallbacks
from treefreeze._jaxprs.parts.forwarding import forwarded
from treefreeze._jaxprs.parts.part import Held, Part
from treefreeze._jaxprs.parts.plan import Plan, whole
from treefreeze._jaxprs.walk import trace


def gradient_blocks(
    thunk: Callable[[], tuple[Any, list[Any]]], blocks: Sequence[Block | None]
) -> tuple[Any, list[Any], dict[int, str]]:
    """Call a function that returns `(results, gradients)`, for one block of each gradient.

    Returns:
        The results; the gradients, each packed, or whole if it has no block or could not be had for
        less; and by position, why each gradient that has a block was computed whole.
    """
    treedefs = []

    def flat() -> list[Any]:
        results, gradients = thunk()
        leaves, treedef = jax.tree.flatten(results)
        treedefs.append(treedef)
        return [*gradients, *leaves]

    closed, args = trace(flat)
    wanted: list[Any] = list(map(whole, closed.jaxpr.outvars))
    passed_on = {i: args[arg] for i, arg in enumerate(forwarded(closed)) if arg is not None}
    for position, block in enumerate(blocks):
        passed_on.pop(position, None)
        if block is not None:
            wanted[position] = Part(block.shape, block.axes)
    plan = Plan(closed, [None if i in passed_on else part for i, part in enumerate(wanted)])
    found = plan.run(list(map(Held, args, map(whole, closed.jaxpr.invars))))
    values = [
        passed_on[i] if i in passed_on else held.value if held.part.is_whole else held.take(part)
        for i, (held, part) in enumerate(zip(found, wanted, strict=True))
    ]
    fallbacks = Fallbacks(plan)
    reasons = {i: reason for i in range(len(blocks)) if (reason := fallbacks.reason(i))}
    gradients = list(map(jnp.asarray, values[: len(blocks)]))
    return treedefs[0].unflatten(values[len(blocks) :]), gradients, reasons
