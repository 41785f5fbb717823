"""Label a program's operations, so that each can be recognised in its derivative."""

import dataclasses
import re
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.repair.marker import is_repair, repaired_outputs
from treefreeze._jaxprs.repair.program import run_repaired
from treefreeze._jaxprs.source import Location, locate
from treefreeze._jaxprs.walk import (
    ClosedJaxpr,
    close,
    function_name,
    map_sub_jaxprs,
    sub_jaxprs,
    with_equations,
)

CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
_LABEL = "treefreeze_site_"


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One operation of the user's program: its equation, after those that enclose it."""

    path: tuple[JaxprEqn, ...]

    @property
    def is_custom(self) -> bool:
        return self.path[-1].primitive.name in CUSTOM_CALLS

    @property
    def operation(self) -> str:
        """The primitive's name, or that of a function with a derivative of its own."""
        if self.is_custom:
            return function_name(self.path[-1]).strip("_").removesuffix("_impl")
        return self.path[-1].primitive.name

    def locate(self, derived: JaxprEqn | None = None) -> Location:
        """Where it is. An equation `derived` from a custom rule can point into that rule."""
        return locate([*self.path, derived] if derived and self.is_custom else self.path)


class Labelled:
    """A program in which each operation has a name scope of its own. Derivatives inherit those."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self._sites: list[Site] = []
        self.program: ClosedJaxpr = self._label(closed, ())

    def site_of(self, eqn: JaxprEqn) -> Site | None:
        """The operation that an equation of the program, or of a derivative of it, belongs to."""
        numbers = re.findall(rf"{_LABEL}(\d+)", str(eqn.source_info.name_stack))
        return self._sites[max(map(int, numbers))] if numbers else None

    def _label(self, jaxpr: Any, enclosing: tuple[JaxprEqn, ...]) -> Any:
        eqns = []
        for eqn in close(jaxpr).jaxpr.eqns:
            # An operation is numbered before those inside it, so the highest is the innermost.
            scope = eqn.source_info.name_stack.extend(f"{_LABEL}{len(self._sites)}")
            site = Site((*enclosing, eqn))
            self._sites.append(site)
            if is_repair(eqn):
                eqn = _repairing(eqn, self._label(sub_jaxprs(eqn)[0], site.path))
            elif not site.is_custom:
                eqn = map_sub_jaxprs(eqn, lambda body, path=site.path: self._label(body, path))
            eqns.append(eqn.replace(source_info=eqn.source_info.replace(name_stack=scope)))
        return with_equations(jaxpr, eqns)


def _repairing(eqn: JaxprEqn, body: ClosedJaxpr) -> JaxprEqn:
    """A call of `nan_safe` with another body. Its derivative must be made anew from that."""
    outputs = repaired_outputs(eqn)
    program = jax.make_jaxpr(lambda args: run_repaired(body, args, outputs))(body.in_avals)
    (call,) = program.jaxpr.eqns
    return eqn.replace(params=call.params)
