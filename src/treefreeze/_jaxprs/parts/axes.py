"""Rules for operations that add, remove, reorder or regroup axes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.parts.part import Held, Part, is_split
from treefreeze._jaxprs.parts.plan import Step, packed_step, rule, same_operation
from treefreeze._jaxprs.walk import atom_shape
from treefreeze._trees.leaves import Shape, is_traced


@rule("transpose")
def _transpose(eqn: JaxprEqn, part: Part) -> Step | None:
    sources = {axis: i for i, axis in enumerate(eqn.params["permutation"])}
    return same_operation(eqn, [part.moved(atom_shape(eqn.invars[0]), sources)], part)


@rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, part: Part) -> Step | None:
    shape, places = atom_shape(eqn.invars[0]), eqn.params["broadcast_dimensions"]
    sources = {axis: place for axis, place in enumerate(places) if shape[axis] > 1}
    return same_operation(eqn, [part.moved(shape, sources)], part, shape=part.packed_shape)


@rule("squeeze")
def _squeeze(eqn: JaxprEqn, part: Part) -> Step | None:
    need = part
    for axis in sorted(eqn.params["dimensions"]):
        need = need.with_axis(axis, 1, None)
    return same_operation(eqn, [need], part)


@rule("rev")
def _reverse(eqn: JaxprEqn, part: Part) -> Step | None:
    flipped = eqn.params["dimensions"]
    part = part.widened(axis for axis in flipped if is_traced(part.lines[axis]))
    lines = (
        length - 1 - part.indices(axis)[::-1] if axis in flipped else part.lines[axis]
        for axis, length in enumerate(part.shape)
    )
    return same_operation(eqn, [Part(part.shape, lines)], part)


@rule("reshape")
def _reshape(eqn: JaxprEqn, part: Part) -> Step | None:
    if eqn.params["dimensions"] is not None:
        return None
    shape = atom_shape(eqn.invars[0])
    groups = list(_groups(shape, part.shape))
    regrouped = [(old, new) for old, new in groups if len(old) > 1 or len(new) > 1]
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    sharded = any(is_split(aval.sharding) for aval in avals)
    for _, new in regrouped:
        if sharded or any(is_traced(part.lines[axis]) for axis in new):
            part = part.widened(new)
    need = part.moved(shape, {old[0]: new[0] for old, new in groups if (old, new) not in regrouped})
    if not any(axis in part.cut_axes for _, new in regrouped for axis in new):
        return same_operation(eqn, [need], part, new_sizes=part.packed_shape)

    # Seen with one axis for each group, the operand and the result are the same array.
    wanted = _merged(part, [new for _, new in groups])
    lines = list(need.lines)
    for (old, new), line in zip(groups, wanted.lines, strict=True):
        if (old, new) in regrouped and line is not None:
            for axis, indices in zip(
                old, np.unravel_index(line, [shape[a] for a in old]), strict=True
            ):
                lines[axis] = np.unique(indices)
    need = Part(shape, lines)
    found = _merged(need, [old for old, _ in groups])

    def run(operand: Any) -> Any:
        merged = Held(lax.reshape(operand, found.packed_shape), found)
        return lax.reshape(merged.take(wanted), part.packed_shape)

    return None if need.is_whole else packed_step([need], part, run)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, ignoring length 1."""
    olds, news = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[a] for a in left) - math.prod(new[a] for a in right):
            if gap < 0:
                left.append(olds.pop(0))
            else:
                right.append(news.pop(0))
        yield left, right


def _merged(part: Part, groups: list[list[int]]) -> Part:
    """The same elements, once each group of axes is flattened to one."""

    def line(axes: list[int]) -> Any:
        if len(axes) == 1 or not set(axes) & set(part.cut_axes):
            return part.lines[axes[0]]
        grid = np.ix_(*map(part.indices, axes))
        return np.ravel_multi_index(grid, [part.shape[axis] for axis in axes]).ravel()

    lengths = tuple(math.prod(part.shape[axis] for axis in axes) for axes in groups)
    return Part(lengths, map(line, groups))
