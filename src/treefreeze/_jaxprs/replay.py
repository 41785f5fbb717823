"""Trace a function once, and run it, or just a part of it, several times."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from treefreeze._jaxprs.effects import has_side_effects
from treefreeze._jaxprs.joining import Joiner
from treefreeze._jaxprs.operations import CONTRACTIONS
from treefreeze._jaxprs.walk import ClosedJaxpr, bind, inline_calls, read, sub_jaxprs


class Replay:
    """A function from a list of arrays to a list of arrays, traced for arguments like these.

    It drops custom derivative rules, so it is not to be differentiated.
    """

    def __init__(self, fun: Callable[[list[Any]], list[Any]], args: list[Any]) -> None:
        self._closed = inline_calls(
            jax.make_jaxpr(fun)(args), also=lambda eqn: eqn.primitive.name == "custom_jvp_call"
        )

    def joiner(self, args: Sequence[Any], vectors: Mapping[tuple[int, ...], Any]) -> Joiner:
        """The results, for a caller who wants some of them end to end in vectors."""
        return Joiner(self._closed, args, vectors)

    @property
    def dtypes(self) -> list[Any]:
        avals: Any = self._closed.out_avals
        return [aval.dtype for aval in avals]

    @property
    def is_cheap(self) -> bool:
        """Whether it has no product, loop or side effect, and so costs little to run twice."""
        return _is_cheap(self._closed)

    def variants(
        self, args: Sequence[Any], changes: Sequence[tuple[Mapping[int, Any], Sequence[int]]]
    ) -> tuple[list[Any], list[dict[int, Any]]]:
        """The results; and for each of `changes`, some of them as they are for other arguments.

        A change is the new arguments and the wanted results, by position. It repeats only the
        equations that lie between the two.
        """
        jaxpr = self._closed.jaxpr
        env = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*self._closed.consts, *args], strict=True)
        )
        affected = {jaxpr.invars[i] for new, _ in changes for i in new}
        makers: dict[Var, int] = {}
        for number, eqn in enumerate(jaxpr.eqns):
            env.update(zip(eqn.outvars, bind(eqn, [read(env, x) for x in eqn.invars]), strict=True))
            if any(isinstance(atom, Var) and atom in affected for atom in eqn.invars):
                affected.update(eqn.outvars)
                makers.update(dict.fromkeys(eqn.outvars, number))

        def variant(new: Mapping[int, Any], wanted: Sequence[int]) -> dict[int, Any]:
            needed, pending = set(), [jaxpr.outvars[i] for i in wanted]
            while pending:
                atom = pending.pop()
                if isinstance(atom, Var) and atom in makers and makers[atom] not in needed:
                    needed.add(makers[atom])
                    pending += jaxpr.eqns[makers[atom]].invars
            own = {jaxpr.invars[i]: value for i, value in new.items()}

            def value_of(atom: Any) -> Any:
                return read(own if isinstance(atom, Var) and atom in own else env, atom)

            for eqn in (jaxpr.eqns[number] for number in sorted(needed)):
                own.update(
                    zip(eqn.outvars, bind(eqn, list(map(value_of, eqn.invars))), strict=True)
                )
            return {i: value_of(jaxpr.outvars[i]) for i in wanted}

        results = self._as_arrays([read(env, atom) for atom in jaxpr.outvars])
        return results, [variant(*each) for each in changes]

    def _as_arrays(self, results: Sequence[Any]) -> list[Any]:
        """A constant result may be a Python number."""
        pairs = zip(results, self.dtypes, strict=True)
        return [x if isinstance(x, jax.Array) else jnp.asarray(x, dtype) for x, dtype in pairs]


def _is_cheap(closed: ClosedJaxpr) -> bool:
    return not any(
        eqn.primitive.name in {*CONTRACTIONS, "scan", "while"}
        or has_side_effects(eqn)
        or not all(map(_is_cheap, sub_jaxprs(eqn)))
        for eqn in closed.jaxpr.eqns
    )
