"""Which inputs of a program can reach its output with a derivative, and what stops the others."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxprs.derivatives import spread, trace_jvp, trace_vjp
from treefreeze._jaxprs.explain.sites import CUSTOM_CALLS, Labelled, Site
from treefreeze._jaxprs.operations import BARRIERS
from treefreeze._jaxprs.repair.marker import is_repair
from treefreeze._jaxprs.walk import (
    PLAIN_CALLS,
    ClosedJaxpr,
    close,
    is_inexact,
    is_plain_array,
    scan_layout,
    split,
    sub_jaxprs,
)

# The ways from a value to the output. Each is the site at which the derivative stops on its way
# back, or `OPEN` if there is none.
Routes = frozenset[Site | None]
OPEN = None
_NOWHERE: Routes = frozenset()


def routes_to_output(labels: Labelled) -> list[Routes]:
    """The routes from each input of a program with one output."""
    return _Search(labels).through(labels.program, [frozenset([OPEN])])


class _Search:
    def __init__(self, labels: Labelled) -> None:
        self._labels = labels

    def through(self, closed: ClosedJaxpr, seeds: Sequence[Routes]) -> list[Routes]:
        found: dict[Var, Routes] = {}

        def mark(atoms: Sequence[object], routes: Sequence[Routes]) -> None:
            for atom, new in zip(atoms, routes, strict=True):
                if isinstance(atom, Var):
                    ways = found.get(atom, _NOWHERE) | new
                    # A barrier with a way around it, like the one inside `softmax`, stops nothing.
                    found[atom] = frozenset([OPEN]) if OPEN in ways else ways

        mark(closed.jaxpr.outvars, seeds)
        for eqn in reversed(closed.jaxpr.eqns):
            routes = [found.get(var, _NOWHERE) for var in eqn.outvars]
            if not all(
                map(is_plain_array, eqn.invars)
            ):  # What is written to a reference may be read.
                mark(eqn.invars, [frozenset([OPEN])] * len(eqn.invars))
            elif any(routes):
                mark(eqn.invars, self._step(eqn, routes))
        return [found.get(var, _NOWHERE) for var in closed.jaxpr.invars]

    def _step(self, eqn: JaxprEqn, routes: list[Routes]) -> list[Routes]:
        name, bodies, anywhere = eqn.primitive.name, sub_jaxprs(eqn), _NOWHERE.union(*routes)
        if name == "jit" and eqn.params["name"] == "heaviside":  # It passes on only a NaN.
            comparison = next(e for e in bodies[0].jaxpr.eqns if not is_inexact(e.outvars[0]))
            return [self._stopped(comparison, anywhere), anywhere]
        if name in PLAIN_CALLS or name in ("remat2", "shard_map") or is_repair(eqn):
            return self.through(bodies[0], routes)
        if name == "while":
            tested = self.through(close(eqn.params["cond_jaxpr"]), [anywhere])
            tested = tested[: eqn.params["cond_nconsts"]]
            return [*tested, *[anywhere] * (len(eqn.invars) - len(tested))]
        if name == "cond":
            branches = [self.through(body, routes) for body in bodies]
            return [anywhere, *(_NOWHERE.union(*each) for each in zip(*branches, strict=True))]
        if name == "scan":
            return self._loop(bodies[0], routes, *scan_layout(eqn))
        if name in CUSTOM_CALLS:
            return self._custom(eqn, routes)

        def passes(operand: int, result: int) -> bool:
            if name == "sort":  # The keys only decide the order of the other operands.
                return operand == result
            var = eqn.outvars[result]
            return name not in BARRIERS and (is_inexact(var) or not is_plain_array(var))

        return [
            _NOWHERE.union(
                *(
                    ways if passes(i, j) or not is_inexact(atom) else self._stopped(eqn, ways)
                    for j, ways in enumerate(routes)
                )
            )
            for i, atom in enumerate(eqn.invars)
        ]

    def _stopped(self, eqn: JaxprEqn, routes: Routes) -> Routes:
        site = self._labels.site_of(eqn)
        return frozenset(site if route is OPEN else route for route in routes)

    def _loop(self, body: ClosedJaxpr, routes: list[Routes], *layout: int) -> list[Routes]:
        while True:
            found = self.through(body, routes)
            consts, carry, xs = split(found, *layout)
            carry = [new | old for new, old in zip(carry, routes, strict=False)]
            if carry == routes[: len(carry)]:
                return [*consts, *carry, *xs]
            routes = [*carry, *routes[len(carry) :]]

    def _custom(self, eqn: JaxprEqn, routes: list[Routes]) -> list[Routes]:
        """The body says which operands are used, and the rule which of them have a derivative."""
        used = self.through(sub_jaxprs(eqn)[0], routes)
        anywhere = _NOWHERE.union(*routes)
        return [
            anywhere if slope or (ways and not is_inexact(atom))
            else self._stopped(eqn, anywhere if ways else _NOWHERE)
            for atom, ways, slope in zip(eqn.invars, used, self._has_slope(eqn), strict=True)
        ]  # fmt: skip

    def _has_slope(self, eqn: JaxprEqn) -> list[bool]:
        moving = list(map(is_inexact, eqn.invars))
        try:
            if eqn.primitive.name == "custom_jvp_call":
                closed, _ = trace_jvp(eqn, moving)
            else:
                closed = trace_vjp(eqn, moving)
        except Exception:  # The rule refuses some operand. The gradient has run without it.
            return moving
        outputs, operands = range(len(closed.jaxpr.outvars)), len(eqn.invars)

        def inputs_behind(wanted: Sequence[int]) -> list[bool]:
            seeds = [frozenset([OPEN]) if i in wanted else _NOWHERE for i in outputs]
            return list(map(bool, self.through(closed, seeds)))

        if eqn.primitive.name == "custom_jvp_call":
            slopes = inputs_behind(outputs[len(eqn.outvars) :])[operands:]
        else:
            slopes = [any(inputs_behind([i])) for i in outputs]
        return [bool(slope) for slope in spread(slopes, moving)]
