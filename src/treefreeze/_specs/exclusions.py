"""Telling what a spec asks for from what it rules out, as the members of a tie need."""

import functools
import operator

from treefreeze._specs.spec import Constant, Spec, _And, _Not


def named_and_excluded(spec: Spec) -> tuple[Spec, Spec]:
    """Two specs whose difference is `spec`: `(a, b)` for `a - b`, and `(True, b)` for `~b`."""
    if isinstance(spec, _Not):
        return Constant(True), spec.spec
    if not isinstance(spec, _And):
        return spec, Constant(False)
    named, excluded = zip(*map(named_and_excluded, spec._operands()), strict=True)
    return functools.reduce(operator.and_, named), functools.reduce(operator.or_, excluded)
