"""Results that a program only passes on from its inputs.

`nnx.remat` returns every weight that it was given. Through a `scan`, that would copy a whole stack
of frozen layers at each training step.
"""

from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxprs.walk import PLAIN_CALLS, ClosedJaxpr, scan_layout, sub_jaxprs


def forwarded(closed: ClosedJaxpr) -> list[int | None]:
    """For each result, the position of the input that it is, if it is one."""
    origins: dict[Var, int | None] = {var: i for i, var in enumerate(closed.jaxpr.invars)}
    for eqn in closed.jaxpr.eqns:
        for result, operand in _passed_on(eqn).items():
            if isinstance(atom := eqn.invars[operand], Var):
                origins[eqn.outvars[result]] = origins.get(atom)
    return [origins.get(atom) if isinstance(atom, Var) else None for atom in closed.jaxpr.outvars]


def _passed_on(eqn: JaxprEqn) -> dict[int, int]:
    """By position, the operand that each of some results is."""
    if eqn.primitive.name not in PLAIN_CALLS | {"remat2", "scan"}:
        return {}
    # Of a loop's results, only the rows of a sequence that it stacks again are looked for.
    consts, carried = scan_layout(eqn) if eqn.primitive.name == "scan" else (0, 0)
    pairs = list(enumerate(forwarded(sub_jaxprs(eqn)[0])))[carried:]
    return {result: i for result, i in pairs if i is not None and i >= consts + carried}
