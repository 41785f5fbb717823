"""Rules for `checkpoint`, `cond`, `while` and `scan`. Their bodies close over the composites.

A `scan` becomes one loop for each stretch of steps in which the same leaves train. A loop over
frozen layers has no tangent unless its carry has one, so the backward pass stops by itself at the
first layer that trains.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from treefreeze._combined import blocks
from treefreeze._combined.composites import (
    Composite,
    Factored,
    LazyArray,
    Patched,
    Value,
    Values,
    flatten_values,
    leaves_of,
    levels,
)
from treefreeze._combined.quantized import QuantizedArray
from treefreeze._combined.rewriter import Rewriter, Rewritten, rewrites
from treefreeze._combined.shapes import indexed
from treefreeze._combined.skipping_dot import as_dot_general
from treefreeze._compat import (
    ClosedJaxpr,
    params_of,
    prevents_cse,
    primitive_name,
    scan_layout,
    while_layout,
)
from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.derivatives import chosen, substituted
from treefreeze._jaxpr.primitives import CUSTOM_VJPS, PLAIN_CALLS
from treefreeze._jaxpr.walk import (
    any_nested,
    apply,
    evaluate,
    has_side_effects,
    split_list,
    sub_jaxprs,
    trace_closure,
)
from treefreeze._regions.region import Block
from treefreeze._tree.flatten import replaced
from treefreeze._types import Operand, Operands

CARRIED = "carries it from step to step"

# Each loop is compiled on its own, so beyond this many, the gaps between layers train too.
_MOST_LOOPS = 12

# What to scan over, and a function from a step's index and its rows of that to the sequence's row.
_RowSource = tuple[Any, Callable[[Any, Any], Any]]


def forwarded_inputs(closed: ClosedJaxpr) -> list[int | None]:
    """For each result of a jaxpr, the position of the input that it returns unchanged, or `None`.

    `nnx.remat` and its like return every weight that they were given.
    """
    origins: dict[Var, int | None] = {var: i for i, var in enumerate(closed.jaxpr.invars)}
    for eqn in closed.jaxpr.eqns:
        for result, operand in forwarded_operands(eqn).items():
            if isinstance(atom := eqn.invars[operand], Var):
                origins[eqn.outvars[result]] = origins.get(atom)
    return [origins.get(atom) if isinstance(atom, Var) else None for atom in closed.jaxpr.outvars]


def forwarded_operands(eqn: JaxprEqn) -> dict[int, int]:
    """The results that an equation returns unchanged, each with its operand's position."""
    name = primitive_name(eqn)
    if name not in PLAIN_CALLS | {"cond", "remat2", "scan"}:
        return {}
    first, *others = map(forwarded_inputs, sub_jaxprs(eqn))
    found = {result: i for result, i in enumerate(first) if i is not None}
    if name == "cond":
        return {r: i + 1 for r, i in found.items() if all(other[r] == i for other in others)}
    if name == "scan":
        consts, carried = scan_layout(eqn)
        return {
            result: i
            for result, i in found.items()
            if (i == consts + result if result < carried else i >= consts + carried)
        }
    return found


class TracedBody:
    """A body, rewritten in a trace of its own. Results that it only forwards are left out."""

    unflatten: Callable[[Sequence[Any]], list[Any]]

    def __init__(self, rewriter: Rewriter, eqn: JaxprEqn, body: ClosedJaxpr, args: Any) -> None:
        self._passed_on = forwarded_operands(eqn)

        def run() -> Operands:
            results = rewriter.inside(eqn).run(body, args)
            made = [x for i, x in enumerate(results) if i not in self._passed_on]
            arrays, self.unflatten = flatten_values(made)
            return arrays

        self.closed, self.args = trace_closure(run)

    def results(self, made: Sequence[Any], operands: Sequence[Value]) -> list[Any]:
        supply, positions = iter(made), range(len(made) + len(self._passed_on))
        return [
            operands[self._passed_on[i]] if i in self._passed_on else next(supply)
            for i in positions
        ]


