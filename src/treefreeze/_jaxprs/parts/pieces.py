"""Rules for operations that cut an array into pieces or put it together, at fixed places.

A piece that lies outside the wanted part is not needed, and so neither is the work behind it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.parts.part import Axis, Part, join
from treefreeze._jaxprs.parts.plan import (
    Needs,
    Step,
    packed_step,
    rebind,
    rule,
    same_operation,
)
from treefreeze._jaxprs.walk import atom_shape
from treefreeze._trees.leaves import is_traced


@rule("slice")
def _slice(eqn: JaxprEqn, part: Part) -> Step | None:
    shape = atom_shape(eqn.invars[0])
    strides = eqn.params["strides"] or [1] * len(shape)
    steps = enumerate(zip(eqn.params["start_indices"], strides, strict=True))
    lines = (int(start) + int(stride) * part.indices(axis) for axis, (start, stride) in steps)
    return packed_step([Part(shape, lines)], part, lambda operand: operand)


@rule("split")
def _split(eqn: JaxprEqn, *parts: Part | None) -> Step:
    axis, shape = eqn.params["axis"], atom_shape(eqn.invars[0])
    starts = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    pieces = [
        part and part.with_line(axis, start + part.indices(axis), shape)
        for part, start in zip(parts, starts, strict=False)
    ]
    return _cut(pieces, parts, lambda piece: piece)


@rule("unstack")
def _unstack(eqn: JaxprEqn, *parts: Part | None) -> Step:
    axis = eqn.params["axis"]
    pieces = [part and part.with_axis(axis, len(parts), [i]) for i, part in enumerate(parts)]
    return _cut(pieces, parts, lambda piece: lax.squeeze(piece, [axis]))


def _cut(pieces: Needs, gives: Needs, finish: Callable[[Any], Any]) -> Step:
    def run(operands: list[Any]) -> list[Any]:
        return [piece and finish(operands[0].take(piece)) for piece in pieces]

    return Step([join(pieces)], gives, run)


@rule("concatenate")
def _concatenate(eqn: JaxprEqn, part: Part) -> Step | None:
    axis = eqn.params["dimension"]
    part = _known_along(eqn, part, [axis])
    needs, line = [], part.indices(axis)
    for shape in map(atom_shape, eqn.invars):
        inside = line[(line >= 0) & (line < shape[axis])]
        needs.append(part.with_line(axis, inside, shape) if len(inside) else None)
        line = line - shape[axis]
    return _assemble(eqn, needs, part)


@rule("stack")
def _stack(eqn: JaxprEqn, part: Part) -> Step | None:
    axis = eqn.params["axis"]
    part = _known_along(eqn, part, [axis])
    chosen, need = set(part.indices(axis)), part.without_axis(axis)
    return _assemble(eqn, [need if i in chosen else None for i in range(len(eqn.invars))], part)


def _assemble(eqn: JaxprEqn, needs: Needs, part: Part) -> Step | None:
    def run(*pieces: Any) -> Any:
        return rebind(eqn, [piece for piece in pieces if piece is not None], part)

    return packed_step(needs, part, run)


@rule("pad")
def _pad(eqn: JaxprEqn, part: Part) -> Step | None:
    shape, config = atom_shape(eqn.invars[0]), list(eqn.params["padding_config"])
    padded = [axis for axis, widths in enumerate(config) if any(widths)]
    part = _known_along(eqn, part, padded).widened(axis for axis in padded if config[axis][2])
    lines = list(part.lines)
    for axis in set(padded) & set(part.cut_axes):
        line = part.lines[axis] - config[axis][0]
        before, after = int(np.sum(line < 0)), int(np.sum(line >= shape[axis]))
        lines[axis], config[axis] = line[before : len(line) - after], (before, after, 0)
    need, scalar = Part(shape, lines), Part(())
    if 0 not in need.packed_shape:
        return same_operation(eqn, [need, scalar], part, padding_config=tuple(config))

    def only_padding(_: None, value: Any) -> Any:
        return lax.full_like(part.zeros(eqn.outvars[0].aval), value)

    return packed_step([None, scalar], part, only_padding)


def _known_along(eqn: JaxprEqn, part: Part, axes: Sequence[Axis]) -> Part:
    """Widen the axes along which it is not known, or not simple, where each piece goes."""
    aval: Any = eqn.outvars[0].aval
    spec = aval.sharding.spec
    return part.widened(a for a in axes if is_traced(part.lines[a]) or spec[a] is not None)
