"""Which inputs of a program can reach its output with a derivative, and what stops the others."""

import collections
import functools
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from treefreeze._compat import ClosedJaxpr, primitive_name, scan_layout, while_layout
from treefreeze._diagnose.sites import Site, holds_a_loop
from treefreeze._jaxpr.atoms import Atom, is_inexact, is_plain_array
from treefreeze._jaxpr.dataflow import dependents, reads
from treefreeze._jaxpr.derivatives import trace_jvp, trace_vjp, with_gaps
from treefreeze._jaxpr.primitives import BARRIERS, CUSTOM_CALLS, PLAIN_CALLS
from treefreeze._jaxpr.source import calls
from treefreeze._jaxpr.walk import Nesting, split_list, sub_jaxprs
from treefreeze._nan_safe.probe import is_repair

# A way from a value to the output, as the sites that stop the derivative on its way back. The last
# is the one to mend: a barrier is listed only if mending those before it would not get past it.
Route = tuple[Site, ...]
Routes = frozenset[Route]
OPEN: Route = ()
_NOWHERE: Routes = frozenset()
_OPEN_ONLY: Routes = frozenset([OPEN])
# The equations that read a variable, and its routes by way of each.
_Readers = dict[JaxprEqn, Routes]


def routes_to_output(closed: ClosedJaxpr) -> list[Routes]:
    """The routes from each input of a program with one output."""
    return _Search(reads_rules=True).through(closed, [_OPEN_ONLY], ())


def _merged(*routes: Routes) -> Routes:
    # A barrier with a way around it, like the one inside `softmax`, stops nothing. But the user's
    # own rounding takes away a part of the gradient that they may be counting on.
    ways = _NOWHERE.union(*routes)
    return frozenset(
        way for way in ways if _is_rounded(way) or not any(way[:i] in ways for i in range(len(way)))
    )


def _is_rounded(way: Route) -> bool:
    """Whether the user's rounding stops it, with at most a comparison of the rounded value."""
    return (
        bool(way) and way[-1].is_users_rounding and all(x.barrier == "comparison" for x in way[:-1])
    )


def _stopped(path: Nesting, routes: Routes) -> Routes:
    site = Site(path)

    def extended(way: Route) -> Route:
        earlier = {each.barrier for each in way}
        return way if "other" in earlier or site.barrier in earlier else (*way, site)

    return frozenset([(site,)] if OPEN in routes else map(extended, routes))


def _interpolates(jaxpr: Jaxpr, var: Var, passing: _Readers, stopping: _Readers) -> bool:
    """Whether the fraction that a rounding drops is used too, as `x - floor(x)` or `x % 1`."""
    for eqn in passing:
        name = eqn.params["name"] if primitive_name(eqn) == "jit" else primitive_name(eqn)
        if name in ("rem", "remainder") and eqn.invars[0] is var:
            return True
        rounded = (result for each in stopping for result in each.outvars)
        if name == "sub" and reads(eqn, dependents(jaxpr, rounded)):
            return True
    return False


