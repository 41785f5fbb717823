"""The rule for operations that move elements to places that no rounding decides."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.walk import apply, bind
from treefreeze._soften.draws import NOBODY, Draw, Noise
from treefreeze._soften.softener import REARRANGEMENTS, Softener, softens
from treefreeze._soften.values import (
    Perturbed,
    Rounded,
    Value,
    Values,
    adds_draws,
    are_few,
    are_shared,
    draws_of,
    unwrapped,
)
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand

# The operands that are moved. The others are indices.
_MOVED = {
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "scatter": slice(0, None, 2),
    "select_n": slice(1, None),
}


@softens(*REARRANGEMENTS)
def move(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    if not any(map(draws_of, operands)):
        return _with_masks(eqn, operands)
    is_linear = eqn.primitive.name in REARRANGEMENTS
    if are_shared(operands) and are_few(operands):
        return softener.defer(eqn, operands, is_linear=is_linear)

    # Each element comes from one operand, so their first draws can be one draw, and so on.
    slots = [_by_slot(draws_of(x)) for x in operands]
    merged = {}
    for slot in dict.fromkeys(slot for own in slots for slot in own):
        sources = [source for own in slots if slot in own for source in own[slot].sources]
        labels = [own[slot].ids if slot in own else np.int32(NOBODY) for own in slots]
        results = _moved_labels(eqn, operands, labels, NOBODY)
        merged[slot] = [Draw.of(slot[0], ids, sources) for ids in results]

    moved = [[[merged[x][i] for x in own] for own in slots] for i in range(len(eqn.outvars))]
    return softener.defer(eqn, operands, moved, is_linear=is_linear)


@softens("select_n")
def _select(softener: Softener, eqn: JaxprEqn, which: Value, *cases: Value) -> Values | None:
    operands, x = (which, *cases), cases[-1]
    # Under `vmap`, a branch gets `where(is_taken, x, stop_gradient(x))`, which is no mixture.
    if (
        draws_of(which)
        and isinstance(x, Perturbed | Rounded)
        and softener.cache.get((x, "stopped")) is cases[0]
    ):
        is_taken = softener.mean(which) != 0
        return [guarded(x, is_taken)]
    # A chain of `where` must not feel the noise of all its cases at once.
    if not adds_draws(operands):
        return None
    if not draws_of(which):
        return move(softener, eqn, *operands)
    if is_inexact(eqn.outvars[0]) and not are_few(operands):
        means = [Perturbed(softener.mean(x)) if draws_of(x) else x for x in cases]
        return softener.apply(eqn, [which, *means])
    return None


def guarded(x: Value, is_used: Operand) -> Value:
    """The same value, through which a branch that is not taken cannot spoil the gradient."""
    if not isinstance(x, Perturbed):
        return x
    return dataclasses.replace(x, array=jnp.where(is_used, x.array, lax.stop_gradient(x.array)))


def _by_slot(draws: Sequence[Draw]) -> dict[tuple[Noise, int], Draw]:
    """Each draw, by its noise and by how many before it have that noise."""
    slots, counts = {}, collections.Counter[Noise]()
    for draw in draws:
        slots[draw.noise, counts[draw.noise]] = draw
        counts[draw.noise] += 1
    return slots


def _with_masks(eqn: JaxprEqn, operands: Sequence[Value]) -> Values | None:
    """The results, if only some of the moved elements are perturbed, and it is known which."""
    moved = range(len(operands))[_MOVED.get(eqn.primitive.name, slice(None))]
    masks = [x.mask if isinstance(x, Perturbed) else np.False_ for x in operands]
    if any(is_traced(x) for i, x in enumerate(operands) if i not in moved) or all(
        masks[i] is None for i in moved
    ):
        return None
    labels = _moved_labels(eqn, operands, [np.True_ if x is None else x for x in masks], 0)
    pairs = zip(bind(eqn, list(map(unwrapped, operands))), labels, strict=True)
    return [Perturbed(x, None if mask.all() else mask) if mask.any() else x for x, mask in pairs]


def _moved_labels(
    eqn: JaxprEqn, operands: Sequence[Value], labels: Sequence[Any], fill: int
) -> list[Any]:
    """The results, with a label in place of each moved element. Labels broadcast to operands."""
    if len(operands) == 1 and not labels[0].ndim:
        return [labels[0]] * len(eqn.outvars)
    if eqn.primitive.name == "broadcast_in_dim":
        lengths = dict(zip(eqn.params["broadcast_dimensions"], labels[0].shape, strict=True))
        rank = len(atom_shape(eqn.outvars[0]))
        return [labels[0].reshape([lengths.get(axis, 1) for axis in range(rank)])]
    moved = range(len(operands))[_MOVED.get(eqn.primitive.name, slice(None))]
    inputs: list[Any] = [labels[i] if i in moved else x for i, x in enumerate(operands)]
    is_known = not any(map(is_traced, inputs))
    with jax.ensure_compile_time_eval() if is_known else contextlib.nullcontext():
        pairs = zip(inputs, eqn.invars, strict=True)
        inputs = [jnp.broadcast_to(x, atom_shape(atom)) for x, atom in pairs]
        results = apply(eqn, inputs, **dict.fromkeys(eqn.params.keys() & {"fill_value"}, fill))
    results = results if eqn.primitive.multiple_results else [results]
    return list(map(np.asarray, results)) if is_known else list(results)
