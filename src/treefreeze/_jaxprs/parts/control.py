"""Rules for `checkpoint` and `cond`, which plan their bodies in turn."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.parts.part import Part, join
from treefreeze._jaxprs.parts.plan import Plan, Step, rule
from treefreeze._jaxprs.walk import bind, prevents_cse, sub_jaxprs, trace


@rule("remat2")
def _checkpoint(eqn: JaxprEqn, *parts: Part | None) -> Step:
    body = Plan(sub_jaxprs(eqn)[0], parts)

    def run(operands: list[Any]) -> list[Any]:
        # A new `jax.checkpoint` would not know that it is in a backward pass, and XLA would be free
        # to keep the forward pass's values after all.
        closed, args = trace(lambda: body.packed_results(operands))
        results = iter(bind(eqn, args, jaxpr=closed.jaxpr, prevent_cse=prevents_cse(eqn)))
        return [part and next(results) for part in parts]

    return Step(body.inputs, parts, run, [body])


@rule("cond")
def _cond(eqn: JaxprEqn, *parts: Part | None) -> Step | None:
    if eqn.params.get("branches_platforms") is not None:
        return None
    branches = [Plan(branch, parts) for branch in sub_jaxprs(eqn)]
    needs = map(join, zip(*(branch.inputs for branch in branches), strict=True))

    def run(operands: list[Any]) -> list[Any]:
        index, *inputs = operands
        thunks = [lambda branch=branch: branch.packed_results(inputs) for branch in branches]
        return jax.lax.switch(index.value, thunks)

    return Step([Part(()), *needs], parts, run, branches)