class _Search:
    """Finds routes backward through a jaxpr.

    A custom derivative rule usually calls its own function, so only the outermost rules are read.
    """

    def __init__(self, *, reads_rules: bool) -> None:
        self._reads_rules = reads_rules
        self._has_derivative = functools.cache(_has_derivative)

    def through(self, closed: ClosedJaxpr, seeds: Sequence[Routes], outer: Nesting) -> list[Routes]:
        jaxpr = closed.jaxpr
        as_output: dict[Var, Routes] = {}
        readers: dict[Var, _Readers] = collections.defaultdict(dict)

        def routes_from(var: Var) -> Routes:
            found = readers.pop(var, {})
            passing = {eqn: ways for eqn, ways in found.items() if OPEN in ways}
            stopping = {eqn: ways for eqn, ways in found.items() if OPEN not in ways}
            is_rounded = any(_is_rounded(way) for ways in stopping.values() for way in ways)
            if is_rounded and _interpolates(jaxpr, var, passing, stopping):
                found = passing
            return _merged(as_output.get(var, _NOWHERE), *found.values())

        for atom, ways in zip(jaxpr.outvars, seeds, strict=True):
            if isinstance(atom, Var):
                as_output[atom] = as_output.get(atom, _NOWHERE) | ways
        for eqn in reversed(jaxpr.eqns):
            routes = list(map(routes_from, eqn.outvars))
            if not all(map(is_plain_array, eqn.invars)):  # What a reference holds may be read.
                routes = [_OPEN_ONLY] * len(eqn.invars)
            elif any(routes):
                routes = self._step((*outer, eqn), routes)
            else:
                continue
            for atom, ways in zip(eqn.invars, routes, strict=True):
                if isinstance(atom, Var):
                    readers[atom][eqn] = readers[atom].get(eqn, _NOWHERE) | ways
        return list(map(routes_from, jaxpr.invars))

    def _step(self, path: Nesting, routes: list[Routes]) -> list[Routes]:
        eqn, name, anywhere = path[-1], primitive_name(path[-1]), _NOWHERE.union(*routes)
        if name == "jit" and eqn.params["name"] == "heaviside":  # It passes on only a NaN.
            comparison = next(e for e in sub_jaxprs(eqn)[0].eqns if not is_inexact(e.outvars[0]))
            return [_stopped((*path, comparison), anywhere), anywhere]
        if name in PLAIN_CALLS or name in ("remat2", "shard_map") or is_repair(eqn):
            return self.through(sub_jaxprs(eqn)[0], routes, path)
        if name == "while":
            condition, body, counts = while_layout(eqn)
            tested = self.through(condition, [_stopped(path, anywhere)], path)
            consts, carry = split_list(tested, counts[0])
            routes = list(map(_merged, routes, carry))
            return [*consts, *self._loop(path, body, routes, counts[1], len(carry))]
        if name == "cond":
            branches = [self.through(body, routes, path) for body in sub_jaxprs(eqn)]
            return [anywhere, *map(_merged, *branches)]
        if name == "scan":
            return self._loop(path, sub_jaxprs(eqn)[0], routes, *scan_layout(eqn))
        if name in CUSTOM_CALLS:
            return self._custom(path, routes)

        def passes(operand: int, result: int) -> bool:
            if name == "sort":  # The keys only decide the order of the other operands.
                return operand == result
            var = eqn.outvars[result]
            return name not in BARRIERS and (is_inexact(var) or not is_plain_array(var))

        return [
            _NOWHERE.union(
                *(
                    ways if passes(i, j) or not is_inexact(atom) else _stopped(path, ways)
                    for j, ways in enumerate(routes)
                )
            )
            for i, atom in enumerate(eqn.invars)
        ]

    def _loop(
        self, path: Nesting, body: ClosedJaxpr, routes: list[Routes], *layout: int
    ) -> list[Routes]:
        while True:
            consts, carry, xs = split_list(self.through(body, routes, path), *layout)
            carry = list(map(_merged, carry, routes))
            if carry == routes[: len(carry)]:
                return [*consts, *carry, *xs]
            routes = [*carry, *routes[len(carry) :]]

    def _custom(self, path: Nesting, routes: list[Routes]) -> list[Routes]:
        """The body says which operands are used, and the rule which of them have a derivative."""
        eqn, anywhere = path[-1], _NOWHERE.union(*routes)
        used = _Search(reads_rules=False).through(sub_jaxprs(eqn)[0], routes, path)
        is_solver = holds_a_loop(eqn)
        if not self._reads_rules:
            return used if is_solver else [anywhere if ways else _NOWHERE for ways in used]

        def onward(atom: Atom, ways: Routes, has_derivative: bool) -> Routes:
            # A solver's rule differentiates the user's function, with the barriers that are in it.
            own = {way for way in ways if way and calls(way[-1].path)[:1] != calls(path)[:1]}
            if is_solver and ways and own == ways:
                return ways
            if has_derivative or (ways and not is_inexact(atom)):
                return _merged(anywhere, ways) if is_solver and OPEN in ways else anywhere
            return _stopped(path, anywhere if ways else _NOWHERE)

        return list(map(onward, eqn.invars, used, self._has_derivative(eqn)))


def _has_derivative(eqn: JaxprEqn) -> list[bool]:
    perturbed = list(map(is_inexact, eqn.invars))
    is_jvp = primitive_name(eqn) == "custom_jvp_call"
    try:
        closed = trace_jvp(eqn, perturbed)[0] if is_jvp else trace_vjp(eqn, perturbed)
    except Exception:  # The rule refuses some operand. The gradient has run without it.
        return perturbed
    outputs = range(len(closed.jaxpr.outvars))

    def inputs_behind(wanted: Sequence[int]) -> list[bool]:
        seeds = [_OPEN_ONLY if i in wanted else _NOWHERE for i in outputs]
        return list(map(bool, _Search(reads_rules=False).through(closed, seeds, ())))

    if is_jvp:
        flags = inputs_behind(outputs[len(eqn.outvars) :])[len(eqn.invars) :]
    else:
        flags = [any(inputs_behind([i])) for i in outputs]
    return list(map(bool, with_gaps(flags, perturbed)))
