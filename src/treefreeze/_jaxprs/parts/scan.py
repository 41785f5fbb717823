"""The rule for `scan`: one loop for each stretch of steps of which the same is needed.

For the last layers of a stack, the forward loop becomes one that stores nothing followed by one
that stores residuals, and the backward loop stops early.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.sharding import PartitionSpec

from treefreeze._jaxprs.parts.part import Held, Part, join
from treefreeze._jaxprs.parts.plan import Needs, Plan, Step, rule, take_all
from treefreeze._jaxprs.walk import ClosedJaxpr, scan_layout, split, sub_jaxprs
from treefreeze._trees.leaves import is_traced

# Each loop is compiled on its own, so beyond this many, the gaps between steps are computed too.
_MOST_LOOPS = 12


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """Consecutive steps, and the plan for each of them."""

    steps: np.ndarray
    body: Plan


@rule("scan")
def _scan(eqn: JaxprEqn, *parts: Part | None) -> Step | None:
    if not eqn.params["length"]:
        return None
    loop = _Loop(eqn, parts)
    bodies = [stretch.body for stretch in loop.stretches]
    return Step(loop.needs(), loop.gives(), loop.run, bodies) if bodies else None


class _Loop:
    """A `scan`, from constants, a carry and sequences to a carry and stacked results."""

    def __init__(self, eqn: JaxprEqn, parts: Needs) -> None:
        self.eqn, self.length = eqn, eqn.params["length"]
        self.body = sub_jaxprs(eqn)[0]
        self.layout = scan_layout(eqn)
        self.carried = self.layout[1]
        carry, stacked = split(parts, self.carried)
        self.stacked = self._schedule(stacked)
        self.stretches = list(self._plan_from_the_end(carry))[::-1]

    def _schedule(self, stacked: list[Any]) -> list[Any]:
        """The stacked results' parts, with steps added until they can be told apart by stretch."""
        # `equinox.error_if` is a callback that declares no effect, yet must see every step.
        every_step = _calls_back(self.body)
        stacked = [
            p and (p.widened([0]) if every_step or is_traced(p.lines[0]) else p) for p in stacked
        ]
        if len(self._edges(stacked)) - 1 <= _MOST_LOOPS:
            return stacked
        wanted = np.concatenate([p.lines[0] for p in stacked if p and 0 in p.cut_axes])
        span = np.arange(wanted.min(), wanted.max() + 1)
        return [p.with_line(0, span, p.shape) if p and 0 in p.cut_axes else p for p in stacked]

    def _edges(self, stacked: list[Any]) -> list[int]:
        """The steps at which a stacked result starts or stops being needed, and both ends."""
        lines = [part.lines[0] for part in stacked if part and 0 in part.cut_axes]
        return sorted(
            {0, self.length}.union(*(np.setxor1d(line, line + 1).tolist() for line in lines))
        )

    def _plan_from_the_end(self, carry: list[Any]) -> Iterator[_Stretch]:
        bounds = list(itertools.pairwise(self._edges(self.stacked)))
        for start, stop in bounds if self.eqn.params["reverse"] else reversed(bounds):
            rows = [
                p.without_axis(0) if p and start in p.indices(0) else None for p in self.stacked
            ]
            body = self._steady_plan(carry, rows)
            carry = list(body.wanted[: self.carried])
            if body.steps or any(body.wanted):
                yield _Stretch(np.arange(start, stop), body)

    def _steady_plan(self, carry: list[Any], rows: list[Any]) -> Plan:
        """A plan for one step that needs no more of the carry than it passes on."""
        while True:
            body = Plan(self.body, [*carry, *rows])
            grown = list(map(join, zip(carry, split(body.inputs, *self.layout)[1], strict=True)))
            if grown == carry:
                return body
            # A part that has grown once might go on growing by one index at a time.
            carry = [
                new if old is None or new == old else Part(old.shape)
                for old, new in zip(carry, grown, strict=True)
            ]

    def needs(self) -> Needs:
        def of_stretch(stretch: _Stretch) -> Needs:
            consts, _, rows = split(stretch.body.inputs, *self.layout)
            sequences = [row and row.with_axis(0, self.length, stretch.steps) for row in rows]
            return [*consts, *stretch.body.wanted[: self.carried], *sequences]

        nothing = [None] * len(self.eqn.invars)
        return list(map(join, zip(nothing, *map(of_stretch, self.stretches), strict=True)))

    def gives(self) -> Needs:
        # If the last steps were dropped then this carry is not the final one, but nothing reads it.
        return [*self.stretches[-1].body.wanted[: self.carried], *self.stacked]

    def run(self, operands: list[Any]) -> list[Any]:
        consts, carry, sequences = split(operands, *self.layout)
        stacked: list[Any] = [None] * len(self.stacked)
        for stretch in self.stretches:
            carry, stacked = self._run_stretch(stretch, consts, carry, sequences, stacked)
        final = [held and held.value for held in carry]
        return [*_laid_out(final, self.gives(), self.eqn.outvars), *stacked]

    def _run_stretch(
        self,
        stretch: _Stretch,
        consts: list[Any],
        carry: list[Any],
        sequences: list[Any],
        stacked: list[Any],
    ) -> tuple[list[Any], list[Any]]:
        # Slicing a sequence for this stretch, or joining results afterwards, would copy it. So an
        # array that has other steps too is read or written in place, one row at a time.
        body, steps = stretch.body, stretch.steps
        const_needs, _, row_needs = split(body.inputs, *self.layout)
        carry_parts, row_parts = split(body.wanted, self.carried)
        consts = _hold(take_all(consts, const_needs), const_needs)
        read = {i: sequences[i] for i, need in enumerate(row_needs) if need}
        written = {i: self.stacked[i] for i, part in enumerate(row_parts) if part}
        scanned = {i: x.value for i, x in read.items() if x.part.packed_shape[0] == len(steps)}
        carry_vars = split(self.body.jaxpr.invars, *self.layout)[1]
        avals = [var.aval for var in self.eqn.outvars[self.carried :]]
        buffers = {
            i: part.zeros(avals[i]) if stacked[i] is None else stacked[i]
            for i, part in written.items()
            if part.packed_shape[0] > len(steps)
        }

        def row_of(part: Part, count: Any) -> Any:
            return count + int(np.searchsorted(part.indices(0), steps[0]))

        def step(state: Any, inputs: Any) -> Any:
            (carry, buffers), (count, scanned) = state, inputs
            rows: list[Any] = [None] * len(sequences)
            for i, x in read.items():
                row = scanned[i] if i in scanned else _read_row(x.value, row_of(x.part, count))
                rows[i] = Held(row, x.part.without_axis(0))
            carry = _hold(_laid_out(carry, carry_parts, carry_vars), carry_parts)
            results = body.packed_results([*consts, *carry, *rows])
            carry, results = split(results, self.carried)
            buffers = {
                i: _write_row(b, results[i], row_of(written[i], count)) for i, b in buffers.items()
            }
            return (carry, buffers), {i: results[i] for i in written if i not in buffers}

        (carry, buffers), fresh = lax.scan(
            step,
            (take_all(carry, carry_parts), buffers),
            (lax.iota(np.int32, len(steps)), scanned),
            reverse=self.eqn.params["reverse"],
            unroll=self.eqn.params["unroll"],
        )
        changed = buffers | fresh
        return _hold(carry, carry_parts), [changed.get(i, old) for i, old in enumerate(stacked)]


def _hold(values: list[Any], parts: Needs) -> list[Held | None]:
    return [part and Held(value, part) for value, part in zip(values, parts, strict=True)]


def _laid_out(values: list[Any], parts: Needs, variables: Sequence[Var]) -> list[Any]:
    # A carry that starts as a constant may be sharded as it leaves the body, but not as it enters.
    triples = zip(values, parts, variables, strict=False)
    return [part and part.laid_out(value, var.aval) for value, part, var in triples]


def _read_row(array: Any, row: Any) -> Any:
    return lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)


def _write_row(array: Any, value: Any, row: Any) -> Any:
    sharding = jax.typeof(value).sharding
    if sharding.mesh.explicit_axes and jax.typeof(array).sharding.mesh.empty:
        array = jax.reshard(array, sharding.update(spec=PartitionSpec(None, *sharding.spec)))
    return lax.dynamic_update_index_in_dim(array, value, row, 0, allow_negative_indices=False)


def _calls_back(closed: ClosedJaxpr) -> bool:
    return any(
        eqn.primitive.name == "pure_callback" or any(map(_calls_back, sub_jaxprs(eqn)))
        for eqn in closed.jaxpr.eqns
    )