@rewrites((Composite, LazyArray), "remat2")
def _checkpoint(rewriter: Rewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    body = TracedBody(rewriter, eqn, sub_jaxprs(eqn)[0], operands)
    return body.results(body.unflatten(checkpoint_like(eqn, body.closed, body.args)), operands)


def checkpoint_like(eqn: JaxprEqn, body: ClosedJaxpr, args: Operands) -> Operands:
    """Run another body under a `checkpoint` like this one."""
    changes = {"prevent_cse": prevents_cse(eqn), "policy": as_dot_general(params_of(eqn)["policy"])}
    return list(apply(eqn, args, jaxpr=body.jaxpr, **changes))


@rewrites((Composite, QuantizedArray), "cond")
def _cond(rewriter: Rewriter, eqn: JaxprEqn, index: Value, *args: Value) -> Rewritten:
    if eqn.params.get("branches_platforms") is not None:
        return None
    branches = [TracedBody(rewriter, eqn, branch, args) for branch in sub_jaxprs(eqn)]
    samples = [branch.unflatten(branch.closed.out_avals) for branch in branches]
    alike = [all(_is_like(values[0], x) for x in values) for values in zip(*samples, strict=True)]
    unflatten = []

    def run(branch: TracedBody) -> Operands:
        inner, made = rewriter.inside(eqn), branch.unflatten(evaluate(branch.closed, branch.args))
        why = "has branches that train different parts of a result"
        made = [
            x if same else inner.whole(eqn, x, why) for x, same in zip(made, alike, strict=True)
        ]
        arrays, *unflatten[:] = flatten_values(made)
        return arrays

    arrays = lax.switch(rewriter.array(index), [functools.partial(run, b) for b in branches])
    made = [
        _reaching(x, leaves_of(values))
        for x, *values in zip(unflatten[0](arrays), *samples, strict=True)
    ]
    return branches[0].results(made, [index, *args])


def _reaching(x: Value, leaves: frozenset[str]) -> Value:
    if not isinstance(x, Composite):
        return x
    return dataclasses.replace(x, base=_reaching(x.base, leaves), leaves=leaves)


def _is_like(left: object, right: object) -> bool:
    ours, theirs = levels(left), levels(right)
    return 0 < len(ours) == len(theirs) and all(map(_is_like_level, ours, theirs))


def _is_like_level(left: Composite, right: Composite) -> bool:
    is_same_part = left.part.size == right.part.size == left.part.overlap(right.part).size
    return is_same_part and type(left) is type(right) and left.arrays == right.arrays


@rewrites((Composite, QuantizedArray), "while")
def _while(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    test, body, counts = while_layout(eqn)
    if atom_shape(test.jaxpr.outvars[0]):  # `vmap` has given each element a condition of its own.
        return None
    test_consts, consts, start = split_list(operands, *counts)
    changing = [i for i, origin in enumerate(forwarded_inputs(body)) if origin != len(consts) + i]

    def run(closed: ClosedJaxpr, consts: list[Any], carry: list[Any]) -> tuple[Rewriter, list[Any]]:
        inner = rewriter.inside(eqn)
        inner.mark_perturbed(carry)
        return inner, inner.run(closed, [*consts, *replaced(start, changing, carry)])

    def step(carry: list[Any]) -> list[Any]:
        inner, results = run(body, consts, carry)
        return [inner.whole(eqn, results[i], CARRIED) for i in changing]

    def goes_on(carry: list[Any]) -> Any:
        inner, results = run(test, test_consts, carry)
        return inner.array(results[0])

    carry = [rewriter.whole(eqn, start[i], CARRIED) for i in changing]
    return replaced(start, changing, lax.while_loop(goes_on, step, carry))


@rewrites((Composite, QuantizedArray), "scan")
def _scan(rewriter: Rewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    body, length, reverse = sub_jaxprs(eqn)[0], eqn.params["length"], eqn.params["reverse"]
    if not length:
        return None
    consts, start, sequences = split_list(operands, *scan_layout(eqn))
    unchanged = forwarded_operands(eqn)
    made = [i for i in range(len(eqn.outvars)) if i not in unchanged]
    carried, stacked = [i for i in made if i < len(start)], [i for i in made if i >= len(start)]
    after_custom_vjp = list(map(rewriter.is_after_custom_vjp, sequences))
    sequences = _scheduled(rewriter, eqn, sequences)
    carry_types = [body.in_avals[len(consts) + i] for i in carried]

    def laid_out(carry: Operands, types: list[Any]) -> Operands:
        # A body may shard a carry that came in whole, but each loop must start as the first did.
        return [blocks.sharded(Block.of(t.shape), x, t) for x, t in zip(carry, types, strict=True)]

    def run(steps: range, carry: Operands) -> tuple[list[Any], list[Any]]:
        pairs = zip(sequences, body.in_avals[len(consts) + len(start) :], strict=True)
        readers = [_reader(rewriter, x, row_type, steps, length) for x, row_type in pairs]
        builders: list[Callable[[Any], Any]] = []

        def step(carry: Operands, inputs: Any) -> tuple[Operands, list[Any]]:
            inner, (index, scanned) = rewriter.inside(eqn), inputs
            rows = [read(index, own) for (_, read), own in zip(readers, scanned, strict=True)]
            inner.mark_perturbed(
                [*carry, *chosen(rows, list(map(rewriter.is_perturbed, sequences)))]
            )
            inner.mark_after_custom_vjp(chosen(rows, after_custom_vjp))
            results = inner.run(body, [*consts, *replaced(start, carried, carry), *rows])
            writers = [_writer(inner, eqn, results[i]) for i in stacked]
            builders[:] = [build for _, build in writers]
            carry = [inner.whole(eqn, results[i], CARRIED) for i in carried]
            return laid_out(carry, carry_types), [x for x, _ in writers]

        inputs = jnp.arange(steps.start, steps.stop), [scanned for scanned, _ in readers]
        carry, stacks = lax.scan(step, carry, inputs, reverse=reverse, unroll=eqn.params["unroll"])
        return carry, [build(arrays) for build, arrays in zip(builders, stacks, strict=True)]

    carry = laid_out([rewriter.whole(eqn, start[i], CARRIED) for i in carried], carry_types)
    pieces = {}
    stretches = list(itertools.starmap(range, itertools.pairwise(_edges(sequences, length))))
    for steps in reversed(stretches) if reverse else stretches:
        carry, pieces[steps] = run(steps, carry)
        rewriter.mark_perturbed(pieces[steps])
    stacks = [
        rewriter.call(eqn, lambda *arrays: lax.concatenate(arrays, 0), *own)
        for own in zip(*map(pieces.get, stretches), strict=True)
    ]
    results = [operands[unchanged[i]] if i in unchanged else None for i in range(len(eqn.outvars))]
    carry = laid_out(carry, [eqn.outvars[i].aval for i in carried])
    return replaced(results, made, [*carry, *stacks])


def _layers(sequences: Sequence[Value]) -> list[np.ndarray]:
    """The steps that train, for each level of a sequence in which only some do."""
    return [x.part.axes[0] for own in sequences for x in levels(own) if 0 in x.part.cut_axes]


def _edges(sequences: Sequence[Value], length: int) -> list[int]:
    """The steps at which a sequence starts or stops training, and both ends."""
    changes = (np.setxor1d(line, line + 1).tolist() for line in _layers(sequences))
    return sorted({0, length}.union(*changes))


def _scheduled(rewriter: Rewriter, eqn: JaxprEqn, sequences: list[Any]) -> Values:
    """The sequences, with their trained steps widened if the `scan` cannot be split by them."""
    layers, length = _layers(sequences), eqn.params["length"]
    if layers and _has_backward_callback(sub_jaxprs(eqn)[0]):
        span, why = np.arange(length), "has a callback in its backward pass, which sees every step"
    elif len(_edges(sequences, length)) - 1 > _MOST_LOOPS:
        span = np.arange(min(line[0] for line in layers), max(line[-1] for line in layers) + 1)
        why = f"would have to be split into more than {_MOST_LOOPS} loops"
    else:
        return sequences

    def widened(x: Any, base: Value) -> Value:
        is_loose = 0 in x.part.cut_axes and 0 not in x.masked_axes
        part = x.part.with_line(0, span) if is_loose else x.part
        if isinstance(x, Factored):
            return x.changed(base, part, *x.arrays)
        return rewriter.whole(eqn, x, why) if part.is_whole else x.widened(part)

    return [x.rebuilt(x.root, widened) if _layers([x]) else x for x in sequences]


def _reader(rewriter: Rewriter, x: Value, row_type: Any, steps: range, length: int) -> _RowSource:
    """How the `steps` of a `scan` get their rows of the sequence `x`."""
    if isinstance(x, QuantizedArray) and (length == 1 or 0 in x.axes):
        return None, lambda index, _: x.cut({0: (index, 1)}, row_type)
    if not isinstance(x, Composite):
        array, is_frozen = rewriter.array(x), not rewriter.is_perturbed(x)
        if len(steps) < length and is_frozen:
            return None, lambda index, _: _row(array, index)
        rows = lax.slice_in_dim(array, steps.start, steps.stop)
        return rows, lambda _, row: _frozen_row(row) if is_frozen else row

    stack = x.root.read()
    piece = indexed(x, x.root, {0: np.asarray(steps)})
    if isinstance(piece, LazyArray):
        return None, lambda index, _: _row(stack, index)
    if not isinstance(piece, Composite):
        return piece, lambda _, row: row

    def by_step(factor: Operand) -> Operand:
        return jnp.broadcast_to(
            jnp.moveaxis(factor, 1, 0), (len(steps), len(factor), *factor.shape[2:])
        )

    def read(index: Operand, rows: Any) -> Value:
        row = _row(stack, index) if rows[0] is None else _frozen_row(rows[0])
        for level, own in zip(levels(piece), rows[1], strict=True):
            row = level.changed(row, Block.of(x.shape[1:], level.part.axes[1:]), *own)
        return row

    arrays = [
        list(map(by_step, level.arrays)) if isinstance(level, Factored) else level.arrays
        for level in levels(piece)
    ]
    return (stack if len(steps) == length else None, arrays), read


def _writer(rewriter: Rewriter, eqn: JaxprEqn, x: Value) -> tuple[Any, Callable[[Any], Any]]:
    """The arrays to stack for one result of a step, and how to make a value of the stacks."""
    if not isinstance(x, Patched):
        is_plain = rewriter.is_perturbed(x) or isinstance(x, Factored)
        return rewriter.whole(eqn, x, "stacks it"), (
            lambda stack: stack
        ) if is_plain else LazyArray.of
    lines, leaves = (None, *x.part.axes), x.leaves

    def build(stacks: Any) -> Patched:
        return Patched(
            LazyArray.of(stacks[0]), Block.of(stacks[0].shape, lines), stacks[1:], leaves
        )

    return (x.base.read(), x.values), build


def _frozen_row(row: Operand) -> LazyArray:
    """A step's row of a stack. To keep its transpose for the backward pass would copy the stack."""
    return LazyArray(lambda: row, rereads=True)


def _row(stack: Operand, index: Operand) -> LazyArray:
    """One row of a stack, read in place. To scan over a slice of the stack would copy it."""

    def read() -> Operand:
        return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)

    return LazyArray(read, rereads=True)


def _has_backward_callback(body: ClosedJaxpr) -> bool:
    if not any_nested(body.eqns, lambda eqn: primitive_name(eqn) in {"remat2", *CUSTOM_VJPS}):
        return False
    inputs, outputs = (list(map(is_inexact, v)) for v in (body.jaxpr.invars, body.jaxpr.outvars))
    found: list[ClosedJaxpr] = []

    def differentiate(args: Operands) -> None:
        def run(values: Operands) -> Operands:
            return chosen(evaluate(body, substituted(args, inputs, values)), outputs)

        results, pullback = jax.vjp(run, chosen(args, inputs))
        found.append(jax.make_jaxpr(pullback)(results))

    try:
        jax.make_jaxpr(differentiate)(body.in_avals)
    except Exception:  # The body has no backward pass, or none for an input that does not train.
        return False
    # `equinox.error_if` is a callback that declares no effect.
    return any_nested(
        found[0].eqns, lambda e: has_side_effects(e) or e.primitive.name == "pure_callback"
    )
