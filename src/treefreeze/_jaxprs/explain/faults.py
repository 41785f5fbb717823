"""Everything that is wrong with the gradient of a program."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._jaxprs.effects import silence_jaxpr
from treefreeze._jaxprs.explain.blame import Cause, blame
from treefreeze._jaxprs.explain.routes import OPEN, routes_to_output
from treefreeze._jaxprs.explain.sites import Labelled
from treefreeze._jaxprs.repair.program import run_repaired
from treefreeze._jaxprs.source import Location
from treefreeze._jaxprs.walk import ClosedJaxpr, evaluate


@dataclasses.dataclass(frozen=True)
class Fault:
    """One thing that is wrong with the gradient of one input.

    Attributes:
        kind: "nonfinite", "blocked" or "unused".
        operation: The operation to blame.
        location: Where that is.
        given: Whether the operation was handed its NaN or infinity, rather than making it.
        repairable: Whether repairing the derivatives removes the fault.
    """

    kind: str
    operation: str | None = None
    location: Location = dataclasses.field(default_factory=Location)
    given: bool = False
    repairable: bool = False


def find_faults(
    closed: ClosedJaxpr, args: list[Any], restrict: Callable[[list[Any]], list[Any]]
) -> tuple[Any, list[list[Fault]]]:
    """The value of a scalar program, and the faults in the gradient of each of its inputs.

    Args:
        closed: The program.
        args: Its inputs.
        restrict: Zeroes the parts of the gradients that are of no interest.
    """
    labels = Labelled(silence_jaxpr(closed))

    def causes(run: Callable[..., Any]) -> tuple[Any, list[list[Cause]]]:
        def derive(args: list[Any]) -> list[Any]:
            value, gradients = jax.value_and_grad(lambda args: run(labels.program, args)[0])(args)
            return [value, *restrict(gradients)]

        derivative = jax.make_jaxpr(derive)(args)
        value, *gradients = evaluate(derivative, args)
        if all(np.isfinite(np.asarray(gradient)).all() for gradient in gradients):
            return value, [[] for _ in args]
        return value, [list(each.causes) for each in blame(labels, derivative, args)[1:]]

    def repair(program: ClosedJaxpr, args: list[Any]) -> list[Any]:
        return run_repaired(program, args, 1)

    value, before = causes(evaluate)
    after = causes(repair)[1] if any(before) else before
    return value, [
        [*_nonfinite(old, new), *_stopped(routes)]
        for old, new, routes in zip(before, after, routes_to_output(labels), strict=True)
    ]


def _nonfinite(before: Sequence[Cause], after: Sequence[Cause]) -> Iterator[Fault]:
    remaining = {cause.site for cause in after}
    # If the repaired gradient fails somewhere new, no repair can be promised.
    accounted_for = remaining <= {cause.site for cause in before}
    for cause in before:
        site, repairable = cause.site, accounted_for and cause.site not in remaining
        place = (site.operation, site.locate(cause.eqn)) if site else (None, Location())
        given = all(other.given for other in before if other.site is site)
        yield Fault("nonfinite", *place, given=given, repairable=repairable)


def _stopped(routes: Any) -> list[Fault]:
    if OPEN in routes:
        return []
    return [Fault("blocked", site.operation, site.locate()) for site in routes] or [Fault("unused")]
