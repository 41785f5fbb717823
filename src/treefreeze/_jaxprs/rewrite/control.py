"""Rules for `checkpoint`, `cond` and `while`, whose bodies close over the composite values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxprs.rewrite.contraction import as_dot_general
from treefreeze._jaxprs.rewrite.elementwise import leaves_of
from treefreeze._jaxprs.rewrite.rewriter import Rewriter, apply, rewrites
from treefreeze._jaxprs.rewrite.values import (
    AdaptedValue,
    Composite,
    Frozen,
    PatchedValue,
    flatten_values,
)
from treefreeze._jaxprs.walk import (
    PLAIN_CALLS,
    ClosedJaxpr,
    atom_shape,
    evaluate,
    prevents_cse,
    scan_layout,
    split,
    sub_jaxprs,
    trace,
)
from treefreeze._trees.flatten import replaced

ANY_KIND = (PatchedValue, AdaptedValue, Frozen)
CARRIED = "carries it from step to step"


def forwarded(closed: ClosedJaxpr) -> list[int | None]:
    """For each result, the position of the input that it is, if it is one.

    `nnx.remat` and its like return every weight that they were given.
    """
    origins: dict[Var, int | None] = {var: i for i, var in enumerate(closed.jaxpr.invars)}
    for eqn in closed.jaxpr.eqns:
        for result, operand in passed_on(eqn).items():
            if isinstance(atom := eqn.invars[operand], Var):
                origins[eqn.outvars[result]] = origins.get(atom)
    return [origins.get(atom) if isinstance(atom, Var) else None for atom in closed.jaxpr.outvars]


def passed_on(eqn: JaxprEqn) -> dict[int, int]:
    """By position, the operand that each of some results is."""
    name = eqn.primitive.name
    if name not in PLAIN_CALLS | {"cond", "remat2", "scan"}:
        return {}
    first, *others = map(forwarded, sub_jaxprs(eqn))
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


class Staged:
    """A body, rewritten in a trace of its own. Results that it only passes on stay out of that."""

    unflatten: Callable[[Sequence[Any]], list[Any]]

    def __init__(self, rewriter: Rewriter, eqn: JaxprEqn, body: ClosedJaxpr, args: Any) -> None:
        self._passed_on = passed_on(eqn)

        def run() -> list[Any]:
            results = rewriter.inside(eqn).run(body, args)
            made = [x for i, x in enumerate(results) if i not in self._passed_on]
            arrays, self.unflatten = flatten_values(made)
            return arrays

        self.closed, self.args = trace(run)

    def results(self, made: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        supply, positions = iter(made), range(len(made) + len(self._passed_on))
        return [
            operands[self._passed_on[i]] if i in self._passed_on else next(supply)
            for i in positions
        ]


@rewrites(ANY_KIND, "remat2")
def _checkpoint(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    body = Staged(rewriter, eqn, sub_jaxprs(eqn)[0], operands)
    changes = {"prevent_cse": prevents_cse(eqn), "policy": as_dot_general(eqn.params["policy"])}
    arrays = apply(eqn, body.args, jaxpr=body.closed.jaxpr, **changes)
    return body.results(body.unflatten(arrays), operands)


@rewrites((PatchedValue, AdaptedValue), "cond")
def _cond(rewriter: Rewriter, eqn: JaxprEqn, index: Any, *args: Any) -> Any:
    if eqn.params.get("branches_platforms") is not None:
        return None
    branches = [Staged(rewriter, eqn, branch, args) for branch in sub_jaxprs(eqn)]
    samples = [branch.unflatten(branch.closed.out_avals) for branch in branches]
    alike = [all(_is_like(values[0], x) for x in values) for values in zip(*samples, strict=True)]
    unflatten = []

    def run(branch: Staged) -> list[Any]:
        inner, made = rewriter.inside(eqn), branch.unflatten(evaluate(branch.closed, branch.args))
        why = "has branches that train different parts of a result"
        made = [
            x if same else inner.whole(eqn, x, why) for x, same in zip(made, alike, strict=True)
        ]
        arrays, *unflatten[:] = flatten_values(made)
        return arrays

    arrays = lax.switch(rewriter.array(index), [functools.partial(run, b) for b in branches])
    made = [
        type(x)(x.base, x.part, x.arrays, leaves_of(values)) if isinstance(x, Composite) else x
        for x, *values in zip(unflatten[0](arrays), *samples, strict=True)
    ]
    return branches[0].results(made, [index, *args])


def _is_like(left: Any, right: Any) -> bool:
    if not isinstance(left, Composite) or not isinstance(right, Composite):
        return False
    is_same_part = left.part.size == right.part.size == left.part.overlap(right.part).size
    return is_same_part and type(left) is type(right) and left.arrays == right.arrays


@rewrites((PatchedValue, AdaptedValue), "while")
def _while(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    if atom_shape(test.jaxpr.outvars[0]):  # `vmap` has given each element a condition of its own.
        return None
    test_consts, consts, start = split(
        operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    )
    changing = [i for i, origin in enumerate(forwarded(body)) if origin != len(consts) + i]

    def run(closed: ClosedJaxpr, consts: list[Any], carry: list[Any]) -> tuple[Rewriter, list[Any]]:
        inner = rewriter.inside(eqn)
        inner.note_moving(carry)
        return inner, inner.run(closed, [*consts, *replaced(start, changing, carry)])

    def step(carry: list[Any]) -> list[Any]:
        inner, results = run(body, consts, carry)
        return [inner.whole(eqn, results[i], CARRIED) for i in changing]

    def goes_on(carry: list[Any]) -> Any:
        inner, results = run(test, test_consts, carry)
        return inner.array(results[0])

    carry = [rewriter.whole(eqn, start[i], CARRIED) for i in changing]
    return replaced(start, changing, lax.while_loop(goes_on, step, carry))
